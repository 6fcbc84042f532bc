"""`ExactIndex` returns what sorting all scores would, with ties going to the lower id."""

import numpy as np
import pytest

from shardvec.trainer.search.exact_index import MIN_QUANTIZED_ITEMS, ExactIndex

DIM = 32
NO_ITEMS = np.empty(0, np.int64)

around_quantization_threshold = pytest.mark.parametrize(
    "item_count", [MIN_QUANTIZED_ITEMS - 1, MIN_QUANTIZED_ITEMS, 12_345]
)


def sort_ids(scores):
    return (-scores).argsort(stable=True)


def generate_vectors(item_count):
    """Most vectors are small. The few large ones are closer together than int8 can resolve."""
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(item_count, DIM))
    vectors[::20] = 30 * rng.normal(size=DIM) + 0.05 * vectors[::20]
    return vectors.astype(np.float32)


def assert_matches_full_sort(result, scores, allowed_ids, count):
    ids, actual_scores = result
    expected_ids = allowed_ids[sort_ids(scores[allowed_ids])[:count]]
    assert np.isin(ids, allowed_ids).all()
    assert len(set(ids)) == len(expected_ids)
    # Scores are compared instead of ids, since float32 rounding may swap near ties.
    np.testing.assert_allclose(scores[ids], scores[expected_ids], rtol=1e-6, atol=1e-5)
    np.testing.assert_allclose(actual_scores, scores[ids], rtol=1e-5, atol=1e-4)


@around_quantization_threshold
def test_index_finds_best_items_that_are_not_excluded(item_count):
    vectors = generate_vectors(item_count)
    item_ids = np.arange(item_count)
    index = ExactIndex(vectors, item_ids)

    for query in np.random.default_rng(1).normal(size=(30, DIM)).astype(np.float32):
        scores = vectors.astype(float) @ query
        excluded_ids = sort_ids(scores)[:100:2]
        result = index.search(query, 10, excluded_ids)
        assert_matches_full_sort(result, scores, np.setdiff1d(item_ids, excluded_ids), 10)


@around_quantization_threshold
@pytest.mark.parametrize("query_scale", [0, 0.001, 1])
def test_index_adds_biases_and_omits_vacant_ids(item_count, query_scale):
    rng = np.random.default_rng(1)
    vectors = generate_vectors(2 * item_count)
    biases = rng.random(len(vectors), np.float32)
    item_ids = np.sort(rng.choice(len(vectors), item_count, replace=False))
    query = query_scale * rng.normal(size=DIM).astype(np.float32)

    result = ExactIndex(vectors, item_ids, biases).search(query, 10, NO_ITEMS, bias_weight=0.5)
    assert_matches_full_sort(result, vectors.astype(float) @ query + 0.5 * biases, item_ids, 10)


@around_quantization_threshold
def test_index_breaks_ties_by_id(item_count):
    vectors = np.random.default_rng(0).integers(-1, 2, (item_count, DIM)).astype(np.float32)
    query = np.ones(DIM, np.float32)
    ids, _ = ExactIndex(vectors, np.arange(item_count)).search(query, 50, NO_ITEMS)
    assert ids.tolist() == sort_ids(vectors @ query)[:50].tolist()


@around_quantization_threshold
def test_index_returns_fewer_results_if_too_few_items_remain(item_count):
    vectors = generate_vectors(item_count)
    index = ExactIndex(vectors, np.arange(item_count))
    ids, _ = index.search(vectors[0], 10, np.arange(3, item_count))
    assert sorted(ids) == [0, 1, 2]
