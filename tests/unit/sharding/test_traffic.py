"""Choosing whether a table's bags are summed at the requesters or at the owners."""

import pytest

from shardvec.sharding.planner import StorageSpec
from shardvec.sharding.traffic import MIN_SAVED_BYTES, TableUsage, choose_owner_pooled_tables

STORAGE = StorageSpec(128, "sgd", output_precision="bf16")


def choose_tables(rank_count, **usages):
    return choose_owner_pooled_tables(usages, dict.fromkeys(usages, STORAGE), rank_count)


@pytest.mark.parametrize(
    ("rank_count", "expected"), [(1, []), (2, ["medium", "long"]), (8, ["long"]), (64, [])]
)
def test_owners_pool_lists_that_have_more_distinct_rows_than_there_are_ranks(rank_count, expected):
    bag_count = 8192
    single = TableUsage(0.6 * bag_count, bag_count, bag_count)
    medium = TableUsage(6 * bag_count, 12 * bag_count, bag_count)
    long = TableUsage(40 * bag_count, 100 * bag_count, bag_count)
    assert choose_tables(rank_count, single=single, medium=medium, long=long) == expected


@pytest.mark.parametrize(("factor", "expected"), [(0.99, []), (1.01, ["table"])])
def test_a_small_saving_does_not_justify_a_second_exchange(factor, expected):
    row_count = factor * MIN_SAVED_BYTES / (8 + 2 * 256 - 4)
    assert choose_tables(2, table=TableUsage(row_count, row_count, 1)) == expected
