"""Exact search in a catalog of item vectors that is sharded across ranks."""

from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np
import pyarrow as pa
import torch

from ....sharding.comm.world import World
from ...features.id_maps import IdMap
from ...search.blockwise import merge_top_k
from ...search.selection import Exclusions, mask_excluded

QUERY_BATCH_SIZE = 1024
DEFAULT_RESULT_COUNT = 10  # results for each query, unless the user asks for another number

_BLOCK_ITEMS = 1 << 16
_PADDING_ID = -1

ItemBlock = tuple[np.ndarray, torch.Tensor]  # ids, [n], and their vectors, [n, dim]


class Catalog:
    """Each rank scores the queries of all ranks against its local items."""

    def __init__(self, world: World, blocks: Iterable[ItemBlock]) -> None:
        """Every rank must call this. `blocks` are its local items, by ascending id."""
        self._world = world
        self._blocks = list(_merge_blocks(blocks))
        self._item_count = int(world.all_reduce_sum(sum(len(ids) for ids, _ in self._blocks)))

    def search(
        self, queries: np.ndarray, count: int, exclusions: Exclusions | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Find the best items for this rank's queries. Every rank must call this.

        Args:
            queries: float32, [queries, dim].
            count: The number of results for each query, limited to the size of the catalog.
            exclusions: The items that each of this rank's queries must not return.

        Returns:
            The ids and their scores, both [queries, count], best first. Ties go to the lower id.
            A query with too few results is padded with the id -1.
        """
        world = self._world
        count = min(count, self._item_count)

        query_counts = world.all_gather_objects(len(queries))
        all_queries = torch.from_numpy(world.all_gather_rows(queries)).to(world.device)
        if exclusions is not None:
            query_indices, excluded_ids = exclusions
            first_query = sum(query_counts[: world.rank])
            exclusions = (
                world.all_gather_rows(query_indices + first_query),
                world.all_gather_rows(excluded_ids),
            )

        block_results = self._search_blocks(all_queries, count, exclusions)
        local_ids, local_scores = merge_top_k(block_results, len(all_queries), count)

        # Return each query's local results to the rank that it came from, which merges them.
        source_ranks = np.arange(world.size).repeat(query_counts)
        rank_ids, rank_scores = world.exchange_rows(source_ranks, local_ids, local_scores)
        shape = world.size, len(queries), count
        rank_results = zip(rank_ids.reshape(shape), rank_scores.reshape(shape), strict=True)
        ids, scores = merge_top_k(rank_results, len(queries), count)
        return np.where(scores > -np.inf, ids, _PADDING_ID), scores

    def _search_blocks(
        self, queries: torch.Tensor, count: int, exclusions: Exclusions | None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the best ids and scores of each local block."""
        # This padding gives `count` columns even on a rank with fewer items.
        yield np.full(count, _PADDING_ID), np.full((len(queries), count), -np.inf, np.float32)

        for block in self._blocks:
            yield _search_block(block, queries, count, exclusions)


def _merge_blocks(blocks: Iterable[ItemBlock]) -> Iterator[ItemBlock]:
    """Concatenate small blocks, a few at a time: all at once would double their memory."""
    blocks = iter(blocks)
    for first_ids, first_vectors in blocks:
        following_blocks = islice(blocks, _BLOCK_ITEMS // (len(first_ids) + 1))
        ids, vectors = zip((first_ids, first_vectors), *following_blocks, strict=True)
        if sum(map(len, ids)):
            yield np.concatenate(ids), torch.cat(vectors).float()


def _search_block(
    block: ItemBlock, queries: torch.Tensor, count: int, exclusions: Exclusions | None
) -> tuple[np.ndarray, np.ndarray]:
    """Select on the device, so that only `count` scores for each query are copied to the host."""
    ids, vectors = block
    scores = queries @ vectors.T
    if exclusions is not None:
        mask_excluded(scores, ids, exclusions)

    columns = _select_top_columns(scores, count)
    return ids[columns.cpu().numpy()], scores.gather(1, columns).cpu().numpy()


def _select_top_columns(scores: torch.Tensor, count: int) -> torch.Tensor:
    """The torch counterpart of `search.selection.select_top_columns`, for any number of items."""
    item_count = scores.shape[1]
    top_scores, columns = scores.topk(min(count + 1, item_count))
    if item_count <= count:
        return columns

    tied_rows = (top_scores[:, -2] == top_scores[:, -1]).nonzero()[:, 0]
    tied_scores = scores[tied_rows]
    cutoffs = top_scores[tied_rows, -1:]

    # Scores above the cutoff get +inf, those below it -inf, and those at it rank by column.
    column_indices = torch.arange(item_count).to(top_scores)
    priorities = torch.where(
        tied_scores == cutoffs, -column_indices, (tied_scores - cutoffs) * torch.inf
    )
    columns[tied_rows, :count] = priorities.topk(count).indices
    return columns[:, :count]


def build_result_batch(
    row_indices: np.ndarray, item_ids: np.ndarray, scores: np.ndarray, items: IdMap
) -> pa.RecordBatch:
    """Build one record for each result of `Catalog.search`.

    Args:
        row_indices: The input row of each query, [queries].
        item_ids: [queries, count], padded with -1.
        scores: [queries, count].
        items: Maps the ids to keys.

    Returns:
        The columns `row`, which counts from 0, `rank`, which counts from 1, `item` and `score`.
    """
    query_indices, positions = np.nonzero(item_ids != _PADDING_ID)
    return pa.record_batch(
        {
            "row": row_indices[query_indices],
            "rank": positions + 1,
            "item": items.lookup_keys(item_ids[query_indices, positions]),
            "score": scores[query_indices, positions],
        }
    )
