"""Bounds checks and size limits of `ShardedTables`."""

import pytest
import torch

from shardvec.sharding.errors import UserError
from shardvec.sharding.planner import StorageSpec, TableSpec
from shardvec.sharding.tables.sharded import ShardedTables


def create_single_table(world, size, dim, optimizer) -> ShardedTables:
    spec = TableSpec("table", size, 1.0)
    return ShardedTables(world, [spec], StorageSpec(dim, optimizer), seed=0)


def test_out_of_range_address_raises_instead_of_reading_row_zero(world):
    tables = create_single_table(world, size=10, dim=4, optimizer="sgd")

    with pytest.raises(RuntimeError):
        tables.lookup(torch.tensor([tables.address_count]))


def test_shard_above_the_row_limit_is_rejected_before_allocation(world):
    with pytest.raises(UserError, match="Use more ranks"):
        create_single_table(world, size=2**31, dim=4, optimizer="sgd")


def test_shard_larger_than_memory_is_rejected_before_allocation(world):
    with pytest.raises(UserError, match=r"need 8,192\.\d GB"):
        create_single_table(world, size=10**9, dim=1024, optimizer="adagrad")
