"""The fast path of `FeatureSet`, for requests of a few rows of Python values.

Arrow takes about 0.1 ms for a column of any length. Values that normalization certainly leaves
unchanged therefore go straight to a kernel. A column with any other value falls back to
`FeatureSet.encode_columns`, which defines the result.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from .id_maps import IdMap
from .key_lookup import KeyLookup, join_keys
from .ngrams import compute_word_list_ngrams
from .schema import IdArrays, IdFeature, KeyFeature, Schema

RowValues = list[Sequence[Any]]  # by row, and within a row by column

_NUMBER_TYPES = {int, float, type(None), np.float32, np.float64, np.int32, np.int64}
_MAX_FLOAT32 = np.finfo(np.float32).max
_NO_NUMBERS = np.empty((0, 0), np.float32)


class RawRows(Protocol):
    """The rows of a request, in whichever form the caller gave them."""

    row_count: int
    first_row: int  # the index of the first row in the caller's input, for error messages

    def get_row_values(self, columns: tuple[str, ...]) -> RowValues | None:
        """Return each row's Python values in `columns`, or None if Arrow would be faster."""

    def get_column(self, name: str) -> pa.Array: ...


class EncodedRequest(NamedTuple):
    """The features of a request, in the order of the `RequestEncoder`'s attributes."""

    single_ids: np.ndarray  # int64, [rows, single_fields]
    numbers: np.ndarray  # float32, [number_features, rows]; untransformed, NaN if missing
    vectors: list[np.ndarray]  # float32, [rows, width] each; untransformed
    lists: list[IdArrays]


