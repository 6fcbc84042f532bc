"""Parsing a column's values as numbers, labels or ids, and converting Python values to Arrow."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

LOST_DIGITS_REASON = "has lost digits; store integers"

_MISSING_TEXTS = {"", "-", "?", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n"}
_LABEL_TEXTS = {"true": 1, "t": 1, "yes": 1, "y": 1, "false": 0, "f": 0, "no": 0, "n": 0}

# Thousands may be grouped by the other mark, an apostrophe or a space.
_NUMBER = r"[+-]?([1-9]\d{{0,2}}([{group} '\u00a0\u202f]\d{{3}})+|\d*)([{mark}]\d*)?(e[+-]?\d+)?"
_NUMBER_PATTERNS = {
    ".": re.compile(_NUMBER.format(mark=".", group=",")),
    ",": re.compile(_NUMBER.format(mark=",", group=".")),
}
_DECIMAL_MARK_SAMPLE_SIZE = 2000  # cells of each column
_MAX_SHOWN_LENGTH = 80  # characters of a value in an error message


class NumberStyle(NamedTuple):
    """How a file writes its numbers."""

    mark: str | None = "."  # the decimal mark, if it is known
    points_may_group: bool = False  # whether "1.234" may mean 1234


class BadValuesError(Exception):
    """Some values of a column are invalid.

    Attributes:
        is_bad: A mask of the invalid values.
        reason: Describes the first of them.
        column: The column's name, which `annotate_column_errors` sets.
    """

    def __init__(self, is_bad: np.ndarray, reason: str) -> None:
        self.is_bad = is_bad
        self.reason = reason
        self.column = ""


def require_valid(is_valid: np.ndarray, column: pa.Array, reason: str) -> None:
    """Raise BadValuesError unless all values are valid. `reason` follows the first invalid one."""
    if is_valid.all():
        return
    value = column[int(is_valid.argmin())].as_py()
    subject = "an empty cell" if value is None else repr(value)[:_MAX_SHOWN_LENGTH]
    raise BadValuesError(~is_valid, f"{subject} {reason}")


def require_scalar_column(column: pa.Array) -> None:
    """Raise BadValuesError if the column has a nested type."""
    if pa.types.is_nested(column.type):
        require_valid(np.zeros(len(column), bool), column, "is not a single value")


@contextmanager
def annotate_column_errors(column: str, lengths: np.ndarray | None = None) -> Iterator[None]:
    """Set the column of any BadValuesError that is raised inside.

    Args:
        column: The column's name.
        lengths: If the values are the concatenated items of lists, the length of each row's list.
            The error's mask of items is then converted to a mask of rows.
    """
    try:
        yield
    except BadValuesError as error:
        error.column = column
        if lengths is not None:
            bad_rows = np.repeat(np.arange(len(lengths)), lengths)[error.is_bad]
            error.is_bad = np.bincount(bad_rows, minlength=len(lengths)) > 0
        raise


# Column types


def is_text(column: pa.Array) -> bool:
    return column.type in (pa.string(), pa.large_string(), pa.string_view())


def is_list(column: pa.Array) -> bool:
    list_types = pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray, pa.ListViewArray
    return isinstance(column, list_types) and not pa.types.is_map(column.type)


def are_integers(texts: pa.Array) -> bool:
    """Whether no text has anything but digits and a leading minus sign."""
    return not pc.any(pc.match_substring_regex(texts, r"[^-\d]|.-")).as_py()


def are_missing(column: pa.Array) -> np.ndarray:
    """Return a mask of the nulls, NaNs and texts such as "NA"."""
    if not is_text(column):
        return np.asarray(column.is_null(nan_is_null=True))
    texts = pc.utf8_lower(pc.utf8_trim_whitespace(column.fill_null("")))
    return np.asarray(pc.is_in(texts, pa.array(list(_MISSING_TEXTS), texts.type)))


def normalize_column_type(column: pa.Array) -> pa.Array:
    """Decode dictionaries and extensions, and reduce Arrow's string and list types to one each."""
    if isinstance(column, pa.ExtensionArray):
        if column.type == pa.uuid():
            texts = [None if value is None else str(value) for value in column.to_pylist()]
            return pa.array(texts, pa.string())
        column = column.storage
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()

    if is_list(column):
        bounds = np.append(0, pc.list_value_length(column).fill_null(0)).cumsum()
        return pa.ListArray.from_arrays(
            bounds, normalize_column_type(column.flatten()), mask=column.is_null()
        )
    if "binary" in str(column.type) and not pa.types.is_nested(column.type):
        return pa.array(format_as_text(column.to_pylist()), pa.string())
    if pa.types.is_float16(column.type):
        return column.cast(pa.float32())
    if is_text(column) or pa.types.is_null(column.type):
        return column.cast(pa.string())
    return column


