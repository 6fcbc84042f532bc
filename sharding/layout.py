"""The permutation that maps a table's ids to its rows.

Ids are assigned in order of decreasing frequency, and a shard is a contiguous range of rows, so
storing id i in row i would send most lookups to rank 0. Instead, ids are distributed round-robin
over buckets of consecutive rows, and successive ids' buckets are spaced by the golden ratio. Every
range of rows then holds an even fraction of the frequent ids, while a range of ids still maps to
a few long runs of rows, which keeps the reads of an export sequential.
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Self, TypeVar

if TYPE_CHECKING:
    import numpy as np
    import torch

# The dtype must be int64, because `ids * stride` overflows 32 bits.
Indices = TypeVar("Indices", "np.ndarray", "torch.Tensor")

MAX_BUCKETS = 4096
_INVERSE_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class Addressing(NamedTuple):
    """The arguments of `compute_addresses` for one table. The defaults map each id to itself."""

    bucket_count: int = 1
    stride: int = 1
    depth: int = 1
    rows_per_rank: int = 1
    gap: int = 0
    offset: int = 0


def compute_addresses(
    ids: Indices,
    bucket_count: int,
    stride: int,
    depth: int,
    rows_per_rank: int,
    gap: int,
    offset: int,
) -> Indices:
    """Map a table's ids to addresses: row indices in the physical table that all tables share.

    The CPU kernels also compile this function with Numba, and call it with scalars.

    Args:
        ids: The ids, of any shape.
        bucket_count: `RowLayout.buckets`.
        stride: `RowLayout.stride`.
        depth: `RowLayout.depth`.
        rows_per_rank: The number of this table's rows in each rank's shard.
        gap: The number of other tables' rows between two ranks' slices of this table.
        offset: The address of this table's first row.
    """
    rows = ids * stride % bucket_count * depth + ids // bucket_count
    return rows + rows // rows_per_rank * gap + offset


@dataclass(frozen=True)
class RowLayout:
    """The parameters of one table's permutation. Checkpoint manifests store these fields.

    Attributes:
        size: The number of ids. The remaining `row_count - size` rows are padding.
        buckets: The number of buckets.
        stride: The distance, in buckets, between consecutive ids. It is coprime with `buckets`.
        depth: The number of rows in each bucket.
    """

    size: int
    buckets: int
    stride: int
    depth: int

    @classmethod
    def from_size(cls, size: int, group_count: int | None = None) -> Self:
        """Choose the layout for `size` ids. If given, `id % group_count` orders the rows."""
        if group_count:
            bucket_count = min(size, group_count)
            stride = 1
        else:
            bucket_count = min(size, MAX_BUCKETS)
            stride = round(bucket_count * _INVERSE_GOLDEN_RATIO)
        while math.gcd(stride, bucket_count) != 1:
            stride += 1

        # An even depth would map the most frequent rows to the same few CPU cache sets.
        odd_depth = math.ceil(size / bucket_count) | 1
        return cls(size, bucket_count, stride, odd_depth)

    @property
    def row_count(self) -> int:
        """The number of rows, including padding."""
        return self.buckets * self.depth

    def compute_row_indices(self, ids: Indices) -> Indices:
        """Return the index of the row that stores each id."""
        return compute_addresses(ids, *Addressing(self.buckets, self.stride, self.depth))

    def compute_ids(self, rows: Indices) -> Indices:
        """Return the id that each row stores. Padding rows map to ids of `size` or more."""
        inverse_stride = pow(self.stride, -1, self.buckets)
        return rows // self.depth * inverse_stride % self.buckets + rows % self.depth * self.buckets
