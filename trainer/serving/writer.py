"""Writing the directory that `Scorer` reads: a full export, or a delta.

Every rank must call the public functions of this module.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...sharding.checkpoint.reader import Checkpoint
from ...sharding.checkpoint.tensor_file import map_tensors, write_tensors
from ...sharding.comm.communicator import Communicator
from ...sharding.comm.shared_files import compute_file_checksums, copy_file
from ..arrays import iterate_id_blocks
from ..export.array_formats import write_npy
from ..export.delta import DeltaBase, find_changed_rows, require_same_dim
from ..export.matrix import KeyedMatrix
from ..export.output import Output
from ..export.vectors import CheckpointVectors
from ..features.id_maps import Vocabulary, get_index_path
from ..runs.state import RunState
from .catalog import write_faiss_index
from .description import (
    CATALOG_FILE,
    CHECKSUMS_FILE,
    DESCRIPTION_FILE,
    RESULT_VOCABULARY,
    SEEN_ITEMS_FILE,
    USER_VOCABULARY,
    BaseReference,
    Description,
    get_changes_path,
    get_table_path,
    get_vocabulary_paths,
)

# A delta's changes to one table. The key is null if it is unchanged. It is empty if the id has
# become vacant, and the vector is then null.
_CHANGES_SCHEMA = pa.schema(
    {"id": pa.int64(), "key": pa.string(), "vector": pa.list_(pa.float32())}
)
_SPECIAL_ROW_COUNT = 2  # for unknown and missing values, after a table's ids


def write_export_directory(
    checkpoint: Checkpoint,
    description: Description,
    write_files: Callable[[Path], None],
    output: Output,
    base: DeltaBase | None,
) -> None:
    """Write a serving export atomically.

    Args:
        checkpoint: The source of the tables, vocabularies and tokenizer files.
        description: Its `identity` and `base` are set here.
        write_files: Called on every rank with the directory, to write the model's other files.
        output: The destination.
        base: If given, only the rows that differ from this state are written.
    """
    communicator = output.communicator
    description.identity = checkpoint.manifest.identity
    if base:
        base_path = base.get_relative_path(output.path)
        description.base = BaseReference(identity=base.identity, path=base_path)

    with output.stage_new_directory() as directory:
        write_files(directory)

        schema = description.features
        tokenizer_files = {
            name for feature in schema.ids for name in feature.normalizer.required_files
        }
        for name in sorted(tokenizer_files):
            copy_file(communicator, checkpoint.path / name, directory / name)

        for index, (name, table) in enumerate(schema.tables.items()):
            vectors = CheckpointVectors(checkpoint, name)
            has_keys = table.mapping == "vocabulary"
            if base:
                changes_output = output.with_path(get_changes_path(directory, index))
                _write_changes(vectors, base.open_vectors(name), has_keys, changes_output)
                continue

            blocks = map(
                vectors.read_vectors, iterate_id_blocks(table.row_count, vectors.dim, communicator)
            )
            shape = table.row_count, vectors.dim
            _write_rows(get_table_path(directory, index), shape, blocks, communicator)
            if has_keys:
                copy_vocabulary(
                    checkpoint, name, get_vocabulary_paths(directory, index), communicator
                )

        text = description.model_dump_json(indent=None if base else 1)
        _write_text(directory / DESCRIPTION_FILE, text, communicator)
        if base:
            _write_checksums(directory, communicator)


def copy_vocabulary(
    checkpoint: Checkpoint, name: str, paths: tuple[Path, Path], communicator: Communicator
) -> None:
    """Copy a vocabulary's keys and hash index to `paths`. A missing index is built."""
    keys_path, index_path = paths
    summary = RunState.from_checkpoint(checkpoint).data
    source_path = checkpoint.path / summary.key_files[name]

    copy_file(communicator, source_path, keys_path)
    if get_index_path(source_path).name in summary.indexes:
        copy_file(communicator, get_index_path(source_path), index_path)
    else:
        communicator.run_on_rank_zero(
            lambda: write_tensors(index_path, Vocabulary(source_path).get_index())
        )


def write_catalog(
    checkpoint: Checkpoint,
    vocabulary: str,
    items: KeyedMatrix,
    directory: Path,
    communicator: Communicator,
) -> None:
    """Write the items' vectors, with zeros for vacant ids, and their keys from `vocabulary`."""
    copy_vocabulary(
        checkpoint, vocabulary, get_vocabulary_paths(directory, RESULT_VOCABULARY), communicator
    )

    blocks = (
        items.read_vectors(ids) * ~items.is_vacant(ids)[:, None]
        for ids in iterate_id_blocks(len(items), items.dim, communicator)
    )
    _write_rows(directory / CATALOG_FILE, (len(items), items.dim), blocks, communicator)
    communicator.run_on_rank_zero(lambda: write_faiss_index(directory))