class RequestEncoder:
    """Created by `FeatureSet.create_request_encoder`. Any number of threads may use one.

    Attributes:
        single_fields: The fields with one id in each row: id features, then bucketed numbers.
        number_features: The first `bucketed_count` are bucketed, and the rest are dense.
        vector_features: The columns with a vector in each row.
        list_features: The id features that are lists or have weights.
    """

    def __init__(
        self,
        schema: Schema,
        id_maps: Mapping[str, IdMap],
        encode_column: Callable[[RawRows, str], dict[str, np.ndarray]],
    ) -> None:
        """`encode_column` is the fallback. It returns the prepared arrays of one column."""
        self._schema = schema
        self._id_maps = id_maps
        self._encode_column = encode_column

        self.vector_features = schema.active_vectors
        self.list_features = [feature for feature in schema.active_ids if not feature.is_single]

        bucketed = [number for number in schema.active_numbers if number.is_bucketed]
        dense = [number for number in schema.active_numbers if not number.is_bucketed]
        self.number_features = bucketed + dense
        self.bucketed_count = len(bucketed)
        self._bucket_bounds = [number.compute_bucket_bounds() for number in bucketed]

        singles = [feature for feature in schema.active_ids if feature.is_single]
        self._fast_singles = [feature for feature in singles if self._has_fast_path(feature)]
        other_singles = [feature for feature in singles if not self._has_fast_path(feature)]
        self._singles = self._fast_singles + other_singles
        self.single_fields = [feature.name for feature in self._singles]
        self.single_fields += [number.column for number in bucketed]

        # The columns that are read as Python values.
        value_features = self._fast_singles + self.number_features + self.list_features
        self._value_columns = tuple(feature.column for feature in value_features)
        self._first_number_column = len(self._fast_singles)
        self._first_list_column = self._first_number_column + len(self.number_features)

        table_names = [
            feature.table for feature in schema.active_ids if self._has_fast_path(feature)
        ]
        table_names += schema.active_keys
        self._lookup = KeyLookup({name: id_maps[name] for name in table_names})
        self._table_indices = {name: self._lookup.get_table_indices([name]) for name in table_names}

        single_tables = [feature.table for feature in self._fast_singles]
        self._single_table_indices = self._lookup.get_table_indices(single_tables)
        self._single_unknown_ids = np.array([schema.tables[name].size for name in single_tables])
        self._has_hashed_singles = any(
            schema.tables[name].mapping == "hash" for name in single_tables
        )

    def encode_rows(self, rows: RawRows) -> EncodedRequest:
        """Encode all features. Raises UserError for an invalid value or a missing column."""
        values = rows.get_row_values(self._value_columns) if self._value_columns else None

        single_ids = np.empty((rows.row_count, len(self.single_fields)), np.int64)
        for index in self._look_up_singles(values, single_ids):
            feature = self._singles[index]
            single_ids[:, index] = self._encode_column(rows, feature.column)[feature.array]

        numbers = self._read_numbers(rows, values) if self.number_features else _NO_NUMBERS
        for index, bounds in enumerate(self._bucket_bounds):
            single_ids[:, len(self._singles) + index] = bounds.searchsorted(numbers[index])

        vectors = [
            feature.get_rows(self._encode_column(rows, feature.column))
            for feature in self.vector_features
        ]
        lists = [
            self._encode_list_column(rows, feature, values, index)
            for index, feature in enumerate(self.list_features, self._first_list_column)
        ]
        return EncodedRequest(single_ids, numbers, vectors, lists)

    def encode_lists(self, rows: RawRows, feature: IdFeature) -> IdArrays:
        """Encode one of `list_features`."""
        return self._encode_list_column(rows, feature, rows.get_row_values((feature.column,)), 0)

    def encode_keys(self, rows: RawRows, key: KeyFeature) -> np.ndarray:
        """Return each row's id in the vocabulary of `key`, such as that of the users."""
        values = rows.get_row_values((key.column,)) or []
        joined_keys = join_keys(["" if row[0] is None else str(row[0]) for row in values])
        if not self._schema.normalizer.are_canonical(joined_keys):
            return self._encode_column(rows, key.column)[key.array]
        return self._look_up_keys(key.name, joined_keys, len(values))

    def to_prepared_arrays(self, encoded: EncodedRequest) -> dict[str, np.ndarray]:
        """Name the features' arrays as `FeatureSet.encode_columns` does."""
        arrays = {}
        for index, feature in enumerate(self._singles):
            arrays[feature.array] = encoded.single_ids[:, index]
        for index, number in enumerate(self.number_features):
            arrays[number.array] = encoded.numbers[index]
        for vector, rows in zip(self.vector_features, encoded.vectors, strict=True):
            arrays |= vector.name_arrays(rows)
        for feature, id_arrays in zip(self.list_features, encoded.lists, strict=True):
            arrays |= feature.name_arrays(*id_arrays)
        return arrays

    def _has_fast_path(self, feature: IdFeature) -> bool:
        has_keys = self._schema.tables[feature.table].mapping in ("vocabulary", "hash")
        return has_keys and feature.normalizer.canonicalizes_ids and not feature.is_weighted

    def _look_up_singles(self, values: RowValues | None, ids: np.ndarray) -> Sequence[int]:
        """Fill columns of `ids`, and return the indices of those that need the fallback."""
        fast_count = len(self._fast_singles)
        if not values or not fast_count:
            return range(len(self._singles))

        keys = ["" if value is None else str(value) for row in values for value in row[:fast_count]]
        joined_keys = join_keys(keys)
        if not joined_keys:
            return range(len(self._singles))

        fast_ids, unknown_count = self._lookup.find_ids(
            self._single_table_indices, joined_keys, len(keys)
        )
        fast_ids = fast_ids.reshape(-1, fast_count)
        if unknown_count:
            ids[:, :fast_count] = np.where(fast_ids < 0, self._single_unknown_ids, fast_ids)
        else:
            ids[:, :fast_count] = fast_ids

        # A value that a vocabulary contains is canonical, unless its comma is a decimal mark.
        # A hashed table finds every value, and so proves nothing.
        hits_are_canonical = not self._has_hashed_singles and b"," not in joined_keys
        other_indices = range(fast_count, len(self._singles))
        if hits_are_canonical and not unknown_count:
            return other_indices
        normalizer = self._fast_singles[0].normalizer
        if normalizer.are_canonical(joined_keys):
            return other_indices

        unverified_indices: Sequence[int] = range(fast_count)
        if hits_are_canonical:
            unverified_indices = np.flatnonzero((fast_ids < 0).any(axis=0)).tolist()
        fallback_indices = [
            index
            for index in unverified_indices
            if not normalizer.are_canonical(join_keys(keys[index::fast_count]))
        ]
        return [*fallback_indices, *other_indices]

    def _look_up_keys(self, table: str, joined_keys: bytes, key_count: int) -> np.ndarray:
        table_indices = self._table_indices[table]
        ids, unknown_count = self._lookup.find_ids(table_indices, joined_keys, key_count)
        if unknown_count:
            ids[ids < 0] = self._id_maps[table].size
        return ids

    def _read_numbers(self, rows: RawRows, values: RowValues | None) -> np.ndarray:
        """Return float32, [number_features, rows]."""
        columns = slice(self._first_number_column, self._first_list_column)
        cells = [value for row in values or () for value in row[columns]]
        if cells and set(map(type, cells)) <= _NUMBER_TYPES:
            numbers = np.array(cells, float).reshape(-1, len(self.number_features)).T
            if not (np.abs(numbers) > _MAX_FLOAT32).any():
                return numbers.astype(np.float32, order="C")

        features = self.number_features
        return np.array([self._encode_column(rows, f.column)[f.array] for f in features])

    def _encode_list_column(
        self, rows: RawRows, feature: IdFeature, values: RowValues | None, column_index: int
    ) -> IdArrays:
        if values:
            id_arrays = self._look_up_lists(feature, [row[column_index] for row in values])
            if id_arrays is not None:
                return id_arrays
        return feature.get_arrays(self._encode_column(rows, feature.column))

    def _look_up_lists(self, feature: IdFeature, cells: list[Any]) -> IdArrays | None:
        """Encode texts or lists, or return None if they need the fallback."""
        settings = feature.reading
        normalizer = feature.normalizer
        if not self._has_fast_path(feature) or normalizer.required_files:
            return None

        cell_types = set(map(type, cells))
        is_tokenized = bool(normalizer.tokenizer) and cell_types == {str}
        if is_tokenized:
            lists = [normalizer.tokenize_text(cell) for cell in cells]
        elif cell_types == {str} and settings.separator:
            lists = [cell.split(settings.separator) if cell else [] for cell in cells]
        elif cell_types <= {list, tuple}:
            lists = cells
        else:
            return None

        if settings.max_length:
            lists = [items[-settings.max_length :] for items in lists]
        keys = ["" if item is None else str(item) for items in lists for item in items]
        ends = np.array(list(accumulate(map(len, lists))))
        if feature.ngrams:
            return compute_word_list_ngrams(feature, keys, ends) if is_tokenized else None

        joined_keys = join_keys(keys)
        if is_tokenized:
            are_canonical = bool(joined_keys)
        else:
            are_canonical = all(keys) and normalizer.are_canonical(joined_keys)
        if keys and not are_canonical:
            return None
        return IdArrays(self._look_up_keys(feature.table, joined_keys, len(keys)), ends, None)
