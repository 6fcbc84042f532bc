"""Counting of each id's occurrences in the training split, and logging of each table's usage."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ...arrays import BLOCK_VALUES, Arrays, get_block_ranges, iterate_array_blocks, map_arrays
from ...features.schema import Schema
from ..parallel.parallel_array_writer import Extent, create_array_allocator, write_segments
from ..parallel.shuffle import Records, Shuffle
from ..prepared import PreparationContext

log = logging.getLogger(__name__)

_COUNT_DTYPE = np.dtype(np.float32)


class _IdBlock(NamedTuple):
    """A block of one feature's ids. They are loaded lazily, by the rank that processes them."""

    table: str
    load_ids: Callable[[], np.ndarray]


class _TableUsage(NamedTuple):
    value_count: float  # all id values
    used_id_count: float  # the distinct ids among them, except those for unknown and missing
    unknown_count: float
    missing_count: float


def count_ids(context: PreparationContext, schema: Schema, tables: Sequence[str]) -> None:
    """Add an array of float32 counts per id to the training split, for each of `tables`.

    Regularization uses the counts. This is a collective call, in which each task sums the counts
    of one range of a table's ids.
    """
    directory = context.directory / "train"
    arrays = map_arrays(directory)

    buckets: list[tuple[str, range]] = []
    first_buckets: dict[str, int] = {}
    for name in tables:
        first_buckets[name] = len(buckets)
        buckets += [
            (name, id_range) for id_range in get_block_ranges(schema.tables[name].row_count)
        ]

    def route_counts(block: _IdBlock) -> tuple[Records, np.ndarray]:
        ids, counts = np.unique(block.load_ids(), return_counts=True)
        records = {
            "offset": (ids % BLOCK_VALUES).astype(np.uint32),
            "count": counts.astype(_COUNT_DTYPE),
        }
        return records, first_buckets[block.table] + ids.astype(np.int64) // BLOCK_VALUES

    blocks = [block for name in tables for block in _iterate_id_blocks(schema, name, arrays)]
    shuffle = Shuffle(context, blocks, len(buckets), route_counts)
    # One row per bucket, so that concurrent tasks do not write to the same element.
    local_usage = {name: np.zeros((len(buckets), len(_TableUsage._fields))) for name in tables}

    def compute_segment(bucket: int) -> Arrays:
        name, id_range = buckets[bucket]
        table = schema.tables[name]
        records = shuffle.read_bucket(bucket)
        counts = np.zeros(len(id_range), _COUNT_DTYPE)
        np.add.at(counts, records["offset"].to_numpy(), records["count"].to_numpy())
        local_usage[name][bucket] = _measure_usage(counts, id_range, table.size)
        return {table.array: counts}

    extents = [
        {schema.tables[name].array: Extent(_COUNT_DTYPE, len(id_range))}
        for name, id_range in buckets
    ]
    write_segments(context, extents, compute_segment, create_array_allocator(directory))

    for name in tables:
        usage = _TableUsage._make(
            context.communicator.all_reduce_sum(local_usage[name].sum(axis=0))
        )
        _log_usage(context, schema, name, usage)


def _iterate_id_blocks(schema: Schema, table: str, arrays: Arrays) -> Iterator[_IdBlock]:
    """Yield the blocks of all features that use `table`."""
    for feature in schema.ids:
        if feature.table == table:
            ids = feature.get_arrays(arrays).ids
            # An empty array yields one empty block, because a shuffle needs at least one sender.
            for block in list(iterate_array_blocks(ids)) or [ids]:
                yield _IdBlock(table, partial(np.asarray, block))

    for number in schema.numbers:
        if number.is_bucketed and number.column == table:
            for block in iterate_array_blocks(arrays[number.array]):
                yield _IdBlock(table, partial(number.compute_bucket_ids, block))


def _measure_usage(counts: np.ndarray, id_range: range, table_size: int) -> _TableUsage:
    """Summarize the `counts` of the ids in `id_range`."""

    def get_count(id_value: int) -> float:
        return counts[id_value - id_range.start] if id_value in id_range else 0

    regular_id_count = max(table_size - id_range.start, 0)
    return _TableUsage(
        value_count=counts.sum(dtype=float),
        used_id_count=int(np.count_nonzero(counts[:regular_id_count])),
        unknown_count=get_count(table_size),
        missing_count=get_count(table_size + 1),
    )


def _log_usage(context: PreparationContext, schema: Schema, name: str, usage: _TableUsage) -> None:
    table = schema.tables[name]
    value_count = max(usage.value_count, 1)

    if table.mapping == "vocabulary":
        details = [f"{table.size:,} ids", f"{usage.unknown_count / value_count:.1%} rare"]
        if context.communicator.run_on_rank_zero((context.directory / "valid").exists):
            unknown_fraction = _measure_validation_unknown_fraction(context, schema, name)
            details.append(f"{unknown_fraction:.1%} unknown in validation")
    else:
        details = [f"{table.size:,} rows"]
        if table.mapping == "hash":
            details.append(_describe_collisions(table.size, usage.used_id_count))

    if usage.missing_count:
        details.append(f"{usage.missing_count / value_count:.1%} missing")
    log.info("  %s (%s): %s", name, table.mapping, ", ".join(details))


def _measure_validation_unknown_fraction(
    context: PreparationContext, schema: Schema, name: str
) -> float:
    unknown_id = schema.tables[name].size

    def count_block(block: _IdBlock) -> tuple[int, int]:
        ids = block.load_ids()
        return int((ids == unknown_id).sum()), len(ids)

    blocks = list(_iterate_id_blocks(schema, name, map_arrays(context.directory / "valid")))
    block_counts = context.map_tasks(count_block, blocks)
    unknown_count = sum(count for count, _ in block_counts)
    value_count = sum(length for _, length in block_counts)
    return unknown_count / max(value_count, 1)


def _describe_collisions(row_count: int, used_row_count: float) -> str:
    # Linear counting: the number of distinct keys that is expected to fill this many rows. It is
    # infinite for a full table, which is therefore treated as having half a row free.
    load_factor = min(used_row_count, row_count - 0.5) / row_count
    key_count = -row_count * math.log1p(-load_factor)
    collision_count = max(key_count - used_row_count, 0)
    qualifier = "over" if used_row_count == row_count else "about"
    return f"{used_row_count:,.0f} used, {qualifier} {collision_count:,.0f} collisions"
