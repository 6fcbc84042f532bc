"""The one path from a raw value to an id or a number, for training, prediction and serving."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...sharding.comm.communicator import SINGLE_PROCESS, Communicator
from ...sharding.errors import UserError
from ..arrays import Arrays, expand_ranges, iterate_array_blocks
from ..config.tabular import Feature
from .id_maps import BucketIdMap, HashedIdMap, IdMap, hash_keys
from .key_normalization import KeyNormalizer, list_legacy_variants
from .lists import are_bracketed, read_vectors, split_cells
from .ngrams import compute_column_ngrams
from .schema import CONSTANT, Head, IdFeature, KeyFeature, Schema
from .times import TIME_PARTS, compute_time_part
from .values import (
    BadValuesError,
    NumberStyle,
    annotate_column_errors,
    encode_distinct_ids,
    is_list,
    is_text,
    read_labels,
    read_numbers,
    require_scalar_column,
    require_valid,
)

if TYPE_CHECKING:
    from .request_encoder import RawRows, RequestEncoder


class CodedBlock(NamedTuple):
    """Dictionary-encoded keys. `codes` index `keys`, and `len(keys)` is a missing value."""

    keys: pa.Array
    codes: np.ndarray


# Prepared arrays by name. Keys stay dictionary-encoded until their vocabulary exists, and the ends
# of lists count from the start of the batch.
Encoded = dict[str, np.ndarray | CodedBlock]
Columns = Mapping[str, pa.Array]

_KEYLESS_ID_MAPS = {"hash": HashedIdMap, "identity": IdMap, "buckets": BucketIdMap}
_HAS_SEPARATOR = r"^\s*[^\s\[].*[|,;^ ]."  # a cell without brackets that has several items
_EMPTY_KEY_REASON = "is empty, but this column needs a value in every row"


class FeatureSet:
    """A schema with its id maps, which together encode raw columns."""

    def __init__(self, schema: Schema, directory: Path, vocabularies: Mapping[str, IdMap]) -> None:
        """Create the id maps that need no stored keys.

        Args:
            schema: The features to encode.
            directory: Contains the files of a trained tokenizer and of phrases, if there are any.
            vocabularies: By table. Keys of a table without one are encoded as a `CodedBlock`.
        """
        self.schema = schema
        self.directory = directory
        self.id_maps = dict(vocabularies)
        for name, table in schema.tables.items():
            if table.mapping != "vocabulary":
                self.id_maps[name] = _KEYLESS_ID_MAPS[table.mapping](table.size)

    def with_schema(self, schema: Schema) -> "FeatureSet":
        """Return the same id maps under `schema`, which may omit columns."""
        return FeatureSet(schema, self.directory, self.id_maps)

    def encode_columns(
        self, columns: Columns, style: NumberStyle, *, is_query: bool = False
    ) -> Encoded:
        """Encode raw rows as prepared arrays.

        Args:
            columns: Every column in `schema.columns`.
            style: How numbers are written in text columns.
            is_query: Whether a key feature, such as the user, may be missing.

        Raises:
            BadValuesError: For the first column that has invalid values.
        """
        schema = self.schema
        encoded = self._encode_targets(columns, style)

        for key in schema.active_keys.values():
            with annotate_column_errors(key.column):
                if schema.key_lists:
                    encoded |= self._encode_key_lists(key, columns[key.column], style)
                else:
                    encoded |= self._encode_key(key, columns[key.column], style, is_query)

        for number in schema.active_numbers:
            with annotate_column_errors(number.column):
                encoded[number.array] = _read_float32(columns[number.column], style)

        for vector in schema.active_vectors:
            with annotate_column_errors(vector.column):
                encoded |= vector.name_arrays(read_vectors(columns[vector.column], vector.width))

        for feature in schema.active_ids:
            column = columns[feature.column]
            if feature.part == CONSTANT:
                encoded[feature.array] = np.zeros(len(column), np.uint32)
            elif feature.part in TIME_PARTS:
                with annotate_column_errors(feature.column):
                    encoded[feature.array] = compute_time_part(
                        column, feature.part, schema.time_format, feature.reading.timezone
                    )
            else:
                encoded |= self._encode_ids(feature, columns, style)
        return encoded

    def create_request_encoder(self) -> "RequestEncoder":
        """Build the fast path for requests of a few rows. All vocabularies must exist."""
        from .request_encoder import RequestEncoder  # imports Numba, which is slow

        return RequestEncoder(self.schema, self.id_maps, self.encode_request_column)

    def encode_request_column(self, rows: "RawRows", column: str) -> dict[str, np.ndarray]:
        """Encode the features of one column of a request. All vocabularies must exist.

        Raises:
            UserError: For an invalid value, with its row and column.
        """
        schema = self.schema.select_column(column)
        style = NumberStyle(schema.decimal or ".")
        try:
            columns = {name: rows.get_column(name) for name in schema.columns}
            arrays = self.with_schema(schema).encode_columns(columns, style, is_query=True)
        except BadValuesError as error:
            row = rows.first_row + error.is_bad.argmax()
            raise UserError(f"Row {row}, column {error.column!r}: {error.reason}.") from None
        return cast(dict[str, np.ndarray], arrays)

    def get_normalizer(self, table: str) -> KeyNormalizer:
        """Return the normalizer of the first feature that uses the keys of `table`."""
        id_map = self.id_maps.get(table)
        if id_map is not None:
            for feature in self.schema.ids:
                if self.id_maps.get(feature.table) is id_map:
                    return feature.normalizer
        return self.schema.normalizer

    def find_id(self, table: str, text: str) -> int | None:
        """Return the id of a listed key, or of a value that training would read as that key."""
        id_map = self.id_maps[table]
        normalizer = self.get_normalizer(table)
        values = pa.array([text])

        ids = id_map.lookup_listed_ids(normalizer.normalize_texts(values))
        if ids[0] >= id_map.size:
            with suppress(BadValuesError):
                keys, codes = normalizer.encode_keys(values)
                ids = np.asarray(self._look_up_ids(table, normalizer, keys, codes))
        return int(ids[0]) if ids[0] < id_map.size else None

    def compute_unknown_fractions(
        self, arrays: Arrays, communicator: Communicator = SINGLE_PROCESS
    ) -> dict[str, float]:
        """For each column with a vocabulary, compute the fraction of its ids that are unknown."""
        fractions = {}
        for feature in self.schema.active_ids:
            table = self.schema.tables[feature.table]
            if table.mapping != "vocabulary":
                continue
            ids = feature.get_arrays(arrays).ids
            blocks = iterate_array_blocks(communicator.get_local_slice(ids))
            local_count = sum(np.count_nonzero(block == table.size) for block in blocks)
            fractions[feature.column] = int(communicator.all_reduce_sum(local_count)) / max(
                len(ids), 1
            )
        return fractions

    def _encode_targets(self, columns: Columns, style: NumberStyle) -> Encoded:
        """Encode what only losses and metrics use: the labels, the sample weight and the user."""
        schema = self.schema
        encoded = Encoded()

        for head in schema.heads:
            with annotate_column_errors(head.column):
                encoded[head.array] = _read_head_labels(columns[head.column], head, style)

        if schema.weight is not None:
            with annotate_column_errors(schema.weight):
                weights = _read_float32(columns[schema.weight], style)
                require_valid(weights >= 0, columns[schema.weight], "is not a weight of 0 or more")
            encoded["weight"] = weights

        if schema.user is not None:
            with annotate_column_errors(schema.user):
                keys, codes = schema.normalizer.encode_keys(columns[schema.user], style.mark)
            encoded["user"] = _hash_coded_keys(keys, codes)
        return encoded

    def _encode_key(
        self, key: KeyFeature, column: pa.Array, style: NumberStyle, allow_missing: bool
    ) -> Encoded:
        normalizer = self.schema.normalizer
        keys, codes = normalizer.encode_keys(column, style.mark)
        if not allow_missing:
            require_valid(codes < len(keys), column, _EMPTY_KEY_REASON)
        return {
            key.array: self._look_up_ids(key.name, normalizer, keys, codes),
            key.hashes_array: _hash_coded_keys(keys, codes),
        }

    def _encode_key_lists(self, key: KeyFeature, column: pa.Array, style: NumberStyle) -> Encoded:
        """Encode a key feature of which a row can have several, such as its classes."""
        assert self.schema.key_lists
        normalizer = self.schema.normalizer
        separator = self.schema.key_lists.separator
        feature = IdFeature(
            column=key.column,
            table="",
            is_list=bool(separator) or is_list(column) or are_bracketed(column),
            reading=Feature(separator=separator),
            normalizer=normalizer,
        )
        values, lengths = _flatten_items(column, feature)

        with annotate_column_errors(key.column, lengths):
            keys, codes = normalizer.encode_keys(values, style.mark)
            require_valid(codes < len(keys), values, _EMPTY_KEY_REASON)
        if not separator:
            require_valid(lengths > 0, column, _EMPTY_KEY_REASON)

        return {
            key.array: self._look_up_ids(key.name, normalizer, keys, codes),
            f"{key.array}-ends": lengths.cumsum(),
        }

    def _encode_ids(self, feature: IdFeature, columns: Columns, style: NumberStyle) -> Encoded:
        settings = feature.reading
        normalizer = feature.normalizer
        column = columns[feature.column]

        is_tokenized = bool(normalizer.tokenizer) and not is_list(column)
        with annotate_column_errors(feature.column):
            if is_tokenized:
                values, lengths = self._tokenize_column(column, normalizer)
            else:
                values, lengths = _flatten_items(column, feature)
        if feature.ngrams:
            ngrams = compute_column_ngrams(feature, values, lengths.cumsum())
            return Encoded(feature.name_arrays(*ngrams))

        weights = None
        if settings.weights:
            weight_column = columns[settings.weights]
            with annotate_column_errors(settings.weights):
                weights, weight_counts = _flatten_items(weight_column, feature)
                require_valid(weight_counts == lengths, weight_column, "is not one weight per id")

        if settings.max_length and feature.is_list:
            ends = lengths.cumsum()
            lengths = lengths.clip(max=settings.max_length)
            last_items = expand_ranges(ends - lengths, ends)
            values = values.take(last_items)
            if weights is not None:
                weights = weights.take(last_items)

        with annotate_column_errors(feature.column, lengths):
            if settings.weight_separator:
                values, weights = _split_weights(values, settings.weight_separator)
            ids = self._map_to_ids(feature, values, style, is_tokenized)

        if feature.is_weighted:
            with annotate_column_errors(settings.weights or feature.column, lengths):
                weights = np.nan_to_num(_read_float32(weights, style), nan=1)
        return feature.name_arrays(ids, lengths.cumsum() if feature.is_list else None, weights)

    def _tokenize_column(
        self, column: pa.Array, normalizer: KeyNormalizer
    ) -> tuple[pa.Array, np.ndarray]:
        """Return the words of all rows, concatenated, and the number of words in each row."""
        require_scalar_column(column)
        texts = column.cast(pa.string()).fill_null("")
        keys, codes, row_indices = normalizer.tokenize_texts(texts, self.directory)
        words = pa.DictionaryArray.from_arrays(codes, keys)
        return words, np.bincount(row_indices, minlength=len(column))

    def _map_to_ids(
        self, feature: IdFeature, values: pa.Array, style: NumberStyle, is_normalized: bool
    ) -> np.ndarray | CodedBlock:
        if is_normalized:
            keys, codes = encode_distinct_ids(values)
        else:
            keys, codes = feature.normalizer.encode_keys(values, style.mark)
        ids = self._look_up_ids(feature.table, feature.normalizer, keys, codes)

        table = self.schema.tables[feature.table]
        if table.mapping == "identity":
            reason = f"is not a row number from 0 to {table.size - 1:,}"
            require_valid(np.asarray(ids != table.size), values, reason)
        return ids

    def _look_up_ids(
        self, table: str, normalizer: KeyNormalizer, keys: pa.Array, codes: np.ndarray
    ) -> np.ndarray | CodedBlock:
        id_map = self.id_maps.get(table)
        if id_map is None:
            return CodedBlock(keys, codes)

        unknown_id = id_map.size
        missing_id = id_map.size + 1
        ids = np.append(id_map.lookup_ids(keys), missing_id).astype(np.uint32)

        has_legacy_keys = not normalizer.canonicalizes_ids and not normalizer.tokenizer
        if has_legacy_keys and unknown_id in ids:
            for variants in list_legacy_variants(keys):
                unknown_indices = np.flatnonzero(ids == unknown_id)
                ids[unknown_indices] = id_map.lookup_ids(variants.take(unknown_indices))
        return ids[codes]


def _hash_coded_keys(keys: pa.Array, codes: np.ndarray) -> np.ndarray:
    """Return the uint64 hash of each code's key, and 0 for a missing value."""
    return np.append(hash_keys(keys), np.uint64(0))[codes]


