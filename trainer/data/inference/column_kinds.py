"""Inference of how to encode a column, from its name, a sample of its values and the labels."""

import logging
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ....sharding.errors import UserError
from ...config.tabular import MAX_VECTOR, Feature, LossName, TabularData
from ...features.lists import are_bracketed, split_cells, split_number_lists
from ...features.schema import Schema
from ...features.times import infer_time_format
from ...features.values import (
    BadValuesError,
    are_missing,
    infer_decimal_mark,
    is_list,
    is_text,
    read_numbers,
)
from ..readers.base import normalize_column_name
from .column_names import NameHints
from .number_kinds import NumberKind, classify_numbers, has_fractions

log = logging.getLogger(__name__)

_MAX_UNPARSABLE_FRACTION = 0.2  # of a numeric column's values
_MAX_BAD_LABEL_FRACTION = 0.01  # of a binary label column's values
_MIN_REGRESSION_VALUES = 3  # distinct values other than binary labels
_VECTOR_SAMPLE_ROWS = 200
_MIN_COMMON_WIDTH_FRACTION = 0.9  # of the lists in a column of vectors
_DATE_SAMPLE_ROWS = 500
_LIST_SEPARATORS = "|,;^"
_MIN_SEPARATED_VALUES = 3  # distinct values that contain a list separator

_VECTOR_PATTERN = r"^\s*\[|(\.\d[^.]*[ ,;|][^.]*){3}"  # a bracket, or three separated fractions
_DECIMAL_WITH_UNIT_PATTERN = r"^\D{0,4}\d[\d.,]*[.,]\d+\D{0,4}$"  # "4.5 kg"
_CURRENCY_OR_PERCENT_PATTERN = r"^\p{Sc} ?\d|\d ?[\p{Sc}%]$"  # "$4", "4 %"
_ZERO_PADDED_PATTERN = r"^0\d+$"  # "007"
_ISO_DATE_PATTERN = r"^\s*\d{4}-\d\d-\d\d([T ]\d|\s*$)"  # "2024-01-31"
_POSSIBLE_DATE_PATTERN = r"\d\W+\w+\W+\d|\d, \d"  # "31/01/2024", "Jan 31, 2024"


def infer_feature(
    name: str, column: pa.Array, labels: np.ndarray | None, settings: TabularData
) -> Feature | None:
    """Infer the settings of a column that the user has not configured.

    Args:
        name: The column's name.
        column: A sample of its values.
        labels: The binary labels of the same rows, if the data has labels.
        settings: Gives the decimal mark, and the transform for amounts.

    Returns:
        None for an unusable column: nested data, or times, whose values never recur.

    Raises:
        UserError: The sample does not determine the column's kind.
    """
    vector = infer_vector_feature(column)
    if vector is not None:
        return vector
    if are_bracketed(column) or is_list(column):
        return _infer_list_feature(name, column)
    if pa.types.is_nested(column.type) or pa.types.is_temporal(column.type) or _are_dates(column):
        return None

    hints = NameHints(name)
    if is_text(column) and settings.decimal != "," and _are_comma_separated_ids(column, hints):
        return Feature(separator=",")

    values = _parse_numbers(column, settings.decimal or infer_decimal_mark([column]) or ".")
    if values is None and is_text(column):
        return _infer_string_feature(column, hints, settings)
    if values is None or hints.has_id_suffix:
        return Feature()

    is_present = ~np.isnan(values)
    present_labels = None if labels is None else labels[is_present]
    is_zero_padded = is_text(column) and _matches_any(column, _ZERO_PADDED_PATTERN)
    match classify_numbers(values[is_present], present_labels, hints, is_zero_padded):
        case NumberKind.ID:
            return Feature()
        case NumberKind.AMOUNT:
            return Feature(transform=settings.transform)
        case NumberKind.TIME:
            return None
        case _:
            raise UserError(
                f"The column {name!r} holds whole numbers that may be ids or amounts. List it in "
                "data.categorical or data.numeric, beside the other features, or in data.ignore."
            )


def infer_vector_feature(column: pa.Array) -> Feature | None:
    """Return a vector feature if `column` holds lists of one length that contain fractions."""
    sample = column.drop_null()[:_VECTOR_SAMPLE_ROWS]
    if is_text(sample):
        sample = sample.filter(~are_missing(sample))
        if not _matches_all(sample, _VECTOR_PATTERN):
            return None
    elif not is_list(sample) or pa.types.is_nested(sample.type.value_type):
        return None

    try:
        lists = split_number_lists(sample)
        values = read_numbers(lists.flatten(), ".")
    except BadValuesError:
        return None

    lengths = pc.list_value_length(lists).to_numpy()
    # The most common length, not counting empty lists.
    width = int(np.bincount(lengths, minlength=2)[1:].argmax()) + 1
    has_common_width = (lengths == width).sum() > _MIN_COMMON_WIDTH_FRACTION * (lengths > 1).sum()
    if 1 < width <= MAX_VECTOR and has_common_width and has_fractions(values):
        return Feature(vector=width)
    return None


