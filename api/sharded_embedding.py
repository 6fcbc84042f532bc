"""`ShardedEmbedding`: a sharded embedding table as an `nn.Module`, for custom training loops."""

from os import PathLike
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from torch import nn

from shardvec.sharding.checkpoint.directory import CheckpointDirectory
from shardvec.sharding.checkpoint.loader import load_tables
from shardvec.sharding.checkpoint.reader import Checkpoint
from shardvec.sharding.checkpoint.writer import CheckpointContents, CheckpointWriter
from shardvec.sharding.comm.world import World
from shardvec.sharding.errors import UserError
from shardvec.sharding.planner import MAX_DIM, Optimizer, StorageSpec, TableSpec
from shardvec.sharding.tables.pooling import pool_rows
from shardvec.sharding.tables.sharded import ShardedTables

_TABLE_NAME = "table"


class _LearningRateHolder(torch.optim.Optimizer):
    """An optimizer without parameters, through which a scheduler sets the table's learning rate."""

    def __init__(self, lr: float) -> None:
        super().__init__([{"params": []}], {"lr": lr})

    def step(self, closure: Any = None) -> Any:
        """Do nothing: the fused optimizer updates the rows during the backward pass."""


class ShardedEmbedding(nn.Module):
    """An `nn.EmbeddingBag`, or without `mode` an `nn.Embedding`, sharded row-wise over ranks.

    The backward pass updates the rows with the mean of the ranks' gradients, as DDP would. Every
    rank of the group must make every call, but each may pass a different number of ids.

    Args:
        num_embeddings: The number of rows.
        embedding_dim: The number of values in each row, at most 1,024.
        mode: How the rows of a bag are pooled, or None to return one row per id.
        optimizer: The fused optimizer that updates the rows.
        lr: The initial learning rate.
        init_range: Initial values are uniform in `[-init_range, init_range]`.
        seed: The seed of the initial values, which do not depend on the number of ranks.
        group: The process group to shard over; by default, all ranks.
        device: This rank's device. `.to()` does not move the table.

    Attributes:
        optimizer: A `torch.optim.Optimizer` that holds the learning rate, for use with schedulers.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        mode: Literal["sum", "mean"] | None = None,
        optimizer: Optimizer = "rowwise_adagrad",
        lr: float = 0.05,
        init_range: float = 0.01,
        seed: int = 0,
        group: Any = None,
        device: torch.device | str = "cpu",
    ) -> None:
        super().__init__()
        if mode not in ("sum", "mean", None):
            raise UserError(f"`mode` must be 'sum', 'mean' or None; got {mode!r}.")
        if optimizer not in get_args(Optimizer):
            raise UserError(f"`optimizer` must be one of {get_args(Optimizer)}; got {optimizer!r}.")
        if num_embeddings < 1:
            raise UserError(f"`num_embeddings` must be at least 1; got {num_embeddings}.")
        if not 1 <= embedding_dim <= MAX_DIM:
            raise UserError(f"`embedding_dim` must be from 1 to {MAX_DIM:,}; got {embedding_dim}.")

        self.num_embeddings = num_embeddings
        self.embedding_dim = embedding_dim
        self.mode = mode
        self.optimizer = _LearningRateHolder(lr)
        self._update_count = 0

        # Allocating a tensor resolves "cuda" to the current device, with its index.
        resolved_device = torch.empty(0, device=device).device
        self._world = World.from_process_group(group, resolved_device)
        spec = TableSpec(_TABLE_NAME, num_embeddings, init_range)
        self._tables = ShardedTables(
            self._world, [spec], StorageSpec(embedding_dim, optimizer), seed
        )

    def forward(
        self,
        ids: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Look up `ids`, and pool the rows of each bag if the table has a `mode`.

        Args:
            ids: Without `mode`, ids of any shape. With it, either `[bag_count, bag_size]`, or the
                concatenated bags with `offsets`.
            offsets: The index in 1-D `ids` at which each bag starts, of shape `[bag_count]`.
            per_sample_weights: A weight for each id, shaped like `ids`. Requires `mode="sum"`.

        Returns:
            Rows of shape `[bag_count, embedding_dim]`, or without `mode`
            `[*ids.shape, embedding_dim]`.
        """
        flat_ids = ids.flatten().long()
        self._check_id_range(flat_ids)
        self._check_bag_arguments(ids, offsets, per_sample_weights)

        self._tables.set_learning_rate(self.optimizer.param_groups[0]["lr"], self._update_count)
        addresses = self._tables.compute_addresses(_TABLE_NAME, flat_ids)
        if self.mode is None:
            rows = self._register_gradient_hook(self._tables.lookup(addresses))
            return rows.view(*ids.shape, self.embedding_dim)

        if offsets is None:
            offsets = torch.arange(len(ids), device=ids.device) * ids.shape[-1]
        bag_bounds = nn.functional.pad(offsets.long(), [0, 1], value=len(flat_ids))
        sums = self._sum_bags(addresses, bag_bounds, per_sample_weights)
        if self.mode == "mean":
            bag_sizes = bag_bounds.diff().clamp_min(1)
            return sums / bag_sizes[:, None]
        return sums

    @torch.no_grad()
    def rows(self, ids: torch.Tensor) -> torch.Tensor:
        """Return a copy of the rows of 1-D `ids`, of shape `[len(ids), embedding_dim]`."""
        return self._tables.lookup(self._tables.compute_addresses(_TABLE_NAME, ids.long()))

    @torch.no_grad()
    def assign(self, weight: torch.Tensor) -> None:
        """Overwrite the table with `weight`, of shape `[num_embeddings, embedding_dim]`.

        Each rank reads only the rows of its shard, so `weight` may be memory-mapped.
        """
        expected_shape = (self.num_embeddings, self.embedding_dim)
        if weight.shape != expected_shape:
            raise ValueError(
                f"`weight` must have shape {expected_shape}; got {tuple(weight.shape)}."
            )

        shard = self._tables.shards[_TABLE_NAME]
        local_weight = shard.tensors["weight"]
        for row_indices, ids in shard.iterate_id_blocks():
            local_weight[row_indices] = weight[ids].to(local_weight)

    def save(self, folder: str | PathLike[str]) -> None:
        """Save the rows and the optimizer state as a checkpoint in the directory `folder`.

        A previous checkpoint there is deleted only after the new one is committed.
        """
        directory = CheckpointDirectory(Path(folder))
        latest_step = self._world.run_on_rank_zero(lambda: max(directory.list_steps(), default=0))
        self._world.run_on_rank_zero(directory.remove_partial_checkpoints)

        contents = CheckpointContents(step=latest_step + 1, run={"updates": self._update_count})
        writer = CheckpointWriter(self._tables, directory, keep=1, communicator=self._world)
        writer.write_checkpoint(self._tables.get_shards_to_save(), contents)

    def load(self, folder: str | PathLike[str]) -> None:
        """Load what `save` wrote to the directory `folder`. The number of ranks may differ."""

        def verify_checkpoint(checkpoint: Checkpoint) -> None:
            checkpoint.verify_files(communicator=self._world)

        directory = CheckpointDirectory(Path(folder))
        steps = self._world.run_on_rank_zero(directory.list_steps)
        with directory.open_first_intact(steps, verify_checkpoint) as checkpoint:
            if not self._is_compatible(checkpoint):
                raise UserError(
                    f"{folder} has no table with num_embeddings={self.num_embeddings}, "
                    f"embedding_dim={self.embedding_dim} and optimizer={self._tables.optimizer!r}."
                )
            load_tables(checkpoint, self._tables)
            self._update_count = checkpoint.manifest.run["updates"]

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, mode={self.mode}"

    def _check_id_range(self, ids: torch.Tensor) -> None:
        if len(ids) > 0 and not 0 <= ids.min() <= ids.max() < self.num_embeddings:
            raise IndexError(
                f"`ids` must be from 0 to {self.num_embeddings - 1:,}; got values from "
                f"{int(ids.min()):,} to {int(ids.max()):,}."
            )

    def _check_bag_arguments(
        self,
        ids: torch.Tensor,
        offsets: torch.Tensor | None,
        per_sample_weights: torch.Tensor | None,
    ) -> None:
        needs_offsets = self.mode is not None and ids.ndim != 2
        if offsets is not None and not needs_offsets:
            raise ValueError(
                "`offsets` requires `mode` and 1-D `ids`; "
                f"got mode={self.mode!r}, ids.ndim={ids.ndim}."
            )
        if offsets is None and needs_offsets:
            raise ValueError(
                f"mode={self.mode!r} requires either `offsets` or 2-D `ids`; "
                f"got offsets=None, ids.ndim={ids.ndim}."
            )
        if per_sample_weights is not None and self.mode != "sum":
            raise ValueError(f"`per_sample_weights` requires mode='sum'; got mode={self.mode!r}.")

    def _is_compatible(self, checkpoint: Checkpoint) -> bool:
        record = checkpoint.manifest.tables.get(_TABLE_NAME)
        return (
            record is not None
            and record.layout.size == self.num_embeddings
            and record.dim == self.embedding_dim
            and record.optimizer == self._tables.optimizer
        )

    def _sum_bags(
        self, addresses: torch.Tensor, bag_bounds: torch.Tensor, weights: torch.Tensor | None
    ) -> torch.Tensor:
        """Return the weighted sum of each bag `addresses[bag_bounds[i] : bag_bounds[i + 1]]`."""
        if weights is not None and weights.requires_grad:
            # The pooled lookup computes no gradient for the weights, so pool separately.
            rows = self._register_gradient_hook(self._tables.lookup(addresses))
            return pool_rows(rows, None, bag_bounds, weights.flatten())

        if weights is not None:
            weights = weights.flatten().float()
        return self._register_gradient_hook(self._tables.lookup(addresses, bag_bounds, weights))

    def _register_gradient_hook(self, rows: torch.Tensor) -> torch.Tensor:
        """Attach `_scale_gradient` to `rows`. Return a copy that the caller may modify in place."""
        if rows.requires_grad:
            rows.register_hook(self._scale_gradient)
        return rows.clone()

    def _scale_gradient(self, gradient: torch.Tensor) -> torch.Tensor:
        """Count an update, and turn the tables' sum of the ranks' gradients into their mean."""
        self._update_count += 1
        return gradient / self._world.size
