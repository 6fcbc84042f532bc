"""Views that present a `KeyedMatrix` with fewer rows or transformed vectors, without a copy."""

import numpy as np
import pyarrow as pa

from ...sharding.comm.communicator import Communicator
from ...sharding.errors import UserError
from ..arrays import iterate_id_blocks, l2_normalize
from .matrix import KeyedMatrix


class CompactedMatrix(KeyedMatrix):
    """The rows of `source` that have a key, renumbered consecutively.

    Args:
        source: The matrix to compact.
        vacant_ids: All vacant ids of `source`, in ascending order.
    """

    def __init__(self, source: KeyedMatrix, vacant_ids: np.ndarray) -> None:
        self.source = source
        self.dim = source.dim
        self.identity = source.identity
        self.BIN_FORMAT = source.BIN_FORMAT
        # For each vacant id, the number of occupied ids that precede it.
        self._gap_positions = vacant_ids - np.arange(len(vacant_ids))

    def __len__(self) -> int:
        return len(self.source) - len(self._gap_positions)

    def to_source_ids(self, ids: np.ndarray) -> np.ndarray:
        """Convert ids of this view to ids of `source`."""
        return ids + self._gap_positions.searchsorted(ids, "right")

    def get_keys(self, ids: np.ndarray) -> pa.Array:
        return self.source.get_keys(self.to_source_ids(ids))

    def read_vectors(self, ids: np.ndarray) -> np.ndarray:
        return self.source.read_vectors(self.to_source_ids(ids))


def drop_vacant_ids(source: KeyedMatrix, communicator: Communicator) -> KeyedMatrix:
    """Return a compacted view of `source`, or `source` if it has no vacant ids. Collective."""
    local_vacant_ids = [np.arange(0)]  # A rank's partition may be empty.
    for ids in iterate_id_blocks(len(source), 0, communicator):
        local_vacant_ids.append(ids[source.is_vacant(ids)])

    vacant_ids = communicator.all_gather_rows(np.concatenate(local_vacant_ids))
    return CompactedMatrix(source, vacant_ids) if len(vacant_ids) else source


class TransformedMatrix(KeyedMatrix):
    """The vectors of `source`, truncated and then optionally scaled to unit L2 norm.

    Args:
        source: The matrix to transform.
        dim: The number of leading values to retain, or None for all of them.
        normalize: Whether to scale each truncated vector to unit L2 norm.
    """

    def __init__(self, source: KeyedMatrix, dim: int | None, normalize: bool) -> None:
        self._source = source
        self._normalize = normalize
        self.dim = dim or source.dim
        self.identity = source.identity
        if self.dim > source.dim:
            raise UserError(
                f"--dim can be at most {source.dim}, the dimension of these vectors; got {dim}."
            )

    def __len__(self) -> int:
        return len(self._source)

    def get_keys(self, ids: np.ndarray) -> pa.Array:
        return self._source.get_keys(ids)

    def lookup_exact_keys(self, keys: pa.Array) -> np.ndarray:
        return self._source.lookup_exact_keys(keys)

    def read_vectors(self, ids: np.ndarray) -> np.ndarray:
        rows = np.ascontiguousarray(self._source.read_vectors(ids)[:, : self.dim])
        return l2_normalize(rows) if self._normalize else rows
