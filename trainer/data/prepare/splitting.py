"""The split of the training files into training and validation rows (`data.split`).

Parts are staged in parallel, before the global index of any row is known. Staging therefore records
each row's *position*, and the rows are assigned to splits afterward.
"""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from ...config.tabular import Split
from ...features.times import infer_time_format, read_times
from ...features.values import annotate_column_errors
from ...kernels.cpu.hashing import hash_numbers
from ..parallel.chunk import Chunk
from ..prepared import PreparationContext
from ..readers.rows import RowBatch
from .writer import SplitAssigner, SplitMasks

# A temporary array: each row's time if the split is by time, and otherwise its index in its part.
SPLIT_POSITIONS = "split-positions"
# A temporary array: the times of all input rows, including those that fail to encode.
INPUT_TIMES = "input-times"
# The counter of all input rows, including those that fail to encode.
INPUT_ROW_COUNT = "input-rows"

_MAX_SAMPLE_SIZE = 1 << 22
_HASH_RANGE = 2.0**64

# Returns one number for each row of a batch.
RowReader = Callable[[RowBatch], np.ndarray]


def create_time_reader(
    column: str, pattern: str | None, parse_times: Callable[..., np.ndarray], setting: str
) -> RowReader:
    """Return a function that reads a column of times as float64.

    Args:
        column: The column's name.
        pattern: Its strptime format. If None, it is inferred from the first rows of each file.
        parse_times: Converts the column's values, given the format.
        setting: The name of the setting for `pattern`, for error messages.
    """
    pattern_by_file: dict[Path, str | None] = {}

    def read_column(rows: RowBatch) -> np.ndarray:
        path = rows.reader.path
        if path not in pattern_by_file:
            pattern_by_file[path] = pattern or infer_time_format(rows.head[column], setting)
        with annotate_column_errors(column):
            return parse_times(rows.columns[column], pattern_by_file[path]).astype(float)

    return read_column


def create_position_reader(split: Split) -> RowReader:
    """Return a function that reads the values of `SPLIT_POSITIONS`."""
    if split.time is None:
        return lambda rows: rows.row_indices

    setting = "data.split.time_format"
    parse_times = partial(read_times, setting=setting)
    return create_time_reader(split.time, split.time_format, parse_times, setting)


def create_split_assigner(
    context: PreparationContext, split: Split, chunks: Sequence[Chunk]
) -> SplitAssigner:
    """Return a function that divides each of the training files' `chunks` as `split` specifies.

    This is a collective call.
    """
    row_counts = _get_counters(chunks, INPUT_ROW_COUNT)
    chunk_starts = row_counts.cumsum() - row_counts
    part_starts: dict[int, int] = {}
    for chunk, start in zip(chunks, chunk_starts.tolist(), strict=True):
        part_starts.setdefault(chunk.part_index, start)

    first_validation_position = 0.0
    if split.by != "random" and row_counts.sum():
        first_validation_position = _find_split_point(context, split, chunks, row_counts.sum())

    def assign_splits(chunk: Chunk) -> SplitMasks:
        positions = chunk.read_arrays(SPLIT_POSITIONS).get(SPLIT_POSITIONS)
        if positions is None:
            return {chunk.split: None}
        if split.time is None:
            positions = positions + part_starts[chunk.part_index]

        if split.by == "random":
            is_validation = hash_numbers(positions) < split.valid * _HASH_RANGE
        else:
            is_validation = positions >= first_validation_position
        return {"train": ~is_validation, "valid": is_validation}

    return assign_splits


def sample_sorted_values(
    context: PreparationContext, chunks: Sequence[Chunk], array: str, length_counter: str
) -> np.ndarray:
    """Return a sorted sample of an array, taken at a fixed stride across all chunks.

    This is a collective call. The sample does not depend on the chunks' boundaries.

    Args:
        context: Distributes the chunks over the ranks.
        chunks: The chunks, in order.
        array: The array's name.
        length_counter: The counter that gives the array's length in each chunk.
    """
    lengths = _get_counters(chunks, length_counter)
    chunk_starts = lengths.cumsum() - lengths
    stride = _choose_stride(lengths.sum())

    def sample_chunk(index: int) -> np.ndarray:
        values = chunks[index].read_arrays(array).get(array, np.empty(0))
        first_index = -chunk_starts[index] % stride
        return values[first_index::stride].copy()

    return np.sort(np.concatenate(context.map_tasks(sample_chunk, range(len(chunks)))))


def _find_split_point(
    context: PreparationContext, split: Split, chunks: Sequence[Chunk], row_count: int
) -> float:
    """Return the position at which the last `split.valid` of the rows begin."""
    if split.time is None:
        positions = np.arange(0, row_count, _choose_stride(row_count))
    else:
        positions = sample_sorted_values(context, chunks, INPUT_TIMES, INPUT_ROW_COUNT)
    index = round(len(positions) * (1 - split.valid))
    return positions[min(index, len(positions) - 1)]


def _get_counters(chunks: Sequence[Chunk], name: str) -> np.ndarray:
    return np.array([chunk.counters.get(name, 0) for chunk in chunks])


def _choose_stride(length: int) -> int:
    """Return the smallest power of two that reduces `length` values to `_MAX_SAMPLE_SIZE`."""
    stride = 1
    while length // stride > _MAX_SAMPLE_SIZE:
        stride *= 2
    return stride
