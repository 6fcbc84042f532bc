"""A softmax over a whole catalog, estimated from a sample of negatives.

The queries and negatives of a step are assigned to *groups* round-robin. A query is scored only
against the negatives of its group, so the cost is linear in the batch size rather than quadratic.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from ...sharding.comm.streams import SideStream
from ..kernels.cpu.softmax import exponentiate_scores
from .cpu_threads import sync_numba_threads

_MASK_LOGIT = np.float32(-1e4)  # added to a score, it removes that score from the softmax
_MIN_KERNEL_BIAS = 10 * float(_MASK_LOGIT)  # replaces the padding's -inf in the CPU kernel
# For fewer scores, the CPU kernel saves less time than it takes to compile.
_MIN_KERNEL_SCORES = 1 << 19
_WIDTH_ALIGNMENT = 8  # a GPU multiplies matrices of other sizes more slowly
_ID_BITS = 32  # a sort key holds the group in its high bits and the id in these low bits


class NegativeSample[Array](NamedTuple):
    """The negatives of a step, in NumPy arrays on the host or in tensors on the device.

    Attributes:
        ids: [groups, width] item ids, always on the host. They are distinct within a group, except
            for padding.
        biases: [groups, width] float32. The logQ correction, log(times drawn / times expected).
            It is -inf for padding.
        positive_indices: [queries] int64. The index in the flattened `ids` of each query's
            positive within its group. It is arbitrary if the group does not contain the positive.
        penalties: [queries] float32, added to each query's score at that index. It masks the
            positive, and is 0 if the group does not contain the positive.
        first_query: The index of this rank's first query among all queries of the step.
    """

    ids: np.ndarray
    biases: Array
    positive_indices: Array
    penalties: Array
    first_query: int

    def to_device(
        self: "NegativeSample[Any]", stream: SideStream
    ) -> "NegativeSample[torch.Tensor]":
        """Return a copy whose arrays, except for `ids`, are on the device."""
        biases, indices, penalties = stream.upload(
            [self.biases, self.positive_indices, self.penalties]
        )
        return NegativeSample(self.ids, biases, indices, penalties, self.first_query)


def group_negatives(
    positives: np.ndarray,
    drawn_ids: np.ndarray,
    expected_counts: np.ndarray,
    group_count: int = 1,
    first_query: int = 0,
) -> NegativeSample[np.ndarray]:
    """Assign the drawn negatives to groups, and merge the duplicates within each group.

    Args:
        positives: The positive item of each of this rank's queries.
        drawn_ids: All negatives of the step, possibly with duplicates.
        expected_counts: For each of `drawn_ids`, its expected number of draws in the step.
        group_count: The number of groups.
        first_query: The index of this rank's first query among all queries of the step.
    """
    query_groups = (first_query + np.arange(len(positives))) % group_count
    positive_keys = (query_groups << _ID_BITS) | positives
    drawn_groups = np.arange(len(drawn_ids)) % group_count
    drawn_keys = (drawn_groups << _ID_BITS) | drawn_ids
    keys, first_draws, draw_counts = np.unique(drawn_keys, return_index=True, return_counts=True)

    group_sizes = np.bincount(keys >> _ID_BITS, minlength=group_count)
    padding = -group_sizes.max() % _WIDTH_ALIGNMENT
    is_used = np.arange(group_sizes.max() + padding) < group_sizes[:, None]
    ids = np.full(is_used.shape, drawn_ids[0])
    ids[is_used] = drawn_ids[first_draws]
    biases = np.full(is_used.shape, -np.inf, np.float32)
    biases[is_used] = np.log(draw_counts * group_count / expected_counts[first_draws])

    key_indices = keys.searchsorted(positive_keys).clip(max=len(keys) - 1)
    positive_indices = np.flatnonzero(is_used)[key_indices]
    penalties = np.where(keys[key_indices] == positive_keys, _MASK_LOGIT, np.float32(0))
    return NegativeSample(ids, biases, positive_indices, penalties, first_query)


def compute_sampled_softmax_loss(
    queries: torch.Tensor,
    positives: torch.Tensor,
    negatives: torch.Tensor,
    sample: NegativeSample[torch.Tensor],
    negative_weight: float = 1,
) -> torch.Tensor:
    """Compute each query's softmax loss. A query's positive never counts as its negative.

    Args:
        queries: [queries, dim].
        positives: [queries, dim], the vector of each query's positive item.
        negatives: [groups * width, dim], a vector for each of the flattened `sample.ids`.
        sample: The negatives' grouping and logQ corrections.
        negative_weight: Multiplies the negatives' log-sum-exp (Wu et al., 2024).

    Returns:
        [queries] float32 losses.
    """
    queries = to_autocast_dtype(queries)
    query_count = len(queries)
    group_count, width = sample.biases.shape
    leading_padding = sample.first_query % group_count
    trailing_padding = -(sample.first_query + query_count) % group_count

    def split_into_groups(rows: torch.Tensor) -> torch.Tensor:
        """Convert [queries, n] to [groups, queries per group, n]."""
        if leading_padding or trailing_padding:
            rows = functional.pad(rows, [0, 0, leading_padding, trailing_padding])
        return rows.unflatten(0, (-1, group_count)).transpose(0, 1)

    grouped_negatives = negatives.to(queries.dtype).unflatten(0, (group_count, width))
    positive_columns = split_into_groups(sample.positive_indices[:, None] % width)
    penalties = split_into_groups(sample.penalties[:, None])
    grouped_log_sums = _LogSumExp.apply(
        split_into_groups(queries),
        grouped_negatives,
        sample.biases[:, None],
        positive_columns,
        penalties,
    )

    positive_scores = (queries.float() * positives.float()).sum(1)
    log_sums = grouped_log_sums.T.flatten()[leading_padding : leading_padding + query_count]
    return functional.softplus(negative_weight * log_sums - positive_scores)


def to_autocast_dtype(tensor: torch.Tensor) -> torch.Tensor:
    """Cast `tensor` to the dtype of matrix products: bfloat16 under autocast, otherwise float32."""
    is_bf16 = torch.is_autocast_enabled(tensor.device.type)
    return tensor.to(torch.bfloat16 if is_bf16 else torch.float32)


def exponentiate_with_torch(
    scores: torch.Tensor, biases: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Replace `scores` in place with exp(scores + biases - row maximum).

    Args:
        scores: [groups, queries, width] float32.
        biases: [groups, 1, width] float32.

    Returns:
        The row maxima that were subtracted, and the row sums. Both are [groups, queries, 1].
    """
    maxima = scores.add_(biases).amax(2, keepdim=True)
    sums = scores.sub_(maxima).exp_().sum(2, keepdim=True)
    return maxima, sums


