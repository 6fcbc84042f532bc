"""The CPU kernel of skip-gram, CBOW and fastText, which predict a word from its context window.

All context words of a window are trained against the same output rows: those of the center word
and its negatives, or the nodes on the center word's path through a Huffman tree.
"""

from typing import NamedTuple

import numpy as np
from numba import intp, njit

from .memory import Matrices, SlotLayout, compute_slot_layout, get_slot_pointer
from .simd import (
    CACHE_LINE_FLOATS,
    LANES,
    TILE_ROWS,
    force_inline,
    get_row_pointer,
    load_f32,
    prefetch_line,
    splat_f32,
    store_f32,
)
from .tile import Tile, compute_errors, compute_log_loss, prefetch_columns, update_columns

_LOSS_INTERVAL = 64  # in windows; logarithms are too expensive to compute for every window
_PREFETCH_DISTANCE = 2  # in windows

# The rows of the staging array from which a tile's labels and learning rates are loaded.
_LABELS = 0
_RATES = 1


class WindowExamples(NamedTuple):
    """One window for each position of a subsampled text.

    The context of window p is `inputs[p - spans[p, 0] : p + spans[p, 1] + 1]`, without `inputs[p]`.

    Attributes:
        inputs: uint32 [windows]. Each word's slot. If `subword_slots` is not empty, the index of a
            list of subword slots instead; the word's vector is then the mean of those rows.
        spans: uint16 [windows, 2]. The number of context words before and after the center.
        targets: uint32 [windows]. The index of each window's list of output slots.
        subword_bounds: int64 [subword lists + 1]. Offsets into `subword_slots`.
        subword_slots: uint32. The concatenated subword lists.
        output_bounds: int64 [output lists + 1]. Offsets into `output_slots`.
        output_slots: uint32. The concatenated output lists. Each is padded to a multiple of
            TILE_ROWS with its first slot, whose repetitions are ignored.
        codes: int64 [output lists]. Bit k is the label of the list's slot k.
    """

    inputs: np.ndarray
    spans: np.ndarray
    targets: np.ndarray
    subword_bounds: np.ndarray
    subword_slots: np.ndarray
    output_bounds: np.ndarray
    output_slots: np.ndarray
    codes: np.ndarray


@njit(nogil=True, cache=True, error_model="numpy")
def train_windows(
    matrices: Matrices,
    examples: WindowExamples,
    is_cbow: bool,
    learning_rate: float,
    trainable: tuple[bool, bool],
    inputs_per_update: int,
) -> tuple[float, int]:
    """Take one SGD step per window, in place.

    Other threads update all but the private rows concurrently, without locks. As in word2vec, each
    row that contributes to a mean receives the whole update of that mean.

    Args:
        matrices: The rows that slots refer to.
        examples: The windows.
        is_cbow: Whether a window has one input, the mean of its context, or one per context word.
        learning_rate: The step size.
        trainable: Whether to update the input rows, and whether to update the output rows.
        inputs_per_update: The most inputs whose gradients use the same values of the output rows.

    Returns:
        The summed loss of a sample of the predictions, and the size of that sample.
    """
    inputs, spans, targets, subword_bounds, subwords, output_bounds, outputs, codes = examples
    layout = compute_slot_layout(matrices)
    width = matrices[2].shape[1]
    last = len(inputs) - 1
    radius = intp(spans.max()) if len(spans) else 0

    context_rows = np.zeros(2 * radius + 1, np.intp)
    hidden_rows = np.zeros(2 * radius + 1, np.intp)  # the context rows, or for CBOW their mean
    errors = np.zeros((2 * radius + 2, LANES), np.float32)
    staging = np.zeros((2, LANES), np.float32)
    gains = splat_f32(trainable[0]), splat_f32(trainable[1])

    # A ring buffer holds each word's subword mean for as long as a window can contain the word.
    # The row after the ring holds the context mean of CBOW.
    has_subwords = len(subwords) > 0
    ring_size = 1
    while has_subwords and ring_size <= 2 * radius:
        ring_size *= 2
    means = np.zeros((ring_size + 1, 2 * width), np.float32)

    max_subwords = 0
    for word in range(len(subword_bounds) - 1):  # np.diff would take seconds to compile
        max_subwords = max(max_subwords, intp(subword_bounds[word + 1] - subword_bounds[word]))
    subword_rows = np.zeros(max_subwords, np.intp)

    loss = 0.0
    prediction_count = 0
    for center in range(-radius, len(inputs) + radius):
        # Compute the subword mean of the word that enters the ring, and prefetch for the next one.
        if has_subwords and center + radius <= last:
            next_word = inputs[min(center + radius + 1, last)]
            size = _resolve_list(layout, subwords, subword_bounds, next_word, subword_rows)
            _prefetch_rows(subword_rows, size, width)
            entering_word = inputs[center + radius]
            size = _resolve_list(layout, subwords, subword_bounds, entering_word, subword_rows)
            mean_row = get_row_pointer(means, (center + radius) & (ring_size - 1))
            _average_rows(subword_rows, size, mean_row, width)

        # Collect the addresses of the context rows.
        left_size = intp(spans[np.uintp(center), 0]) if 0 <= center <= last else 0
        context_size = left_size + intp(spans[np.uintp(center), 1]) if 0 <= center <= last else 0
        for i in range(context_size):
            position = center - left_size + i + (i >= left_size)  # skips the center, branch-free
            if has_subwords:
                row = get_row_pointer(means, position & (ring_size - 1))
            else:
                row = get_slot_pointer(layout, inputs[np.uintp(position)])
            context_rows[np.uintp(i)] = row
            hidden_rows[np.uintp(i)] = row

        if context_size:
            hidden_count = 1 if is_cbow else context_size
            if is_cbow:
                hidden_rows[0] = get_row_pointer(means, ring_size)
                _average_rows(context_rows, context_size, hidden_rows[0], width)

            future_input = inputs[min(center + radius + _PREFETCH_DISTANCE, last)]
            future_row = hidden_rows[0] if has_subwords else get_slot_pointer(layout, future_input)
            target = targets[np.uintp(center)]
            future_target = targets[min(center + _PREFETCH_DISTANCE, last)]

            # Train against the window's output rows, one tile at a time.
            list_start = output_bounds[target]
            code = codes[target]
            for tile_start in range(list_start, output_bounds[target + 1], TILE_ROWS):
                for k in range(TILE_ROWS):
                    staging[_LABELS, k] = (code >> k) & 1
                    is_active = outputs[np.uintp(tile_start + k)] != outputs[np.uintp(list_start)]
                    staging[_RATES, k] = learning_rate * is_active  # masks padding, branch-free
                if tile_start == list_start:
                    staging[_RATES, 0] = learning_rate
                code >>= TILE_ROWS
                labels = load_f32(get_row_pointer(staging, _LABELS), 0)
                rates = load_f32(get_row_pointer(staging, _RATES), 0)

                tile = _resolve_tile(layout, outputs, tile_start)
                future_start = min(
                    output_bounds[future_target] + tile_start - list_start,
                    output_bounds[future_target + 1] - TILE_ROWS,
                )
                future_tile = _resolve_tile(layout, outputs, future_start)

                for first_input in range(0, hidden_count, inputs_per_update):
                    input_range = first_input, min(first_input + inputs_per_update, hidden_count)
                    compute_errors(hidden_rows, input_range, tile, width, labels, rates, errors)
                    for column in range(0, width, LANES):
                        prefetch_columns(future_tile, future_row, column)
                        update_columns(hidden_rows, input_range, tile, column, errors, gains)

                if center % _LOSS_INTERVAL == 0:
                    loss += compute_log_loss(errors, hidden_count, learning_rate)
                    if tile_start == list_start:
                        prediction_count += hidden_count

            if is_cbow:
                _scatter_mean_update(context_rows, context_size, hidden_rows[0], width)

        # Apply the accumulated update of the word that leaves the ring to its subword rows.
        if has_subwords and center >= radius:
            leaving_word = inputs[center - radius]
            size = _resolve_list(layout, subwords, subword_bounds, leaving_word, subword_rows)
            mean_row = get_row_pointer(means, (center - radius) & (ring_size - 1))
            _scatter_mean_update(subword_rows, size, mean_row, width)

    # Reading `means` keeps it alive: Numba frees an array after its last use, and an access
    # through an address does not count as one.
    return loss + 0 * means[ring_size, 0], prediction_count


