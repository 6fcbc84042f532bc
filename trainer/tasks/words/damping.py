"""Combining the updates that several replicas made to the same rows.

Along a direction of curvature h, n steps of SGD at learning rate r move a row the fraction
1 - exp(-n r h) of the way to its optimum. Suppose that R replicas each take n / R of the steps. The
sum of their deltas is correct while n r h is small, and overshoots R-fold once it is large; the
opposite holds for their mean. Scaling the sum by the ratio of the sequential fraction to the summed
fractions is correct in both cases.

A few directions, which all word vectors share, have much higher curvature than the rest. Each of
these *principal* directions is scaled by its own ratio.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch.nn import functional

from ...kernels.cpu.simd import LANES

DIRECTION_COUNT = LANES
# A row that each rank expects to update more often per step is *contended*. It needs damping, so
# even its owner trains a copy.
MAX_UNCONTENDED_UPDATES = 2

_SUBSPACE_ITERATIONS = 4
_MAX_FACTOR_VALUE = 1e6


class Curvatures(NamedTuple):
    """For each table, an approximate Hessian of the loss for one update of a typical row.

    Attributes:
        directions: [tables, DIRECTION_COUNT, width]. The orthonormal principal directions.
        principal: [tables, DIRECTION_COUNT]. The curvature along each of them.
        residual: [tables]. An upper estimate for all other directions. With their mean curvature,
            the steepest of them would overshoot.
    """

    directions: torch.Tensor
    principal: torch.Tensor
    residual: torch.Tensor

    @classmethod
    def from_factors(cls, factors: Sequence[torch.Tensor], dim: int) -> Self:
        """Approximate each table's Hessian `factor.T @ factor`. Columns from `dim` are padding."""
        per_table = [_find_principal_directions(factor, dim) for factor in factors]
        directions, principal, residual = zip(*per_table, strict=True)
        return cls(torch.stack(directions), torch.stack(principal), torch.stack(residual))


class Damping(NamedTuple):
    """The parameters of the `damp_rows` kernels for a set of rows."""

    frequencies: torch.Tensor  # [rows]: updates per token of text
    table_indices: torch.Tensor  # [rows]: the index into `curvatures`
    curvatures: Curvatures
    exposure: float  # the learning rate times the tokens that all replicas together trained on
    replica_count: int

    def select_rows(self, rows: slice) -> Self:
        return self._replace(
            frequencies=self.frequencies[rows], table_indices=self.table_indices[rows]
        )


def _find_principal_directions(
    factor: torch.Tensor, dim: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return one table's fields of `Curvatures`, computed by subspace iteration."""
    # Divergence is reported from the loss, so it must not cause a failure here.
    factor = factor.nan_to_num(0, 0, 0).clamp(-_MAX_FACTOR_VALUE, _MAX_FACTOR_VALUE)
    basis = torch.eye(factor.shape[1], min(DIRECTION_COUNT, dim), device=factor.device)
    for _ in range(_SUBSPACE_ITERATIONS):
        basis = torch.linalg.qr(factor.T @ (factor @ basis)).Q
    curvatures = (factor @ basis).square().sum(0)

    padding = [0, DIRECTION_COUNT - basis.shape[1]]
    directions = functional.pad(basis, padding).T.contiguous()
    return directions, functional.pad(curvatures, padding), curvatures.min()
