"""Dot products between all pairs of fields."""

import math
from typing import Any

import torch

from ..kernels.cpu.pair_products import compute_pair_gradients, compute_pair_products
from ..kernels.cpu.simd import LANES
from .cpu_threads import sync_numba_threads

# For smaller inputs, the CPU kernel saves less time than it takes to compile.
_MIN_KERNEL_ELEMENTS = 1 << 19


def compute_pairwise_dots(head: torch.Tensor, tail: torch.Tensor) -> torch.Tensor:
    """Compute the dot product of every pair among an example's n vectors.

    The vectors come in two tensors, so that the CPU kernel need not concatenate them.

    Args:
        head: [batch, k, dim], the first k vectors.
        tail: [batch, n - k, dim], the others.

    Returns:
        [batch, n (n - 1) / 2], the upper triangle of the Gram matrix in row-major order.
    """
    uses_kernel = (
        not torch.compiler.is_compiling()
        and tail.is_cpu
        and tail.shape[2] % LANES == 0
        and tail.numel() >= _MIN_KERNEL_ELEMENTS
    )
    if uses_kernel:
        return PairwiseDotsKernel.apply(head.float().contiguous(), tail.float().contiguous())
    return compute_dots_with_torch(head, tail)


def compute_dots_with_torch(head: torch.Tensor, tail: torch.Tensor) -> torch.Tensor:
    """Implement `compute_pairwise_dots` with torch operations."""
    vectors = torch.cat([head, tail], dim=1)
    count = vectors.shape[1]
    rows, columns = torch.triu_indices(count, count, offset=1, device=vectors.device)
    return (vectors @ vectors.mT).flatten(1).index_select(1, rows * count + columns)


class PairwiseDotsKernel(torch.autograd.Function):
    """Implements `compute_pairwise_dots` with CPU kernels, for contiguous float32 tensors."""

    @staticmethod
    def forward(ctx: Any, head: torch.Tensor, tail: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(head, tail)
        pair_count = math.comb(head.shape[1] + tail.shape[1], 2)
        products = tail.new_empty(len(tail), pair_count)
        sync_numba_threads()
        compute_pair_products(head.detach().numpy(), tail.detach().numpy(), products.numpy())
        return products

    @staticmethod
    def backward(ctx: Any, *output_gradients: torch.Tensor) -> Any:
        head, tail = ctx.saved_tensors
        (product_gradient,) = output_gradients
        head_gradient = torch.empty_like(head)
        tail_gradient = torch.empty_like(tail)
        compute_pair_gradients(
            head.detach().numpy(),
            tail.detach().numpy(),
            product_gradient.contiguous().detach().numpy(),
            head_gradient.numpy(),
            tail_gradient.numpy(),
        )
        return head_gradient, tail_gradient
