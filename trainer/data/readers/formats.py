"""Detection of a file's format, and selection of its reader."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from ....sharding.errors import UserError
from ...config.tabular import FileSettings
from .base import RowReader
from .delimited import CriteoFile, DelimitedFile
from .json_lines import JsonLinesFile
from .line_formats import LibfmFile, TextLinesFile
from .parquet import ParquetFile
from .spans import Span

_READERS_BY_FORMAT: dict[str, Callable[[Path, FileSettings, Sequence[str]], RowReader]] = {
    "csv": DelimitedFile,
    "criteo": CriteoFile,
    "parquet": ParquetFile,
    "jsonl": JsonLinesFile,
    "libfm": LibfmFile,
    "lines": TextLinesFile,
}
_FORMATS_BY_SUFFIX = {
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".libfm": "libfm",
    ".libsvm": "libfm",
}
_UNSUPPORTED_SUFFIXES = (".xlsx", ".xls", ".ods", ".zip")

_SIGNATURE_BYTES = 64
_PARQUET_SIGNATURE = b"PAR1\x15"  # the magic number, and the first byte of a page header
_JSON_OBJECT_START = rb'(\xef\xbb\xbf)?\s*\{\s*"[^"]*"\s*:'  # with an optional byte order mark


def detect_file_format(path: Path) -> str | None:
    """Return the format that the file's suffix or first bytes indicate, or None."""
    for suffix in reversed(path.suffixes[-2:]):  # the last one may name a compression format
        if suffix.lower() in _FORMATS_BY_SUFFIX:
            return _FORMATS_BY_SUFFIX[suffix.lower()]

    # If the file is unreadable, its reader reports that.
    with suppress(OSError, EOFError), Span(path).open_stream() as stream:
        head = stream.read(_SIGNATURE_BYTES)
        if head.startswith(_PARQUET_SIGNATURE):
            return "parquet"
        if re.match(_JSON_OBJECT_START, head):
            return "jsonl"
    return None


def open_reader(path: Path, settings: FileSettings, expected_columns: Sequence[str]) -> RowReader:
    """Open `path` with the reader for `settings.format`, or for its detected format.

    Args:
        path: A file of rows.
        settings: The format, encoding and parsing options.
        expected_columns: Columns that the file should have, which identify a header line.
    """
    suffix = path.suffix.lower()
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise UserError(f"Cannot read {suffix} files such as {path}. Save it as CSV.")

    format_name: str = settings.format
    if format_name == "auto":
        format_name = detect_file_format(path) or settings.DEFAULT_FORMAT
    return _READERS_BY_FORMAT[format_name](path, settings, expected_columns)
