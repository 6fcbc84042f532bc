"""Compares `ShardedTables` with an unsharded reference, for every optimizer and several dimensions.

Tests call `check` in their own process, or start this module on several ranks with torchrun. Its
optional argument is the device, and rank 0 prints the checksum.
"""

import dataclasses
import itertools
import math
import sys

import numpy as np
import torch

from shardvec.sharding.comm.rendezvous import Rendezvous
from shardvec.sharding.comm.world import World
from shardvec.sharding.planner import StorageSpec, TableSpec
from shardvec.sharding.tables.sharded import ShardedTables
from tests.reference import apply_sparse_update

TABLE_SIZES = {"one": 1, "five": 5, "many": 9000}
INIT_RANGE = 0.1
OPTIMIZERS = ["sgd", "adagrad", "rowwise_adagrad", "adam"]
DIMS = [1, 8, 50]
DIM_WITH_REPLICATION = 8
# Each step's batch size, and whether its lookup is pooled. With a single example, some ranks have
# no rows to request or none to serve.
STEPS = [(40, False), (1, False), (300, True)]


class TableComparison:
    """Sharded tables, and a full copy on every rank that receives the same updates."""

    def __init__(self, world: World, tables: ShardedTables, optimizer: str, dim: int):
        self.world = world
        self.tables = tables
        self.optimizer = optimizer
        self.dim = dim
        self.random = np.random.default_rng(0)
        self.reference_weights = {name: self.read_table(name) for name in TABLE_SIZES}
        self.reference_states = dict.fromkeys(TABLE_SIZES, 0)

    def read_table(self, name):
        addresses = self.tables.compute_addresses(name, torch.arange(TABLE_SIZES[name]))
        with torch.no_grad():
            return self.tables.lookup(addresses.to(self.world.device)).cpu()

    def check_initialization(self):
        uniform_std = INIT_RANGE / math.sqrt(3)
        assert abs(self.reference_weights["many"].std() - uniform_std) < 0.002

    def check_step(self, step, batch_size, is_pooled):
        """Check the lookup of a batch with one id per table and example, and update both copies."""
        table_count = len(TABLE_SIZES)
        ids = {
            name: torch.tensor(self.random.integers(size, size=batch_size))
            for name, size in TABLE_SIZES.items()
        }
        gradients = self.random.normal(size=(batch_size, table_count, self.dim))
        gradients = torch.tensor(gradients).float()

        local_examples = list(self.world.get_local_range(range(batch_size)))
        addresses = [self.tables.compute_addresses(name, ids[name][local_examples]) for name in ids]
        lookup_arguments = [torch.stack(addresses, dim=1).flatten()]
        expected_rows = torch.stack(
            [self.reference_weights[name][ids[name][local_examples]] for name in ids], dim=1
        )

        if is_pooled:
            # Each example is one bag: the weighted sum of its row in each table.
            id_weights = torch.tensor(self.random.random((batch_size, table_count, 1))).float()
            bag_bounds = torch.arange(len(local_examples) + 1) * table_count
            lookup_arguments += [bag_bounds, id_weights[local_examples].flatten()]
            expected_rows = (expected_rows * id_weights[local_examples]).sum(1)
            output_gradient = gradients[local_examples, 0]
            gradients = gradients[:, :1] * id_weights
        else:
            output_gradient = gradients[local_examples].flatten(0, 1)

        learning_rate = 0.1 / (step + 1)
        self.tables.set_learning_rate(learning_rate, step)
        device = self.world.device
        rows = self.tables.lookup(*(argument.to(device) for argument in lookup_arguments))
        torch.testing.assert_close(rows.detach().cpu(), expected_rows.reshape(-1, self.dim))

        rows.backward(output_gradient.to(device))
        self.update_reference(ids, gradients, learning_rate)

    def update_reference(self, ids, gradients, learning_rate):
        """Apply the global batch's `gradients`, of shape `[batch_size, table_count, dim]`."""
        for table_index, (name, weight) in enumerate(self.reference_weights.items()):
            gradient = torch.zeros_like(weight).index_add(0, ids[name], gradients[:, table_index])
            self.reference_states[name] = apply_sparse_update(
                self.optimizer, weight, self.reference_states[name], gradient, learning_rate
            )

    def check_shards(self):
        """Check the weights and optimizer state that this rank would write to a checkpoint."""
        for name, shard in self.tables.get_shards_to_save().items():
            row_ids = torch.tensor(shard.compute_ids())
            has_id = row_ids < TABLE_SIZES[name]
            ids = row_ids[has_id]

            weight = shard.tensors["weight"].cpu()[has_id]
            torch.testing.assert_close(weight, self.reference_weights[name][ids])
            if "adagrad" in self.optimizer:
                state = shard.tensors["state"].cpu()[has_id]
                expected_state = self.reference_states[name][ids].view(state.shape)
                torch.testing.assert_close(state, expected_state, rtol=1e-4, atol=1e-4)

    def check_weights(self):
        for name, expected in self.reference_weights.items():
            torch.testing.assert_close(self.read_table(name), expected)


def create_tables_under_test(world: World, optimizer, dim, storage_options) -> ShardedTables:
    specs = [TableSpec(name, size, INIT_RANGE) for name, size in TABLE_SIZES.items()]
    replication_limit = TABLE_SIZES["five"] if dim == DIM_WITH_REPLICATION else 0
    options = dict(storage_options)
    if "gpu_bytes" in options:
        options["gpu_bytes"] = 13_000 * (8 + dim)  # Caches fewer than half of the rows.

    storage = StorageSpec(dim, optimizer, max_replicated_rows=replication_limit)
    tables = ShardedTables(world, specs, dataclasses.replace(storage, **options), seed=3)
    assert bool(tables.placement.cache_fraction) == ("gpu_bytes" in options)
    return tables


def check(world: World, **storage_options) -> float:
    """Run every comparison, and return a checksum that is independent of the number of ranks.

    Args:
        world: The ranks, all of which must call this.
        **storage_options: Fields of `StorageSpec`. Any `gpu_bytes` is replaced by a limit that
            forces the tables into host memory behind a GPU cache.
    """
    for optimizer, dim in itertools.product(OPTIMIZERS, DIMS):
        tables = create_tables_under_test(world, optimizer, dim, storage_options)
        comparison = TableComparison(world, tables, optimizer, dim)
        comparison.check_initialization()
        for step, (batch_size, is_pooled) in enumerate(STEPS):
            comparison.check_step(step, batch_size, is_pooled)
        comparison.check_shards()
        comparison.check_weights()
    return comparison.reference_weights["many"].double().sum().item()


def main():
    device_name = sys.argv[1] if len(sys.argv) > 1 else "cpu"
    world = World.from_rendezvous(Rendezvous.from_environment(), device_name, timeout_seconds=60)
    checksum = check(world)
    world.barrier()
    if world.is_rank_zero:
        print(checksum)


if __name__ == "__main__":
    main()
