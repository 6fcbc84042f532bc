"""Counting of word co-occurrences for GloVe, one word at a time, through an inverted index."""

import numpy as np
from numba import intp, njit, uint64

from ...ids import ID_MASK, LINE_START_FLAG
from .sampling import SPLITMIX_GAMMA, draw_integer, mix_bits
from .simd import force_inline, get_row_pointer, prefetch_line

# One nonzero entry of the co-occurrence matrix.
RECORD = np.dtype([("word", "u4"), ("context", "u4"), ("count", "f4")])

_PREFETCH_DISTANCE = 4  # in occurrences of a word


@njit(nogil=True, cache=True)
def index_text(
    tokens: np.ndarray, starts: np.ndarray, text: np.ndarray, positions: np.ndarray
) -> None:
    """Remove out-of-vocabulary tokens, and build an inverted index of the rest.

    Args:
        tokens: uint32. The corpus, encoded as `trainer.ids` describes.
        starts: [vocabulary size + 1]. The cumulative word counts, from 0.
        text: Output, uint32 [starts[-1]]. The tokens that are in the vocabulary.
        positions: Output, int64 [starts[-1]]. `positions[starts[id] : starts[id + 1]]` receives
            the indices in `text` at which that word occurs.
    """
    cursors = starts.copy()
    size = 0
    line_marker = np.int64(0)
    for token in tokens:
        line_marker |= np.int64(
            token & LINE_START_FLAG
        )  # the marker of a removed token moves to the next
        word = np.int64(token & ID_MASK)
        if word < len(starts) - 1:
            text[size] = word | line_marker
            positions[cursors[word]] = size
            cursors[word] += 1
            size += 1
            line_marker = np.int64(0)


@njit(nogil=True, cache=True)
def compute_cooccurrence_rows(
    text: np.ndarray,
    starts: np.ndarray,
    positions: np.ndarray,
    words: np.ndarray,
    window: int,
    records: np.ndarray,
) -> int:
    """Compute rows of the co-occurrence matrix. Each co-occurrence counts 1 / distance.

    Args:
        text: From `index_text`.
        starts: As for `index_text`.
        positions: From `index_text`.
        words: The ids whose rows to compute.
        window: The maximum distance, in tokens. A window never crosses a line boundary.
        records: Output, of dtype RECORD. The nonzero entries.

    Returns:
        The number of records written.
    """
    sums = np.zeros(len(starts))
    contexts = np.empty(len(starts) + 1, np.uint32)  # the ids whose sums are nonzero
    weights = 1 / np.arange(1, window + 1)
    record_count = 0

    for word in words:
        context_count = 0
        for occurrence in range(starts[word], starts[word + 1]):
            center = positions[occurrence]
            future_center = positions[min(occurrence + _PREFETCH_DISTANCE, len(positions) - 1)]
            for offset in (-window, 0, window):
                prefetch_line(get_row_pointer(text, future_center), offset)

            for direction in (-1, 1):
                available = center if direction < 0 else len(text) - 1 - center
                for step in range(min(window, available)):
                    position = center + direction * (step + 1)
                    # The step crosses a line boundary if the later of its two tokens has a marker.
                    later_position = position + (direction < 0)
                    if text[uint64(later_position)] >= LINE_START_FLAG:
                        break
                    # Branch-free append: the entry is overwritten unless the context is new.
                    context = text[uint64(position)] & ID_MASK
                    contexts[uint64(context_count)] = context
                    context_count += sums[context] == 0
                    sums[context] += weights[uint64(step)]

        for context in contexts[:context_count]:
            record = records[record_count]
            record.word = word
            record.context = context
            record.count = sums[context]
            sums[context] = 0
            record_count += 1
    return record_count


@njit(nogil=True, cache=True)
def shuffle_into_blocks(
    records: np.ndarray, group: int, group_count: int, shuffled: np.ndarray, swaps: np.ndarray
) -> np.ndarray:
    """Sort one word group's records into a block per stratum, and shuffle each block.

    `trainer.data.cooccurrences` defines groups, strata and blocks.

    Args:
        records: The records whose words are in `group`.
        group: The index of the word group.
        group_count: The number of groups, which is also the number of strata.
        shuffled: Output, of the same shape and dtype as `records`.
        swaps: Scratch space, uint32 [records].

    Returns:
        int64 [group_count + 1]. The offsets of the blocks in `shuffled`.
    """
    bounds = np.zeros(group_count + 1, np.int64)
    block_sizes = np.zeros(group_count, np.int64)
    for record in records:
        bounds[_get_stratum(record.context, group, group_count) + 1] += 1
    bounds = bounds.cumsum()

    for i, record in enumerate(records):
        stratum = _get_stratum(record.context, group, group_count)
        destination = uint64(bounds[stratum] + block_sizes[stratum])
        block_sizes[stratum] += 1
        shuffled[destination] = record
        bits = mix_bits(uint64(i * group_count + group) * SPLITMIX_GAMMA)
        swaps[destination] = draw_integer(bits, block_sizes[stratum])

    # The Fisher-Yates swaps are a separate pass, in which each block fits in the cache.
    temporary = np.empty(1, RECORD)
    for stratum in range(group_count):
        for index in range(bounds[stratum], bounds[stratum + 1]):
            current = uint64(index)
            other = uint64(bounds[stratum] + swaps[current])
            temporary[0] = shuffled[current]
            shuffled[current] = shuffled[other]
            shuffled[other] = temporary[0]
    return bounds


@force_inline
def _get_stratum(context: int, group: int, group_count: int) -> int:
    return intp(uint64(context + group_count - group) % uint64(group_count))
