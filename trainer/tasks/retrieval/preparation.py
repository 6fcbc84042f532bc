"""The preparation steps of a two-tower model: writing `Entities`, and masking user ids."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from ....sharding.io.files import write_at_offset
from ...arrays import Arrays, expand_ranges, get_block_ranges, map_arrays
from ...data.parallel.array_specs import get_offsets_name
from ...data.parallel.parallel_array_writer import (
    collect_segments,
    create_tensor_allocator,
)
from ...data.parallel.shuffle import Records, Shuffle
from ...data.prepare.id_counts import count_ids
from ...data.prepared import DataSummary, PreparationContext, SourceState
from ...data.readers.base import normalize_column_name
from ...features.key_files import read_counts
from ...features.schema import IdArrays, IdFeature, NumberFeature, Schema, VectorFeature
from .entities import ENTITY_FILES, ITEMS, USERS, Entities, pack_pairs, partition_ids, unpack_pairs

_ROWS_PER_MASKED_USER = 32


def write_entities(
    context: PreparationContext, data: DataSummary, schemas: Mapping[str, Schema]
) -> None:
    """Write the files that `Entities` reads, and add them to the attachments of `data`.

    `schemas` has the features of each side's tower, under `USERS` and `ITEMS`.
    """
    for side, schema in schemas.items():
        if context.is_resumed:
            context.copy_source_file(ENTITY_FILES[side])
        else:
            _EntityWriter(context, data, side, schema).write()
        data.attachments.append(ENTITY_FILES[side])


def mask_user_ids(context: PreparationContext, schema: Schema, column: str) -> None:
    """Replace the user in `column` with the unknown id in a small fraction of the training rows.

    The user tower then learns to rely on the other features alone, as it must for a new user.
    """

    def mask_block(feature: IdFeature, rows: range) -> None:
        path = context.directory / "train" / f"{feature.array}.uint32"
        byte_offset = np.dtype(np.uint32).itemsize * rows.start
        ids = np.fromfile(path, np.uint32, len(rows), offset=byte_offset)
        rng = np.random.default_rng(rows.start)
        is_masked = rng.integers(_ROWS_PER_MASKED_USER, size=len(rows)) == 0
        ids[is_masked] = schema.tables[feature.table].size
        write_at_offset(path, byte_offset, ids.data)

    for feature in schema.ids:
        has_vocabulary = schema.tables[feature.table].mapping == "vocabulary"
        if feature.column == column and has_vocabulary and not feature.is_list:
            row_count = len(map_arrays(context.directory / "train")[feature.array])
            context.map_tasks(partial(mask_block, feature), get_block_ranges(row_count))
            count_ids(context, schema, [feature.table])


class _EntityWriter:
    """Shuffles the training rows into ranges of one side's ids, and writes those in parallel."""

    def __init__(
        self, context: PreparationContext, data: DataSummary, side: str, schema: Schema
    ) -> None:
        self._context = context
        self._side = side
        self._schema = schema
        list_arrays = [feature.array for feature in schema.active_ids]
        list_arrays += [vector.array for vector in schema.active_vectors]
        self._list_end_arrays = [get_offsets_name(array) for array in list_arrays]
        self._arrays = map_arrays(context.directory / "train")
        self._row_entities = self._arrays[data.features.active_keys[side].array]
        self._row_items = self._arrays[data.features.active_keys[ITEMS].array]
        self._counts = read_counts(context.directory / data.key_files[side])

        self._source = None
        source_bounds = None
        if context.source and USERS in context.source.summary.key_files:
            self._source = _SourceEntities(context.source, context, data, side, schema)
            source_bounds = self._source.entities.arrays.get("seen-bounds")
        self._id_ranges = partition_ids(self._counts, source_bounds)
        self._range_starts = np.array([id_range.start for id_range in self._id_ranges])

    def write(self) -> None:
        row_blocks = get_block_ranges(len(self._row_entities))
        shuffle = Shuffle(self._context, row_blocks, len(self._id_ranges), self._find_last_rows)

        def build_chunk(index: int) -> Arrays:
            records = {
                name: column.to_numpy() for name, column in shuffle.read_bucket(index).items()
            }
            return self._build_entities(self._id_ranges[index], records)

        output = create_tensor_allocator(self._context.directory / ENTITY_FILES[self._side])
        tasks = range(len(self._id_ranges))
        offset_arrays = ["seen-bounds", *self._list_end_arrays]
        collect_segments(self._context, tasks, build_chunk, output, offset_arrays)

    def _find_last_rows(self, rows: range) -> tuple[Records, np.ndarray]:
        """Return the last of `rows` for each distinct (entity, item), and the id range of each.

        On the item side the entity is the item, so there is one record for each item.
        """
        ids = self._row_entities[rows.start : rows.stop].astype(int)
        items = self._row_items[rows.start : rows.stop].astype(int)
        pairs, indices_from_end = np.unique(pack_pairs(ids, items)[::-1], return_index=True)
        ids, items = unpack_pairs(pairs)
        records = {"id": ids, "item": items, "row": rows.stop - 1 - indices_from_end}
        return records, self._range_starts.searchsorted(ids, "right") - 1

    def _build_entities(self, id_range: range, records: Arrays) -> Arrays:
        """Return the part of each tensor in `Entities.arrays` that belongs to `id_range`."""
        local_ids = records["id"] - id_range.start
        last_rows = np.zeros(len(id_range), int)
        np.maximum.at(last_rows, local_ids, records["row"])
        chunk = _take_rows(self._schema, self._arrays, last_rows)
        if self._source:
            counts = self._counts[id_range.start : id_range.stop]
            chunk = self._source.merge_features(chunk, counts, id_range)

        # The writer takes the lengths of lists, and accumulates them into ends or bounds.
        chunk = {
            name: np.diff(values, prepend=0) if name in self._list_end_arrays else values
            for name, values in chunk.items()
        }

        if self._side == USERS:
            pairs = pack_pairs(local_ids, records["item"])
            if self._source:
                pairs = np.append(pairs, self._source.get_retained_pairs(id_range))
            users, items = unpack_pairs(np.unique(pairs))
            lengths = np.bincount(users, minlength=len(id_range))
            chunk["seen-bounds"] = lengths if id_range.start else np.append(0, lengths)
            chunk["seen"] = items.astype(np.uint32)
        return chunk


