"""The event time of the data, by which ids expire. The wall clock is never used."""

from collections.abc import Sequence

from ....sharding.errors import UserError
from ...config.base import DataConfig
from ...features.times import find_date_in_path
from ..parallel.chunk import ROW_COUNT, Chunk
from ..prepared import PreparationContext
from .splitting import sample_sorted_values
from .writer import EVENT_TIMES

# Less than 1, so that a few rows from a clock that is set ahead do not make every id expire.
_LATEST_TIME_QUANTILE = 0.99


def find_latest_time(
    context: PreparationContext, settings: DataConfig, chunks: Sequence[Chunk] = ()
) -> float | None:
    """Return the latest time in this and all previous increments, in seconds since 1970.

    For a resumed run, or without `data.expire_after`, this is the source's time, which may be None.

    Args:
        context: Gives the source run and the training files.
        settings: The run's data settings.
        chunks: Chunks that have `EVENT_TIMES`. If empty, the dates in the files' paths are used.
    """
    source_time = context.source.summary.time if context.source else None
    if context.is_resumed or not settings.expire_after:
        return source_time

    if chunks:
        sample = sample_sorted_values(context, chunks, EVENT_TIMES, ROW_COUNT)
        latest_time = float(sample[int(_LATEST_TIME_QUANTILE * len(sample))])
    else:
        latest_time = _find_latest_path_date(context, settings)
    return latest_time if source_time is None else max(source_time, latest_time)


def _find_latest_path_date(context: PreparationContext, settings: DataConfig) -> float:
    dates = []
    for path in context.files["train"]:
        date = find_date_in_path(path)
        if date is None:
            raise UserError(
                f"data.expire_after={settings.expire_after} needs the data's time, but the path "
                f"{path} has no date. Name a time column with data.time, put a date like "
                "2024-01-31 in the files' paths, or set data.expire_after_increments."
            )
        dates.append(date)
    return max(dates)
