"""Merging of the files that are sorted by key hash: a vocabulary's index and its pending keys.

Both consist of arrays of equal length, sorted by the int64 array "hashes".
An index also has "ids". Pending keys are keys that are still too rare for the vocabulary; their
file also has "counts", and in "seen" the last increment in which each key occurred.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...arrays import Arrays, find_sorted_indices, get_block_ranges
from ..parallel.parallel_array_writer import collect_segments, create_tensor_allocator
from ..prepared import PreparationContext
from .priority_selection import find_priority_threshold, pack_priorities

# The larger of these two limits bounds a table's pending keys. The least recently seen are dropped.
MIN_PENDING_KEY_LIMIT = 1 << 22
_PENDING_KEYS_PER_ID = 4

_MIN_HASH = -(2**63)
_HASH_COUNT = 2**64


class IndexSource(NamedTuple):
    """An index, and a function that maps its ids to new ids, or to -1 to drop their entries."""

    arrays: Arrays
    remap_ids: Callable[[np.ndarray], np.ndarray]


def write_merged_index(
    context: PreparationContext, path: Path, sources: Sequence[IndexSource]
) -> None:
    """Merge two indexes into the file `path`. This is a collective call."""

    def compute_segment(hash_range: range) -> Arrays:
        remapped_indexes = []
        for source in sources:
            index = _slice_by_hash(source.arrays, hash_range)
            index["ids"] = source.remap_ids(index["ids"])
            remapped_indexes.append(_select_entries(index, index["ids"] >= 0))
        return _merge_sorted(*remapped_indexes)

    entry_count = sum(len(source.arrays["ids"]) for source in sources)
    collect_segments(
        context, _split_hash_space(entry_count), compute_segment, create_tensor_allocator(path)
    )


def write_pending_keys(
    context: PreparationContext,
    path: Path,
    source_pending: Arrays,
    rare_keys: Arrays,
    admitted_index: Arrays,
    id_count: int,
) -> None:
    """Write a table's pending keys, if it has any. This is a collective call.

    Args:
        context: Distributes the work over the ranks.
        path: The output file.
        source_pending: The source run's pending keys, or an empty mapping.
        rare_keys: The "hashes" and cumulative "counts" of this increment's keys that are too rare.
        admitted_index: The index of the keys that are no longer pending. It may be an empty mapping
            if `source_pending` is.
        id_count: The number of keys in the vocabulary, which scales the limit on pending keys.
    """

    def merge_range(hash_range: range) -> Arrays:
        current = _slice_by_hash(rare_keys, hash_range)
        current["seen"] = np.full(len(current["hashes"]), context.increment, np.int32)
        if not source_pending:
            return current

        previous = _slice_by_hash(source_pending, hash_range)
        admitted_hashes = _slice_by_hash(admitted_index, hash_range)["hashes"]
        superseded = find_sorted_indices(
            previous["hashes"], np.append(current["hashes"], admitted_hashes)
        )
        is_retained = np.ones(len(previous["hashes"]), bool)
        is_retained[superseded[superseded >= 0]] = False
        return _merge_sorted(_select_entries(previous, is_retained), current)

    def count_range(hash_range: range) -> int:
        return len(merge_range(hash_range)["hashes"])

    def prioritize_range(hash_range: range) -> np.ndarray:
        return _compute_priorities(merge_range(hash_range))

    max_entry_count = len(source_pending.get("hashes", ())) + len(rare_keys["hashes"])
    if not max_entry_count:
        return

    hash_ranges = _split_hash_space(max_entry_count)
    limit = max(MIN_PENDING_KEY_LIMIT, _PENDING_KEYS_PER_ID * id_count)
    threshold = 0
    # The exact count takes a pass over the files, so the upper bound is tested first.
    if max_entry_count > limit and sum(context.map_tasks(count_range, hash_ranges)) > limit:
        threshold = find_priority_threshold(context, hash_ranges, prioritize_range, limit)

    def compute_segment(hash_range: range) -> Arrays:
        pending = merge_range(hash_range)
        if not threshold:
            return pending
        return _select_entries(pending, _compute_priorities(pending) >= threshold)

    collect_segments(context, hash_ranges, compute_segment, create_tensor_allocator(path))


def _compute_priorities(pending: Arrays) -> np.ndarray:
    return pack_priorities(pending["seen"], pending["hashes"])


def _split_hash_space(entry_count: int) -> list[range]:
    """Divide the int64 values into ranges that each hold about one block of the entries."""
    range_count = len(get_block_ranges(entry_count)) or 1
    bounds = (_MIN_HASH + index * _HASH_COUNT // range_count for index in range(range_count + 1))
    return [range(start, stop) for start, stop in pairwise(bounds)]


def _slice_by_hash(arrays: Arrays, hash_range: range) -> dict[str, np.ndarray]:
    start = arrays["hashes"].searchsorted(hash_range.start)
    # The search is for the last hash, because the last range's `stop` overflows int64.
    stop = arrays["hashes"].searchsorted(hash_range.stop - 1, "right")
    return _select_entries(arrays, slice(start, stop))


def _select_entries(arrays: Arrays, selection: np.ndarray | slice) -> dict[str, np.ndarray]:
    return {name: values[selection] for name, values in arrays.items()}


def _merge_sorted(first: Arrays, second: Arrays) -> Arrays:
    positions = first["hashes"].searchsorted(second["hashes"])
    return {name: np.insert(values, positions, second[name]) for name, values in first.items()}
