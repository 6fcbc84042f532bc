"""Counting of word co-occurrences, in the block layout that `CooccurrenceMatrix` reads.

Word w belongs to group `w % group_count`. Each task counts the records of one group, and orders
them into one block per stratum.
"""

import logging
import math
from collections import ChainMap
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ....sharding.errors import NoRowsError
from ....sharding.io.files import fsync_path
from ...arrays import Arrays, create_scratch_array, map_array
from ...features.key_files import read_counts
from ...kernels.cpu.cooccurrence import (
    RECORD,
    compute_cooccurrence_rows,
    index_text,
    shuffle_into_blocks,
)
from ..parallel.parallel_array_writer import collect_segments, create_array_allocator
from ..prepared import PreparationContext
from .text import KEY_FILE

log = logging.getLogger(__name__)

_RECORDS_PER_BLOCK = 1 << 15
_MIN_GROUPS = 4
_MAX_GROUPS = 1024
_BOUND_TO_RECORD_RATIO = 3  # natural text yields about a third of the upper bound on its records

# The scratch files that `_write_text_index` writes.
_TEXT_FILE = "text"
_POSITIONS_FILE = "positions"


class _GroupLayout(NamedTuple):
    block_bounds: np.ndarray  # (group_count + 1,): the bounds of the blocks within the group
    context_counts: np.ndarray  # for each word of the group, its number of distinct contexts


def count_cooccurrences(context: PreparationContext, window: int) -> int:
    """Replace the prepared tokens by co-occurrence records, and return the number of records.

    Args:
        context: Its directory holds the output of `prepare_text`.
        window: The largest distance, in words, between a word and its context.
    """
    directory = context.directory / "train"
    word_counts = read_counts(context.directory / KEY_FILE)
    vocabulary_size = len(word_counts)
    word_starts = np.append(0, word_counts.cumsum())
    token_count = word_starts[-1]

    context.communicator.run_on_rank_zero(lambda: _write_text_index(context, word_starts))
    text = map_array(context.scratch_directory / _TEXT_FILE, np.uint32)[:token_count]
    positions = map_array(context.scratch_directory / _POSITIONS_FILE, np.int64)[:token_count]

    max_records_per_word = np.minimum(2 * window * word_counts, vocabulary_size)
    group_count = _choose_group_count(max_records_per_word.sum())
    local_layouts: dict[int, _GroupLayout] = {}

    def count_group(group: int) -> Arrays:
        words = np.arange(group, vocabulary_size, group_count)
        records = np.empty(max_records_per_word[words].sum(), RECORD)
        records = records[
            : compute_cooccurrence_rows(text, word_starts, positions, words, window, records)
        ]
        context_counts = np.bincount(records["word"] // group_count, minlength=len(words))

        # Allocated outside the kernel, because NumPy requests huge pages and Numba does not.
        shuffled = np.empty(len(records), RECORD)
        swaps = np.empty(len(records), np.uint32)
        block_bounds = shuffle_into_blocks(records, group, group_count, shuffled, swaps)

        local_layouts[group] = _GroupLayout(block_bounds, context_counts.astype(np.float32))
        return {"records": shuffled.view(np.uint32)}

    collect_segments(context, range(group_count), count_group, create_array_allocator(directory))
    layout_by_group = ChainMap(*context.communicator.all_gather_objects(local_layouts))
    layouts = [layout_by_group[group] for group in range(group_count)]

    record_count = sum(int(layout.block_bounds[-1]) for layout in layouts)
    if not record_count:
        raise NoRowsError("No line of data.train contains two words that are in the vocabulary.")
    if context.communicator.is_rank_zero:
        _write_layouts(directory, layouts, vocabulary_size)
    log.info("%s co-occurrences", f"{record_count:,}")
    return record_count


def _choose_group_count(max_record_count: int) -> int:
    """There are `group_count ** 2` blocks, which should have about `_RECORDS_PER_BLOCK` each."""
    expected_record_count = max_record_count / _BOUND_TO_RECORD_RATIO
    group_count = math.ceil(math.sqrt(expected_record_count / _RECORDS_PER_BLOCK))
    return min(max(group_count, _MIN_GROUPS), _MAX_GROUPS)


def _write_text_index(context: PreparationContext, word_starts: np.ndarray) -> None:
    """Replace the token file by the text without unknown words, and by an inverted index of it.

    The positions of word w are `positions[word_starts[w] : word_starts[w + 1]]`.
    """
    token_file = context.directory / "train" / "tokens.uint32"
    token_count = word_starts[-1]
    text = create_scratch_array(context.scratch_directory / _TEXT_FILE, np.uint32, token_count)
    positions = create_scratch_array(
        context.scratch_directory / _POSITIONS_FILE, np.int64, token_count
    )
    index_text(map_array(token_file, np.uint32), word_starts, text, positions)
    token_file.unlink()

    has_other_hosts = context.communicator.local_size < context.communicator.size
    if has_other_hosts:
        fsync_path(context.scratch_directory / _TEXT_FILE)
        fsync_path(context.scratch_directory / _POSITIONS_FILE)


def _write_layouts(directory: Path, layouts: Sequence[_GroupLayout], vocabulary_size: int) -> None:
    """Write the blocks' bounds within all records, and each word's number of distinct contexts."""
    block_bounds = np.array([layout.block_bounds for layout in layouts])
    group_sizes = block_bounds[:, -1]
    group_starts = group_sizes.cumsum() - group_sizes
    (block_bounds + group_starts[:, None]).tofile(directory / "blocks.int64")

    context_counts = np.zeros(vocabulary_size, np.float32)
    for group, layout in enumerate(layouts):
        context_counts[group :: len(layouts)] = layout.context_counts
    context_counts.tofile(directory / "partners.float32")
