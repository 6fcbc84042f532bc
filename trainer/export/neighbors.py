"""Exact nearest-neighbor queries by cosine similarity."""

from collections.abc import Collection

import numpy as np

from ..arrays import l2_normalize
from ..search.blockwise import compute_cosine_blocks, merge_top_k
from .matrix import KeyedMatrix

# Pairs of a key and its cosine similarity, in descending order of similarity.
ScoredKeys = list[tuple[str, float]]


def find_neighbors(vectors: KeyedMatrix, text: str, count: int) -> ScoredKeys:
    """Return the `count` keys nearest to a key or text, excluding the words of the query."""
    query, query_ids = vectors.embed_query(text)
    return find_nearest_keys(vectors, query, query_ids, count)


def compute_similarity(vectors: KeyedMatrix, a: str, b: str) -> float:
    """Return the cosine similarity of two keys or texts."""
    vector_a, _ = vectors.embed_query(a)
    vector_b, _ = vectors.embed_query(b)
    return float(np.dot(l2_normalize(vector_a), l2_normalize(vector_b)))


def solve_analogy(vectors: KeyedMatrix, a: str, b: str, c: str, count: int) -> ScoredKeys:
    """Return the `count` keys that are to `c` as `b` is to `a`, excluding those three."""
    vector_a, ids_a = vectors.embed_query(a)
    vector_b, ids_b = vectors.embed_query(b)
    vector_c, ids_c = vectors.embed_query(c)
    unit_a, unit_b, unit_c = l2_normalize(np.array([vector_a, vector_b, vector_c]))
    return find_nearest_keys(vectors, unit_b - unit_a + unit_c, ids_a + ids_b + ids_c, count)


def find_nearest_keys(
    vectors: KeyedMatrix, query: np.ndarray, excluded_ids: Collection[int], count: int
) -> ScoredKeys:
    """Return the `count` keys nearest to `query`, of shape [dim], other than `excluded_ids`."""
    score_blocks = compute_cosine_blocks(vectors.scan_vectors(), query[None], len(vectors))
    (ids,), (scores,) = merge_top_k(score_blocks, 1, count + len(excluded_ids))

    is_excluded = np.isin(ids, list(excluded_ids))
    result_indices = np.flatnonzero(~is_excluded)[:count]
    keys = vectors.get_keys(ids[result_indices]).to_pylist()
    return list(zip(keys, scores[result_indices].tolist(), strict=True))
