"""Converting vectors from other tools into files that every rank can memory-map.

Each table becomes a key file, like a checkpoint's, and a file of float32 rows beside it.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import batched
from pathlib import Path

import numpy as np
import pyarrow as pa

from ....sharding.comm.communicator import Communicator
from ....sharding.errors import UserError
from ....sharding.io.files import preallocate_file, write_at_offset
from ...arrays import map_array
from ...data.prepared import DataSummary, SourceState, StartMode
from ...data.readers.word2vec import read_word2vec
from ...export.reader import open_export, read_keys_json
from ...export.torchrec_format import get_keys_file_name
from ...features.key_files import write_keys
from ...features.schema import Schema, Table

_BLOCK_ROWS = 1 << 16
_FLOAT32_BYTES = 4
# A file does not say how much data its vectors were trained on, so this is an estimate.
_ASSUMED_EXAMPLES_PER_KEY = 200


def convert_vector_files(
    files: Mapping[str, Path], required_dim: int | None, directory: Path, communicator: Communicator
) -> SourceState:
    """Convert one file for each table into `directory`.

    Args:
        files: By table: an export of this package, or a file in a word2vec format.
        required_dim: If given, the width that a word2vec file must have.
        directory: An empty directory that all ranks share.
        communicator: The ranks among which the files are divided.
    """
    key_files = {table: f"keys-{index}.safetensors" for index, table in enumerate(files)}

    def convert_table(table: str) -> tuple[int, int]:
        key_path = directory / key_files[table]
        vector_path = _get_vector_path(key_path)
        row_count = write_keys(key_path, _copy_vectors(files[table], required_dim, vector_path))
        return row_count, vector_path.stat().st_size // (_FLOAT32_BYTES * row_count)

    shapes = communicator.map_distributed(convert_table, list(files))
    return _build_source(key_files, shapes, directory)


def convert_torchrec_checkpoint(
    source: Path, rename: Mapping[str, str], directory: Path, communicator: Communicator
) -> SourceState:
    """Convert all tables of `source`. `rename` maps TorchRec's table names to this run's."""
    from ....sharding.checkpoint.dcp import DcpTableReader

    stored = DcpTableReader(source)
    key_files = {}
    for index, (name, (row_count, dim)) in enumerate(stored.shapes.items()):
        key_path = directory / f"keys-{index}.safetensors"
        key_files[rename.get(name, name.removeprefix("t_"))] = key_path.name
        communicator.run_on_rank_zero(
            partial(
                _create_table_files, source / get_keys_file_name(name), key_path, row_count, dim
            )
        )
        for first_row, rows in stored.iterate_blocks(name, communicator):
            offset = _FLOAT32_BYTES * dim * first_row
            write_at_offset(
                _get_vector_path(key_path), offset, _to_finite_float32(rows, source).data
            )
    communicator.barrier()
    return _build_source(key_files, list(stored.shapes.values()), directory)


def map_converted_vectors(source: SourceState) -> dict[str, np.ndarray]:
    """Return each converted table as [keys, dim] float32. A source that is a run has none."""
    tables = {}
    for table, key_file in source.summary.key_files.items():
        path = _get_vector_path(source.directory / key_file)
        if path.exists():
            tables[table] = map_array(path, np.float32).reshape(
                source.get_vocabulary_size(table), -1
            )
    return tables


def _get_vector_path(key_path: Path) -> Path:
    return key_path.with_suffix(".float32")


def _build_source(
    key_files: dict[str, str], shapes: list[tuple[int, int]], directory: Path
) -> SourceState:
    tables = {
        name: Table(mapping="vocabulary", size=row_count, dim=dim)
        for name, (row_count, dim) in zip(key_files, shapes, strict=True)
    }
    max_row_count = max(row_count for row_count, _ in shapes)
    summary = DataSummary(
        examples={"train": max_row_count * _ASSUMED_EXAMPLES_PER_KEY},
        key_files=key_files,
        features=Schema(ids=[], tables=tables),
    )
    return SourceState(summary, directory, StartMode.WARM_START)


def _create_table_files(key_list: Path, key_path: Path, row_count: int, dim: int) -> None:
    write_keys(key_path, [_add_zero_counts(read_keys_json(key_list, row_count))])
    preallocate_file(_get_vector_path(key_path), _FLOAT32_BYTES * row_count * dim)


def _copy_vectors(source: Path, required_dim: int | None, target: Path) -> Iterator[pa.RecordBatch]:
    """Yield the keys of `source` while writing its vectors to `target`."""
    with target.open("wb") as file:
        for keys, vectors in _read_blocks(source, required_dim):
            file.write(_to_finite_float32(vectors, source).data)
            yield _add_zero_counts(keys)


def _read_blocks(source: Path, required_dim: int | None) -> Iterator[tuple[pa.Array, np.ndarray]]:
    if source.suffix in (".npy", ".safetensors", ".parquet"):
        yield from open_export(source, needs_keys=False).iterate_blocks()
        return
    for records in batched(read_word2vec(source, required_dim), _BLOCK_ROWS):
        keys, vectors = zip(*records, strict=True)
        yield pa.array(keys), np.stack(vectors)


def _add_zero_counts(keys: pa.Array) -> pa.RecordBatch:
    return pa.record_batch({"key": keys.fill_null(""), "count": np.zeros(len(keys), np.int64)})


def _to_finite_float32(rows: np.ndarray, source: Path) -> np.ndarray:
    if not np.isfinite(rows).all():
        raise UserError(f"{source} has vectors with values that are not finite numbers.")
    return np.ascontiguousarray(rows, np.float32)
