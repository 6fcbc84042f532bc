"""Merging the best scores of many queries over blocks of items."""

import numpy as np
import pytest

from shardvec.trainer.search.blockwise import merge_top_k

QUERY_COUNT = 20
ITEM_COUNT = 1000


@pytest.mark.parametrize("block_size", [7, 11, ITEM_COUNT])
def test_ties_are_broken_by_id_for_any_block_size(block_size):
    rng = np.random.default_rng(0)
    scores = rng.integers(30, size=(QUERY_COUNT, ITEM_COUNT)).astype(np.float32)
    ids = np.arange(ITEM_COUNT)
    blocks = [
        (ids[start : start + block_size], scores[:, start : start + block_size])
        for start in range(0, ITEM_COUNT, block_size)
    ]

    actual_ids, _ = merge_top_k(blocks, QUERY_COUNT, 10)

    np.testing.assert_array_equal(actual_ids, np.argsort(-scores, stable=True)[:, :10])
