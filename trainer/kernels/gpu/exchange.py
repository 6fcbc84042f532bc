"""The kernels of `kernels.cpu.exchange`, for a GPU."""

import triton
import triton.language as tl

from .rows import add_rows, load_rows


@triton.jit
def _locate_tile(count, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, TILE: tl.constexpr):
    """Return this program's row indices in a [count, WIDTH] matrix, their offsets, and a mask."""
    indices = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    columns = tl.arange(0, COLUMNS)
    mask = (indices < count)[:, None] & (columns < WIDTH)[None, :]
    return indices, indices[:, None] * WIDTH + columns[None, :], mask


@triton.jit(do_not_specialize=["count"])
def copy_rows(
    shard, local_rows, buffer, count, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, TILE: tl.constexpr
):
    """buffer = shard[local_rows], converted to the buffer's dtype."""
    indices, offsets, mask = _locate_tile(count, WIDTH, COLUMNS, TILE)
    slots = tl.load(local_rows + indices, indices < count, 0)
    values = load_rows((shard, 0, 0), slots, indices < count, WIDTH, COLUMNS)
    tl.store(buffer + offsets, values, mask)


@triton.jit(do_not_specialize=["count"])
def subtract_rows(
    shard, local_rows, buffer, count, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, TILE: tl.constexpr
):
    """shard[local_rows] -= buffer, where `local_rows` may repeat."""
    indices, offsets, mask = _locate_tile(count, WIDTH, COLUMNS, TILE)
    slots = tl.load(local_rows + indices, indices < count, 0)
    updates = tl.load(buffer + offsets, mask, 0)
    add_rows((shard, 0, 0), slots, indices < count, -updates.to(tl.float32), WIDTH)


@triton.jit
def _compute_progress(exposure):
    """Return 1 - exp(-exposure), by its Taylor series where the subtraction would cancel."""
    return tl.where(exposure < 0.01, exposure * (1 - exposure / 2), 1 - tl.exp(-exposure))


@triton.jit
def _compute_damping(exposure, replicas):
    """Return one sequential trainer's progress, divided by the sum of the replicas'."""
    exposure = tl.maximum(exposure, 1e-6)
    return _compute_progress(exposure) / (replicas * _compute_progress(exposure / replicas))


@triton.jit
def _load_column_block(
    before, after, directions, indices, count, first_column,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, DIRECTIONS: tl.constexpr,
):  # fmt: skip
    """Return a block's offsets, its mask, `before - after`, and both tables' directions."""
    columns = first_column + tl.arange(0, COLUMNS)[None, :]
    direction_indices = tl.arange(0, 2 * DIRECTIONS)[:, None]
    offsets = indices[:, None] * WIDTH + columns
    mask = (indices < count)[:, None] & (columns < WIDTH)
    update = tl.load(before + offsets, mask, 0).to(tl.float32) - tl.load(after + offsets, mask, 0)
    basis = tl.load(directions + direction_indices * WIDTH + columns, columns < WIDTH, 0)
    return offsets, mask, update, basis


@triton.jit(do_not_specialize=["count"])
def damp_rows(
    before, after, frequencies, tables, directions, principal_curvatures, residual_curvatures,
    exposure, replicas, count,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr, TILE: tl.constexpr, DIRECTIONS: tl.constexpr,
):  # fmt: skip
    """Overwrite `before` with the damped `before - after`. `words.damping` has the arguments.

    Here `COLUMNS` is the number of columns processed at once, so that wide rows fit in shared
    memory. The first loop projects the updates on the directions, and the second rescales them.
    """
    indices = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    direction_indices = tl.arange(0, 2 * DIRECTIONS)
    table = tl.load(tables + indices, indices < count, 0).to(tl.int32)
    exposures = tl.load(frequencies + indices, indices < count, 0) * exposure
    residual_exposures = exposures * tl.load(residual_curvatures + table)
    residual_factors = _compute_damping(residual_exposures, replicas)[:, None]
    curvatures = tl.load(principal_curvatures + direction_indices)[None, :]
    corrections = _compute_damping(exposures[:, None] * curvatures, replicas) - residual_factors

    projections = tl.zeros([TILE, 2 * DIRECTIONS], tl.float32)
    for first_column in range(0, WIDTH, COLUMNS):
        _, _, update, basis = _load_column_block(
            before, after, directions, indices, count, first_column, WIDTH, COLUMNS, DIRECTIONS
        )
        projections = tl.dot(update, tl.trans(basis), projections, input_precision="tf32x3")
    is_of_table = direction_indices[None, :] // DIRECTIONS == table[:, None]
    projections *= tl.where(is_of_table, corrections, 0)

    for first_column in range(0, WIDTH, COLUMNS):
        offsets, mask, update, basis = _load_column_block(
            before, after, directions, indices, count, first_column, WIDTH, COLUMNS, DIRECTIONS
        )
        result = tl.dot(projections, basis, update * residual_factors, input_precision="tf32x3")
        tl.store(before + offsets, result, mask)
