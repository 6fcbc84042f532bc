"""Initializing a job's tables from a checkpoint or from vector files, with rows matched by key.

Each rank reads a partition of the source, and sends the rows to the ranks that own them.
"""

import logging
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

from ....sharding.checkpoint.loader import load_dense
from ....sharding.checkpoint.reader import Checkpoint
from ....sharding.comm.communicator import SINGLE_PROCESS, Communicator
from ....sharding.errors import UserError, suggest_alternative
from ....sharding.tables.shard import Shard
from ...arrays import iterate_id_blocks
from ...data.prepared import PreparedDataset, SourceState
from ...models.registry import build_model
from ...runs.state import RunState
from ...tasks.model import ModelDefinition
from ...tasks.task import Task
from .pretrained import map_converted_vectors

log = logging.getLogger(__name__)

_BLOCK_BYTES = 16 << 20
_INDEX_BYTES_PER_ROW = 64  # for the temporary arrays of ids
_SAMPLE_ROWS = 1 << 14

ReadRows = Callable[[np.ndarray], np.ndarray]  # maps [n] source ids to [n, dim] rows
RowBlocks = Iterator[tuple[np.ndarray, np.ndarray]]  # [n] ids, and their n rows


class WarmStart:
    """Copies `source` into the tables and dense layers of `task`. Every rank must call `load`."""

    def __init__(
        self, model: ModelDefinition, task: Task, data: PreparedDataset, source: SourceState
    ) -> None:
        self._model = model
        self._task = task
        self._data = data
        self._source = source
        self._features = data.summary.open_feature_set(data.directory)
        self._shards = task.tables.shards
        self._composition = model.get_vector_composition()
        self._copied_tables: set[str] = set()

    def load(self) -> None:
        for table, changes in self._data.summary.changes.items():
            if table in self._features.schema.tables:
                known_percent = 100 - 100 * changes.unknown
                log.info("The source has %.1f%% of the data's %s", known_percent, table)

        converted = map_converted_vectors(self._source)
        if converted:
            self._load_converted_vectors(converted)
        else:
            self._load_checkpoint(Checkpoint(self._source.directory))

    def _load_converted_vectors(self, source_tables: dict[str, np.ndarray]) -> None:
        config = self._model.config
        assert config.warm_start
        model_tables = self._shards.keys() & self._features.id_maps.keys()
        unused = source_tables.keys() - model_tables
        # A TorchRec checkpoint may have extra tables, but a file was named for a specific one.
        if unused and (config.warm_start.vectors or unused == source_tables.keys()):
            hint = suggest_alternative(min(unused), model_tables)
            raise UserError(f"warm_start: this model has no table {min(unused)!r}. {hint}")

        for table in sorted(source_tables.keys() - unused):
            vectors = source_tables[table]
            row_count, dim = vectors.shape
            schema = self._features.schema.tables.get(table)
            table_dim = schema.dim if schema else None
            if dim != (table_dim or config.model.dim):
                raise UserError(f"The vectors for {table} have {dim} values. Give it that dim.")
            log.info("Starting %s from %s vectors", table, f"{row_count:,}")
            self._load_vectors(table, row_count, partial(vectors.take, axis=0))
        if unused:
            log.info("Not using %s; see warm_start.rename", ", ".join(sorted(unused)))

    def _load_checkpoint(self, checkpoint: Checkpoint) -> None:
        checkpoint.verify_files(communicator=self._task.tables.world)
        source_model = build_model(RunState.from_checkpoint(checkpoint).config)
        loaded = self._load_checkpoint_tables(checkpoint, source_model)
        if not loaded:
            raise UserError(f"{checkpoint.path} has no table that matches one of this model's.")
        unmatched = [name for name in self._shards if name not in loaded]

        dense_state = load_dense(checkpoint)
        if dense_state:
            if self._task.load_source_dense_state(dense_state, self._source):
                loaded.append("dense layers")
            else:
                unmatched.append("dense layers")

        log.info("Starting from %s: %s", checkpoint.path, ", ".join(loaded))
        if unmatched:
            log.info("Starting afresh, for want of a match: %s", ", ".join(unmatched))

    def _load_checkpoint_tables(
        self, checkpoint: Checkpoint, source_model: ModelDefinition
    ) -> list[str]:
        """Return the names of the tables that were loaded."""
        common_tables = [name for name in self._shards if name in checkpoint.manifest.tables]
        source_dim = source_model.config.model.dim
        if common_tables and source_dim != self._model.config.model.dim:
            raise UserError(f"To start from {checkpoint.path}, set model.dim={source_dim}.")

        composition = self._composition
        source_composition = source_model.get_vector_composition()
        table = composition.table
        if table not in common_tables or composition.signature == source_composition.signature:
            return self._copy_tables(common_tables, checkpoint, source_model)

        # The two models compose their vectors differently, so the source's whole vectors are
        # loaded instead of their components.
        components = {table, *composition.auxiliary_tables, *source_composition.auxiliary_tables}
        other_tables = [name for name in common_tables if name not in components]
        copied = self._copy_tables(other_tables, checkpoint, source_model)
        vectors = source_model.open_vectors(checkpoint)
        read_rows = vectors.read_vectors if vectors else partial(checkpoint.read_rows, table)
        self._load_vectors(table, self._source.get_vocabulary_size(table), read_rows)
        return [table, *copied]

    def _copy_tables(
        self, names: list[str], checkpoint: Checkpoint, source_model: ModelDefinition
    ) -> list[str]:
        """Copy the tables whose rows mean the same in both models, and return their names."""
        copied = [name for name in names if self._is_compatible(name, checkpoint, source_model)]
        for name in copied:
            self._copy_table(name, checkpoint, source_model)
        self._copied_tables.update(copied)
        return copied

    def _is_compatible(
        self, name: str, checkpoint: Checkpoint, source_model: ModelDefinition
    ) -> bool:
        source_data = self._source.summary
        data = self._data.summary
        schema = data.features.tables.get(name)
        if schema and schema.dim not in (None, checkpoint.manifest.tables[name].dim):
            return False
        if name in source_data.key_files:
            return name in data.key_files
        source_signature = source_model.get_table_signature(name, source_data)
        return source_signature == self._model.get_table_signature(name, data)

    def _copy_table(self, name: str, checkpoint: Checkpoint, source_model: ModelDefinition) -> None:
        """Copy the weights, and the optimizer state if the optimizer is the same."""
        shard = self._shards[name]
        record = checkpoint.manifest.tables[name]
        has_keys = name in self._source.summary.key_files
        if has_keys:
            unknown_id = self._source.get_vocabulary_size(name)
            if record.layout.size > unknown_id:  # new keys start from the row for unknown keys
                _fill_shard(shard, checkpoint.read_rows(name, np.array([unknown_id]))[0])

        source_batch = source_model.get_examples_per_loss()
        batch = self._model.get_examples_per_loss()
        has_same_optimizer = record.optimizer == self._task.tables.optimizer
        for tensor in shard.tensors if has_same_optimizer else ["weight"]:
            blocks = self._read_blocks(checkpoint, name, tensor)
            if has_keys:
                blocks = self._remap_retained_ids(name, blocks)
            if tensor == "state" and source_batch and batch and source_batch != batch:
                # The state holds squared gradients, which shrink as the loss averages more rows.
                scale = np.float32((source_batch / batch) ** 2)
                blocks = ((ids, rows * scale) for ids, rows in blocks)
            self._send_rows(name, tensor, blocks, checkpoint.read_rows(name, np.arange(0), tensor))

    def _read_blocks(self, checkpoint: Checkpoint, name: str, tensor: str) -> RowBlocks:
        """Yield this rank's partition of a stored tensor, without the padding rows."""
        record = checkpoint.manifest.tables[name]
        local_rows = self._get_communicator(name).get_local_range(range(record.layout.row_count))
        block_rows = _BLOCK_BYTES // (4 * record.dim + _INDEX_BYTES_PER_ROW)
        for first_row, stored in checkpoint.iterate_chunks(name, tensor, local_rows):
            for start in range(0, len(stored), block_rows):
                rows = stored[start : start + block_rows]
                ids = record.layout.compute_ids(first_row + start + np.arange(len(rows)))
                is_used = ids < record.layout.size
                yield ids[is_used], rows[is_used]

    def _load_vectors(self, table: str, row_count: int, read_rows: ReadRows) -> None:
        """Set the weights of `table` so that the model's vectors equal the source's."""
        dim = read_rows(np.arange(1)).shape[1]
        local_ids = iterate_id_blocks(row_count, 4 * dim, self._get_communicator(table))
        blocks: RowBlocks = ((ids, read_rows(ids)) for ids in local_ids)
        if table in self._data.summary.key_files:
            blocks = self._remap_retained_ids(table, blocks)
        else:
            blocks = self._remap_ids_by_key(table, blocks)

        composition = self._composition
        if table == composition.table:
            self._initialize_related_tables(row_count, read_rows)
            id_map = self._features.id_maps[table]
            blocks = (
                (ids, composition.compute_rows(id_map.lookup_keys(ids), rows))
                for ids, rows in blocks
            )
        self._send_rows(table, "weight", blocks, np.empty((0, dim), np.float32))

    def _initialize_related_tables(self, row_count: int, read_rows: ReadRows) -> None:
        """Zero the composition's auxiliary tables, and fill the output tables without a source."""
        for name in self._composition.auxiliary_tables:
            self._shards[name].tensors["weight"].zero_()
        sample = read_rows(np.arange(0, row_count, row_count // _SAMPLE_ROWS + 1))
        for name, row in self._composition.get_initial_output_rows(sample).items():
            if name not in self._copied_tables:
                _fill_shard(self._shards[name], row)

    def _remap_retained_ids(self, table: str, blocks: RowBlocks) -> RowBlocks:
        """Drop expired keys' rows, and move the ids for unknown and missing keys to the end."""
        key_file = self._data.get_key_file(table)
        source_size = self._source.get_vocabulary_size(table)
        added_count = self._features.id_maps[table].size - source_size
        for source_ids, rows in blocks:
            is_key = source_ids < source_size
            is_retained = source_ids + added_count < self._shards[table].layout.size
            is_retained[is_key] = self._source.is_id_retained(key_file, source_ids[is_key])
            ids = np.where(is_key, source_ids, source_ids + added_count)
            yield (ids, rows) if is_retained.all() else (ids[is_retained], rows[is_retained])

    def _remap_ids_by_key(self, table: str, blocks: RowBlocks) -> RowBlocks:
        """For a hashed or identity table, which has no vocabulary to keep the source's ids."""
        id_map = self._features.id_maps[table]
        source_features = self._source.summary.open_feature_set(self._source.directory)
        for source_ids, rows in blocks:
            keys = source_features.id_maps[table].lookup_keys(source_ids).fill_null("")
            listed_ids = id_map.lookup_listed_ids(keys)
            ids = np.where(listed_ids < id_map.size, listed_ids, id_map.lookup_ids(keys))
            if (ids >= id_map.size).any():
                key = keys[int(ids.argmax())].as_py()
                raise UserError(
                    f"warm_start: {table} has {id_map.size:,} rows, and none for {key!r}."
                )
            yield ids, rows

    def _get_communicator(self, table: str) -> Communicator:
        """Each rank fills its copy of a replicated table by itself."""
        tables = self._task.tables
        return (
            SINGLE_PROCESS
            if table in tables.get_group(table).plan.replicated_tables
            else tables.world
        )

    def _send_rows(
        self, table: str, tensor: str, blocks: RowBlocks, empty_rows: np.ndarray
    ) -> None:
        """Store each row on the rank that owns its id. `empty_rows` is a block of length 0."""
        communicator = self._get_communicator(table)
        shard = self._shards[table]
        rows_per_rank = len(self._task.tables.get_group(table).plan.slices[table])
        for ids, values in communicator.iterate_synchronized(blocks, (np.arange(0), empty_rows)):
            rows = shard.layout.compute_row_indices(ids)
            local_rows, values = communicator.exchange_rows(
                rows // rows_per_rank, rows % rows_per_rank, values.astype(np.float32, copy=False)
            )
            _store_rows(shard.tensors[tensor], local_rows, values)


def _fill_shard(shard: Shard, row: np.ndarray) -> None:
    for local_rows, _ in shard.iterate_id_blocks():
        _store_rows(shard.tensors["weight"], local_rows, row[None])


def _store_rows(target: torch.Tensor, local_rows: np.ndarray, values: np.ndarray) -> None:
    source = torch.from_numpy(values).to(target)
    if target.ndim == 1:
        target[local_rows] = source
    else:  # one model's rows may end with a bias that the other's do not have
        width = min(target.shape[1], source.shape[1])
        target[local_rows, :width] = source[:, :width]