def _read_head_labels(column: pa.Array, head: Head, style: NumberStyle) -> np.ndarray:
    """Return int8 for a model's only binary label, and otherwise float32 with NaN if missing."""
    if head.loss == "binary":
        is_only_label = head.array == "label"
        if is_only_label:
            return read_labels(column).astype(np.int8)
        return read_labels(column, allow_missing=True).clip(min=0)

    values = _read_float32(column, style)
    if head.loss != "regression":
        is_out_of_range = (values < 0) | (values > 1)
        require_valid(~is_out_of_range, column, "is not from 0 to 1")
    return values


def _read_float32(column: pa.Array, style: NumberStyle) -> np.ndarray:
    return read_numbers(column, style.mark, style.points_may_group).astype(np.float32)


def _flatten_items(column: pa.Array, feature: IdFeature) -> tuple[pa.Array, np.ndarray]:
    """Return the items of all rows, concatenated, and the number of items in each row."""
    if not feature.is_list:
        return column, np.ones(len(column), np.int64)

    lists = column if is_list(column) else _parse_lists(column, feature)
    items = lists.flatten()
    row_indices = pc.list_parent_indices(lists)
    if is_text(items):
        is_present = pc.not_equal(pc.utf8_trim_whitespace(items), "").fill_null(False)
    else:
        is_present = items.is_valid()

    lengths = np.bincount(row_indices.filter(is_present), minlength=len(lists))
    return items.filter(is_present), lengths


