"""The CPU kernel of GloVe (Pennington et al., 2014)."""

import numpy as np
from numba import njit

from .memory import Matrices, compute_slot_layout, get_slot_pointer
from .simd import (
    CACHE_LINE_FLOATS,
    LANES,
    Register,
    force_inline,
    get_first_lane,
    get_row_pointer,
    load_f32,
    prefetch_line,
    splat_f32,
    sqrt_lanes,
    store_f32,
    sum_lanes,
)

_PREFETCH_DISTANCE = 3  # in records

# The columns of `slots`. The column of an Adagrad accumulator is that of its row plus _STATE.
_WORD = 0
_CONTEXT = 1
_STATE = 2


@njit(nogil=True, cache=True, error_model="numpy")
def train_records(
    matrices: Matrices,
    slots: np.ndarray,
    records: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    dim: int,
    learning_rate: float,
    trainable: tuple[bool, bool],
) -> float:
    """Take one Adagrad step per co-occurrence record, in place.

    Args:
        matrices: The rows that slots refer to.
        slots: [words, 4]. For each id: the slots of its word row, its context row, and the
            accumulators of squared gradients of those two.
        records: [records] of dtype `cooccurrence.RECORD`.
        targets: [records]. The logarithm of each record's count.
        weights: [records]. The weight of each record's squared error.
        dim: The length of a vector. Column `dim` of a row is the bias.
        learning_rate: For the vectors. That of the biases is 1, as in Stanford's implementation.
        trainable: Whether to update the word rows, and whether to update the context rows.

    Returns:
        The summed loss.
    """
    layout = compute_slot_layout(matrices)
    width = matrices[2].shape[1]
    last = len(records) - 1
    loss = 0.0

    masks = np.zeros((2, width), np.float32)
    masks[0, :dim] = 1
    masks[1, dim] = 1
    vector_mask = get_row_pointer(masks, 0)
    bias_mask = get_row_pointer(masks, 1)
    word_gain = splat_f32(trainable[0])
    context_gain = splat_f32(trainable[1])

    for i in range(len(records)):
        record = records[np.uintp(i)]
        future_record = records[np.uintp(min(i + _PREFETCH_DISTANCE, last))]
        for side, word in enumerate((future_record.word, future_record.context)):
            for column in range(0, width, CACHE_LINE_FLOATS):
                prefetch_line(get_slot_pointer(layout, slots[word, side]), column)
                prefetch_line(get_slot_pointer(layout, slots[word, side + _STATE]), column)

        word_row = get_slot_pointer(layout, slots[record.word, _WORD])
        word_state = get_slot_pointer(layout, slots[record.word, _WORD + _STATE])
        context_row = get_slot_pointer(layout, slots[record.context, _CONTEXT])
        context_state = get_slot_pointer(layout, slots[record.context, _CONTEXT + _STATE])

        # The prediction is the dot product of the two vectors plus both biases.
        total = splat_f32(0.0)
        for column in range(0, width, LANES):
            x = load_f32(word_row, column)
            y = load_f32(context_row, column)
            total = total + x * y * load_f32(vector_mask, column)
            total = total + (x + y) * load_f32(bias_mask, column)
        error = get_first_lane(sum_lanes((total,))) - targets[np.uintp(i)]
        weighted_error = weights[np.uintp(i)] * error
        loss += 0.5 * weighted_error * error

        for column in range(0, width, LANES):
            x = load_f32(word_row, column)
            y = load_f32(context_row, column)
            scale = load_f32(vector_mask, column) * splat_f32(weighted_error * learning_rate)
            bias_step = load_f32(bias_mask, column) * splat_f32(weighted_error)
            _apply_adagrad(word_row, word_state, column, (scale * y + bias_step) * word_gain)
            _apply_adagrad(
                context_row, context_state, column, (scale * x + bias_step) * context_gain
            )

    # Reading `masks` keeps it alive: Numba frees an array after its last use, and an access
    # through an address does not count as one.
    return loss * masks[1, dim]


@force_inline
def _apply_adagrad(row: int, accumulator_row: int, column: int, step: Register) -> None:
    """Update LANES columns. Adagrad's initial accumulator value of 1 is added here, not stored."""
    accumulator = load_f32(accumulator_row, column)
    store_f32(row, column, load_f32(row, column) - step / sqrt_lanes(accumulator + splat_f32(1.0)))
    store_f32(accumulator_row, column, accumulator + step * step)