class _SourceEntities:
    """One side's entities in the source run or previous increment, remapped to this run.

    An id is *retained* if it stands for the same key in both. An entity is *absent* if its id is
    retained but it has no training row now. An id with neither a row nor a retained key is vacant.
    """

    def __init__(
        self,
        source: SourceState,
        context: PreparationContext,
        data: DataSummary,
        side: str,
        schema: Schema,
    ) -> None:
        self.entities = Entities(side, source.summary, source.directory)
        self._source = source
        self._source_schema = source.summary.features
        self._side = side
        self._schema = schema
        self._features = data.open_feature_set(context.directory)
        self._key_files = {
            table: context.directory / name for table, name in data.key_files.items()
        }

    def get_retained_pairs(self, user_range: range) -> np.ndarray:
        """Return the packed (user - `user_range.start`, item) pairs of retained ids."""
        users = np.arange(user_range.start, user_range.stop)
        users = users[self._is_retained(USERS, users)]
        user_indices, items = self.entities.get_seen_pairs(users)
        pairs = pack_pairs(users[user_indices] - user_range.start, items)
        return pairs[self._is_retained(ITEMS, items)]

    def merge_features(
        self, current: Arrays, counts: np.ndarray, id_range: range
    ) -> dict[str, np.ndarray]:
        """Give absent entities their source features, and add the `popularity` of all.

        Args:
            current: A row of features for each id. It is arbitrary for ids without training rows.
            counts: The number of training rows of each id.
            id_range: The ids.
        """
        ids = np.arange(id_range.start, id_range.stop)
        is_retained = self._is_retained(self._side, ids)
        is_absent = (counts == 0) & is_retained
        is_vacant = (counts == 0) & ~is_retained

        combined = self._append_source_rows(current, ids[is_absent])
        appended_rows = len(counts) + is_absent.cumsum() - 1
        rows = np.where(is_absent, appended_rows, np.arange(len(counts)))
        merged = _take_rows(self._schema, combined, rows)

        for feature in self._schema.active_ids:
            stored = feature.get_arrays(merged)
            lengths = 1 if stored.ends is None else np.diff(stored.ends, prepend=0)
            missing_id = self._features.id_maps[feature.table].size + 1
            stored.ids[is_vacant.repeat(lengths)] = missing_id

        source_popularity = self.entities.popularity.take(ids, mode="clip")
        merged["popularity"] = counts + np.where(is_retained, source_popularity, 0)
        return merged

    def _is_retained(self, table: str, ids: np.ndarray) -> np.ndarray:
        return self._source.is_id_retained(self._key_files[table], ids)

    def _append_source_rows(self, current: Arrays, source_ids: np.ndarray) -> Arrays:
        """Return the rows of `current`, followed by the source's rows for `source_ids`."""
        combined = {}
        for number in self._schema.active_numbers:
            values = self._read_numbers(number, source_ids)
            combined[number.array] = np.append(current[number.array], values)

        for vector in self._schema.active_vectors:
            values = self._read_vectors(vector, source_ids)
            combined |= vector.name_arrays(np.concatenate([vector.get_rows(current), values]))

        for feature in self._schema.active_ids:
            lists = _concatenate_ids(
                feature.get_arrays(current), self._read_ids(feature, source_ids)
            )
            combined |= feature.name_arrays(*lists)
        return combined

    def _read_numbers(self, number: NumberFeature, source_ids: np.ndarray) -> np.ndarray:
        """Return the source's values of `number`, or NaN if it lacks that column."""
        candidates = {
            normalize_column_name(other.column): other for other in self._source_schema.numbers
        }
        match = candidates.get(normalize_column_name(number.column))
        if match and match.array in self.entities.arrays:
            return self.entities.arrays[match.array][source_ids]
        return np.full(len(source_ids), np.nan, np.float32)

    def _read_vectors(self, vector: VectorFeature, source_ids: np.ndarray) -> np.ndarray:
        """Return the source's values of `vector`, or NaN if it lacks that column and width."""
        candidates = {
            (normalize_column_name(other.column), other.width): other
            for other in self._source_schema.vectors
        }
        match = candidates.get((normalize_column_name(vector.column), vector.width))
        if match and match.array in self.entities.arrays:
            return match.get_rows(self.entities.arrays)[source_ids]
        return np.full((len(source_ids), vector.width), np.nan, np.float32)

    def _read_ids(self, feature: IdFeature, source_ids: np.ndarray) -> IdArrays:
        """Return the source's values of `feature` in this run's ids, or else missing values."""
        table = self._features.schema.tables[feature.table]
        for other in self._source_schema.ids:
            source_table = self._source_schema.tables[other.table]
            is_match = (
                _get_signature(other) == _get_signature(feature)
                and other.array in self.entities.arrays
                and source_table.mapping == table.mapping
            )
            if not is_match:
                continue
            stored = _take_ids(other.get_arrays(self.entities.arrays), source_ids)
            if table.mapping == "vocabulary":
                return stored._replace(ids=self._remap_ids(feature.table, stored.ids))
            if source_table.size == table.size:
                return stored

        # A missing list is empty, and a missing single value has the table's last id.
        id_count = 0 if feature.is_list else len(source_ids)
        return IdArrays(
            ids=np.full(id_count, table.size + 1),
            ends=np.zeros(len(source_ids), int),
            weights=np.ones(id_count, np.float32),
        )

    def _remap_ids(self, table: str, source_ids: np.ndarray) -> np.ndarray:
        """Convert the source's ids of a vocabulary. Those that are not retained become unknown."""
        source_size = self._source_schema.tables[table].size
        size = self._features.schema.tables[table].size
        ids = source_ids.astype(int)
        has_key = ids < source_size
        ids[~has_key] += size - source_size  # the unknown and the missing id follow the keys
        ids[has_key] = np.where(self._is_retained(table, ids[has_key]), ids[has_key], size)
        return ids


