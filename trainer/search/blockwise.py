"""Exact top-k search over scores that arrive block by block."""

from collections.abc import Iterable

import numpy as np

from ..arrays import l2_normalize
from .selection import select_top_columns

# Pairs of ids and either their vectors or their scores.
Blocks = Iterable[tuple[np.ndarray, np.ndarray]]

_MAX_BLOCK_ROWS = 1 << 14
_MIN_NORM = 1e-30


def merge_top_k(blocks: Blocks, query_count: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Select each query's best items from all blocks. Ties go to the lower id.

    Args:
        blocks: Pairs of ids, [n] or [queries, n], and their scores, [queries, n]. In a block with
            more than `count` items, the ids must be in ascending order.
        query_count: The number of queries.
        count: The maximum number of results for each query.

    Returns:
        The ids and their scores, both [queries, up to count], best first.
    """
    best_ids = np.empty((query_count, 0), np.int64)
    best_scores = np.empty((query_count, 0), np.float32)

    for ids, scores in blocks:
        ids = np.broadcast_to(ids, scores.shape)
        if 0 < count < scores.shape[1]:
            columns = select_top_columns(scores, count)
            ids = np.take_along_axis(ids, columns, axis=1)
            scores = np.take_along_axis(scores, columns, axis=1)

        ids = np.hstack([best_ids, ids])
        scores = np.hstack([best_scores, scores])
        order = np.lexsort((ids, -scores))[:, :count]
        best_ids = np.take_along_axis(ids, order, axis=1)
        best_scores = np.take_along_axis(scores, order, axis=1)

    return best_ids, best_scores


def compute_cosine_blocks(blocks: Blocks, queries: np.ndarray, id_count: int) -> Blocks:
    """Turn blocks of ids and vectors into the blocks of ids and scores that `merge_top_k` takes.

    Args:
        blocks: Pairs of ids, [n], and their vectors, [n, dim].
        queries: [queries, dim].
        id_count: Ids from this value on, such as those of the special rows, are dropped.
    """
    unit_queries = l2_normalize(queries)
    for block_ids, block_vectors in blocks:
        for start in range(0, len(block_ids), _MAX_BLOCK_ROWS):
            ids = block_ids[start : start + _MAX_BLOCK_ROWS]
            vectors = block_vectors[start : start + _MAX_BLOCK_ROWS]
            norms = np.sqrt(np.einsum("ij,ij->i", vectors, vectors)).clip(_MIN_NORM)
            scores = unit_queries @ vectors.T / norms

            is_in_range = ids < id_count
            yield ids[is_in_range], scores.compress(is_in_range, axis=1)
