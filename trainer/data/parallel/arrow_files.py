"""Scratch files that hold named arrays of different lengths, in Arrow's IPC format."""

from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa


def write_columns(path: Path, columns: Mapping[str, pa.Array | np.ndarray]) -> None:
    # The columns of a record batch must have one length, so each becomes a single list.
    lists = {
        name: pa.LargeListArray.from_arrays([0, len(values)], pa.array(values))
        for name, values in columns.items()
    }
    batch = pa.record_batch(lists)
    with pa.ipc.new_file(str(path), batch.schema) as writer:
        writer.write_batch(batch)


def read_columns(path: Path, names: Collection[str] | None = None) -> dict[str, pa.Array]:
    """Memory-map the columns of a file. It stays mapped for as long as any of them is referenced.

    Args:
        path: A file from `write_columns`.
        names: The columns to return, or None for all. Names that the file lacks are ignored.
    """
    with pa.memory_map(str(path)) as file:
        batch = pa.ipc.open_file(file).get_batch(0)
    return {
        name: batch[name].values for name in batch.schema.names if names is None or name in names
    }
