"""The permutation that maps ids to rows."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardvec.sharding.layout import RowLayout

TABLE_SIZES = st.integers(1, 50_000)
FREQUENT_ID_COUNT = 1000


@given(TABLE_SIZES)
def test_padding_is_less_than_two_rows_per_bucket(size):
    layout = RowLayout.from_size(size)

    assert size <= layout.row_count < size + 2 * layout.buckets


@given(TABLE_SIZES)
def test_mapping_from_ids_to_rows_is_a_permutation(size):
    layout = RowLayout.from_size(size)
    ids = np.arange(layout.row_count)

    assert np.array_equal(np.sort(layout.compute_row_indices(ids)), ids)


@given(TABLE_SIZES)
def test_mapping_from_rows_to_ids_is_the_inverse(size):
    layout = RowLayout.from_size(size)
    ids = np.arange(layout.row_count)

    assert np.array_equal(layout.compute_ids(layout.compute_row_indices(ids)), ids)


@pytest.mark.parametrize("rank_count", [2, 3, 8, 64])
@pytest.mark.parametrize("size", [3000, 70_000, 2_000_000_000])
def test_frequent_ids_are_balanced_across_shards(size, rank_count):
    layout = RowLayout.from_size(size)
    rows_per_rank = math.ceil(layout.row_count / rank_count)

    owner_ranks = layout.compute_row_indices(np.arange(FREQUENT_ID_COUNT)) // rows_per_rank

    assert np.bincount(owner_ranks).max() <= 1.3 * FREQUENT_ID_COUNT / rank_count
