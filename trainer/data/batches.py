"""Gathering prepared rows into feature batches. Serving imports this, so it must not use torch."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import numpy as np

from ...sharding.layout import Addressing
from ..arrays import Arrays
from ..features.schema import Schema
from ..kernels.cpu.id_lists import COLUMN_DTYPE, compute_offsets, gather_ids


class History(NamedTuple):
    """A list feature whose latest items a network receives individually rather than pooled.

    Attributes:
        column: The name of the feature.
        length: The maximum number of items.
        is_in_order: If true, the oldest item comes first, and a batch is padded to its longest
            history. If false, the latest item comes first, and a batch is padded to `length`.
    """

    column: str
    length: int
    is_in_order: bool = False


class FeatureBatch[Array](NamedTuple):
    """The features of a batch, in NumPy arrays on the host or in tensors on the device.

    Ids are ordered by example, and within an example by field as in `Schema.fields`.

    Attributes:
        addresses: [ids] int64, the address of each id's table row.
        weights: [ids] float32 pooling weights. None if no feature is weighted.
        inverse_counts: [ids] float32, 1 / training count of each id. None without an L2 penalty.
        is_trained: [ids] bool, false for frozen tables. None if no table is frozen.
        offsets: [batch * fields + 1] int64, the bounds of each field's ids. None if every field
            is a single unweighted id.
        scales: [batch, fields] float32. It is 1 / list length for fields with mean pooling, and 1
            for the others. None if no field has mean pooling.
        numeric: [batch, dense width] float32, the transformed numbers and vectors.
        history_indices: [batch, history length] int64, 1-based indices into `addresses`, padded
            with 0. None without a history.
        field_count: The number of fields per example.
    """

    addresses: Array
    weights: Array | None
    inverse_counts: Array | None
    is_trained: Array | None
    offsets: Array | None
    scales: Array | None
    numeric: Array
    history_indices: Array | None
    field_count: int


class BatchReader:
    """Reads arbitrary rows of prepared arrays as a `FeatureBatch`. It is thread-safe."""

    def __init__(
        self,
        schema: Schema,
        arrays: Arrays,
        addressing: Mapping[str, Addressing],
        history: History | None = None,
        *,
        with_inverse_counts: bool = False,
        frozen_tables: Collection[str] = (),
        allocate: Callable[..., np.ndarray] = np.empty,
    ) -> None:
        """Bind the reader to `arrays`.

        Args:
            schema: The features to read.
            arrays: The prepared rows.
            addressing: For each table, the mapping from its ids to addresses.
            history: The list feature for which to compute `history_indices`.
            with_inverse_counts: Whether to compute `inverse_counts`.
            frozen_tables: The tables for which `is_trained` is false.
            allocate: Allocates the batches' large arrays, given a shape and a dtype.
        """
        self._schema = schema
        self._arrays = arrays  # also keeps the memory alive that `_columns` points to
        self._history = history
        self._allocate = allocate
        self._transform = schema.build_number_transform()
        self._field_indices = {field: index for index, field in enumerate(schema.fields)}
        self._columns = self._describe_columns(addressing, frozen_tables)

        features = schema.active_ids
        mean_fields = [
            feature.name
            for feature in features
            if feature.is_list and feature.reading.pooling == "mean"
        ]
        self._is_mean_pooled = np.isin(schema.fields, mean_fields)
        self._has_weights = any(feature.is_weighted for feature in features)
        self._has_offsets = self._has_weights or any(feature.is_list for feature in features)
        self._has_inverse_counts = with_inverse_counts
        self._has_frozen_tables = bool(frozen_tables)

    def read_batch(self, rows: np.ndarray) -> FeatureBatch[np.ndarray]:
        """Gather the features of the row indices `rows`."""
        numeric = self._read_numeric(rows)

        # `columns` holds raw pointers to `bucket_ids`, which must outlive the kernel calls.
        bucket_ids = self._compute_bucket_ids(rows)
        columns = self._columns.copy()
        for field, ids in bucket_ids.items():
            column = columns[self._field_indices[field]]
            column["ids"] = ids.ctypes.data
            column["is_gathered"] = True

        # The kernel takes an empty array for an absent one.
        id_count = len(rows) * len(columns)
        offsets = self._allocate(id_count + 1 if self._has_offsets else 0, np.int64)
        if self._has_offsets:
            compute_offsets(columns, rows, offsets)
            id_count = int(offsets[-1])
        addresses = self._allocate(id_count, np.int64)
        weights = self._allocate(id_count if self._has_weights else 0, np.float32)
        inverse_counts = self._allocate(id_count if self._has_inverse_counts else 0, np.float32)
        is_trained = self._allocate(id_count if self._has_frozen_tables else 0, np.bool)
        gather_ids(columns, rows, offsets, addresses, weights, inverse_counts, is_trained)

        return FeatureBatch(
            addresses=addresses,
            weights=weights if self._has_weights else None,
            inverse_counts=inverse_counts if self._has_inverse_counts else None,
            is_trained=is_trained if self._has_frozen_tables else None,
            offsets=offsets if self._has_offsets else None,
            scales=self._compute_mean_scales(offsets),
            numeric=numeric,
            history_indices=self._find_history_indices(offsets),
            field_count=len(columns),
        )

    def _describe_columns(
        self, addressing: Mapping[str, Addressing], frozen_tables: Collection[str]
    ) -> np.ndarray:
        """Return the kernel's record for each field. Bucket ids are filled in for each batch."""
        columns = np.zeros(len(self._field_indices), COLUMN_DTYPE)
        for table, column in zip(self._schema.field_tables.values(), columns, strict=True):
            id_counts = self._arrays.get(self._schema.tables[table].array)
            column["addressing"] = addressing[table]
            column["is_trained"] = table not in frozen_tables
            column["id_counts"] = _get_data_pointer(id_counts, np.float32)

        for feature in self._schema.active_ids:
            stored = feature.get_arrays(self._arrays)
            column = columns[self._field_indices[feature.name]]
            column["ids"] = _get_data_pointer(stored.ids, np.uint32)
            column["ends"] = _get_data_pointer(stored.ends, np.int64)
            column["weights"] = _get_data_pointer(stored.weights, np.float32)
        return columns

    def _read_numeric(self, rows: np.ndarray) -> np.ndarray:
        """Return the transformed numbers and vectors, as column-major [batch, dense width]."""
        numeric = self._allocate((self._schema.dense_width, len(rows)), np.float32)
        numbers = [number for number in self._schema.active_numbers if not number.is_bucketed]
        for index, number in enumerate(numbers):
            # With the default mode, `take` would write to a buffer first.
            self._arrays[number.array].take(rows, out=numeric[index], mode="clip")
        self._transform(numeric[: len(numbers)])

        start = len(numbers)
        for vector in self._schema.active_vectors:
            values = vector.transform_rows(vector.get_rows(self._arrays)[rows])
            numeric[start : start + vector.width] = values.T
            start += vector.width
        return numeric.T

    def _compute_bucket_ids(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Return the [batch] uint32 ids of each bucketed numeric column."""
        return {
            number.column: number.compute_bucket_ids(self._arrays[number.array].take(rows)).astype(
                np.uint32
            )
            for number in self._schema.active_numbers
            if number.is_bucketed
        }

    def _compute_mean_scales(self, offsets: np.ndarray) -> np.ndarray | None:
        # Pooling weights could do this too, but FBGEMM computes their gradient even if unused.
        if not self._is_mean_pooled.any():
            return None
        lengths = np.diff(offsets).reshape(-1, len(self._is_mean_pooled))
        divisors = np.where(self._is_mean_pooled, lengths, 1).clip(min=1)
        return np.divide(1, divisors, out=self._allocate(lengths.shape, np.float32))

    def _find_history_indices(self, offsets: np.ndarray) -> np.ndarray | None:
        if not self._history:
            return None
        field_index = self._field_indices[self._history.column]
        field_count = len(self._field_indices)
        starts = offsets[field_index:-1:field_count]
        stops = offsets[field_index + 1 :: field_count]
        return compute_history_indices(self._history, starts, stops)


def compute_history_indices(history: History, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Return `FeatureBatch.history_indices` for lists that span `starts[i]:stops[i]`."""
    if history.is_in_order:
        starts = np.maximum(starts, stops - history.length)
        max_length = (stops - starts).max(initial=1)
        indices = starts[:, None] + np.arange(max_length) + 1
        return np.where(indices <= stops[:, None], indices, 0)

    indices = stops[:, None] - np.arange(history.length)
    return np.where(indices > starts[:, None], indices, 0)


def _get_data_pointer(array: np.ndarray | None, dtype: type) -> int:
    """Return the memory address of a contiguous array of `dtype`, or 0 for None."""
    if array is None:
        return 0
    assert array.dtype == dtype and array.flags.c_contiguous
    return array.ctypes.data
