"""`pool_rows` for deduplicated rows on a GPU, as one kernel forward and one backward.

PyTorch would convert the rows to fp32 first, and sort the slots again to sum their gradients.
"""

from typing import Any

import torch
import triton
import triton.language as tl

_VALUES_PER_WARP = 1024
_MIN_TILE = 2
_MAX_TILE = 16


@triton.jit(do_not_specialize=["count"])
def pool_kernel(
    rows, slots, offsets, weights, sums, count,
    IS_BACKWARD: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Each program handles one bag, or without `offsets` a tile of the `count` slots.

    The backward pass reads the gradient from `sums`, and adds it atomically to `rows`.
    `COLUMNS` is `WIDTH` rounded up to a power of two.
    """
    program = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, COLUMNS)[None, :]
    if offsets is None:
        start = program * TILE
        stop = tl.minimum(program * TILE + TILE, count)
        output_rows = start + tl.arange(0, TILE)[:, None]
        output_pointers = sums + output_rows * WIDTH + columns
        output_mask = (output_rows < stop) & (columns < WIDTH)
    else:
        start = tl.load(offsets + program)
        stop = tl.load(offsets + program + 1)
        output_pointers = sums + program * WIDTH + columns
        output_mask = columns < WIDTH

    total = tl.zeros([TILE, COLUMNS], tl.float32)
    if IS_BACKWARD:
        total += tl.load(output_pointers, output_mask, 0).to(tl.float32)
    for tile_start in range(start, stop, TILE):
        indices = tile_start + tl.arange(0, TILE)[:, None]
        pointers = rows + tl.load(slots + indices, indices < stop, 0).to(tl.int64) * WIDTH + columns
        mask = (indices < stop) & (columns < WIDTH)
        weight = 1.0
        if weights is not None:
            weight = tl.load(weights + indices, indices < stop, 0)
        if IS_BACKWARD:
            tl.atomic_add(pointers, total * weight, mask, sem="relaxed")
        else:
            total += tl.load(pointers, mask, 0).to(tl.float32) * weight
    if not IS_BACKWARD:
        result = total if offsets is None else tl.sum(total, 0, keep_dims=True)
        tl.store(output_pointers, result, output_mask)


class GpuPool(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: torch.Tensor,
        slots: torch.Tensor,
        offsets: torch.Tensor | None,
        weights: torch.Tensor | None,
    ) -> Any:
        ctx.bags = slots, offsets, weights
        ctx.rows_shape = rows.shape
        bag_count = len(slots) if offsets is None else len(offsets) - 1
        sums = rows.new_empty(bag_count, rows.shape[1])
        _launch_kernel(rows.contiguous(), slots, offsets, weights, sums, is_backward=False)
        return sums

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        slots, offsets, weights = ctx.bags
        gradient = gradients[0].contiguous()
        row_gradients = gradient.new_zeros(ctx.rows_shape, dtype=torch.float32)
        _launch_kernel(row_gradients, slots, offsets, weights, gradient, is_backward=True)
        return row_gradients, None, None, None


def _launch_kernel(
    rows: torch.Tensor,
    slots: torch.Tensor,
    offsets: torch.Tensor | None,
    weights: torch.Tensor | None,
    sums: torch.Tensor,
    is_backward: bool,
) -> None:
    bag_count, width = sums.shape
    columns = triton.next_power_of_2(width)
    tile = min(max(_VALUES_PER_WARP // columns, _MIN_TILE), _MAX_TILE)
    program_count = triton.cdiv(bag_count, tile) if offsets is None else bag_count
    if program_count:
        pool_kernel[(program_count,)](
            rows, slots, offsets, weights, sums, bag_count,
            IS_BACKWARD=is_backward, WIDTH=width, COLUMNS=columns, TILE=tile, num_warps=1,
        )  # fmt: skip