# Numbers and labels


def infer_decimal_mark(columns: Iterable[pa.Array]) -> str | None:
    """Infer the decimal mark from the cells that fit only one. None if they do not agree on one."""
    marks: set[str] = set()
    for column in filter(is_text, columns):
        cells = column.filter(pc.match_substring_regex(column, "[.,]"))
        for text in cells[:_DECIMAL_MARK_SAMPLE_SIZE].to_pylist():
            values_by_mark = parse_with_each_mark(text)
            if len(values_by_mark) == 1:
                marks |= values_by_mark.keys()
    return marks.pop() if len(marks) == 1 else None


def read_numbers(column: pa.Array, mark: str | None, points_may_group: bool = False) -> np.ndarray:
    """Return float64 values within the range of float32, with NaN for missing ones.

    `mark` and `points_may_group` are the fields of a `NumberStyle`.
    """
    is_point_decimal = mark == "." or (not mark and not points_may_group)

    values = None
    if not is_text(column) or is_point_decimal or are_integers(column):
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            values = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    if values is None:
        style = NumberStyle(mark, points_may_group)
        values = parse_distinct_texts(column, partial(_parse_number, style))

    is_too_large = np.abs(values) > np.finfo(np.float32).max
    require_valid(~is_too_large, column, "is too large")
    return values


def read_labels(column: pa.Array, allow_missing: bool = False) -> np.ndarray:
    """Return each binary label as float32 1, 0 or -1, or as NaN if it is allowed to be missing."""
    values = parse_distinct_texts(column, partial(_parse_label, allow_missing=allow_missing))
    is_valid = np.isin(values, [1, 0, -1]) | np.isnan(values)
    require_valid(is_valid, column, "is not a label: use 0 and 1, -1 and 1, or true and false")
    return values.astype(np.float32)


def parse_with_each_mark(text: str) -> dict[str, float]:
    """Return the value of a text under each decimal mark with which it is a number."""
    text = text.strip().lower().replace("\N{MINUS SIGN}", "-")
    values_by_mark = {}
    for mark, pattern in _NUMBER_PATTERNS.items():
        if pattern.fullmatch(text):
            ungrouped = re.sub(f"[^-+e\\d{mark}]", "", text)
            with suppress(ValueError):
                values_by_mark[mark] = float(ungrouped.replace(mark, "."))
    return values_by_mark


def parse_distinct_texts(column: pa.Array, parse: Callable[[str], float]) -> np.ndarray:
    """Parse a column as float64, calling `parse` once for each distinct text.

    A ValueError from `parse` becomes a BadValuesError, with its message as the reason.
    """
    require_scalar_column(column)
    encoded = column.cast(pa.string()).fill_null("").dictionary_encode()

    values = np.empty(len(encoded.dictionary))
    reasons = {}
    for code, text in enumerate(encoded.dictionary.to_pylist()):
        try:
            values[code] = parse(text)
        except ValueError as error:
            reasons[code] = str(error)

    codes = encoded.indices.to_numpy()
    if reasons:
        first_reason = next(iter(reasons.values()))  # codes are in order of first appearance
        require_valid(~np.isin(codes, list(reasons)), column, first_reason)
    return values[codes]


def _parse_number(style: NumberStyle, text: str) -> float:
    if text.strip().lower() in _MISSING_TEXTS:
        return math.nan

    values_by_mark = parse_with_each_mark(text)
    prefers_point = style.mark is None and not style.points_may_group and "," not in text
    if prefers_point and len(values_by_mark) > 1:
        return values_by_mark["."]

    values = {value for mark, value in values_by_mark.items() if style.mark in (mark, None)}
    if len(values) > 1:
        raise ValueError("can be read in two ways; set data.decimal to . or ,")
    if not values:
        hint = f" with the decimal mark {style.mark!r}" if values_by_mark else ""
        raise ValueError(f"is not a number{hint}")
    return values.pop()


def _parse_label(text: str, allow_missing: bool) -> float:
    """Return infinity for a text that is no number, which the caller reports as invalid."""
    text = text.strip().lower()
    if text in _LABEL_TEXTS:
        return _LABEL_TEXTS[text]
    if allow_missing and text in _MISSING_TEXTS:
        return math.nan
    return next(iter(parse_with_each_mark(text).values()), math.inf)


