"""Selecting the best scores of one query."""

import numpy as np
import pytest

from shardvec.trainer.search.selection import select_top_indices


@pytest.mark.parametrize("length", [5, 256, 257, 3000])
def test_top_indices_break_ties_by_index(length):
    scores = np.random.default_rng(0).integers(4, size=length).astype(np.float32)
    expected = np.argsort(-scores, stable=True)[:10]
    assert select_top_indices(scores, 10).tolist() == expected.tolist()