def infer_loss(name: str, column: pa.Array, source_schema: Schema | None) -> LossName:
    """Return the source run's loss for the label column `name`, or infer one from a sample."""
    source_heads = source_schema.heads if source_schema else []
    for head in source_heads:
        if normalize_column_name(head.column) == normalize_column_name(name):
            return head.loss

    if pa.types.is_nested(column.type):
        return "binary"
    values = _parse_numbers(column, infer_decimal_mark([column]) or ".")
    if values is None:
        return "binary"

    # A few values that are not binary labels are errors, which staging reports as bad rows.
    values = values[~np.isnan(values)]
    non_binary = values[~np.isin(values, [-1, 0, 1])]
    is_mostly_binary = len(non_binary) <= _MAX_BAD_LABEL_FRACTION * len(values)
    if is_mostly_binary or len(np.unique(non_binary)) < _MIN_REGRESSION_VALUES:
        return "binary"

    loss: LossName = "soft" if values.min() >= 0 and values.max() <= 1 else "regression"
    log.info("Inferred data.heads.%s.loss=%s", name, loss)
    return loss


def _infer_list_feature(name: str, column: pa.Array) -> Feature | None:
    """Infer the settings for lists that are not vectors."""
    lists = column if is_list(column) else split_cells(column, " ")
    items = lists.flatten()
    if pa.types.is_nested(items.type):
        return None

    values = _parse_numbers(items, ".")
    if values is not None and has_fractions(values):
        raise UserError(
            f"The column {name!r} holds lists of fractions, which are neither ids nor vectors of "
            "one length. List it in data.ignore."
        )
    return Feature()


def _infer_string_feature(column: pa.Array, hints: NameHints, settings: TabularData) -> Feature:
    """Infer the settings for strings that do not parse as numbers."""
    is_amount = pc.match_substring_regex(column, _DECIMAL_WITH_UNIT_PATTERN)
    is_named_as_amount = hints.has_amount_word and not hints.has_id_suffix
    if not is_named_as_amount:
        has_symbol = pc.match_substring_regex(column, _CURRENCY_OR_PERCENT_PATTERN)
        is_amount = pc.and_(is_amount, has_symbol)

    if pc.any(is_amount).as_py():
        # "$4.99" should be reported as a malformed number, not embedded as an id.
        return Feature(transform=settings.transform)
    return Feature(separator=_find_list_separator(column))


def _are_dates(column: pa.Array) -> bool:
    if not is_text(column):
        return False
    sample = column.drop_null()[:_DATE_SAMPLE_ROWS]
    if not len(sample):
        return False
    if _matches_all(sample, _ISO_DATE_PATTERN):
        return True
    if not re.search(_POSSIBLE_DATE_PATTERN, sample[0].as_py()):
        return False

    try:
        return bool(infer_time_format(sample))
    except UserError:  # several date formats fit
        return True


def _are_comma_separated_ids(column: pa.Array, hints: NameHints) -> bool:
    """Return whether cells such as `3,12` are lists, rather than numbers that contain a comma."""
    if _find_list_separator(column) != ",":
        return False
    # A period, or a leading zero after a comma, indicates a number.
    if _matches_any(column, r",0\d|\."):
        return False

    # Several commas in a number would separate groups of three digits.
    has_three_items = _matches_any(column, r",\d\d?,|,.*,\d\d?$")
    # A decimal fraction ends with a zero only if all fractions have the same number of digits.
    has_uneven_zeros = _matches_any(column, r",\d0$") and _matches_any(column, r",\d$")
    is_named_as_id = hints.has_id_word and not hints.has_amount_word
    return has_three_items or has_uneven_zeros or is_named_as_id


def _find_list_separator(column: pa.Array) -> str | None:
    """Return the first separator that splits different values into items that recur."""
    distinct = column.drop_null().unique()
    for separator in _LIST_SEPARATORS:
        separated = distinct.filter(pc.match_substring(distinct, separator))
        items = pc.split_pattern(separated, separator).flatten()
        items_recur = 2 * len(items.unique()) <= len(items)
        if len(separated) >= _MIN_SEPARATED_VALUES and items_recur:
            return separator
    return None


def _parse_numbers(column: pa.Array, decimal: str) -> np.ndarray | None:
    """Return the values with NaN for unparsable ones, or None if too many are unparsable.

    Staging later reports the unparsable values as bad rows.
    """
    try:
        return read_numbers(column, decimal)
    except BadValuesError as error:
        if error.is_bad.mean() > _MAX_UNPARSABLE_FRACTION:
            return None
        parsable = pc.if_else(error.is_bad, pa.scalar(None, column.type), column)
        return _parse_numbers(parsable, decimal)


def _matches_any(column: pa.Array, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(column, pattern)).as_py())


def _matches_all(column: pa.Array, pattern: str) -> bool:
    """Return False for a column without values."""
    return bool(pc.all(pc.match_substring_regex(column, pattern)).as_py())
