"""Top-k search in a catalog, and the ranking metrics of its results."""

from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import ndcg_score

from shardvec.trainer.metrics.ranking import RankingMetrics
from shardvec.trainer.tasks.retrieval.catalog import Catalog

ITEM_COUNT = 40
QUERY_COUNT = 9
TOP_COUNT = 20
EXCLUDED_SCORE = -99


class RandomSearch(NamedTuple):
    """A search's [queries, TOP_COUNT] `item_ids`, and [queries, items] arrays to check them by."""

    item_ids: np.ndarray
    scores: np.ndarray
    is_excluded: np.ndarray
    is_relevant: np.ndarray

    def sort_by_score(self):
        """Return the [queries, TOP_COUNT] ids of the highest `scores`."""
        return np.argsort(-self.scores)[:, :TOP_COUNT]


def run_random_search(world, seed):
    rng = np.random.default_rng(seed)
    items = rng.normal(size=(ITEM_COUNT, 4)).astype("f4")
    queries = rng.normal(size=(QUERY_COUNT, 4)).astype("f4")
    is_excluded = rng.random((QUERY_COUNT, ITEM_COUNT)) < 0.3
    is_excluded[0] = np.arange(ITEM_COUNT) > 2  # fewer than TOP_COUNT items remain
    is_relevant = rng.random((QUERY_COUNT, ITEM_COUNT)) < 0.2
    is_relevant[:, 0] = True
    is_relevant &= ~is_excluded

    catalog = Catalog(world, [(np.arange(ITEM_COUNT), torch.from_numpy(items).to(world.device))])
    item_ids, _ = catalog.search(queries, TOP_COUNT, np.nonzero(is_excluded))
    scores = np.where(is_excluded, EXCLUDED_SCORE, queries @ items.T)
    return RandomSearch(item_ids, scores, is_excluded, is_relevant)


@given(seed=st.integers(0, 99))
def test_search_matches_a_full_sort_without_excluded_items(world, seed):
    search = run_random_search(world, seed)

    top_ids = search.sort_by_score()
    is_padding = np.take_along_axis(search.is_excluded, top_ids, 1)
    np.testing.assert_array_equal(search.item_ids, np.where(is_padding, -1, top_ids))


@given(seed=st.integers(0, 99))
def test_metrics_of_search_results_match_the_reference(world, seed):
    search = run_random_search(world, seed)
    metrics = RankingMetrics()

    metrics.add_batch(search.item_ids, *np.nonzero(search.is_relevant))

    has_relevant_item = search.is_relevant.any(1)
    is_relevant = search.is_relevant[has_relevant_item]
    is_hit = np.take_along_axis(is_relevant, search.sort_by_score()[has_relevant_item], 1)
    expected_recall = (is_hit[:, :10].sum(1) / is_relevant.sum(1)).mean()
    expected_ndcg = ndcg_score(is_relevant, search.scores[has_relevant_item], k=20)
    means = metrics.compute_means()
    assert means["recall@10"] == pytest.approx(expected_recall)
    assert means["ndcg@20"] == pytest.approx(expected_ndcg)
