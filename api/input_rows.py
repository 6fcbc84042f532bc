"""Conversion of in-memory rows to the Parquet files that commands read."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from shardvec.sharding.io.files import commit_path, create_scratch_directory
from shardvec.trainer.features.values import build_arrow_table, collect_column_names, to_arrow_array

# A file path, a DataFrame, an Arrow table, a dict of columns, an iterable of dicts, or an iterable
# of sentences, each a string or a list of words.
type Rows = Any

SENTENCE_COLUMN = "text"

_DIGEST_LENGTH = 16  # hexadecimal digits


def convert_to_table(rows: Rows) -> pa.Table:
    """Return in-memory `rows` as an Arrow table. Sentences become the column `SENTENCE_COLUMN`."""
    if isinstance(rows, pa.Table):
        return rows
    if isinstance(rows, Mapping) or hasattr(rows, "columns"):
        return _convert_columns(rows)

    records = list(rows)
    if records and isinstance(records[0], Mapping):
        return build_arrow_table(records, collect_column_names(records))
    return _convert_columns({SENTENCE_COLUMN: records})


def _convert_columns(columns: Any) -> pa.Table:
    """Convert a DataFrame, or a mapping from names to columns."""
    names = getattr(columns, "columns", columns)
    return pa.table({str(name): to_arrow_array(columns[name]) for name in names})


def store_table(table: pa.Table, directory: Path) -> Path:
    """Write `table` to `directory` as NUMBER-DIGEST.parquet, and return the file's path.

    If a file there has the same content, it is returned instead, so that a run can be resumed with
    the same rows. NUMBER counts from 1, in the order in which the files were written.
    """
    directory.mkdir(parents=True, exist_ok=True)
    with create_scratch_directory(directory) as scratch_directory:
        temporary_path = scratch_directory / "rows.parquet"
        pq.write_table(table, temporary_path)
        with temporary_path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:_DIGEST_LENGTH]

        existing_path = next(directory.glob(f"*-{digest}.parquet"), None)
        if existing_path:
            return existing_path

        file_count = len(list(directory.glob("*.parquet")))
        path = directory / f"{file_count + 1}-{digest}.parquet"
        commit_path(temporary_path, path)
        return path
