"""Expanding deduplicated rows to the ids that requested them, and summing them by bag."""

import torch
from torch.nn import functional


def pool_rows(
    rows: torch.Tensor,
    slots: torch.Tensor | None,
    offsets: torch.Tensor | None,
    weights: torch.Tensor | None,
) -> torch.Tensor:
    """Gather `rows[slots]`, and sum the result by bag if `offsets` is given. Differentiable.

    Args:
        rows: [row_count, width].
        slots: [id_count] indices into `rows`, or None if `rows` has one row per id.
        offsets: [bag_count + 1] bounds of the bags among the ids.
        weights: [id_count] factors for the terms of the sums.

    Returns:
        [bag_count, width], or [id_count, width] without `offsets`, in the dtype of `rows`.
    """
    if rows.is_cuda and slots is not None:
        from .gpu_pooling import GpuPool

        return GpuPool.apply(rows, slots, offsets, weights)

    values = rows.float()  # a frequent row's gradient has too many terms to sum in 16 bits
    if offsets is None:
        result = values if slots is None else values.index_select(0, slots)
    elif slots is None:
        bag_indices = torch.repeat_interleave(offsets.diff(), output_size=len(rows))
        terms = values if weights is None else values * weights[:, None]
        result = values.new_zeros(len(offsets) - 1, rows.shape[1]).index_add(0, bag_indices, terms)
    else:
        result = functional.embedding_bag(
            slots, values, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True
        )
    return result.to(rows.dtype)
