"""Single-pass kernels for the rows that ranks exchange.

An exchanged matrix is float32, or uint16 with the bits of bfloat16. Its width is a multiple of
LANES.
"""

import numpy as np
from numba import njit

from .simd import (
    CACHE_LINE_FLOATS,
    LANES,
    Register,
    clip_lanes,
    force_inline,
    get_row_pointer,
    load_bf16,
    load_f32,
    prefetch_line,
    splat_f32,
    store_bf16,
    store_f32,
    sum_lanes,
)

_PREFETCH_DISTANCE = 8  # in rows
_BF16_BYTES = 2
# Bounds on exposure times curvature. Below the first, damping would change an update by under 2%.
# At the second, which is per replica, every replica has converged.
_MIN_DAMPED_DECAY = 0.04
_MAX_REPLICA_DECAY = 30.0


@njit(nogil=True, cache=True)
def copy_rows(source: np.ndarray, indices: np.ndarray, target: np.ndarray) -> None:
    """Set `target[i]` to `source[indices[i]]`, or to `source[i]` if `indices` is empty."""
    for i in range(len(target)):
        if len(indices):
            _prefetch_row(source, indices[min(i + _PREFETCH_DISTANCE, len(indices) - 1)])
        source_row = get_row_pointer(source, indices[i] if len(indices) else i)
        target_row = get_row_pointer(target, i)
        for column in range(0, target.shape[1], LANES):
            values = _load_values(source.itemsize, source_row, column)
            _store_values(target.itemsize, target_row, column, values)


@njit(nogil=True, cache=True)
def subtract_rows(
    shard: np.ndarray, indices: np.ndarray, deltas: np.ndarray, start: int, stop: int
) -> None:
    """Subtract `deltas[i]` from `shard[indices[i]]` wherever `start <= indices[i] < stop`.

    `indices` may have duplicates. Threads with disjoint ranges can run concurrently.
    """
    for i in range(len(indices)):
        if start <= indices[i] < stop:
            _prefetch_row(shard, indices[min(i + _PREFETCH_DISTANCE, len(indices) - 1)])
            row = get_row_pointer(shard, indices[i])
            delta_row = get_row_pointer(deltas, i)
            for column in range(0, shard.shape[1], LANES):
                values = load_f32(row, column) - _load_values(deltas.itemsize, delta_row, column)
                store_f32(row, column, values)


