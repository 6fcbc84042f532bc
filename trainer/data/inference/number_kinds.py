"""Classification of a numeric column as ids, amounts or times, from a sample and its labels."""

from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from .column_names import NameHints

_BIN_COUNT = 16  # the number of value ranges whose labels are compared
_SIGNIFICANCE_SIGMAS = 4  # the standard deviations by which an effect must exceed chance
# With this many rows per value, an embedding can learn whatever the value's magnitude conveys.
_MIN_ROWS_PER_EMBEDDING = 20
# With fewer rows per value, the variance among the rows of one value cannot be estimated.
_MIN_ROWS_PER_VALUE_FOR_NOISE = 1.1
_MAX_EXACT_INTEGER = 2**53  # in float64

_MIN_YEAR = 1990
_MAX_YEAR = 2070
_MIN_UNIX_SECONDS = 1e9  # in 2001
_MAX_UNIX_SECONDS = 2.2e9  # in 2039
_MAX_SPAN_SECONDS = 4e7  # about 15 months


class NumberKind(Enum):
    ID = auto()
    AMOUNT = auto()
    TIME = auto()


class _Effects(NamedTuple):
    """The fractions of the labels' variance that a column explains; 0 if not significant."""

    magnitude: float = 0  # explained by the range that a value is in
    identity: float = 0  # explained by the individual value, beyond its range


def classify_numbers(
    values: np.ndarray, labels: np.ndarray | None, hints: NameHints, is_zero_padded: bool
) -> NumberKind | None:
    """Return the kind of a column, or None if ids and amounts are both plausible.

    Args:
        values: A sample of the column, without NaN.
        labels: The binary label of each value's row, if the data has labels.
        hints: The hints in the column's name.
        is_zero_padded: Whether any value is written with a leading zero, as in `007`.
    """
    if hints.has_timestamp_word or _are_times(values, hints):
        return NumberKind.TIME
    if has_fractions(values):
        return NumberKind.AMOUNT

    named_kind = _get_named_kind(hints)
    distinct, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    if len(distinct) <= _BIN_COUNT or is_zero_padded:
        return named_kind or NumberKind.ID
    if np.abs(distinct).max() > _MAX_EXACT_INTEGER:
        return NumberKind.ID

    effects = _Effects() if labels is None else _measure_effects(codes, counts, labels)
    # Ids are often assigned by popularity or by age, so their magnitude may have an effect too.
    if named_kind is NumberKind.ID and effects.identity:
        return NumberKind.ID
    if effects.magnitude > effects.identity:
        return NumberKind.AMOUNT

    fills_range = len(distinct) > (distinct[-1] - distinct[0]) / 2
    resembles_enumeration = fills_range and counts.mean() >= 2
    has_other_evidence = bool(effects.magnitude or named_kind)
    if effects.identity and (resembles_enumeration or not has_other_evidence):
        return NumberKind.ID
    if has_other_evidence:
        return named_kind
    if resembles_enumeration or counts.mean() >= _MIN_ROWS_PER_EMBEDDING:
        return NumberKind.ID
    return None


def has_fractions(values: np.ndarray) -> bool:
    return bool((values % 1 > 0).any())


def _get_named_kind(hints: NameHints) -> NumberKind | None:
    if hints.has_amount_word:
        return NumberKind.AMOUNT
    if hints.has_id_word or hints.has_compound_id_word:
        return NumberKind.ID
    return None


def _measure_effects(codes: np.ndarray, counts: np.ndarray, labels: np.ndarray) -> _Effects:
    """Run a nested analysis of variance: between bins of values, and between a bin's values.

    Args:
        codes: For each row, the index of its value among the sorted distinct values.
        counts: For each distinct value, its number of rows.
        labels: For each row, its label.
    """
    if not labels.std():
        return _Effects()

    row_count = len(codes)
    value_count = len(counts)
    # The labels are standardized, so their total sum of squares is `row_count`.
    label_sums = np.bincount(codes, (labels - labels.mean()) / labels.std())
    bins = _assign_bins(counts, row_count)
    bin_sizes = np.bincount(bins, counts)
    bin_count = len(bin_sizes)

    # The sums of squares between bins, and between the values within each bin.
    between_bins = (np.bincount(bins, label_sums) ** 2 / bin_sizes).sum()
    within_bins = (label_sums**2 / counts).sum() - between_bins
    degrees_of_freedom = value_count - bin_count

    if row_count > _MIN_ROWS_PER_VALUE_FOR_NOISE * value_count:
        noise_variance = (row_count - between_bins - within_bins) / (row_count - value_count)
    else:
        noise_variance = 1 - between_bins / row_count

    identity_effect = max(within_bins - noise_variance * degrees_of_freedom, 0) / row_count
    identity_threshold = _SIGNIFICANCE_SIGMAS * noise_variance * (2 * degrees_of_freedom) ** 0.5
    has_identity_effect = identity_effect * row_count > identity_threshold

    # Noise and the effects of individual values also make the bins differ.
    chance_per_bin = noise_variance + identity_effect * np.bincount(bins, counts**2.0) / bin_sizes
    between_bins_by_chance = chance_per_bin.sum()
    relative_margin = _SIGNIFICANCE_SIGMAS * (2 / bin_count) ** 0.5
    has_magnitude_effect = between_bins > between_bins_by_chance * (1 + relative_margin)
    magnitude_effect = (between_bins - between_bins_by_chance) / row_count

    return _Effects(
        magnitude=magnitude_effect if has_magnitude_effect else 0,
        identity=identity_effect if has_identity_effect else 0,
    )


def _assign_bins(counts: np.ndarray, row_count: int) -> np.ndarray:
    """Group the sorted distinct values into at most `_BIN_COUNT` bins with similar row counts."""
    # A very common value counts as at most half a bin, so that the others still get several bins.
    weights = np.minimum(counts, row_count / _BIN_COUNT / 2)
    quantiles = (weights.cumsum() - weights) * _BIN_COUNT // weights.sum()
    _, bins = np.unique(quantiles, return_inverse=True)
    return bins


def _are_times(values: np.ndarray, hints: NameHints) -> bool:
    if not len(values):
        return False
    return _are_numeric_dates(values) or _are_unix_times(values, hints)


def _are_numeric_dates(values: np.ndarray) -> bool:
    """Return whether all values are dates such as 20240131."""
    years = values // 10_000
    months = values // 100 % 100
    days = values % 100
    is_date = (years >= _MIN_YEAR) & (years <= _MAX_YEAR)
    is_date &= (months >= 1) & (months <= 12)
    is_date &= (days >= 1) & (days <= 31)
    return bool(is_date.all())


def _are_unix_times(values: np.ndarray, hints: NameHints) -> bool:
    """Return whether the values are recent Unix times, in seconds or any thousandth of them."""
    if values.min() <= _MIN_UNIX_SECONDS:
        return False

    # The exponent is 0 for seconds, which have 10 digits, 1 for milliseconds, and so on.
    unit_exponent = np.log10(values[0] + 1) // 3 - 3
    seconds = values / 1000.0**unit_exponent
    is_recent = seconds.min() > _MIN_UNIX_SECONDS and seconds.max() < _MAX_UNIX_SECONDS
    return bool(is_recent and (hints.has_time_word or np.ptp(seconds) < _MAX_SPAN_SECONDS))
