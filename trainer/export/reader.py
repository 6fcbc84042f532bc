"""Reading vectors from exported files, including chains of Parquet deltas."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ...sharding.checkpoint.tensor_file import compute_crc32, map_tensors
from ...sharding.errors import UserError
from ..arrays import to_vector_column
from ..data.readers.word2vec import read_word2vec
from ..features.values import format_as_text
from .array_formats import IDENTITY_METADATA_KEY
from .delta import BASE_IDENTITY_KEY, BASE_PATH_KEY
from .matrix import InMemoryMatrix, KeyedMatrix
from .sidecar_files import KEYS_SUFFIX

_TABLE_SCHEMA = pa.schema({"key": pa.large_string(), "vector": pa.large_list(pa.float32())})
_PANDAS_INDEX_PREFIX = "__index"


def open_export(path: Path, *, needs_keys: bool = True) -> KeyedMatrix:
    """Open a file of vectors.

    An npy or safetensors file is memory-mapped. The rows of the other formats have no fixed
    offsets, so those files are read into memory.

    Args:
        path: An npy, safetensors or Parquet file, or else a word2vec, GloVe or fastText file.
        needs_keys: Whether an npy or safetensors file must have a keys file beside it. If it has
            none, the row numbers are the keys.
    """
    if not path.is_file():
        raise UserError(f"{path} is neither a run directory nor an exported file.")
    if path.suffix in (".npy", ".safetensors"):
        return _open_array_export(path, needs_keys)
    if path.suffix == ".parquet":
        return _read_parquet_export(path)

    keys, vectors = zip(*read_word2vec(path, None), strict=True)
    return InMemoryMatrix(pa.array(keys, pa.large_string()), np.stack(vectors))


def read_keys_json(path: Path, row_count: int) -> pa.Array:
    """Read a JSON array of `row_count` keys. If the file is absent, return the row numbers."""
    if path.exists():
        keys = pa.array(format_as_text(json.loads(path.read_bytes())))
    else:
        keys = pa.array(np.arange(row_count))

    if len(keys) != row_count:
        raise UserError(f"{path} has {len(keys):,} keys for {row_count:,} vectors.")
    return keys.cast(pa.large_string())


def read_export_identity(path: Path) -> str:
    """Return the checkpoint identity that an export records, or else a checksum of the file."""
    return _read_metadata(path).get(IDENTITY_METADATA_KEY) or f"crc32:{compute_crc32(path):08x}"


def _open_array_export(path: Path, needs_keys: bool) -> KeyedMatrix:
    rows = _map_matrix(path)
    if rows.dtype.kind != "f":
        raise UserError(
            f"{path} holds quantized codes of type {rows.dtype}. "
            "Open the run, or a floating-point export."
        )

    keys_path = path.with_suffix(KEYS_SUFFIX)
    if needs_keys and not keys_path.exists():
        raise UserError(f"{keys_path} is missing. It must list the keys of {path.name}.")
    return InMemoryMatrix(read_keys_json(keys_path, len(rows)), rows)


def _map_matrix(path: Path) -> np.ndarray:
    # NumPy and the safetensors reader raise any of these for a malformed file.
    with suppress(ValueError, KeyError, MemoryError, OverflowError, EOFError):
        if path.suffix == ".npy":
            rows = np.load(path, mmap_mode="r")
        else:
            (rows,) = map_tensors(path).values()
        if rows.ndim == 2:
            return rows
    raise UserError(f"{path} must hold one matrix of numbers, with a row for each key.")


def _read_parquet_export(path: Path) -> KeyedMatrix:
    table = _merge_delta_chain(_read_delta_chain(path))
    keys = table["key"].combine_chunks()
    vectors = table["vector"].combine_chunks()
    distinct_dims = pc.list_value_length(vectors).unique()
    if len(distinct_dims) != 1 or vectors.null_count:
        raise UserError(f"{path} must have a vector in every row, all of one dimension.")

    values = vectors.flatten().to_numpy(zero_copy_only=False)
    return InMemoryMatrix(keys, values.reshape(len(keys), -1))


def _read_delta_chain(path: Path) -> list[pa.Table]:
    """Read `path` and, if it is a delta, each export that it depends on, newest first."""
    tables = [_read_vector_table(path)]
    visited_paths = {path.resolve()}
    metadata = _read_metadata(path)
    while metadata.get(BASE_IDENTITY_KEY):
        base_path = path.parent / metadata[BASE_PATH_KEY]
        is_cycle = base_path.resolve() in visited_paths
        if (
            is_cycle
            or not base_path.is_file()
            or read_export_identity(base_path) != metadata[BASE_IDENTITY_KEY]
        ):
            raise UserError(f"{path} is a delta, and its base is not at {base_path}.")

        path = base_path
        visited_paths.add(path.resolve())
        tables.append(_read_vector_table(path))
        metadata = _read_metadata(path)
    return tables


def _merge_delta_chain(tables: list[pa.Table]) -> pa.Table:
    """Take each key from the first table that has it. A null vector deletes the key."""
    if len(tables) == 1:
        return tables[0]

    concatenated = pa.concat_tables(tables)
    keys = concatenated["key"].combine_chunks()
    vectors = concatenated["vector"].combine_chunks()
    _, first_occurrences = np.unique(keys.dictionary_encode().indices, return_index=True)
    return pa.table({"key": keys, "vector": vectors}).take(first_occurrences).drop_null()


def _read_vector_table(path: Path) -> pa.Table:
    """Read one export of any format as a table with `_TABLE_SCHEMA`, without following its base."""
    if path.suffix != ".parquet":
        matrix = open_export(path)
        ids = matrix.filter_occupied_ids(np.arange(len(matrix)))
        columns = [matrix.get_keys(ids), to_vector_column(matrix.read_vectors(ids))]
        return pa.table(columns, names=_TABLE_SCHEMA.names).cast(_TABLE_SCHEMA)

    with _report_parquet_errors(path):
        column_names = _find_key_and_vector_columns(path)
        table = pq.read_table(path, columns=column_names, page_checksum_verification=True)
        table = table.rename_columns(_TABLE_SCHEMA.names).replace_schema_metadata()
        return table.cast(_TABLE_SCHEMA)


def _find_key_and_vector_columns(path: Path) -> list[str]:
    """Return the columns named `key` and `vector`, or else the only scalar and list columns."""
    schema = pq.read_schema(path)
    vector_names = [field.name for field in schema if pa.types.is_nested(field.type)]
    key_names = [
        name
        for name in schema.names
        if name not in vector_names and not name.startswith(_PANDAS_INDEX_PREFIX)
    ]
    if "key" in key_names:
        key_names = ["key"]
    if "vector" in vector_names:
        vector_names = ["vector"]

    if len(key_names) != 1 or len(vector_names) != 1:
        raise UserError(
            f"{path} must have two columns, or two named key and vector; got {schema.names}."
        )
    return key_names + vector_names


def _read_metadata(path: Path) -> dict[str, str]:
    """Return the key-value metadata of a Parquet file. Other formats have none."""
    if path.suffix != ".parquet":
        return {}
    with _report_parquet_errors(path):
        metadata = pq.read_schema(path).metadata or {}
    return {name.decode(): value.decode() for name, value in metadata.items()}


@contextmanager
def _report_parquet_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a Parquet file with a key and a vector: {error}") from None
