"""The fused kernel that exponentiates the scores of a sampled softmax."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from shardvec.trainer.modules.sampled_softmax import (
    exponentiate_with_kernel,
    exponentiate_with_torch,
)


@given(
    seed=st.integers(0, 99),
    column_count=st.integers(1, 40),
    score_offset=st.sampled_from([-300, -2, 0, 50]),
)
def test_exponentials_maxima_and_sums_match_pytorch(seed, column_count, score_offset):
    torch.manual_seed(seed)
    scores = 9 * torch.randn(3, 5, column_count) + score_offset
    biases = torch.randn(3, 1, column_count)
    biases[1, 0, 1:] = -torch.inf  # one group has all but its first column masked

    # Both functions overwrite the scores with their exponentials.
    actual = scores.clone()
    expected = scores.clone()
    actual_maxima_and_sums = exponentiate_with_kernel(actual, biases)
    expected_maxima_and_sums = exponentiate_with_torch(expected, biases)

    torch.testing.assert_close(actual_maxima_and_sums, expected_maxima_and_sums)
    torch.testing.assert_close(actual, expected)