def _get_signature(feature: IdFeature) -> tuple[str, str, bool, bool]:
    """Return the properties in which two runs' features must agree to be interchangeable."""
    return normalize_column_name(feature.name), feature.table, feature.is_list, feature.is_weighted


def _take_rows(schema: Schema, arrays: Arrays, rows: np.ndarray) -> dict[str, np.ndarray]:
    """Return the arrays of the features in `schema`, restricted to `rows`."""
    result = {number.array: arrays[number.array][rows] for number in schema.active_numbers}
    for vector in schema.active_vectors:
        result |= vector.name_arrays(vector.get_rows(arrays)[rows])
    for feature in schema.active_ids:
        result |= feature.name_arrays(*_take_ids(feature.get_arrays(arrays), rows))
    return result


def _take_ids(stored: IdArrays, rows: np.ndarray) -> IdArrays:
    if stored.ends is None:
        indices = rows
        ends = None
    else:
        starts = np.where(rows > 0, stored.ends[rows - 1], 0)
        stops = stored.ends[rows]
        indices = expand_ranges(starts, stops)
        ends = (stops - starts).cumsum()
    weights = None if stored.weights is None else stored.weights[indices]
    return IdArrays(stored.ids[indices], ends, weights)


def _concatenate_ids(first: IdArrays, second: IdArrays) -> IdArrays:
    """Concatenate rows. The result has ends and weights only if `first` has them."""
    ends = None
    if first.ends is not None:
        assert second.ends is not None
        ends = np.append(first.ends, second.ends + len(first.ids))
    weights = None
    if first.weights is not None:
        assert second.weights is not None
        weights = np.append(first.weights, second.weights)
    return IdArrays(np.append(first.ids, second.ids).astype(np.uint32), ends, weights)
