"""Loading a checkpoint into sharded tables, independent of the number of ranks that wrote it."""

import numpy as np
import torch

from ..tables.shard import Shard
from ..tables.sharded import ShardedTables
from .reader import Checkpoint
from .tensor_file import map_tensors
from .writer import DENSE_FILE


def load_tables(checkpoint: Checkpoint, tables: ShardedTables) -> None:
    """Load this rank's weights and optimizer state. Every rank must call this."""
    for name, shard in tables.shards.items():
        if checkpoint.manifest.tables[name].layout == shard.layout:
            _load_by_row_index(checkpoint, name, shard)
        else:
            _load_by_id(checkpoint, name, shard)

    # Otherwise a rank that reads slowly could exceed the timeout of the first training step.
    tables.world.barrier()


def load_dense(checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    """Return CPU copies of the checkpoint's dense tensors, by name."""
    arrays = map_tensors(checkpoint.path / DENSE_FILE)
    return {name: torch.from_numpy(np.array(array)) for name, array in arrays.items()}


def _load_by_row_index(checkpoint: Checkpoint, table: str, shard: Shard) -> None:
    """Copy contiguous chunks, for a stored table that has the same layout as `shard`."""
    for tensor_name, tensor in shard.tensors.items():
        for first_row, chunk in checkpoint.iterate_chunks(table, tensor_name, shard.rows):
            start = first_row - shard.rows.start
            tensor[start : start + len(chunk)] = torch.from_numpy(chunk)


def _load_by_id(checkpoint: Checkpoint, table: str, shard: Shard) -> None:
    """Look up each id, for a stored table whose rows are in a different order."""
    for tensor_name, tensor in shard.tensors.items():
        for rows, ids in shard.iterate_id_blocks():
            tensor[rows] = torch.from_numpy(checkpoint.read_rows(table, ids, tensor_name)).to(
                tensor
            )
