"""The statistics of each id over all increments, and the limits by which ids lose their keys."""

from typing import NamedTuple, Self

import numpy as np

from ....sharding.checkpoint.tensor_file import map_tensors
from ...arrays import Arrays
from ...config.base import DataConfig, parse_duration_seconds
from ...features.key_files import get_id_statistics_path, read_counts
from ..prepared import PreparationContext, SourceVocabulary

# The tensors of a statistics file. Each has one element per id.
STATISTIC_DTYPES: dict[str, np.dtype] = {
    "totals": np.dtype(np.float32),  # the number of occurrences in all training data
    "usage": np.dtype(np.float32),  # the same, with exponential decay over increments
    "since": np.dtype(np.int32),  # the increment that admitted the id's key, or `VACANT`
    "seen": np.dtype(np.int32),  # the last increment in which it occurred
    "time": np.dtype(np.float64),  # its last event time in seconds; only if the data has times
}
VACANT = np.iinfo(np.int32).max  # the value of "since" for an id that has no key

_USAGE_HALF_LIFE = 7  # increments
_USAGE_DECAY = 0.5 ** (1 / _USAGE_HALF_LIFE)


class EvictionPolicy(NamedTuple):
    """When keys are removed from a vocabulary. None disables a limit.

    Attributes:
        max_idle_seconds: A key expires once it has not occurred for this much event time.
        max_idle_increments: A key expires once it has not occurred for this many increments.
        max_ids: Only this many keys are retained: those with the highest usage.
        retains_current_keys: Whether the keys of the current data are retained beyond `max_ids`.
    """

    max_idle_seconds: float | None = None
    max_idle_increments: int | None = None
    max_ids: int | None = None
    retains_current_keys: bool = False

    @classmethod
    def from_settings(cls, settings: DataConfig) -> Self:
        max_idle_seconds = (
            parse_duration_seconds(settings.expire_after) if settings.expire_after else None
        )
        return cls(max_idle_seconds, settings.expire_after_increments, settings.max_ids)

    @property
    def has_limits(self) -> bool:
        return bool(self.max_idle_seconds or self.max_idle_increments or self.max_ids)

    def find_expired(
        self, statistics: Arrays, increment: int, latest_time: float | None
    ) -> np.ndarray:
        """Return a mask of the ids that exceed an idle limit in `increment`, at `latest_time`."""
        idle_increments = increment - statistics["seen"]
        if self.max_idle_increments:
            is_expired = idle_increments >= self.max_idle_increments
        else:
            is_expired = np.zeros(len(idle_increments), bool)

        if self.max_idle_seconds and latest_time is not None:
            is_too_old = latest_time - statistics["time"] >= self.max_idle_seconds
            is_expired |= (idle_increments > 0) & is_too_old
        return is_expired


def read_source_statistics(
    context: PreparationContext, source: SourceVocabulary, id_range: range
) -> dict[str, np.ndarray]:
    """Return a writable copy of the source run's statistics for `id_range`."""
    assert context.source
    id_slice = slice(id_range.start, id_range.stop)
    path = get_id_statistics_path(source.key_file)
    if path.exists():
        statistics = {name: values[id_slice].copy() for name, values in map_tensors(path).items()}
    else:
        # A vocabulary that has never been updated has only its counts.
        counts = read_counts(source.key_file)[id_slice]
        statistics = create_statistics(counts, context.source.summary.increment)

    if source.may_have_duplicates:
        # Of several ids with the same key, all but the first become vacant.
        ids = np.arange(id_range.start, id_range.stop)
        keys = source.vocabulary.lookup_keys(ids).fill_null("")
        statistics["since"][source.vocabulary.lookup_ids(keys) != ids] = VACANT
    return statistics


def create_statistics(counts: np.ndarray, increment: int) -> dict[str, np.ndarray]:
    """Return the statistics of keys that `increment` admits with these occurrence `counts`."""
    initial_values = {"totals": counts, "usage": counts, "since": increment, "seen": increment}
    return {
        name: np.full(len(counts), value, STATISTIC_DTYPES[name])
        for name, value in initial_values.items()
    }


def update_statistics(
    statistics: dict[str, np.ndarray], counts: np.ndarray, increment: int
) -> None:
    """Advance `statistics` in place to `increment`, in which the ids occur `counts` times."""
    statistics["totals"] += counts
    statistics["usage"] = (statistics["usage"] * _USAGE_DECAY + counts).astype(np.float32)
    statistics["seen"][counts > 0] = increment