# Ids


def encode_distinct_ids(column: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Dictionary-encode a column of ids.

    Returns:
        The ids as strings, and each cell's uint32 index into them. A missing id has the index
        after the last.
    """
    require_scalar_column(column)
    encoded = column.dictionary_encode()
    keys = encoded.dictionary
    codes = encoded.indices.fill_null(len(keys)).to_numpy().astype(np.uint32)

    if pa.types.is_floating(keys.type):
        floats = keys.to_numpy(zero_copy_only=False)
        is_rounded = np.abs(floats) >= 2.0 ** (np.finfo(floats.dtype).nmant + 1)
        require_valid(~np.append(is_rounded, False)[codes], column, LOST_DIGITS_REASON)
        keys = pa.array(format_as_text(floats), pa.string())
    return drop_missing_keys(pc.utf8_trim_whitespace(keys.cast(pa.string())), codes)


def drop_missing_keys(keys: pa.Array, codes: np.ndarray) -> tuple[pa.Array, np.ndarray]:
    """Drop the keys that are empty or null. Their codes become the index after the last key."""
    is_present = pc.not_equal(keys, "").fill_null(False).to_numpy(zero_copy_only=False)
    if is_present.all():
        return keys, codes

    keys = keys.filter(is_present)
    new_codes = np.where(is_present, is_present.cumsum() - 1, len(keys))
    return keys, np.append(new_codes, len(keys)).astype(np.uint32)[codes]


# Python values


def format_as_text(value: Any) -> Any:
    """Format a Python value, or each item of a list, as a file would have it. None if missing.

    7.0 becomes "7", because pandas converts a column of ids with missing values to floats.
    """
    if isinstance(value, list | tuple | np.ndarray):
        return [format_as_text(item) for item in value]
    if isinstance(value, float | np.floating) and abs(float(value)) < 2**53 and value.is_integer():
        return str(int(value))
    if isinstance(value, bytes):
        return _decode_bytes(value)
    if value is None or (not isinstance(value, str) and str(value) in ("nan", "<NA>", "NaT")):
        return None
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    return str(value)


def collect_column_names(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the column names of all rows, in order of first appearance."""
    return list({name: None for row in rows for name in row})


def build_arrow_table(rows: Sequence[Mapping[str, Any]], names: Iterable[str]) -> pa.Table:
    """Build a table of the named columns, with the values as a file would have them."""
    return pa.table({name: _build_column([row.get(name) for row in rows]) for name in names})


def to_arrow_array(values: Any) -> pa.Array:
    """Convert a column from Arrow, pandas, Polars, NumPy or a list to one Arrow array."""
    if isinstance(values, np.ndarray) and values.ndim == 2:
        return pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        if str(getattr(values, "dtype", "object")) == "object":
            return _build_column(list(values))
        values = pa.array(values, from_pandas=True)
    return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values


def _build_column(values: list[Any]) -> pa.Array:
    """Floats and numeric arrays keep their types. Anything else becomes text, or lists of text."""
    if all(value is None or type(value) is float for value in values):
        return pa.array(values, pa.float64(), from_pandas=True)
    if all(isinstance(value, np.ndarray) and value.dtype.kind in "iuf" for value in values):
        return pa.array(values)

    texts = [_format_without_decimal_mark(value) for value in values]
    if any(isinstance(text, list) for text in texts):
        texts = [[text] if isinstance(text, str) else text for text in texts]
    return pa.array(texts)


def _format_without_decimal_mark(value: Any) -> Any:
    """Write the float 1.25 as "125e-2", which has one meaning under either decimal mark."""
    if isinstance(value, list | tuple | np.ndarray):
        return [_format_without_decimal_mark(item) for item in value]

    text = format_as_text(value)
    if isinstance(value, float | np.floating) and text and re.fullmatch(r"-?\d+\.\d+", text):
        integer_digits, fraction_digits = text.split(".")
        return f"{integer_digits}{fraction_digits}e-{len(fraction_digits)}"
    return text


def _decode_bytes(value: bytes) -> str:
    """Decode text, which old Parquet writers store as bytes. Other bytes become hexadecimal."""
    text = value.decode(errors="surrogateescape")
    is_printable = "".join(text.split()).isprintable()
    return text if is_printable else value.hex()