@njit(nogil=True, cache=True, error_model="numpy")
def damp_rows(
    before: np.ndarray,
    after: np.ndarray,
    frequencies: np.ndarray,
    table_indices: np.ndarray,
    directions: np.ndarray,
    principal_curvatures: np.ndarray,
    residual_curvatures: np.ndarray,
    exposure: float,
    replica_count: int,
) -> None:
    """Overwrite `before` with `before - after`, scaled as `tasks.words.damping` describes.

    Args:
        before: [rows, width]. The rows before training.
        after: float32 [rows, width]. The rows after one replica's training.
        frequencies: [rows]. The updates of each row per token of text.
        table_indices: [rows]. Each row's index into the next three arrays.
        directions: float32 [tables, LANES, width]. The orthonormal directions of high curvature.
        principal_curvatures: float32 [tables, LANES]. The curvature along each direction.
        residual_curvatures: float32 [tables]. The curvature along all other directions.
        exposure: The learning rate times the number of tokens that all replicas trained on.
        replica_count: The number of replicas whose deltas will be summed.
    """
    width = after.shape[1]
    itemsize = before.itemsize
    corrections = np.zeros((1, LANES), np.float32)
    max_decay = principal_curvatures.max() * exposure

    for i in range(len(before)):
        old_row = get_row_pointer(before, i)
        new_row = get_row_pointer(after, i)
        table = table_indices[i]
        if frequencies[i] * max_decay < _MIN_DAMPED_DECAY:
            for column in range(0, width, LANES):
                delta = _load_values(itemsize, old_row, column) - load_f32(new_row, column)
                _store_values(itemsize, old_row, column, delta)
            continue

        row_exposure = splat_f32(frequencies[i] * exposure)
        basis = get_row_pointer(directions, table)
        residual_decay = row_exposure * splat_f32(residual_curvatures[table])
        residual_factor = _compute_damping_factors(residual_decay, replica_count)

        # Project the delta onto each direction.
        dot0 = dot1 = dot2 = dot3 = dot4 = dot5 = dot6 = dot7 = splat_f32(0.0)
        for column in range(0, width, LANES):
            delta = _load_values(itemsize, old_row, column) - load_f32(new_row, column)
            dot0 = dot0 + delta * load_f32(basis, column)
            dot1 = dot1 + delta * load_f32(basis, width + column)
            dot2 = dot2 + delta * load_f32(basis, 2 * width + column)
            dot3 = dot3 + delta * load_f32(basis, 3 * width + column)
            dot4 = dot4 + delta * load_f32(basis, 4 * width + column)
            dot5 = dot5 + delta * load_f32(basis, 5 * width + column)
            dot6 = dot6 + delta * load_f32(basis, 6 * width + column)
            dot7 = dot7 + delta * load_f32(basis, 7 * width + column)
        projections = sum_lanes((dot0, dot1, dot2, dot3, dot4, dot5, dot6, dot7))

        # The whole delta is scaled by the residual factor, and then corrected along each direction.
        decays = row_exposure * load_f32(get_row_pointer(principal_curvatures, table), 0)
        factors = _compute_damping_factors(decays, replica_count)
        store_f32(get_row_pointer(corrections, 0), 0, projections * (factors - residual_factor))
        correction0 = splat_f32(corrections[0, 0])
        correction1 = splat_f32(corrections[0, 1])
        correction2 = splat_f32(corrections[0, 2])
        correction3 = splat_f32(corrections[0, 3])
        correction4 = splat_f32(corrections[0, 4])
        correction5 = splat_f32(corrections[0, 5])
        correction6 = splat_f32(corrections[0, 6])
        correction7 = splat_f32(corrections[0, 7])
        for column in range(0, width, LANES):
            delta = _load_values(itemsize, old_row, column) - load_f32(new_row, column)
            damped = delta * residual_factor
            damped = damped + correction0 * load_f32(basis, column)
            damped = damped + correction1 * load_f32(basis, width + column)
            damped = damped + correction2 * load_f32(basis, 2 * width + column)
            damped = damped + correction3 * load_f32(basis, 3 * width + column)
            damped = damped + correction4 * load_f32(basis, 4 * width + column)
            damped = damped + correction5 * load_f32(basis, 5 * width + column)
            damped = damped + correction6 * load_f32(basis, 6 * width + column)
            damped = damped + correction7 * load_f32(basis, 7 * width + column)
            _store_values(itemsize, old_row, column, damped)


@force_inline
def _compute_damping_factors(decays: Register, replica_count: int) -> Register:
    """Return the update of one sequential trainer divided by the sum of the replicas' updates.

    `decays` are exposures times curvatures.
    """
    decays = clip_lanes(decays, splat_f32(0.0), splat_f32(_MAX_REPLICA_DECAY * replica_count))
    sequential_gain = _approximate_gain(decays)
    replica_gain = _approximate_gain(decays * splat_f32(1 / replica_count))
    return sequential_gain / replica_gain


@force_inline
def _approximate_gain(x: Register) -> Register:
    """Evaluate (1 - exp(-x)) / x to within 0.3%, from the Taylor series of exp(x)."""
    series = splat_f32(1 / 24) + x * (splat_f32(1 / 120) + x * splat_f32(1 / 720))
    series = splat_f32(1.0) + x * (splat_f32(1 / 2) + x * (splat_f32(1 / 6) + x * series))
    return series / (splat_f32(1.0) + x * series)


@force_inline
def _load_values(itemsize: int, row: int, column: int) -> Register:
    return load_bf16(row, column) if itemsize == _BF16_BYTES else load_f32(row, column)


@force_inline
def _store_values(itemsize: int, row: int, column: int, values: Register) -> None:
    if itemsize == _BF16_BYTES:
        store_bf16(row, column, values)
    else:
        store_f32(row, column, values)


@force_inline
def _prefetch_row(matrix: np.ndarray, row: int) -> None:
    for column in range(0, matrix.shape[1], CACHE_LINE_FLOATS):
        prefetch_line(get_row_pointer(matrix, row), column)
