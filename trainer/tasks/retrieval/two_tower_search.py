"""Searching the catalog with a two-tower model, for evaluation and prediction.

Query and item vectors have one extra component, which implements cold start. An item's is its
scaled popularity, and a query's is the weight of that popularity in its scores.
"""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from ...arrays import BLOCK_VALUES, Arrays, l2_normalize, to_vector_column
from ...features.cold_start import build_cold_start_queries, find_featureless_rows
from ...metrics.ranking import RANKING_CUTOFFS, RankingMetrics
from ..dense.sharded import to_finite_array
from ..task import ValidationResult
from .catalog import DEFAULT_RESULT_COUNT, QUERY_BATCH_SIZE, Catalog, build_result_batch
from .entities import ITEMS, USERS, SeenPairs, assign_entity_ids, is_in_hash_sample
from .towers import EncodedBlock, TowerEncoder


class _QueryBlock(NamedTuple):
    """Queries that are searched together.

    Attributes:
        indices: The consecutive indices of the queries.
        vectors: [queries, dim + 1] float32.
        excluded: The items to exclude, by index within the block.
    """

    indices: np.ndarray
    vectors: np.ndarray
    excluded: SeenPairs


class TwoTowerSearch:
    """Exact top-k search. Every rank must make the same calls."""

    def __init__(self, encoder: TowerEncoder, max_popularity: int, new_user_weight: float) -> None:
        """Bind the search to a model.

        Args:
            encoder: Encodes users and items.
            max_popularity: The popularity of the most popular item.
            new_user_weight: The weight of popularity for a new user who has known features.
        """
        self._encoder = encoder
        self._max_popularity = max_popularity
        self._new_user_weight = new_user_weight
        self._model = encoder.model
        self._world = encoder.model.world
        self._options = encoder.towers.options
        self._users = encoder.towers.entities[USERS]
        self._items = encoder.towers.entities[ITEMS]
        self._user_key = encoder.model.schema.active_keys[USERS]
        self._item_key = encoder.model.schema.active_keys[ITEMS]

    def evaluate(
        self, arrays: Arrays, row_count: int, user_fraction: float = 1
    ) -> ValidationResult:
        """Compute ranking metrics for `user_fraction` of the users in the rows.

        A user's query has the features of their first row, and the items of all their rows are
        relevant. Items that did not occur in training are added to the catalog.
        """
        rows = self._group_rows_by_user(arrays, row_count, user_fraction)
        users, _ = assign_entity_ids(arrays, self._user_key, len(self._users), rows)
        items, new_item_rows = assign_entity_ids(
            arrays, self._item_key, len(self._items), rows, self._world
        )
        catalog = self._build_catalog(self._encode_new_items(arrays, new_item_rows))

        # There is one query for each user. A pair is encoded as query * item_count + item.
        _, first_indices, query_indices = np.unique(users, return_index=True, return_inverse=True)
        query_rows = rows[first_indices]
        item_count = len(self._items) + len(new_item_rows)
        relevant_pairs = np.unique(query_indices * item_count + items)

        metrics = RankingMetrics()
        for block in self._iterate_query_blocks(arrays, range(len(query_rows)), query_rows):
            relevant = _select_relevant_pairs(relevant_pairs, block, item_count)
            top_items, _ = catalog.search(block.vectors, max(RANKING_CUTOFFS), block.excluded)
            metrics.add_batch(top_items, *relevant)
        return ValidationResult(metrics.compute_means(self._world))

    def predict_items(
        self, arrays: Arrays, row_count: int, item_count: int | None
    ) -> Iterator[pa.RecordBatch]:
        """Yield the top `item_count` items for each row in this rank's partition."""
        catalog = self._build_catalog()
        user_ids = arrays[self._user_key.array]
        for block in self._iterate_query_blocks(
            arrays, self._world.get_local_range(range(row_count))
        ):
            items, scores = catalog.search(
                block.vectors, item_count or DEFAULT_RESULT_COUNT, block.excluded
            )
            results = build_result_batch(block.indices, items, scores, self._items.vocabulary)
            users = self._users.vocabulary.lookup_keys(user_ids[results["row"].to_numpy()])
            yield results.add_column(1, "user", users)

    def predict_user_vectors(self, arrays: Arrays, row_count: int) -> Iterator[pa.RecordBatch]:
        """Yield the user vector of each row in this rank's partition.

        A new user without known features gets the direction of the popular items.
        """
        local_rows = self._world.get_local_range(range(row_count))
        needs_fallback = False
        for rows in self._model.iterate_inference_blocks(local_rows, BLOCK_VALUES):
            is_new, has_no_features = self._classify_users(arrays, rows)
            if (is_new & has_no_features).any():
                needs_fallback = True
        fallback = (
            self._compute_popular_direction() if self._world.all_reduce_sum(needs_fallback) else 0
        )

        for _, queries in self._encode_queries(arrays, local_rows):
            vectors = queries[:, :-1]
            vectors = np.where(vectors.any(1, keepdims=True), vectors, fallback)
            yield pa.record_batch({"vector": to_vector_column(vectors)})

    def _group_rows_by_user(
        self, arrays: Arrays, row_count: int, user_fraction: float
    ) -> np.ndarray:
        """Sample users, and send all rows of each to one rank. Return this rank's row indices."""
        local_rows = self._world.get_local_range(range(row_count))
        hashes = self._world.get_local_slice(arrays[self._user_key.hashes_array])
        is_sampled = is_in_hash_sample(hashes, user_fraction)
        sampled_rows = np.arange(local_rows.start, local_rows.stop)[is_sampled]
        (rows,) = self._world.exchange_rows(hashes[is_sampled] % self._world.size, sampled_rows)
        return rows

    def _encode_new_items(self, arrays: Arrays, rows: np.ndarray) -> Iterator[EncodedBlock]:
        """Encode the items of `rows`, whose ids follow those of the known items."""
        for indices, vectors in self._encoder.encode_partition(ITEMS, arrays, len(rows), rows):
            yield len(self._items) + indices, vectors

    def _build_catalog(self, new_items: Iterable[EncodedBlock] = ()) -> Catalog:
        blocks = chain(self._encoder.encode_entities(ITEMS), new_items)
        return Catalog(self._world, map(self._to_catalog_block, blocks))

    def _to_catalog_block(self, block: EncodedBlock) -> EncodedBlock:
        """Remove vacant ids, and append each item's scaled popularity to its vector."""
        ids, vectors = block
        has_key = ~self._items.vocabulary.is_vacant(ids)
        ids = ids[has_key]
        vectors = vectors[torch.from_numpy(has_key)]
        popularity = torch.from_numpy(self._items.get_scaled_popularity(ids, self._max_popularity))
        return ids, torch.cat([vectors, popularity.to(vectors)[:, None]], dim=1)

    def _encode_queries(
        self, arrays: Arrays, query_indices: range, query_rows: np.ndarray | None = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield blocks of this rank's `query_indices`, with their [queries, dim + 1] vectors.

        Query i has the features of row `query_rows[i]`, or by default of row i.
        """
        reader = self._encoder.create_reader(USERS, arrays)
        block_size = QUERY_BATCH_SIZE // self._world.size + 1
        for indices in self._model.iterate_inference_blocks(query_indices, block_size):
            rows = indices if query_rows is None else query_rows[indices]
            vectors = to_finite_array(self._encoder.encode_rows(USERS, arrays, reader, rows))
            is_new, has_no_features = self._classify_users(arrays, rows)
            yield (
                indices,
                build_cold_start_queries(vectors, is_new, has_no_features, self._new_user_weight),
            )

    def _iterate_query_blocks(
        self, arrays: Arrays, query_indices: range, query_rows: np.ndarray | None = None
    ) -> Iterator[_QueryBlock]:
        """Add exclusions to `_encode_queries`. Every rank yields the same number of blocks."""
        no_pairs = (np.empty(0, int), np.empty(0, int))
        empty_block = (slice(0), no_pairs)
        for indices, vectors in self._encode_queries(arrays, query_indices, query_rows):
            rows = indices if query_rows is None else query_rows[indices]
            users = arrays[self._user_key.array][rows].astype(np.int64)
            if not self._options.exclude_seen:
                users[:] = len(self._users)  # the id of a new user, who has no seen items
            seen_blocks = self._users.iterate_seen_pairs(users)
            for selection, seen_pairs in self._world.iterate_synchronized(seen_blocks, empty_block):
                yield _QueryBlock(indices[selection], vectors[selection], seen_pairs)

    def _classify_users(self, arrays: Arrays, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return whether each row's user is new, and whether the row has no known feature."""
        is_new = arrays[self._user_key.array][rows] >= len(self._users)
        user_schema = self._encoder.towers.input_specs[USERS].schema
        return is_new, find_featureless_rows(user_schema, arrays, rows, self._user_key.column)

    def _compute_popular_direction(self) -> np.ndarray:
        """Return the normalized sum of all item vectors, weighted by squared popularity."""
        weighted_sum = np.zeros(self._options.dim)
        for ids, vectors in self._encoder.encode_entities(ITEMS):
            weighted_sum += self._items.popularity[ids] ** 2.0 @ vectors.cpu().numpy()
        return l2_normalize(self._world.all_reduce_sum(weighted_sum).astype(np.float32))


def _select_relevant_pairs(
    relevant_pairs: np.ndarray, block: _QueryBlock, item_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the block's relevant pairs that are not excluded, as indices in it and item ids.

    `relevant_pairs` is sorted, and encodes a pair as query * `item_count` + item.
    """
    first_query = block.indices[0] if len(block.indices) else 0
    first_pair = first_query * item_count
    stop_pair = (first_query + len(block.indices)) * item_count
    start, stop = relevant_pairs.searchsorted([first_pair, stop_pair])
    block_pairs = relevant_pairs[start:stop] - first_pair

    excluded_queries, excluded_items = block.excluded
    excluded_pairs = excluded_queries * item_count + excluded_items
    return np.divmod(np.setdiff1d(block_pairs, excluded_pairs, assume_unique=True), item_count)
