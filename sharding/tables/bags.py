"""The ids that a step looks up, grouped into bags whose rows are summed."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.nn import functional


class Bags(NamedTuple):
    """A rank's lookups in one physical table. All tensors are on its device.

    Attributes:
        addresses: [id_count] int64, possibly repeated.
        offsets: [bag_count + 1] int64 bounds of the bags, or None if every bag has one id.
        weights: [id_count] float32 factors for the terms of the sums.
        inverse_counts: [id_count] float32: 1 / the id's frequency in the training data. Given if
            the rows have an L2 penalty.
        is_trained: [id_count] bool: false for the ids of frozen tables, if there are any.
    """

    addresses: torch.Tensor
    offsets: torch.Tensor | None = None
    weights: torch.Tensor | None = None
    inverse_counts: torch.Tensor | None = None
    is_trained: torch.Tensor | None = None

    @property
    def is_regularized(self) -> bool:
        """Whether `regularize_rows` changes the gradient, and so needs the rows before pooling."""
        return self.inverse_counts is not None or self.is_trained is not None

    def compute_lengths(self) -> torch.Tensor:
        """Return the number of ids in each bag."""
        return torch.ones_like(self.addresses) if self.offsets is None else self.offsets.diff()


def concatenate_bags(parts: Sequence[Bags]) -> Bags:
    """Join several sets of bags, so that one lookup and one fused update serve them all."""
    if len(parts) == 1:
        return parts[0]

    def concatenate(columns: list[torch.Tensor | None], default: float) -> torch.Tensor | None:
        example = next((column for column in columns if column is not None), None)
        if example is None:
            return None
        return torch.cat(
            [
                example.new_full(part.addresses.shape, default) if column is None else column
                for part, column in zip(parts, columns, strict=True)
            ]
        )

    offsets = None
    if any(part.offsets is not None for part in parts):
        offsets = compute_offsets(torch.cat([part.compute_lengths() for part in parts]))
    return Bags(
        torch.cat([part.addresses for part in parts]),
        offsets,
        concatenate([part.weights for part in parts], default=1),
        concatenate([part.inverse_counts for part in parts], default=0),
        concatenate([part.is_trained for part in parts], default=True),
    )


def compute_offsets(lengths: torch.Tensor) -> torch.Tensor:
    """Return the [bag_count + 1] int64 bounds of consecutive bags with these `lengths`."""
    return functional.pad(lengths.cumsum(0), [1, 0])


def regularize_rows(rows: torch.Tensor, bags: Bags, l2: float) -> None:
    """Add the L2 penalty to the gradient of `rows`, and zero the gradient of frozen tables.

    Each occurrence of an id adds the fraction `inverse_counts` of its row's penalty. Over an epoch
    that sums to the penalty on the whole table, at the cost of only the rows that are looked up
    (Zhou et al., 2018).

    Args:
        rows: [id_count, dim]: the row of each of `bags.addresses`.
        bags: The per-id `inverse_counts` and `is_trained`.
        l2: The penalty's coefficient, divided by the number of examples in the step.
    """
    if not rows.requires_grad or not bags.is_regularized:
        return
    values = rows.detach()

    def adjust_gradient(gradient: torch.Tensor) -> torch.Tensor:
        if bags.inverse_counts is not None:
            fractions = bags.inverse_counts.to(values.dtype)[:, None]
            gradient = gradient.addcmul(values, fractions, value=l2)
        if bags.is_trained is not None:
            gradient = gradient * bags.is_trained[:, None]
        return gradient

    rows.register_hook(adjust_gradient)
