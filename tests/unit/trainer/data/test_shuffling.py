"""Each shuffle order is a well-mixed permutation that does not depend on the number of ranks."""

from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardvec.sharding.comm.communicator import Communicator, partition_range
from shardvec.trainer.arrays import expand_ranges
from shardvec.trainer.data.shuffling import BlockShuffleOrder, RowShuffleOrder, ShardedShuffleOrder

LARGE_ROW_COUNT = 12_345_678
BATCH_SIZE = 4096

given_small_epochs = given(
    row_count=st.integers(1, 30_000), batch_size=st.integers(1, 5000), epoch=st.integers(0, 3)
)


def split_into_steps(row_count, batch_size):
    """Return the example indices of each step of an epoch, as ranges."""
    examples = range(row_count)
    return [examples[start : start + batch_size] for start in range(0, row_count, batch_size)]


def assert_is_permutation_for_any_batch_size(get_row_indices, row_count, batch_size):
    steps = split_into_steps(row_count, batch_size)
    row_indices = np.concatenate([get_row_indices(step) for step in steps])
    assert np.array_equal(row_indices, get_row_indices(range(row_count)))
    assert np.array_equal(np.sort(row_indices), np.arange(row_count))


@given_small_epochs
def test_block_order_yields_each_row_once_for_any_batch_size(row_count, batch_size, epoch):
    order = BlockShuffleOrder(row_count, max_block_size=256, seed=0, epoch=epoch)

    def get_row_indices(examples):
        starts, stops = order.get_row_ranges(examples).T
        return expand_ranges(starts, stops)

    assert_is_permutation_for_any_batch_size(get_row_indices, row_count, batch_size)


@given_small_epochs
def test_row_order_yields_each_row_once_for_any_batch_size(row_count, batch_size, epoch):
    with patch.object(RowShuffleOrder, "WINDOW", 7000):
        order = RowShuffleOrder(row_count, seed=0, epoch=epoch)
        assert_is_permutation_for_any_batch_size(order.get_row_indices, row_count, batch_size)


@pytest.mark.parametrize("start", [0, 10_000_000, 20_000_000 - BATCH_SIZE])
def test_row_order_samples_each_batch_from_the_whole_log(start):
    row_count = 20_000_000
    order = RowShuffleOrder(row_count, seed=0, epoch=0)

    row_indices = order.get_row_indices(range(start, start + BATCH_SIZE))

    decile_fractions = np.bincount(row_indices * 10 // row_count) / BATCH_SIZE
    np.testing.assert_allclose(decile_fractions, [0.1] * 10, atol=0.04)


@settings(max_examples=12)
@given(
    row_count=st.integers(1 << 15, 1 << 19),
    batch_size=st.integers(700, 50_000),
    rank_count=st.integers(1, 5),
)
def test_sharded_order_yields_each_row_once_for_any_rank_count(row_count, batch_size, rank_count):
    order = ShardedShuffleOrder(row_count, seed=1, epoch=2)

    epoch_indices = []
    for step in split_into_steps(row_count, batch_size):
        local_ranges = [partition_range(step, rank, rank_count) for rank in range(rank_count)]
        local_indices = [order.get_row_indices(step, examples) for examples in local_ranges]
        assert np.array_equal(np.concatenate(local_indices), order.get_row_indices(step))
        epoch_indices.extend(local_indices)

    assert np.array_equal(np.sort(np.concatenate(epoch_indices)), np.arange(row_count))


def test_sharded_order_mixes_a_sorted_log_as_well_as_the_row_order():
    """The log's values drift with time, and consecutive rows belong to the same user."""
    rows_per_user = 30
    user_effects = np.random.default_rng(0).standard_normal(LARGE_ROW_COUNT // rows_per_user + 1)
    sampled_steps = split_into_steps(LARGE_ROW_COUNT, BATCH_SIZE)[:3000:7]

    def compute_batch_mean_deviation(order):
        batch_means = []
        for step in sampled_steps:
            row_indices = order.get_row_indices(step)
            drift = 3 * row_indices / LARGE_ROW_COUNT
            batch_means.append(np.mean(drift + user_effects[row_indices // rows_per_user]))
        return np.std(batch_means)

    sharded_order = ShardedShuffleOrder(LARGE_ROW_COUNT, seed=0, epoch=0)
    row_order = RowShuffleOrder(LARGE_ROW_COUNT, seed=0, epoch=0)
    reference_deviation = compute_batch_mean_deviation(row_order)
    assert compute_batch_mean_deviation(sharded_order) < 1.05 * reference_deviation


def test_window_ranges_cover_the_rows_that_a_rank_reads_and_few_others():
    order = ShardedShuffleOrder(LARGE_ROW_COUNT, seed=0, epoch=0)
    communicator = Communicator()
    communicator.rank = 1
    communicator.size = 4

    first_window_steps = split_into_steps(LARGE_ROW_COUNT, BATCH_SIZE)[:125]
    local_indices = [
        order.get_row_indices(step, communicator.get_local_range(step))
        for step in first_window_steps
    ]
    accessed_blocks = np.concatenate(local_indices) // order.block_size
    window_blocks = order.get_window_ranges(0, communicator)[:, 0] // order.block_size

    blocks_per_window = LARGE_ROW_COUNT / order.block_size / order.window_count
    assert len(window_blocks) < 1.02 * blocks_per_window / communicator.size
    assert np.isin(accessed_blocks, window_blocks).mean() > 0.99
