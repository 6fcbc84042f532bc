"""Recall and NDCG of top-k retrieval."""

import numpy as np

from ...sharding.comm.communicator import SINGLE_PROCESS, Communicator
from ...sharding.errors import UserError

RANKING_CUTOFFS = (10, 20)  # the values of k


class RankingMetrics:
    """Accumulates recall@k and NDCG@k over the queries that have at least one relevant item."""

    def __init__(self) -> None:
        self._sums = {f"{name}@{k}": 0.0 for k in RANKING_CUTOFFS for name in ("recall", "ndcg")}
        self._query_count = 0

    def add_batch(
        self, retrieved_items: np.ndarray, query_indices: np.ndarray, relevant_items: np.ndarray
    ) -> None:
        """Add the results of a batch of queries.

        Args:
            retrieved_items: The item ids for each query, best first, of shape [queries, k].
            query_indices: For each distinct relevant (query, item) pair, the query's row in
                `retrieved_items`.
            relevant_items: For each such pair, the item's id.
        """
        relevant_counts = np.bincount(query_indices, minlength=len(retrieved_items))
        is_hit = retrieved_items[query_indices] == relevant_items[:, None]
        hit_pairs, hit_positions = np.nonzero(is_hit)
        discounts = 1 / np.log2(np.arange(max(RANKING_CUTOFFS)) + 2)

        for k in RANKING_CUTOFFS:
            # Each of these has one element per hit in the top k.
            is_in_top_k = hit_positions < k
            positions = hit_positions[is_in_top_k]
            counts = relevant_counts[query_indices[hit_pairs[is_in_top_k]]]
            ideal_dcg = discounts.cumsum()[np.minimum(counts, k) - 1]

            self._sums[f"recall@{k}"] += float((1 / counts).sum())
            self._sums[f"ndcg@{k}"] += float((discounts[positions] / ideal_dcg).sum())
        self._query_count += int(np.count_nonzero(relevant_counts))

    def compute_means(self, communicator: Communicator = SINGLE_PROCESS) -> dict[str, float]:
        """Return each metric's mean over the queries of all ranks. This is a collective call."""
        query_count, *sums = communicator.all_reduce_sum(
            [self._query_count, *self._sums.values()]
        ).tolist()
        if not query_count:
            raise UserError(
                "Cannot compute recall or NDCG, since no query has a relevant item. The evaluated "
                "rows need an item that is new to its user or, for a sequence model, an item that "
                "follows another."
            )
        return {name: total / query_count for name, total in zip(self._sums, sums, strict=True)}