def write_users(
    checkpoint: Checkpoint,
    vocabulary: str,
    seen_file: str,
    directory: Path,
    communicator: Communicator,
) -> None:
    """Write the users' keys from `vocabulary`, and their seen items from a checkpoint's file."""
    paths = get_vocabulary_paths(directory, USER_VOCABULARY)
    copy_vocabulary(checkpoint, vocabulary, paths, communicator)

    tensors = map_tensors(checkpoint.path / seen_file)
    seen_tensors = {name: tensors[name] for name in ("seen-bounds", "seen")}
    communicator.run_on_rank_zero(lambda: write_tensors(directory / SEEN_ITEMS_FILE, seen_tensors))


def _write_rows(
    path: Path, shape: tuple[int, int], blocks: Iterable[np.ndarray], communicator: Communicator
) -> None:
    """Write a float32 .npy file, of which `blocks` are this rank's rows."""
    row_count, dim = shape
    example = {"rows": np.empty((0, dim), np.float32)}
    named_blocks = ({"rows": block} for block in blocks)
    write_npy(communicator, {"rows": path}, example, row_count, named_blocks)


def _write_text(path: Path, text: str, communicator: Communicator) -> None:
    communicator.run_on_rank_zero(lambda: path.write_text(text, encoding="utf-8"))


def _write_checksums(directory: Path, communicator: Communicator) -> None:
    paths = communicator.run_on_rank_zero(lambda: sorted(directory.iterdir()))
    names = [path.name for path in paths]
    checksums_by_name = dict(zip(names, compute_file_checksums(communicator, paths), strict=True))
    _write_text(directory / CHECKSUMS_FILE, json.dumps(checksums_by_name), communicator)


def _write_changes(vectors: KeyedMatrix, base: KeyedMatrix, has_keys: bool, output: Output) -> None:
    output.write_parquet(
        _CHANGES_SCHEMA,
        _iterate_changes(vectors, base, has_keys, output.communicator),
        use_dictionary=False,
        column_encoding={"id": "DELTA_BINARY_PACKED"},
    )


def _iterate_changes(
    vectors: KeyedMatrix, base: KeyedMatrix, has_keys: bool, communicator: Communicator
) -> Iterator[pa.RecordBatch]:
    """Yield this rank's changes to a table, by id.

    The special rows are always included, because their ids move when the table is resized.
    """
    require_same_dim(vectors, base)
    row_count = len(vectors) + _SPECIAL_ROW_COUNT
    base_row_count = len(base) + _SPECIAL_ROW_COUNT
    common_id_count = min(len(vectors), len(base))

    for ids in iterate_id_blocks(max(row_count, base_row_count), vectors.dim, communicator):
        rows = vectors.read_vectors(ids.clip(max=row_count - 1))
        is_changed = find_changed_rows(rows, base, ids, ids < common_id_count)

        exists = ids < row_count
        new_keys = pa.nulls(len(ids), pa.string())
        if has_keys:
            exists &= ~vectors.is_vacant(ids)
            new_keys = _find_new_keys(vectors, base, ids)
        has_new_key = np.asarray(new_keys.is_valid())
        has_vector = exists & (is_changed | has_new_key)

        is_included = has_vector | has_new_key
        bounds = np.append(0, has_vector[is_included]).cumsum() * vectors.dim
        vector_lists = pa.ListArray.from_arrays(
            bounds, rows[has_vector].ravel(), mask=pa.array(~has_vector[is_included])
        )
        columns = [ids[is_included], new_keys.filter(is_included), vector_lists]
        yield pa.record_batch(columns, schema=_CHANGES_SCHEMA)


def _find_new_keys(vectors: KeyedMatrix, base: KeyedMatrix, ids: np.ndarray) -> pa.Array:
    """Return each id's key if it differs from that in `base`, and otherwise null."""
    keys = vectors.get_keys(ids).fill_null("").cast(pa.string())
    base_keys = base.get_keys(ids).fill_null("").cast(pa.string())
    return pc.if_else(pc.equal(keys, base_keys), pa.scalar(None, pa.string()), keys)
