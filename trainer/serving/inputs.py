"""Building the inputs of the dense layers from a request: embedding lookups and dense values."""

from itertools import accumulate

import numpy as np

from ..data.batches import History, compute_history_indices
from ..features.feature_set import FeatureSet
from ..features.request_encoder import EncodedRequest
from ..features.schema import IdArrays, IdFeature, Schema
from .lookup import EmbeddingLookup
from .requests import Request

NetworkInputs = dict[str, np.ndarray]  # named as the fields of `modules.inputs.Inputs`


class InputBuilder:
    """Writes the parts of the network's inputs that come from some of a model's columns."""

    def __init__(
        self,
        features: FeatureSet,
        skipped_columns: list[str],
        lookup: EmbeddingLookup,
        dim: int,
        history: History | None,
    ) -> None:
        """Compute where each feature goes in the inputs.

        Args:
            features: All features of the model, which determine the layout.
            skipped_columns: The columns whose parts another builder writes.
            lookup: The model's tables.
            dim: The model's embedding dimension.
            history: The list feature whose items the network also gets one by one, if any.
        """
        full_schema = features.schema
        schema = full_schema.without_columns(skipped_columns)
        self.encoder = features.with_schema(schema).create_request_encoder()
        self._lookup = lookup
        self._dim = dim
        self._history = history

        self._fields_width = sum(full_schema.get_field_widths(dim))
        self._field_layouts = _compute_field_layouts(full_schema, lookup, dim)
        single_layouts = [self._field_layouts[name] for name in self.encoder.single_fields]
        self._single_layouts = np.array(single_layouts, np.int64).reshape(-1, 2)

        self._dense_width = full_schema.dense_width
        self._transform_numbers = schema.build_number_transform()
        self._number_offsets = [
            full_schema.dense_columns.index(column) for column in schema.dense_columns
        ]
        self._vector_offsets = _compute_vector_offsets(full_schema)

    def allocate_inputs(self, row_count: int) -> NetworkInputs:
        """Allocate the inputs for all of the model's columns."""
        history_length = self._history.length if self._history else 0
        return {
            "fields": np.empty((row_count, self._fields_width), np.float32),
            "numeric": np.empty((row_count, self._dense_width), np.float32),
            "history": np.zeros((row_count, history_length, self._dim), np.float32),
            "history_mask": np.zeros((row_count, history_length), bool),
        }

    def fill_inputs(self, request: Request, inputs: NetworkInputs) -> EncodedRequest:
        """Encode `request`, write this builder's parts of `inputs`, and return the encoding."""
        encoder = self.encoder
        encoded = encoder.encode_rows(request)

        if encoded.single_ids.size:
            single_ids = encoded.single_ids.ravel()
            self._lookup.pool_rows(self._single_layouts, single_ids, inputs["fields"])

        if self._number_offsets:
            numbers = encoded.numbers[encoder.bucketed_count :].copy()  # transformed in place
            inputs["numeric"][:, self._number_offsets] = self._transform_numbers(numbers).T

        for index, vector in enumerate(encoder.vector_features):
            start = self._vector_offsets[vector.column]
            rows = vector.transform_rows(encoded.vectors[index])
            inputs["numeric"][:, start : start + vector.width] = rows

        for index, feature in enumerate(encoder.list_features):
            self.fill_list_feature(feature, encoded.lists[index], inputs)
        return encoded

    def fill_list_feature(
        self, feature: IdFeature, id_arrays: IdArrays, inputs: NetworkInputs
    ) -> None:
        """Write the feature's pooled embedding, and the history if it is that feature."""
        ids, ends, weights = id_arrays
        ids = ids.astype(np.int64, copy=False)
        layout = self._field_layouts[feature.name]
        is_mean = feature.reading.pooling == "mean"
        self._lookup.pool_rows(layout[None], ids, inputs["fields"], ends, weights, is_mean)

        history = self._history
        if ends is None or history is None or history.column != feature.name:
            return

        # Positions count from 1, and position 0 is the zero vector of the padding.
        positions = compute_history_indices(history, np.append(0, ends[:-1]), ends)
        embeddings = np.zeros((len(ids) + 1, self._dim), np.float32)
        table_index = layout[0]
        self._lookup.pool_rows(np.array([[table_index, 0]]), ids, embeddings[1:])

        length = positions.shape[1]
        inputs["history"][:, :length] = embeddings[positions]
        inputs["history_mask"][:, :length] = positions > 0


def _compute_field_layouts(
    schema: Schema, lookup: EmbeddingLookup, dim: int
) -> dict[str, np.ndarray]:
    """For each field, return the index of its table and its first column in `fields`."""
    offsets = accumulate(schema.get_field_widths(dim), initial=0)
    return {
        field: np.array([lookup.table_indices[table], offset], np.int64)
        for (field, table), offset in zip(schema.field_tables.items(), offsets, strict=False)
    }


def _compute_vector_offsets(schema: Schema) -> dict[str, int]:
    """For each vector column, return its first column in `numeric`, after the dense numbers."""
    offsets = {}
    offset = len(schema.dense_columns)
    for vector in schema.active_vectors:
        offsets[vector.column] = offset
        offset += vector.width
    return offsets
