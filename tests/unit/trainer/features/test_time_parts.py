"""The hour and the weekday of a time column."""

from datetime import datetime

import pyarrow as pa
import pytest

from shardvec.trainer.features.times import compute_time_part

MISSING_HOUR = 25
MISSING_WEEKDAY = 8
MONDAY = 0
SUNDAY = 6

# Each has Sunday, 2026-03-01 23:30 UTC, followed by a missing value.
COLUMNS = {
    "iso-utc": ["2026-03-01T23:30:00Z", ""],
    "iso-offset": ["2026-03-02 08:30:00+09:00", None],
    "seconds": [1_772_407_800, None],
    "milliseconds": [1_772_407_800_000, None],
    "microseconds-as-text": ["1772407800000000", "NULL"],
    "timestamp": [datetime(2026, 3, 1, 23, 30), None],
}


@pytest.mark.parametrize("representation", COLUMNS)
@pytest.mark.parametrize(
    ("timezone", "hour", "weekday"), [("UTC", 23, SUNDAY), ("Asia/Tokyo", 8, MONDAY)]
)
def test_time_parts_are_computed_in_the_timezone(representation, timezone, hour, weekday):
    column = pa.array(COLUMNS[representation])

    hours = compute_time_part(column, "hour", None, timezone)
    weekdays = compute_time_part(column, "weekday", None, timezone)

    assert hours.tolist() == [hour, MISSING_HOUR]
    assert weekdays.tolist() == [weekday, MISSING_WEEKDAY]