def _parse_lists(cells: pa.Array, feature: IdFeature) -> pa.Array:
    """Parse a column of scalars as the lists of a list feature."""
    require_scalar_column(cells)
    if not is_text(cells):
        keys, codes = encode_distinct_ids(cells)
        cells = keys.take(pa.array(codes, mask=codes == len(keys)))

    separator = feature.reading.separator
    lists = split_cells(cells, separator or " ", brackets=feature.normalizer.reads_bracketed_lists)

    # Without a separator, a single id is a list of one, and several ids are an error.
    if separator is None and not feature.normalizer.tokenizer:
        has_separator = pc.match_substring_regex(cells, _HAS_SEPARATOR).fill_null(False)
        reason = f"is not a list; set data.features.{feature.column}.separator"
        require_valid(~np.asarray(has_separator), cells, reason)
    return lists


def _split_weights(values: pa.Array, separator: str) -> tuple[pa.Array, pa.Array]:
    """Split items such as "id:0.5" at their last separator. The weight is null without one."""
    parts = pc.split_pattern(values.cast(pa.string()), separator, max_splits=1, reverse=True)
    pairs = pc.list_slice(parts, 0, 2, return_fixed_size_list=True)
    return pc.list_element(pairs, 0), pc.list_element(pairs, 1)
