"""Parsing a column's values as times."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from itertools import product
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...sharding.errors import UserError
from .values import (
    annotate_column_errors,
    are_integers,
    are_missing,
    is_text,
    parse_distinct_texts,
    parse_with_each_mark,
    read_numbers,
    require_valid,
)

TIME_PARTS = {"hour": 24, "weekday": 7}  # the number of ids of each

_DATE_FORMATS = [
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%d.%m.%Y",
    "%d %b %Y",
    "%d %B %Y",
    "%b %d, %Y",
    "%B %d, %Y",
    "%d-%b-%Y",
    "%d-%b-%y",
    "%d/%m/%Y",
    "%m/%d/%Y",
    "%d-%m-%Y",
    "%m-%d-%Y",
    "%d/%m/%y",
    "%m/%d/%y",
]
_TIME_OF_DAY_FORMATS = ["", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p"]
_MAX_SAMPLED_TEXTS = 500

# Numbers in this range are dates of the form YYYYMMDD.
_MIN_COMPACT_DATE = 19_000_101
_MAX_COMPACT_DATE = 21_999_999
_MIN_EPOCH_EXPONENT = 8  # a Unix time has at least 10**8 seconds, which is in 1973
_SECONDS_PER_DAY = 86_400

_DATE_IN_PATH = (
    r"(?<![\da-f])((?:19|20)\d\d)(?:[-_/.]|/month=)?(\d\d)(?:[-_/.]|/day=)?(\d\d)(?![\da-f])"
)


def infer_time_format(column: pa.Array, setting: str = "data.time_format") -> str | None:
    """Infer the strptime format of a column from a sample of its distinct values.

    Returns:
        The format, or None for numbers, ISO 8601 dates and temporal types, which need none.

    Raises:
        UserError: If two formats fit and give different times. It names `setting`.
    """
    if not is_text(column):
        return None
    distinct_texts = column.filter(~are_missing(column)).unique().to_pylist()
    stride = len(distinct_texts) // _MAX_SAMPLED_TEXTS + 1
    texts = [text.strip() for text in distinct_texts[::stride]]
    if not texts:
        return None

    formats_by_result = {}
    for date_format, time_of_day_format in product(_DATE_FORMATS, _TIME_OF_DAY_FORMATS):
        candidate = date_format + time_of_day_format
        with suppress(ValueError):
            times = tuple(datetime.strptime(text, candidate) for text in texts)
            formats_by_result[times] = candidate

    formats = list(formats_by_result.values())
    if len(formats) > 1:
        choices = " or ".join(map(repr, formats))
        raise UserError(
            f"Dates such as {texts[0]!r} can be read in two ways. Set {setting} to {choices}."
        )
    return formats[0] if formats else None


def read_times(
    column: pa.Array, strptime_format: str | None, setting: str = "data.time_format"
) -> np.ndarray:
    """Return float64 values that sort as the times do.

    Dates become seconds since 1970, in UTC unless they have a zone. Numbers are left as they are.

    Args:
        column: Numbers, texts or a temporal type, with no missing values.
        strptime_format: The format of texts, or None for numbers and ISO 8601.
        setting: The setting that an error message names.
    """

    def parse_time(text: str) -> float:
        text = text.strip()
        if not strptime_format:
            numbers = parse_with_each_mark(text)
            if numbers:
                return next(iter(numbers.values()))
        try:
            if strptime_format:
                parsed = datetime.strptime(text, strptime_format)
            else:
                parsed = datetime.fromisoformat(text)
        except ValueError:
            raise ValueError(f"is not a time; set {setting}") from None
        return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()

    if pa.types.is_temporal(column.type):
        microseconds = column.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
        values = read_numbers(microseconds, ".") / 1e6
    elif not is_text(column) or (not strptime_format and are_integers(column)):
        values = read_numbers(column, ".")
    else:
        values = parse_distinct_texts(column, parse_time)

    require_valid(~np.isnan(values), column, "is not a time")
    return values


def read_seconds(column: pa.Array, strptime_format: str | None) -> np.ndarray:
    """Return seconds since 1970.

    A number is a date such as 20240131, or else a Unix time whose unit, from seconds to
    nanoseconds, is inferred from its magnitude.
    """
    values = read_times(column, strptime_format)
    if strptime_format or pa.types.is_temporal(column.type):
        return values

    is_date = (values >= _MIN_COMPACT_DATE) & (values < _MAX_COMPACT_DATE + 1)
    is_unix_time = values >= 10.0**_MIN_EPOCH_EXPONENT
    require_valid(is_date | is_unix_time, column, "is neither a date nor a time since 1970")

    unit_exponents = ((np.log10(values) - _MIN_EPOCH_EXPONENT) // 3).clip(min=0)
    seconds = values / 1000.0**unit_exponents
    seconds[is_date] = _convert_compact_dates(values[is_date].astype(int))
    return seconds


def compute_time_part(
    column: pa.Array, part: str, strptime_format: str | None, timezone: str
) -> np.ndarray:
    """Return each time's hour or weekday, as an id in a table of `TIME_PARTS[part]` ids.

    Monday is 0. A missing time gets the table's id for missing values.
    """
    is_present = ~are_missing(column)
    with annotate_column_errors("", is_present.astype(int)):
        times = column.filter(is_present)
        seconds = read_seconds(times, strptime_format if is_text(times) else None)
    timestamps = pa.array(seconds.astype(np.int64), pa.timestamp("s", timezone))

    ids = np.full(len(column), TIME_PARTS[part] + 1, np.uint32)
    ids[is_present] = pc.hour(timestamps) if part == "hour" else pc.day_of_week(timestamps)
    return ids


def find_date_in_path(path: Path) -> float | None:
    """Return the last date in a path, such as date=2024-01-31, in seconds since 1970."""
    for year, month, day in reversed(re.findall(_DATE_IN_PATH, str(path))):
        with suppress(ValueError):
            return datetime.fromisoformat(f"{year}-{month}-{day}").replace(tzinfo=UTC).timestamp()
    return None


def _convert_compact_dates(dates: np.ndarray) -> np.ndarray:
    """Convert integers of the form YYYYMMDD to seconds since 1970."""
    years = dates // 10_000
    months = dates // 100 % 100
    days = dates % 100
    month_starts = ((years - 1970) * 12 + months - 1).astype("M8[M]")
    return month_starts.astype("M8[s]").astype(int) + (days - 1) * _SECONDS_PER_DAY