def exponentiate_with_kernel(
    scores: torch.Tensor, biases: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Do the same as `exponentiate_with_torch` in one fused CPU kernel."""
    maxima, sums = scores.new_empty(2, *scores.shape[:2])
    finite_biases = biases[:, 0].clamp_min(_MIN_KERNEL_BIAS)
    sync_numba_threads()
    exponentiate_scores(scores.numpy(), finite_biases.numpy(), maxima.numpy(), sums.numpy())
    return maxima[..., None], sums[..., None]


class _LogSumExp(torch.autograd.Function):
    """The log-sum-exp of each query's scores against the negatives of its group.

    It works in place, where autograd would make about six copies of the scores.
    """

    @staticmethod
    def forward(
        ctx: Any,
        queries: torch.Tensor,
        negatives: torch.Tensor,
        biases: torch.Tensor,
        positive_columns: torch.Tensor,
        penalties: torch.Tensor,
    ) -> torch.Tensor:
        with torch.autocast(queries.device.type, enabled=False):
            scores = (queries @ negatives.mT).float()
        scores.scatter_add_(2, positive_columns, penalties)

        if scores.is_cpu and scores.numel() >= _MIN_KERNEL_SCORES:
            maxima, sums = exponentiate_with_kernel(scores, biases)
        else:
            maxima, sums = exponentiate_with_torch(scores, biases)
        exponentials = scores.to(queries.dtype)
        ctx.save_for_backward(queries, negatives, exponentials, sums)
        return (maxima + sums.log())[..., 0]

    @staticmethod
    def backward(ctx: Any, *output_gradients: torch.Tensor) -> Any:
        queries, negatives, exponentials, sums = ctx.saved_tensors
        (gradient,) = output_gradients
        scales = (gradient[..., None] / sums).to(queries.dtype)
        query_gradient = (exponentials @ negatives).mul_(scales)
        negative_gradient = exponentials.mT @ (queries * scales)
        return query_gradient, negative_gradient, None, None, None
