"""The fused kernel for DLRM's pairwise dot products."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from shardvec.trainer.modules.interactions import PairwiseDotsKernel, compute_dots_with_torch


@given(
    batch_size=st.integers(0, 130),
    field_count=st.integers(2, 30),
    width=st.sampled_from([8, 24, 64]),
)
def test_products_and_gradients_match_pytorch(batch_size, field_count, width):
    generator = torch.Generator().manual_seed(0)
    vectors = torch.randn(batch_size, field_count, width, generator=generator, requires_grad=True)
    field_groups = [group.contiguous() for group in vectors.split([1, field_count - 1], dim=1)]

    actual = PairwiseDotsKernel.apply(*field_groups)
    expected = compute_dots_with_torch(*field_groups)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)

    output_gradient = torch.randn(expected.shape, generator=generator)
    actual_gradient = torch.autograd.grad(actual, vectors, output_gradient, retain_graph=True)
    expected_gradient = torch.autograd.grad(expected, vectors, output_gradient)
    torch.testing.assert_close(actual_gradient, expected_gradient, atol=1e-4, rtol=1e-4)
