"""One SGD step of logistic regression between a few input rows and a tile of output rows.

The step is three small matrix products: the logits, the inputs' gradient and the outputs' gradient.
Each is unrolled over the TILE_ROWS rows of the tile, so that their columns stay in registers. Rows
are passed as addresses, and their width is a multiple of LANES.
"""

import numpy as np

from .simd import (
    LANES,
    TILE_ROWS,
    Register,
    clip_lanes,
    force_inline,
    get_row_pointer,
    load_f32,
    prefetch_line,
    splat_f32,
    store_f32,
    sum_lanes,
)

Tile = tuple[int, int, int, int, int, int]  # the addresses of TILE_ROWS rows

_MAX_PROBABILITY = 1.00001  # above 1, so that the loss of a saturated prediction is finite


@force_inline
def compute_errors(
    inputs: np.ndarray,
    input_range: tuple[int, int],
    tile: Tile,
    width: int,
    labels: Register,
    rates: Register,
    errors: np.ndarray,
) -> None:
    """Set `errors[i, k]` to `rates[k] * (labels[k] - sigmoid(dot(inputs[i], tile[k])))`.

    Args:
        inputs: The addresses of the input rows.
        input_range: The start and stop of `i`.
        tile: The output rows.
        width: The number of float32 values in a row.
        labels: 0 or 1 for each output row.
        rates: The learning rate for each output row. A rate of 0 masks the row.
        errors: float32 [stop + 1, LANES]. Inputs are processed in pairs, so row `stop` may be
            overwritten.
    """
    start, stop = input_range
    for i in range(start, stop, 2):
        first_row = inputs[np.uintp(i)]
        second_row = inputs[np.uintp(min(i + 1, stop - 1))]
        first_logits, second_logits = compute_dot_products(first_row, second_row, tile, width)
        store_f32(get_row_pointer(errors, i), 0, first_logits)
        store_f32(get_row_pointer(errors, i + 1), 0, second_logits)

    for i in range(start, stop):
        row = get_row_pointer(errors, i)
        store_f32(row, 0, (labels - _approximate_sigmoid(load_f32(row, 0))) * rates)


@force_inline
def compute_dot_products(
    first_row: int, second_row: int, tile: Tile, width: int
) -> tuple[Register, Register]:
    """Return, for each of two rows, a register whose lane k is its dot product with `tile[k]`."""
    a0 = a1 = a2 = a3 = a4 = a5 = b0 = b1 = b2 = b3 = b4 = b5 = splat_f32(0.0)
    for column in range(0, width, LANES):
        x = load_f32(first_row, column)
        y = load_f32(second_row, column)
        a0, b0 = add_products(a0, b0, x, y, load_f32(tile[0], column))
        a1, b1 = add_products(a1, b1, x, y, load_f32(tile[1], column))
        a2, b2 = add_products(a2, b2, x, y, load_f32(tile[2], column))
        a3, b3 = add_products(a3, b3, x, y, load_f32(tile[3], column))
        a4, b4 = add_products(a4, b4, x, y, load_f32(tile[4], column))
        a5, b5 = add_products(a5, b5, x, y, load_f32(tile[5], column))
    return sum_lanes((a0, a1, a2, a3, a4, a5)), sum_lanes((b0, b1, b2, b3, b4, b5))


@force_inline
def update_columns(
    inputs: np.ndarray,
    input_range: tuple[int, int],
    tile: Tile,
    column: int,
    errors: np.ndarray,
    gains: tuple[Register, Register],
) -> None:
    """Apply the result of `compute_errors` to LANES columns of the input and output rows.

    The columns start at `column`. `gains` scale the updates of the inputs and of the outputs.
    """
    input_gain, output_gain = gains
    output0 = load_f32(tile[0], column) * input_gain
    output1 = load_f32(tile[1], column) * input_gain
    output2 = load_f32(tile[2], column) * input_gain
    output3 = load_f32(tile[3], column) * input_gain
    output4 = load_f32(tile[4], column) * input_gain
    output5 = load_f32(tile[5], column) * input_gain

    delta0 = delta1 = delta2 = delta3 = delta4 = delta5 = splat_f32(0.0)
    for index in range(input_range[0], input_range[1]):
        i = np.uintp(index)
        row = inputs[i]
        old = load_f32(row, column)
        delta0, new = add_products(delta0, old, old, output0, splat_f32(errors[i, 0]))
        delta1, new = add_products(delta1, new, old, output1, splat_f32(errors[i, 1]))
        delta2, new = add_products(delta2, new, old, output2, splat_f32(errors[i, 2]))
        delta3, new = add_products(delta3, new, old, output3, splat_f32(errors[i, 3]))
        delta4, new = add_products(delta4, new, old, output4, splat_f32(errors[i, 4]))
        delta5, new = add_products(delta5, new, old, output5, splat_f32(errors[i, 5]))
        store_f32(row, column, new)

    # Each output is reloaded after the previous store, because a row can occur twice in a tile.
    store_f32(tile[0], column, load_f32(tile[0], column) + delta0 * output_gain)
    store_f32(tile[1], column, load_f32(tile[1], column) + delta1 * output_gain)
    store_f32(tile[2], column, load_f32(tile[2], column) + delta2 * output_gain)
    store_f32(tile[3], column, load_f32(tile[3], column) + delta3 * output_gain)
    store_f32(tile[4], column, load_f32(tile[4], column) + delta4 * output_gain)
    store_f32(tile[5], column, load_f32(tile[5], column) + delta5 * output_gain)


@force_inline
def prefetch_columns(tile: Tile, input_row: int, column: int) -> None:
    """Prefetch `column` of a tile and of one input row.

    A cache line holds two registers, so consecutive calls alternate between halves of the rows.
    """
    if column & LANES:
        prefetch_line(tile[3], column)
        prefetch_line(tile[4], column)
        prefetch_line(tile[5], column)
    else:
        prefetch_line(tile[0], column)
        prefetch_line(tile[1], column)
        prefetch_line(tile[2], column)
        prefetch_line(input_row, column)


@force_inline
def compute_log_loss(errors: np.ndarray, input_count: int, learning_rate: float) -> float:
    """Recover the summed log loss from the result of `compute_errors`."""
    total = 0.0
    for i in range(input_count):
        for k in range(TILE_ROWS):
            total -= np.log(_MAX_PROBABILITY - abs(errors[i, k]) / learning_rate)
    return total


@force_inline
def add_products(
    a: Register, b: Register, x: Register, y: Register, factor: Register
) -> tuple[Register, Register]:
    # The two uses of `factor` must be adjacent, or LLVM spills registers.
    return a + x * factor, b + y * factor


@force_inline
def _approximate_sigmoid(x: Register) -> Register:
    """Evaluate the sigmoid to within 0.001, from the [5/4] Pade approximant of tanh."""
    x = clip_lanes(x, splat_f32(-8.0), splat_f32(8.0))
    square = x * x
    numerator = x * (splat_f32(15120.0) + square * (splat_f32(420.0) + square))
    denominator = splat_f32(60480.0) + square * (splat_f32(6720.0) + square * splat_f32(60.0))
    return clip_lanes(splat_f32(0.5) + numerator / denominator, splat_f32(0.0), splat_f32(1.0))
