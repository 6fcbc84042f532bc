"""Running one state of a served model: from raw rows to the output of its dense layers."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from ..data.batches import History
from ..data.readers.base import normalize_column_name
from ..features.request_encoder import EncodedRequest
from .description import ONNX_FILE
from .inputs import InputBuilder
from .lookup import EmbeddingLookup
from .requests import Request
from .runtime import DenseNetwork
from .stored import StoredModel

_MAX_BATCH_VALUES = 1 << 22  # in the inputs of one call of the network
_MAX_BATCH_ROWS = 8192
_MAX_CACHED_CONTEXTS = 64  # distinct sets of context columns


class ServedModel:
    """It is immutable, so any number of threads may use it."""

    def __init__(self, stored: StoredModel, thread_count: int | None) -> None:
        self.stored = stored
        self.description = stored.description
        self.features = stored.create_feature_set()
        self.schema = self.features.schema
        self.network = DenseNetwork(stored.directory / ONNX_FILE, thread_count)

        self._lookup = EmbeddingLookup(stored.tables)
        self._history = History(*self.description.history) if self.description.history else None
        self._get_input_builders = lru_cache(_MAX_CACHED_CONTEXTS)(self._create_input_builders)
        _, self.input_builder = self._get_input_builders(())

        values_per_row = sum(array.size for array in self.input_builder.allocate_inputs(1).values())
        self.batch_size = min(_MAX_BATCH_VALUES // values_per_row + 1, _MAX_BATCH_ROWS)

    def run_batches(
        self, request: Request, context: Mapping[str, Any] | None = None
    ) -> Iterator[tuple[Request, EncodedRequest, np.ndarray]]:
        """Run the network on a request, batch by batch.

        Args:
            request: The rows.
            context: The values of the columns that are the same in all rows.

        Yields:
            A batch's rows, their encoding without the context's columns, and the network's output.
        """
        context_builder, row_builder = self._get_input_builders(tuple(context or ()))
        if context:
            context_inputs = context_builder.allocate_inputs(1)
            context_builder.fill_inputs(Request([context]), context_inputs)

        for batch in request.split_rows(self.batch_size):
            if context:
                inputs = {
                    name: array.repeat(batch.row_count, axis=0)
                    for name, array in context_inputs.items()
                }
            else:
                inputs = row_builder.allocate_inputs(batch.row_count)
            encoded = row_builder.fill_inputs(batch, inputs)
            yield batch, encoded, self.network(inputs)

    def _create_input_builders(
        self, context_names: tuple[str, ...]
    ) -> tuple[InputBuilder, InputBuilder]:
        """Return a builder for the columns of a context, and one for all other columns."""
        normalized_names = set(map(normalize_column_name, context_names))
        columns = self.schema.columns
        context_columns = [
            name for name in columns if normalize_column_name(name) in normalized_names
        ]
        row_columns = [name for name in columns if name not in context_columns]
        return (
            self._create_input_builder(skipped_columns=row_columns),
            self._create_input_builder(skipped_columns=context_columns),
        )

    def _create_input_builder(self, skipped_columns: list[str]) -> InputBuilder:
        return InputBuilder(
            self.features, skipped_columns, self._lookup, self.description.dim, self._history
        )