@force_inline
def _average_rows(rows: np.ndarray, row_count: int, mean_row: int, width: int) -> None:
    """Write the mean of `rows` to `mean_row` twice: a copy to train, then its initial value."""
    scale = splat_f32(1 / row_count)
    for column in range(0, width, LANES):
        total = splat_f32(0.0)
        for i in range(row_count):
            total = total + load_f32(rows[np.uintp(i)], column)
        store_f32(mean_row, column, total * scale)
        store_f32(mean_row, width + column, total * scale)


@force_inline
def _scatter_mean_update(rows: np.ndarray, row_count: int, mean_row: int, width: int) -> None:
    """Add the change of `mean_row` since `_average_rows` to each of `rows`."""
    for column in range(0, width, LANES):
        delta = load_f32(mean_row, column) - load_f32(mean_row, width + column)
        for i in range(row_count):
            store_f32(rows[np.uintp(i)], column, load_f32(rows[np.uintp(i)], column) + delta)


@force_inline
def _prefetch_rows(rows: np.ndarray, row_count: int, width: int) -> None:
    for i in range(row_count):
        for column in range(0, width, CACHE_LINE_FLOATS):
            prefetch_line(rows[np.uintp(i)], column)


@force_inline
def _resolve_list(
    layout: SlotLayout, slots: np.ndarray, bounds: np.ndarray, list_index: int, rows: np.ndarray
) -> int:
    """Write the row addresses of one list of slots to `rows`, and return the list's length."""
    start = bounds[list_index]
    size = bounds[list_index + 1] - bounds[list_index]
    for i in range(size):
        rows[np.uintp(i)] = get_slot_pointer(layout, slots[np.uintp(start + i)])
    return size


@force_inline
def _resolve_tile(layout: SlotLayout, slots: np.ndarray, start: int) -> Tile:
    """Return the row addresses of `slots[start : start + TILE_ROWS]`."""
    return (
        get_slot_pointer(layout, slots[np.uintp(start)]),
        get_slot_pointer(layout, slots[np.uintp(start + 1)]),
        get_slot_pointer(layout, slots[np.uintp(start + 2)]),
        get_slot_pointer(layout, slots[np.uintp(start + 3)]),
        get_slot_pointer(layout, slots[np.uintp(start + 4)]),
        get_slot_pointer(layout, slots[np.uintp(start + 5)]),
    )
