"""Inference with a sequence model: next-item search, its metrics, and contextual vectors."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import torch

from ...arrays import Arrays, expand_ranges, to_vector_column
from ...config.retrieval import SequenceOptions
from ...data.chunks import build_index_grid, get_list_bounds, split_into_chunks
from ...metrics.ranking import RANKING_CUTOFFS, RankingMetrics
from ...modules.lookup import gather_with_padding
from ..dense.sharded import ShardedModel, to_finite_array
from ..task import ValidationResult
from .catalog import DEFAULT_RESULT_COUNT, QUERY_BATCH_SIZE, Catalog, build_result_batch
from .entities import USERS
from .histories import Histories, ItemLists
from .sequence_batches import ItemTables

_ITEMS_PER_BLOCK = 1 << 16


class SequenceSearch:
    """Exact top-k search for the next item. Every rank must make the same calls."""

    def __init__(
        self,
        model: ShardedModel,
        options: SequenceOptions,
        table_names: ItemTables,
        histories: Histories | None,
    ) -> None:
        """`histories` is None unless the model was trained on an event log."""
        self._model = model
        self._world = model.world
        self._tables = model.tables
        self._encoder = model.dense.get_submodule("encoder")
        self._head = model.dense.get_submodule("head")
        self._items = model.features.id_maps[table_names.inputs]
        self._options = options
        self._table_names = table_names
        self._histories = histories

    def evaluate(
        self, arrays: Arrays, row_count: int, list_fraction: float = 1
    ) -> ValidationResult:
        """Rank the last item of `list_fraction` of the lists, given the items before it."""
        lists = self._read_lists(arrays, row_count, list_fraction)
        has_prefix = lists.stops - lists.starts > 1
        prefixes = ItemLists(
            ids=lists.ids,
            starts=lists.starts[has_prefix],
            stops=lists.stops[has_prefix] - 1,
            rows=lists.rows[has_prefix],
        )

        metrics = RankingMetrics()
        for block, top_items, _ in self._search_next_items(prefixes, max(RANKING_CUTOFFS)):
            last_items = lists.ids[prefixes.stops[block]]
            metrics.add_batch(top_items, np.arange(len(block)), last_items)
        return ValidationResult(metrics.compute_means(self._world))

    def predict_items(
        self, arrays: Arrays, row_count: int, item_count: int | None
    ) -> Iterator[pa.RecordBatch]:
        """Yield the top `item_count` next items for each of this rank's lists."""
        lists = self._read_lists(arrays, row_count)
        for block, items, scores in self._search_next_items(
            lists, item_count or DEFAULT_RESULT_COUNT
        ):
            results = build_result_batch(lists.rows[block], items, scores, self._items)
            yield self._add_user_column(results, arrays)

    def predict_states(self, arrays: Arrays, row_count: int) -> Iterator[pa.RecordBatch]:
        """Yield the encoder's state for every item of this rank's lists."""
        lists = self._read_lists(arrays, row_count)
        length = self._options.length
        chunk_lists, chunk_starts, chunk_stops = split_into_chunks(
            lists.starts, lists.stops, length
        )

        block_size = _ITEMS_PER_BLOCK // length + 1
        for block in self._model.iterate_inference_blocks(range(len(chunk_lists)), block_size):
            starts = chunk_starts[block]
            stops = chunk_stops[block]
            states, mask = self._encode_chunks(lists.ids, starts, stops)

            item_indices = expand_ranges(starts, stops)
            list_indices = chunk_lists[block].repeat(stops - starts)
            columns = {
                "row": lists.rows[list_indices],
                "position": item_indices - lists.starts[list_indices],
                "key": self._items.lookup_keys(lists.ids[item_indices]),
                "vector": to_vector_column(to_finite_array(states[mask])),
            }
            yield self._add_user_column(pa.record_batch(columns), arrays)

    def _read_lists(self, arrays: Arrays, row_count: int, fraction: float = 1) -> ItemLists:
        """Return this rank's partition of a `fraction` of the input's lists."""
        schema = self._model.schema
        if self._histories:
            return self._histories.build_query_lists(
                schema, arrays, row_count, self._world, fraction
            )

        stored = schema.ids[0].get_arrays(arrays)
        local_rows = self._world.get_local_range(range(row_count))
        starts, stops = get_list_bounds(stored, local_rows)
        rows = np.arange(local_rows.start, local_rows.stop)
        # The sample is the rows that are multiples of `stride`, for any number of ranks.
        stride = max(int(1 / fraction), 1)
        sample = slice(-local_rows.start % stride, None, stride)
        return ItemLists(stored.ids, starts[sample], stops[sample], rows[sample])

    def _add_user_column(self, results: pa.RecordBatch, arrays: Arrays) -> pa.RecordBatch:
        if not self._histories:
            return results
        user_ids = arrays[self._model.schema.active_keys[USERS].array][results["row"].to_numpy()]
        return results.add_column(
            1, "user", self._model.features.id_maps[USERS].lookup_keys(user_ids)
        )

    def _search_next_items(
        self, lists: ItemLists, item_count: int
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield blocks of list indices, with [lists, item_count] top items and their scores."""
        catalog = Catalog(self._world, self._iterate_item_vectors())
        excludes_seen = self._options.should_exclude_seen(self._model.schema.repeats)
        for block, queries in self._encode_queries(lists):
            excluded = None
            if excludes_seen:
                starts = lists.starts[block]
                stops = lists.stops[block]
                query_indices = np.arange(len(block)).repeat(stops - starts)
                seen_items = lists.ids[expand_ranges(starts, stops)].astype(np.int64)
                excluded = (query_indices, seen_items)
            items, scores = catalog.search(queries, item_count, excluded)
            yield block, items, scores

    def _iterate_item_vectors(self) -> Iterator[tuple[np.ndarray, torch.Tensor]]:
        """Yield blocks of this rank's partition of the item ids, with their output embeddings."""
        output_dim = self._options.output_dim or self._options.dim
        local_ids = self._world.get_local_range(range(self._items.size))
        for block in self._model.iterate_inference_blocks(local_ids, _ITEMS_PER_BLOCK):
            ids = block[~self._items.is_vacant(block)]
            yield ids, self._look_up_rows(self._table_names.outputs, ids)[:, :output_dim]

    def _encode_queries(self, lists: ItemLists) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield blocks of list indices, with query vectors from the last `model.length` items."""
        length = self._options.length
        block_size = min(_ITEMS_PER_BLOCK // length, QUERY_BATCH_SIZE // self._world.size) + 1
        for block in self._model.iterate_inference_blocks(range(len(lists.starts)), block_size):
            stops = lists.stops[block]
            starts = np.maximum(lists.starts[block], stops - length)
            states, mask = self._encode_chunks(lists.ids, starts, stops)

            last_positions = (mask.sum(1) - 1).clamp_min(0)
            last_states = states[torch.arange(len(block)), last_positions]
            with torch.no_grad():
                queries = self._head(last_states)
            yield block, to_finite_array(queries)

    def _encode_chunks(
        self, ids: np.ndarray, starts: np.ndarray, stops: np.ndarray
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return [chunks, length, dim] float32 states, and a mask that is false for padding."""
        rows = self._look_up_rows(self._table_names.inputs, ids[expand_ranges(starts, stops)])
        (grid,) = self._tables.side_stream.upload([build_index_grid(stops - starts)])
        mask = grid > 0
        with torch.no_grad(), self._model.autocast():
            vectors = gather_with_padding(rows[:, : self._options.dim], grid)
            return self._encoder(vectors, mask).float(), mask

    def _look_up_rows(self, table: str, ids: np.ndarray) -> torch.Tensor:
        addresses = self._tables.compute_addresses(table, ids.astype(np.int64))
        (device_addresses,) = self._tables.side_stream.upload([addresses])
        with torch.no_grad():
            return self._tables.lookup(device_addresses)
