"""Lookups and fused updates on several ranks, and in a shard of more than 4 GiB."""

import pytest
import torch

from shardvec.sharding.planner import StorageSpec, TableSpec
from shardvec.sharding.tables.sharded import ShardedTables
from tests.sharding import bag_program, table_program
from tests.support import ROOT, create_torchrun_command, run_command


def test_fused_updates_match_the_reference_on_one_and_four_ranks(world):
    single_rank_checksum = table_program.check(world)

    process = run_command(create_torchrun_command(4, "-m", table_program.__name__), cwd=ROOT)

    four_rank_checksum = float(process.stdout.split()[-1])
    assert four_rank_checksum == pytest.approx(single_rank_checksum, abs=1e-3)


def test_both_exchanges_match_the_reference_on_three_ranks():
    process = run_command(create_torchrun_command(3, "-m", bag_program.__name__, "cpu"), cwd=ROOT)

    assert process.stdout.split() == ["48"]


def test_update_reaches_the_correct_rows_beyond_a_4_gib_offset(world):
    # A row has 512 bytes, so row 2**22 starts at 2 GiB and row 2**23 at 4 GiB.
    size = 2**23 + 9999
    init_range = 0
    spec = TableSpec("table", size, init_range)
    tables = ShardedTables(world, [spec], StorageSpec(128, "rowwise_adagrad"), seed=0)
    addresses = torch.tensor([5, 2**22 + 1, 2**23 - 1, size - 1])
    tables.set_learning_rate(0.5)

    tables.lookup(addresses).sum().backward()

    updated_rows = tables.local_weight[:, 0].nonzero().flatten()
    assert updated_rows.tolist() == addresses.tolist()
