"""Writing of staged chunks as the prepared arrays, with keys replaced by ids."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...arrays import Arrays, iterate_array_blocks
from ...ids import ID_MASK, LINE_START_FLAG
from ..parallel.array_specs import ArrayRole
from ..parallel.chunk import ROW_COUNT, Chunk
from ..parallel.parallel_array_writer import Extent, create_array_allocator, write_segments
from ..prepared import PreparationContext
from ..vocabulary.table_update import KeyUsage, VocabularyRules
from ..vocabulary.vocabulary_update import UpdatedVocabularies

# For each split that receives rows of a chunk, a boolean mask of those rows, or None for all rows.
SplitMasks = dict[str, np.ndarray | None]
SplitAssigner = Callable[[Chunk], SplitMasks]

EVENT_TIMES = "event-times"  # a temporary array: each row's `data.time`, in seconds since 1970
_CLICK_LABELS = "label"  # the int8 array of a schema whose only head is binary
_CACHE_BLOCK_LENGTH = 1 << 17  # this many codes stay in a core's cache between NumPy's passes


def assign_whole_chunk(chunk: Chunk) -> SplitMasks:
    """Assign all rows to the split whose files they were read from."""
    return {chunk.split: None}


class _ChunkSummary(NamedTuple):
    extents: dict[str, Extent]  # by `<split>/<array>`
    row_counts: dict[str, int]  # by split
    label_values: dict[str, set[int]]  # by split


class ChunkWriter:
    """Concatenates chunks into the arrays of each split. All methods are collective calls.

    Attributes:
        row_counts: The number of rows in each split.
        label_values: The distinct click labels in each split, among -1, 0 and 1.
    """

    def __init__(
        self,
        context: PreparationContext,
        chunks: Sequence[Chunk],
        coded_tables: Mapping[str, str],
        assign_splits: SplitAssigner = assign_whole_chunk,
    ) -> None:
        """Measure the chunks, without writing anything.

        Args:
            context: Gives the output directory.
            chunks: The chunks of all splits, in output order.
            coded_tables: The table of each coded array.
            assign_splits: Assigns the rows of a chunk to splits.
        """
        self._context = context
        self._chunks = chunks
        self._coded_tables = coded_tables
        self._assign_splits = assign_splits

        self._extents: list[dict[str, Extent]] = []
        self.row_counts = Counter[str]()
        self.label_values = defaultdict[str, set[int]](set)
        for summary in context.map_tasks(self._summarize_chunk, chunks):
            self._extents.append(summary.extents)
            self.row_counts.update(summary.row_counts)
            for split, label_values in summary.label_values.items():
                self.label_values[split] |= label_values

    def build_vocabularies(
        self, rules: Mapping[str, VocabularyRules], latest_time: float | None
    ) -> UpdatedVocabularies:
        """Write the vocabulary of each table in `rules`, from the keys of the training rows."""
        return UpdatedVocabularies(
            self._context, self._chunks, rules, self._measure_key_usage, latest_time
        )

    def write_arrays(self, vocabularies: UpdatedVocabularies | None) -> None:
        """Write the arrays of all splits. `vocabularies` may be None if no array is coded."""

        def compute_segment(index: int) -> Arrays:
            chunk = self._chunks[index]
            arrays = _read_output_arrays(chunk)
            for table in chunk.key_counts:
                assert vocabularies
                ids = vocabularies.read_ids(chunk, table)
                for name in arrays.keys() & self._list_coded_arrays(table):
                    arrays[name] = _replace_codes(arrays[name], ids)

            if _CLICK_LABELS in arrays:
                arrays[_CLICK_LABELS] = arrays[_CLICK_LABELS].clip(min=0)  # -1 also means no click
            return {
                f"{split}/{name}": _select_rows(chunk, arrays, name, row_mask)
                for split, row_mask in self._assign_splits(chunk).items()
                for name in arrays
            }

        allocate = create_array_allocator(self._context.directory)
        write_segments(self._context, self._extents, compute_segment, allocate)

    def _list_coded_arrays(self, table: str) -> list[str]:
        return [name for name, array_table in self._coded_tables.items() if array_table == table]

    def _measure_key_usage(self, chunk: Chunk, table: str) -> KeyUsage:
        counts = np.zeros(chunk.key_counts[table], np.int64)
        split_masks = self._assign_splits(chunk)
        if "train" not in split_masks:
            return KeyUsage(counts, None)

        names = self._list_coded_arrays(table)
        offsets_arrays = {name: chunk.get_spec(name).offsets_array for name in names}
        arrays = chunk.read_arrays(*names, *filter(None, offsets_arrays.values()), EVENT_TIMES)
        last_times = np.full(len(counts), -np.inf) if EVENT_TIMES in arrays else None

        for name in arrays.keys() & names:
            _count_codes(_select_rows(chunk, arrays, name, split_masks["train"]), counts)
            if last_times is not None:
                offsets_array = offsets_arrays[name]
                lengths = 1 if offsets_array is None else arrays[offsets_array]
                row_times = arrays[EVENT_TIMES]
                np.maximum.at(last_times, arrays[name] & ID_MASK, row_times.repeat(lengths))
        return KeyUsage(counts, last_times)

    def _summarize_chunk(self, chunk: Chunk) -> _ChunkSummary:
        arrays = _read_output_arrays(chunk)
        summary = _ChunkSummary(extents={}, row_counts={}, label_values={})
        for split, row_mask in self._assign_splits(chunk).items():
            for name in arrays:
                summary.extents[f"{split}/{name}"] = Extent.from_array(
                    _select_rows(chunk, arrays, name, row_mask), chunk.get_spec(name).role
                )

            if row_mask is None:
                summary.row_counts[split] = chunk.counters.get(ROW_COUNT, 0)
            else:
                summary.row_counts[split] = int(row_mask.sum())

            if _CLICK_LABELS in arrays:
                labels = np.unique(_select_rows(chunk, arrays, _CLICK_LABELS, row_mask))
                summary.label_values[split] = set(labels.tolist())
        return summary


def _read_output_arrays(chunk: Chunk) -> dict[str, np.ndarray]:
    return {
        name: values
        for name, values in chunk.read_arrays().items()
        if chunk.get_spec(name).role is not ArrayRole.TEMPORARY
    }


def _select_rows(
    chunk: Chunk, arrays: Arrays, name: str, row_mask: np.ndarray | None
) -> np.ndarray:
    """Return the elements of `arrays[name]` that belong to the rows in `row_mask`."""
    if row_mask is None:
        return arrays[name]

    offsets_array = chunk.get_spec(name).offsets_array
    if offsets_array is None:
        return arrays[name][row_mask]
    list_lengths = arrays[offsets_array]  # a chunk stores lengths in place of offsets
    return arrays[name][row_mask.repeat(list_lengths)]


def _replace_codes(codes: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Return `ids[codes]`, preserving the top bit of each code, which marks the start of a line."""
    output = np.empty_like(codes)
    code_blocks = iterate_array_blocks(codes, _CACHE_BLOCK_LENGTH)
    output_blocks = iterate_array_blocks(output, _CACHE_BLOCK_LENGTH)
    for code_block, output_block in zip(code_blocks, output_blocks, strict=True):
        np.bitwise_or(
            ids.take(code_block & ID_MASK), code_block & LINE_START_FLAG, out=output_block
        )
    return output


def _count_codes(codes: np.ndarray, counts: np.ndarray) -> None:
    """Add the number of occurrences of each code to `counts`."""
    for code_block in iterate_array_blocks(codes, _CACHE_BLOCK_LENGTH):
        key_indices = code_block & ID_MASK
        # Neighboring rows have neighboring keys, so a block's histogram covers a short range.
        first_index = key_indices.min()
        block_counts = np.bincount(key_indices - first_index)
        counts[first_index : first_index + len(block_counts)] += block_counts
