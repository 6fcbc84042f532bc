"""Deltas: finding the rows that differ from a base export, and writing them to Parquet by key."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ...sharding.comm.communicator import Communicator
from ...sharding.errors import UserError
from ..arrays import iterate_id_blocks, to_vector_column
from .array_formats import IDENTITY_METADATA_KEY
from .matrix import KeyedMatrix
from .output import Output

# Keys of a delta's Parquet metadata.
BASE_IDENTITY_KEY = "shardvec.base"  # the identity of the state that the delta applies to
BASE_PATH_KEY = "shardvec.base_path"  # the path of that export, relative to the delta's directory

_VECTOR_TYPE = pa.list_(pa.float32())


class DeltaBase(NamedTuple):
    """The state that a delta applies to."""

    identity: str
    path: Path | None  # None if the base is a checkpoint and not an export
    open_vectors: Callable[
        [str | None], KeyedMatrix
    ]  # opens a table, or for None the model's vectors

    def get_relative_path(self, output: Path) -> str:
        """Return the base's path relative to the directory of `output`; empty if it has none."""
        if self.path is None:
            return ""
        return os.path.relpath(self.path.absolute(), output.absolute().parent)


def require_same_dim(vectors: KeyedMatrix, base: KeyedMatrix) -> None:
    if base.dim != vectors.dim:
        raise UserError(
            f"--since has vectors of length {base.dim}, and this export has length {vectors.dim}."
        )


def find_changed_rows(
    rows: np.ndarray, base: KeyedMatrix, base_ids: np.ndarray, is_in_base: np.ndarray
) -> np.ndarray:
    """Return a mask of the rows that a delta must contain: the new ones, and those that differ.

    Args:
        rows: The current vectors, [n, dim].
        base: The vectors that the delta applies to.
        base_ids: The id of each row in `base`, [n]. Ignored where `is_in_base` is false.
        is_in_base: Whether the row has a counterpart in `base`, [n].
    """
    is_changed = ~is_in_base
    is_changed[is_in_base] = (rows[is_in_base] != base.read_vectors(base_ids[is_in_base])).any(
        axis=1
    )
    return is_changed


def write_delta(vectors: KeyedMatrix, base: DeltaBase, table: str | None, output: Output) -> int:
    """Write the keys whose vectors differ from `base`. A removed key has a null vector.

    Every rank must call this.

    Returns:
        The number of keys in the delta.
    """
    base_vectors = base.open_vectors(table)
    require_same_dim(vectors, base_vectors)

    metadata = {
        IDENTITY_METADATA_KEY: vectors.identity,
        BASE_IDENTITY_KEY: base.identity,
        BASE_PATH_KEY: base.get_relative_path(output.path),
    }
    schema = pa.schema({"key": pa.string(), "vector": _VECTOR_TYPE}, metadata)
    key_count = 0

    def iterate_batches() -> Iterator[pa.RecordBatch]:
        nonlocal key_count
        for keys, vector_array in _iterate_changes(vectors, base_vectors, output.communicator):
            key_count += len(keys)
            yield pa.record_batch([keys, vector_array], names=schema.names).cast(schema)

    output.write_parquet(
        schema,
        iterate_batches(),
        use_dictionary=False,
        compression={"key": "zstd"},
        write_page_checksum=True,
    )
    return int(output.communicator.all_reduce_sum(key_count))


def _iterate_changes(
    vectors: KeyedMatrix, base: KeyedMatrix, communicator: Communicator
) -> Iterator[tuple[pa.Array, pa.Array]]:
    """Yield blocks of this rank's keys and vectors: the changed ones, and then the removed."""
    for block in iterate_id_blocks(len(vectors), vectors.dim, communicator):
        ids = vectors.filter_occupied_ids(block)
        keys = vectors.get_keys(ids)
        rows = vectors.read_vectors(ids)
        base_ids = base.lookup_exact_keys(keys)
        is_changed = find_changed_rows(rows, base, base_ids, base_ids < len(base))
        yield keys.filter(is_changed), to_vector_column(rows[is_changed])

    for base_ids in iterate_id_blocks(len(base), 0, communicator):
        keys = base.get_keys(base_ids).drop_null()
        removed_keys = keys.filter(vectors.lookup_exact_keys(keys) >= len(vectors))
        yield removed_keys, pa.nulls(len(removed_keys), _VECTOR_TYPE)
