"""Measuring the fraction of the exact nearest neighbors that a lossy export preserves."""

from collections.abc import Callable

import numpy as np

from ...sharding.comm.communicator import Communicator
from ..arrays import iterate_id_blocks
from ..search.blockwise import Blocks, compute_cosine_blocks, merge_top_k
from .codecs import Codec
from .matrix import KeyedMatrix

_QUERY_COUNT = 1000
_NEIGHBOR_COUNT = 10
_CANDIDATE_COUNT = 100

# Takes query ids and a count. Returns the ids of each query's nearest neighbors, nearest first,
# with shape [len(query_ids), count]. Collective.
SearchFunction = Callable[[np.ndarray, int], np.ndarray]


def measure_recall(
    exact: KeyedMatrix, search: SearchFunction, communicator: Communicator
) -> dict[str, float]:
    """Compare `search` with an exact cosine search, for a sample of the keys. Collective.

    Returns:
        "recall@10", the fraction of the 10 true neighbors among the first 10 results, and
        "rescored_recall@10", their fraction among the first 100, which is the recall after those
        are rescored with the exact vectors. The dict is empty if there is only one vector.
    """
    query_ids = exact.sample_ids(_QUERY_COUNT)

    # Both searches request one extra result, because a query usually finds itself.
    score_blocks = compute_cosine_blocks(
        exact.scan_vectors(communicator), exact.read_vectors(query_ids), len(exact)
    )
    true_ids = _find_global_top_ids(score_blocks, len(query_ids), _NEIGHBOR_COUNT + 1, communicator)
    true_ids = _remove_query_ids(true_ids, query_ids)
    candidate_ids = search(query_ids, min(_CANDIDATE_COUNT + 1, len(exact)))
    candidate_ids = _remove_query_ids(candidate_ids, query_ids)

    is_match = true_ids[:, :, None] == candidate_ids[:, None]  # [queries, neighbors, candidates]
    if is_match.size == 0:
        return {}
    return {
        "recall@10": float(is_match[:, :, :_NEIGHBOR_COUNT].any(2).mean()),
        "rescored_recall@10": float(is_match.any(2).mean()),
    }


def create_decoded_search(
    vectors: KeyedMatrix, codec: Codec, communicator: Communicator
) -> SearchFunction:
    """Return an exhaustive cosine search over `vectors` after a round trip through `codec`."""

    def search_decoded_vectors(query_ids: np.ndarray, count: int) -> np.ndarray:
        decoded_blocks = (
            (ids, codec.decode_rows(codec.encode_rows(vectors.read_vectors(ids))))
            for ids in iterate_id_blocks(len(vectors), vectors.dim, communicator)
        )
        queries = codec.transform_queries(vectors.read_vectors(query_ids))
        score_blocks = compute_cosine_blocks(decoded_blocks, queries, len(vectors))
        return _find_global_top_ids(score_blocks, len(query_ids), count, communicator)

    return search_decoded_vectors


def _find_global_top_ids(
    local_score_blocks: Blocks, query_count: int, count: int, communicator: Communicator
) -> np.ndarray:
    """Merge the ranks' best results into ids of shape [query_count, up to count]."""
    local_results = merge_top_k(local_score_blocks, query_count, count)
    ids, _ = merge_top_k(communicator.all_gather_objects(local_results), query_count, count)
    return ids


def _remove_query_ids(result_ids: np.ndarray, query_ids: np.ndarray) -> np.ndarray:
    """Remove each query's id from its row of results, or the last result if it is absent."""
    is_query = result_ids == query_ids[:, None]
    query_last_order = np.argsort(is_query, stable=True)
    return np.take_along_axis(result_ids, query_last_order, 1)[:, :-1]
