"""The sharded next-item model: its training step, and its entry points for inference."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from ....sharding.tables.sharded import StepRoute
from ...arrays import Arrays
from ...config.retrieval import SequenceOptions
from ...data.chunks import Packing
from ...modules.sampled_softmax import NegativeSample
from ..dense.sharded import DeviceBatch, ModelContext, ShardedModel, StepIndices
from ..model import InferenceOptions
from ..task import ValidationResult
from .entities import USERS
from .histories import Histories
from .sequence_batches import ItemTables, SequenceBatch, SequenceLoader
from .sequence_search import SequenceSearch

# The stored name of the prepared array with each chunk's start and stop, interleaved.
CHUNK_BOUNDS = "pieces"


class SequenceArguments(NamedTuple):
    """The arguments of the loss. `rows` is [addresses, dim]; see `SequenceBatch` for the others."""

    rows: torch.Tensor
    packing: Packing[torch.Tensor]
    sample: NegativeSample[torch.Tensor]
    global_size: int


class ShardedSequenceModel(ShardedModel[SequenceBatch]):
    """Predicts the next item of a list, or of a user's history in an event log.

    The dense layers return the summed loss. Their submodule `encoder` computes a state for each
    item, and `head` maps a state to a query vector.
    """

    selection_metric = "ndcg@20"
    LOADS_GLOBAL_BATCH = True  # the loss is a mean over the items of all ranks
    config: Any

    def __init__(self, context: ModelContext, options: SequenceOptions) -> None:
        super().__init__(context)
        self._options = options
        table_names = list(self.tables.shards)
        self._table_names = ItemTables(inputs=table_names[0], outputs=table_names[-1])
        self._histories = Histories(context.directory) if USERS in self.schema.keys else None

    def create_loader(
        self, arrays: Arrays
    ) -> Callable[[StepIndices], list[DeviceBatch[SequenceBatch]]]:
        loader = SequenceLoader(
            self,
            self._options,
            self._table_names,
            chunk_bounds=arrays[CHUNK_BOUNDS].reshape(-1, 2),
            item_ids=self._get_training_items(arrays),
            id_counts=arrays[self.schema.tables[self._table_names.inputs].array],
        )
        return loader.load_steps

    def find_extents(
        self, arrays: Arrays, example_ranges: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        yield arrays[CHUNK_BOUNDS], 2 * example_ranges

        chunk_bounds = arrays[CHUNK_BOUNDS].reshape(-1, 2)
        first_chunks, stop_chunks = example_ranges.T
        starts = chunk_bounds[first_chunks, 0]
        stops = chunk_bounds[stop_chunks - 1, 1] + 1  # includes the positive of the last input
        yield self._get_training_items(arrays), np.stack([starts, stops], axis=1)

    def prepare_arguments(
        self, routes: Sequence[StepRoute] | None, batch: SequenceBatch
    ) -> SequenceArguments:
        l2 = self.config.train.l2 / batch.global_size
        rows = self.tables.lookup_rows(batch.bags, routes[0] if routes else None, l2)
        return SequenceArguments(rows, batch.packing, batch.sample, batch.global_size)

    def compute_loss(self, *arguments: Any) -> torch.Tensor:
        step = SequenceArguments(*arguments)
        item_count = len(step.packing.cells)
        negative_count = len(step.rows) - 2 * item_count
        inputs, positives, negatives = step.rows.split([item_count, item_count, negative_count])

        # All rows have the width of the wider table.
        output_dim = self._options.output_dim or self._options.dim
        positives = positives[:, :output_dim]
        negatives = negatives[:, :output_dim]
        inputs = inputs[:, : self._options.dim]
        loss_sum = self.dense(inputs, step.packing, positives, negatives, step.sample)
        return loss_sum / step.global_size

    def evaluate(self, arrays: Arrays, row_count: int) -> ValidationResult:
        return self._create_search().evaluate(arrays, row_count)

    def validate(self, arrays: Arrays, row_count: int) -> ValidationResult:
        """Evaluate on a sample of the lists, if searching for all of them would be too slow."""
        item_count = self.features.id_maps[self._table_names.inputs].size
        list_fraction = self.config.train.get_validation_query_fraction(row_count, item_count)
        return self._create_search().evaluate(arrays, row_count, list_fraction)

    def evaluate_training(self, arrays: Arrays, row_count: int) -> ValidationResult:
        return self.validate(arrays, row_count)

    def predict(
        self, arrays: Arrays, row_count: int, request: InferenceOptions
    ) -> Iterator[pa.RecordBatch]:
        search = self._create_search()
        if request.vectors:
            return search.predict_states(arrays, row_count)
        return search.predict_items(arrays, row_count, request.count)

    def _get_training_items(self, arrays: Arrays) -> np.ndarray:
        """Return the concatenated lists of item ids that the chunk bounds refer to."""
        if self._histories:
            return self._histories.arrays["seen"]
        return arrays[self.schema.ids[0].array]

    def _create_search(self) -> SequenceSearch:
        # It refers to this model. Storing it would form a cycle that delays freeing the tables.
        return SequenceSearch(self, self._options, self._table_names, self._histories)
