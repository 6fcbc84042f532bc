"""Reading a set of files as one table, with malformed rows counted and located."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa

from ....sharding.errors import NoRowsError, UserError
from ...config.tabular import FileSettings
from ...features.values import (
    BadValuesError,
    NumberStyle,
    infer_decimal_mark,
    normalize_column_type,
)
from ..prefetching import map_with_prefetch
from .bad_rows import BadRowCounter
from .base import RowReader, find_column, normalize_column_name, normalize_column_names
from .files import parse_hive_partitions
from .formats import open_reader
from .spans import Part, Span, plan_parts

_SAMPLE_CHARS = 2 << 20


@dataclass(frozen=True)
class RowBatch:
    """A batch of rows from one file.

    Attributes:
        columns: The values, under the column names that the caller requested.
        numbers: Each row's zero-based index among all the rows of its part.
        locations: Each row's location in its file, for `RowReader.format_location`.
        source: The reader of the file.
        span: The byte range that the rows were read from.
        head: The columns of the file's first batch, from which value formats are inferred.
        number_style: The file's decimal mark and digit grouping.
    """

    columns: Mapping[str, pa.Array]
    row_indices: np.ndarray
    locations: np.ndarray
    reader: RowReader
    span: Span
    head: Mapping[str, pa.Array]
    number_style: NumberStyle

    def __len__(self) -> int:
        return len(self.row_indices)

    def filter_rows(self, mask: np.ndarray) -> Self:
        """Return the rows for which the boolean `mask` is true."""
        return replace(
            self,
            columns={name: column.filter(mask) for name, column in self.columns.items()},
            row_indices=self.row_indices[mask],
            locations=self.locations[mask],
        )


class TableReader:
    """The files of one table. A column that only some files have is null in the others.

    Hive partition values in the paths are columns too. Column names are compared after
    `normalize_column_name`.

    Args:
        paths: The files, which may have different formats.
        settings: The format, encoding and parsing options.
        expected_columns: Columns that the files should have, which identify a header line.
    """

    def __init__(
        self, paths: Sequence[Path], settings: FileSettings, expected_columns: Sequence[str]
    ) -> None:
        self.paths = paths
        self.settings = settings
        self._expected_columns = expected_columns
        # All spans of a file need its first batch, which only one thread should read.
        self._get_first_batch = lru_cache(maxsize=1)(self._read_first_batch)
        self._first_batch_lock = threading.Lock()

    @cached_property
    def paths_by_column(self) -> dict[str, Path]:
        """The first file that has each column. Computing this can scan every file."""
        paths_by_column = {}
        normalized_names = set()
        for reader in self._open_nonblank_readers():
            for name in [*reader.scan_all_columns(), *parse_hive_partitions(reader.path)]:
                if normalize_column_name(name) not in normalized_names:
                    normalized_names.add(normalize_column_name(name))
                    paths_by_column[name] = reader.path
        return paths_by_column

    @cached_property
    def first_reader(self) -> RowReader:
        """The reader of the first file that is not blank."""
        reader = next(self._open_nonblank_readers(), None)
        if reader is None:
            raise UserError(f"{self.paths[0]} is empty.")
        return reader

    def resolve_column_name(self, name: str) -> str:
        """Return the name that the files use for column `name`, or raise a `UserError`."""
        is_in_first_file = _has_column(self.first_reader.columns, name)
        columns = self.first_reader.columns if is_in_first_file else list(self.paths_by_column)
        return find_column(name, columns, str(self.first_reader.path))

    def has_column(self, name: str) -> bool:
        """Return whether any file has column `name`."""
        return _has_column(self.first_reader.columns, name) or _has_column(
            self.paths_by_column, name
        )

    def read_samples(self, columns: Sequence[str]) -> list[RowBatch]:
        """Read the first batch of a few files, for schema inference.

        The files are the first, the middle and the last, and one for each of `columns` that the
        first file lacks. If none of them has rows, the first file that does is used.

        Raises:
            NoRowsError: If no file has rows.
        """
        last_index = len(self.paths) - 1
        first_file_columns = set(self.first_reader.columns)
        preferred_paths = [self.paths[0], self.paths[last_index // 2], self.paths[last_index]]
        preferred_paths += [
            self.paths_by_column[name] for name in columns if name not in first_file_columns
        ]

        samples: list[RowBatch] = []
        for path in dict.fromkeys([*preferred_paths, *self.paths]):
            if samples and path not in preferred_paths:
                break
            reader = self._open_reader(path)
            if not reader.columns:
                continue
            reader.block_chars = _SAMPLE_CHARS
            bad_rows = BadRowCounter(self.settings.max_bad_rows)
            batches = self._read_span(
                reader, Span(path), columns, [], bad_rows, keep_empty_rows=False
            )
            samples += islice(batches, 1)
        if not samples:
            raise NoRowsError(f"{self.paths[0]} has no rows.")
        return samples

    def split_into_parts(self, columns: Sequence[str]) -> list[Part]:
        """Divide the files into parts from which `columns` can be read in parallel."""

        def is_splittable(path: Path) -> bool:
            reader = self._open_reader(path)
            # Searching for a column can scan the whole file, and every span would repeat that.
            known_names = normalize_column_names([*reader.columns, *parse_hive_partitions(path)])
            return known_names >= normalize_column_names(columns) and reader.is_splittable()

        return plan_parts(self.paths, is_splittable)

    def read_part(
        self,
        part: Part,
        columns: Sequence[str],
        numeric_columns: Sequence[str],
        bad_rows: BadRowCounter,
        *,
        keep_empty_rows: bool = False,
    ) -> Iterator[RowBatch]:
        """Yield the rows of `part` in nonempty batches.

        Args:
            part: The spans to read, in order.
            columns: The columns to read.
            numeric_columns: Those of `columns` whose values in a file's first batch determine its
                decimal mark, unless `settings.decimal` is set.
            bad_rows: Counts the malformed rows, which are skipped.
            keep_empty_rows: Whether to yield rows whose cells are all empty. Prediction does, so
                that every input row has a result.
        """
        row_count = 0
        for span in part:
            reader = self._open_reader(span.path)
            if not reader.columns:
                continue
            for rows in self._read_span(
                reader, span, columns, numeric_columns, bad_rows, keep_empty_rows
            ):
                yield replace(rows, row_indices=rows.row_indices + row_count)
                row_count += len(rows)

    def _open_reader(self, path: Path) -> RowReader:
        return open_reader(path, self.settings, self._expected_columns)

    def _open_nonblank_readers(self) -> Iterator[RowReader]:
        return (reader for reader in map(self._open_reader, self.paths) if reader.columns)

    def _read_span(
        self,
        reader: RowReader,
        span: Span,
        columns: Sequence[str],
        numeric_columns: Sequence[str],
        bad_rows: BadRowCounter,
        keep_empty_rows: bool,
    ) -> Iterator[RowBatch]:
        """Yield the nonempty batches of `span`, each with row indices that start at 0."""
        stored_names, constants = self._resolve_columns(reader, columns)
        # At least one column must be read, to count the rows.
        columns_to_read = list(dict.fromkeys(stored_names.values())) or reader.columns[:1]

        # Formats are inferred from the start of the file, so that all its spans agree on them.
        first_batch = None
        if not span.is_whole_file:
            with self._first_batch_lock:
                first_batch = self._get_first_batch(
                    span.path, tuple(columns), tuple(numeric_columns)
                )
        head = first_batch.head if first_batch else None
        number_style = first_batch.number_style if first_batch else None

        batches = reader.read_batches(span, columns_to_read, bad_rows, keep_empty_rows)
        for batch, locations in batches:
            row_count = len(batch)
            if not row_count:
                continue
            arrays = {
                name: normalize_column_type(batch[stored]) for name, stored in stored_names.items()
            }
            for name, value in constants.items():
                arrays[name] = pa.repeat(pa.scalar(value, pa.string()), row_count)

            head = head or arrays
            if number_style is None:
                mark = self.settings.decimal or infer_decimal_mark(
                    head[name] for name in numeric_columns
                )
                number_style = NumberStyle(mark, reader.may_group_with_points)
            yield RowBatch(
                arrays, np.arange(row_count), locations, reader, span, head, number_style
            )

    def _read_first_batch(
        self, path: Path, columns: Sequence[str], numeric_columns: Sequence[str]
    ) -> RowBatch | None:
        bad_rows = BadRowCounter(self.settings.max_bad_rows)
        return next(self.read_part((Span(path),), columns, numeric_columns, bad_rows), None)

    def _resolve_columns(
        self, reader: RowReader, columns: Sequence[str]
    ) -> tuple[dict[str, str], dict[str, str | None]]:
        """Determine where the values of each of `columns` come from in one file.

        Returns:
            The file's names for the columns that it stores, and the constant values of the other
            columns: a partition value, or None for a column that only other files have.
        """
        partition_values = {
            normalize_column_name(name): value
            for name, value in parse_hive_partitions(reader.path).items()
        }
        requested_names = normalize_column_names(columns)
        file_names = normalize_column_names(reader.columns)
        if requested_names - file_names - partition_values.keys():
            file_names = normalize_column_names(reader.scan_all_columns())

        # A file with none of the table's columns is an error, not a source of null rows.
        table_names = requested_names | normalize_column_names(self._expected_columns)
        may_lack_columns = len(self.paths) > 1 and not file_names.isdisjoint(table_names)

        stored_names = {}
        constants = {}
        for name in columns:
            normalized_name = normalize_column_name(name)
            is_stored = normalized_name in file_names
            if not is_stored and normalized_name in partition_values:
                constants[name] = partition_values[normalized_name]
            elif not is_stored and may_lack_columns and _has_column(self.paths_by_column, name):
                constants[name] = None
            else:  # this raises an error if the column is missing
                stored_names[name] = find_column(name, reader.columns, str(reader.path))
        return stored_names, constants


def parse_rows[T](
    batches: Iterable[RowBatch],
    parse: Callable[[RowBatch], T],
    bad_rows: BadRowCounter,
    thread_count: int,
) -> Iterator[T]:
    """Apply `parse` to each batch, skipping the rows that it rejects.

    Args:
        batches: The rows to parse.
        parse: Converts a batch. If it raises `BadValuesError`, it is called again without the rows
            that the error marks.
        bad_rows: Counts the rejected rows, in input order.
        thread_count: The number of worker threads, or 0 to parse on the calling thread.
    """

    def parse_with_retries(rows: RowBatch) -> tuple[T, list[tuple[RowBatch, BadValuesError]]]:
        failures: list[tuple[RowBatch, BadValuesError]] = []
        while True:
            try:
                return parse(rows), failures
            except BadValuesError as error:
                failures.append((rows, error))
                rows = rows.filter_rows(~error.is_bad)

    for parsed, failures in map_with_prefetch(parse_with_retries, batches, thread_count):
        for rows, error in failures:
            bad_rows.add_rows(int(error.is_bad.sum()), partial(_describe_first_error, rows, error))
        yield parsed


def _has_column(columns: Iterable[str], name: str) -> bool:
    return normalize_column_name(name) in map(normalize_column_name, columns)


def _describe_first_error(rows: RowBatch, error: BadValuesError) -> str:
    location = rows.reader.format_location(rows.span, rows.locations[error.is_bad.argmax()])
    return f"{location}, column {error.column!r}: {error.reason}."
