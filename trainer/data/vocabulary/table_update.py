"""The update of one table's vocabulary, in which a key retains its id until it is evicted.

1. The keys of each chunk are looked up in the source vocabulary.
2. The caller merges the remaining keys into a temporary vocabulary of new keys. These get
   *provisional* ids, which follow the source's ids.
3. The statistics of all provisional ids are computed, and the eviction policy is applied to them.
4. The admitted keys move to vacant ids or to the end, and the files are written by final id.

In steps 3 and 4, each task processes one range of ids.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ....sharding.checkpoint.tensor_file import map_tensors
from ....sharding.errors import UserError
from ...arrays import Arrays, get_block_ranges, map_arrays
from ...features.id_maps import Vocabulary, get_index_path
from ...features.key_files import get_id_statistics_path, get_pending_counts_path, read_counts
from ...ids import MAX_KEYS
from ..parallel.arrow_files import read_columns, write_columns
from ..parallel.chunk import Chunk
from ..parallel.parallel_array_writer import (
    Extent,
    collect_segments,
    create_array_allocator,
    create_tensor_allocator,
    write_segments,
)
from ..parallel.shuffle import Records, Shuffle
from ..prepared import PreparationContext, SourceVocabulary, VocabularyChanges
from .hash_files import IndexSource, write_merged_index
from .id_assignment import NO_ID, IdAssignment
from .id_statistics import (
    STATISTIC_DTYPES,
    VACANT,
    EvictionPolicy,
    create_statistics,
    read_source_statistics,
    update_statistics,
)
from .merging import encode_key_segment, needs_stored_index
from .priority_selection import find_priority_threshold, pack_priorities


class VocabularyRules(NamedTuple):
    """Which keys a table's vocabulary is to contain.

    Attributes:
        file_name: The name of the key file to write.
        min_count: The count, over all increments, that a new key needs in order to be admitted.
        source: The vocabulary whose keys retain their ids, if any.
        eviction: The limits by which keys are removed.
    """

    file_name: str
    min_count: int
    source: SourceVocabulary | None
    eviction: EvictionPolicy


class KeyUsage(NamedTuple):
    """For each key that a chunk has for one table, its use in the chunk's rows.

    Attributes:
        counts: The int64 number of occurrences in training rows.
        last_times: The latest event time in seconds, or None if the rows have no times.
    """

    counts: np.ndarray
    last_times: np.ndarray | None


class TableUpdate:
    """Updates one vocabulary. Call `look_up_keys` on each chunk, then `finish_update` once.

    Attributes:
        new_key_file: The path at which the caller must write the vocabulary of new keys, with its
            index, before `finish_update`.
    """

    # These are set by `finish_update`.
    _new_vocabulary: Vocabulary
    _statistics: Arrays  # by provisional id; "counts" has the occurrences in this increment
    _assignment: IdAssignment

    def __init__(
        self,
        context: PreparationContext,
        table: str,
        rules: VocabularyRules,
        chunks: Sequence[Chunk],
        latest_time: float | None,
    ) -> None:
        self._context = context
        self._table = table
        self._chunks = [chunk for chunk in chunks if table in chunk.key_counts]
        self._latest_time = latest_time
        # A resumed run's vocabulary must not change.
        self._eviction = EvictionPolicy() if context.is_resumed else rules.eviction

        self._source = rules.source
        if rules.source:
            self._source_vocabulary = rules.source.vocabulary
        else:
            self._source_vocabulary = Vocabulary(pa.array([], pa.string()))
        self._source_size = self._source_vocabulary.size

        self._key_file = context.directory / rules.file_name
        self._statistics_directory = context.scratch_directory / self._key_file.stem
        self.new_key_file = context.scratch_directory / f"new-{rules.file_name}"

        self._statistic_dtypes = dict(STATISTIC_DTYPES)
        if latest_time is None:
            del self._statistic_dtypes["time"]

    @property
    def size(self) -> int:
        """The number of ids in the updated vocabulary, including vacant ids."""
        return self._assignment.size

    def look_up_keys(self, chunk: Chunk, usage: KeyUsage) -> np.ndarray:
        """Record the source ids of the chunk's keys, and return a mask of those that have none."""
        keys = chunk.read_keys(self._table)
        ids = self._source_vocabulary.lookup_ids(keys.fill_null(""))
        last_times = usage.last_times
        if last_times is None:
            last_times = np.full(len(ids), self._latest_time or 0.0)

        columns = {"id": ids, "count": usage.counts, "time": last_times, "is_key": keys.is_valid()}
        write_columns(self._get_lookup_path(chunk), columns)
        return ids == self._source_size

    def finish_update(self, read_new_ids: Callable[[Chunk], np.ndarray]) -> VocabularyChanges:
        """Assign the final ids, and write the vocabulary's files. This is a collective call.

        Args:
            read_new_ids: Returns the ids in `new_key_file` of the keys that `look_up_keys` did not
                find for a chunk.
        """
        self._new_vocabulary = Vocabulary(self.new_key_file)
        id_ranges = self._split_provisional_ids()
        unknown_fraction = self._compute_statistics(id_ranges, read_new_ids)

        range_counts = self._context.map_tasks(self._count_keys, id_ranges)
        source_key_count, candidate_count = np.sum(range_counts, axis=0).tolist()
        self._assignment = self._assign_ids(id_ranges, candidate_count)
        if self.size > MAX_KEYS:
            raise UserError(
                f"The table {self._table!r} has {self.size:,} keys, which exceeds the limit of "
                f"{MAX_KEYS:,}. Set data.max_ids."
            )
        self._write_files()

        retained_count = self._source_size - len(self._assignment.vacant_ids)
        admitted_count = len(self._assignment.admitted_ids)
        return VocabularyChanges(
            ids=retained_count + admitted_count,
            admitted=admitted_count,
            expired=source_key_count - retained_count,
            unknown=unknown_fraction,
        )

    def read_final_ids(self, chunk: Chunk, new_ids: np.ndarray) -> np.ndarray:
        """Return the uint32 id of each of the chunk's keys, given its result of `read_new_ids`."""
        provisional_ids = self._read_provisional_ids(chunk, new_ids)
        ids = self._assignment.get_final_ids(provisional_ids)
        ids[ids == NO_ID] = self.size

        provisional_unknown_id = self._source_size + self._new_vocabulary.size
        is_missing = provisional_ids > provisional_unknown_id
        ids[is_missing] = self.size + 1
        return ids.astype(np.uint32)

    def _read_provisional_ids(self, chunk: Chunk, new_ids: np.ndarray) -> np.ndarray:
        ids = read_columns(self._get_lookup_path(chunk))["id"].to_numpy().copy()
        ids[ids == self._source_size] += new_ids
        return ids

    def _split_provisional_ids(self) -> list[range]:
        """Return at least one range. Each has either only source ids or only new ids."""
        new_ranges = [
            range(self._source_size + block.start, self._source_size + block.stop)
            for block in get_block_ranges(self._new_vocabulary.size)
        ]
        id_ranges = get_block_ranges(self._source_size) + new_ranges
        return id_ranges or [range(0)]

    def _compute_statistics(
        self, id_ranges: list[range], read_new_ids: Callable[[Chunk], np.ndarray]
    ) -> float:
        """Set `_statistics`, and return the fraction of id values that the source does not know."""
        range_starts = np.array([id_range.start for id_range in id_ranges])
        local_totals = [(0, 0)]  # the numbers of unknown values and of all values, per chunk

        def route_usage(chunk: Chunk) -> tuple[Records, np.ndarray]:
            lookups = read_columns(self._get_lookup_path(chunk))
            ids = self._read_provisional_ids(chunk, read_new_ids(chunk))
            counts = np.where(np.asarray(lookups["is_key"]), lookups["count"].to_numpy(), 0)
            local_totals.append((counts[ids >= self._source_size].sum(), counts.sum()))

            is_routed = (ids < id_ranges[-1].stop) & (counts > 0)
            records = {
                "id": ids[is_routed],
                "count": counts[is_routed],
                "time": lookups["time"].to_numpy()[is_routed],
            }
            return records, range_starts.searchsorted(records["id"], "right") - 1

        shuffle = Shuffle(self._context, self._chunks, len(id_ranges), route_usage)

        def compute_segment(index: int) -> Arrays:
            return self._compute_range_statistics(id_ranges[index], shuffle.read_bucket(index))

        extents = _create_extents(
            self._statistic_dtypes | {"counts": np.dtype(np.int64)}, id_ranges
        )
        allocate = create_array_allocator(self._statistics_directory)
        write_segments(self._context, extents, compute_segment, allocate)
        self._statistics = map_arrays(self._statistics_directory)

        unknown_count, value_count = self._context.communicator.all_reduce_sum(
            np.sum(local_totals, axis=0)
        )
        return float(unknown_count / max(value_count, 1))

    def _compute_range_statistics(self, id_range: range, records: Mapping[str, pa.Array]) -> Arrays:
        increment = self._context.increment
        indices = records["id"].to_numpy() - id_range.start
        counts = np.bincount(indices, records["count"].to_numpy(), len(id_range)).astype(np.int64)

        if self._source and id_range.start < self._source_size:
            statistics = read_source_statistics(self._context, self._source, id_range)
            update_statistics(statistics, counts, increment)
        else:
            # The key file's counts include those from the increments in which a key was pending.
            start = id_range.start - self._source_size
            total_counts = read_counts(self.new_key_file)[start : start + len(id_range)]
            statistics = create_statistics(total_counts, increment)

        if self._latest_time is not None:
            if "time" not in statistics:
                # An id that has no time, and does not occur in this increment, counts as seen now.
                statistics["time"] = np.where(counts > 0, -np.inf, self._latest_time)
            event_times = records["time"].to_numpy().clip(max=self._latest_time)
            np.maximum.at(statistics["time"], indices, event_times)
        return {name: statistics[name] for name in self._statistic_dtypes} | {"counts": counts}

    def _slice_statistics(self, id_range: range) -> Arrays:
        id_slice = slice(id_range.start, id_range.stop)
        return {name: values[id_slice] for name, values in self._statistics.items()}

    def _compute_priorities(self, id_range: range) -> np.ndarray:
        """Return each id's priority for retention. It is 0 for vacant and expired ids."""
        statistics = self._slice_statistics(id_range)
        is_excluded = statistics["since"] == VACANT
        is_excluded |= self._eviction.find_expired(
            statistics, self._context.increment, self._latest_time
        )
        if not self._eviction.max_ids:
            return (~is_excluded).view(np.uint8)

        # The bitwise complement makes the lower of two ids win a tie.
        priorities = pack_priorities(statistics["usage"], ~np.arange(id_range.start, id_range.stop))
        priorities[is_excluded] = 0
        return priorities

    def _count_keys(self, id_range: range) -> tuple[int, int]:
        """Return the numbers of ids that had a key in the source, and that may retain a key."""
        admission_increments = self._slice_statistics(id_range)["since"]
        source_key_count = np.count_nonzero(admission_increments < self._context.increment)
        candidate_count = np.count_nonzero(self._compute_priorities(id_range))
        return int(source_key_count), int(candidate_count)

    def _assign_ids(self, id_ranges: list[range], candidate_count: int) -> IdAssignment:
        """Apply the eviction policy to the `candidate_count` ids that have a nonzero priority."""
        max_ids = self._eviction.max_ids
        threshold = 1
        if max_ids and candidate_count > max_ids:
            threshold = find_priority_threshold(
                self._context, id_ranges, self._compute_priorities, max_ids
            )

        def compute_segment(id_range: range) -> Arrays:
            is_retained = self._compute_priorities(id_range) >= threshold
            if self._eviction.retains_current_keys:
                is_retained |= self._slice_statistics(id_range)["counts"] > 0

            ids = np.arange(id_range.start, id_range.stop)
            no_ids = np.empty(0, ids.dtype)
            if id_range.start >= self._source_size:
                return {"vacant": no_ids, "admitted": ids[is_retained]}
            return {"vacant": ids[~is_retained], "admitted": no_ids}

        path = self._statistics_directory.with_suffix(".assignment")
        collect_segments(self._context, id_ranges, compute_segment, create_tensor_allocator(path))
        tensors = map_tensors(path)
        return IdAssignment(self._source_size, tensors["vacant"], tensors["admitted"])

    def _write_files(self) -> None:
        final_ranges = get_block_ranges(self.size) or [range(0)]
        collect_segments(
            self._context,
            final_ranges,
            self._compute_key_segment,
            create_tensor_allocator(self._key_file),
            offset_arrays=["offsets"],
        )
        if needs_stored_index(self.size):
            self._write_index()

        if self._context.is_resumed:
            self._copy_source_statistics()
        else:
            self._write_statistics(final_ranges)

    def _compute_key_segment(self, final_range: range) -> Arrays:
        provisional_ids = self._assignment.get_provisional_ids(final_range)
        is_vacant = provisional_ids == NO_ID
        is_new = provisional_ids >= self._source_size

        # An id past the end of the source vocabulary yields no key.
        source_keys = self._source_vocabulary.lookup_keys(
            np.where(is_vacant, self._source_size, provisional_ids)
        )
        new_keys = self._new_vocabulary.lookup_keys(provisional_ids[is_new] - self._source_size)
        keys = pc.replace_with_mask(source_keys, is_new, new_keys)

        counts = self._statistics["counts"][provisional_ids]
        counts[is_vacant] = 0
        return encode_key_segment(keys, counts, is_first=final_range.start == 0)

    def _write_index(self) -> None:
        def remap_new_ids(new_ids: np.ndarray) -> np.ndarray:
            return self._assignment.get_final_ids(new_ids + self._source_size)

        sources = [
            IndexSource(self._source_vocabulary.get_index(), self._assignment.get_final_ids),
            IndexSource(self._new_vocabulary.get_index(), remap_new_ids),
        ]
        write_merged_index(self._context, get_index_path(self._key_file), sources)

    def _write_statistics(self, final_ranges: list[range]) -> None:
        def compute_segment(index: int) -> Arrays:
            provisional_ids = self._assignment.get_provisional_ids(final_ranges[index])
            is_vacant = provisional_ids == NO_ID
            segment = {}
            for name in self._statistic_dtypes:
                segment[name] = self._statistics[name][provisional_ids]
                segment[name][is_vacant] = VACANT if name == "since" else 0
            return segment

        extents = _create_extents(self._statistic_dtypes, final_ranges)
        allocate = create_tensor_allocator(get_id_statistics_path(self._key_file))
        write_segments(self._context, extents, compute_segment, allocate)

    def _copy_source_statistics(self) -> None:
        """Copy a resumed run's id statistics and pending keys, which already include this data."""
        source_state = self._context.source
        assert source_state
        for path in (
            get_id_statistics_path(self._key_file),
            get_pending_counts_path(self._key_file),
        ):
            if path.name in source_state.summary.indexes:
                self._context.copy_source_file(path.name)

    def _get_lookup_path(self, chunk: Chunk) -> Path:
        return self._context.scratch_directory / f"{self._key_file.stem}-{chunk.path.name}"


def _create_extents(
    dtypes: Mapping[str, np.dtype], id_ranges: Sequence[range]
) -> list[dict[str, Extent]]:
    """Return the extents of arrays that have one element per id, with one segment per range."""
    return [
        {name: Extent(dtype, len(id_range)) for name, dtype in dtypes.items()}
        for id_range in id_ranges
    ]
