"""Readers for CSV, TSV and other delimited files.

Every cell is read as text, so that ids stay exact.
"""

import tempfile
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ...config.tabular import Feature, FileSettings
from ..database import connect_duckdb
from .bad_rows import BadRowCounter
from .base import LocatedBatch, RowReader, normalize_column_name, normalize_column_names
from .quoting import QuoteRepairer, RepairedBlock, RowError
from .spans import IncompleteRowError, Span
from .text import read_lines, split_lines

_HEAD_CHARS = 1 << 18  # the prefix of a file that is inspected when it is opened
_MAX_TITLE_LINES = 50  # the header must be within this many lines of the start
_MAX_HEADER_CANDIDATES = 5


class _Header(NamedTuple):
    line_index: int
    delimiter: str
    columns: list[str]


class DelimitedFile(RowReader):
    """A delimited file. Title lines may precede its header.

    The header is the line that contains most of `expected_columns`. If `settings.columns` is set,
    the file needs no header, and one is skipped only if it has those same names.
    """

    def __init__(self, path: Path, settings: FileSettings, expected_columns: Sequence[str]) -> None:
        super().__init__(path, settings)
        lines = _read_head(path, settings).split("\n", _MAX_TITLE_LINES)[:_MAX_TITLE_LINES]
        nonblank_lines = {index: line for index, line in enumerate(lines) if line.strip()}
        if not nonblank_lines:
            self.columns = []
            return

        header = _find_header(nonblank_lines, expected_columns, settings.delimiter)
        if settings.columns and not _is_same_column_list(settings.columns, header.columns):
            first_row = next(iter(nonblank_lines.values()))
            self._delimiter = settings.delimiter or sniff_delimiter(first_row)
            self._header_line = ""
            self._preamble_line_count = 0
        else:
            self._delimiter = header.delimiter
            self._header_line = lines[header.line_index]
            self._preamble_line_count = header.line_index + 1

        self.columns = list(settings.columns or header.columns)
        self._check_column_count()
        # Semicolons suggest a locale that has decimal commas.
        self.may_group_with_points = self._delimiter == ";"
        self._quote_repairer = QuoteRepairer(self._delimiter, len(self.columns), settings.quotes)

    def is_splittable(self) -> bool:
        """Also require the head of the file to have no multiline rows and no unclosed quotes.

        In such files, a span would often end inside a quoted cell.
        """
        text = self._remove_preamble(_read_head(self.path, self.settings))
        repaired = self._quote_repairer.repair_quoting(text, is_last_block=False)
        return super().is_splittable() and len(repaired.line_indices) == text.count("\n")

    def read_batches(
        self, span: Span, columns: Sequence[str], bad_rows: BadRowCounter, keep_empty_rows: bool
    ) -> Iterator[LocatedBatch]:
        has_preamble = span.start == 0
        first_line_number = 1 + self._preamble_line_count if has_preamble else 1
        remainder = ""

        blocks = read_lines(span, self.settings.encoding, bad_rows, self.block_chars)
        for block in chain(blocks, [""]):  # the empty block flushes the remainder
            text = self._remove_preamble(block) if has_preamble else remainder + block
            has_preamble = False
            text = self._blank_repeated_headers(text)
            is_last_block = not block and span.stop is None
            repaired = self._quote_repairer.repair_quoting(text, is_last_block)

            batch, line_indices, errors = self._parse_block(repaired)
            is_retained = _get_nonempty_row_mask(batch)
            if not is_retained.all():
                if keep_empty_rows:
                    is_retained = self._get_row_mask(text, line_indices)
                batch = batch.filter(is_retained)
                line_indices = line_indices[is_retained]
            describe_error = partial(self._describe_first_error, span, first_line_number, errors)
            bad_rows.add_rows(len(errors), describe_error)
            yield LocatedBatch(batch, first_line_number + line_indices)

            remainder = repaired.remainder
            first_line_number += text.count("\n", 0, len(text) - len(remainder))
        if remainder:
            raise IncompleteRowError

    def _remove_preamble(self, text: str) -> str:
        """Remove the title lines and the header from the file's first block."""
        return text.split("\n", self._preamble_line_count)[-1]

    def _blank_repeated_headers(self, text: str) -> str:
        """Replace copies of the header, which concatenated files contain, with blank lines."""
        if not self._header_line or len(self.columns) <= 1:
            return text
        return f"\n{text}".replace(f"\n{self._header_line}\n", "\n\n")[1:]

    def _get_row_mask(self, text: str, line_indices: np.ndarray) -> np.ndarray:
        """Return which of these lines are rows, given that a row may have only empty cells.

        A blank line is a row only in a file with one column, where it is an empty cell.
        """
        if len(self.columns) == 1:
            return np.ones(len(line_indices), bool)
        return pc.binary_length(split_lines(text)).to_numpy()[line_indices] > 0

    def _parse_block(
        self, block: RepairedBlock
    ) -> tuple[pa.RecordBatch, np.ndarray, list[RowError]]:
        """Return the block's well-formed rows, their line indices, and the other rows' errors."""
        column_count = len(self.columns)
        errors = list(block.errors)
        is_parsed = np.ones(len(block.line_indices), bool)

        def skip_invalid_row(row: pa.csv.InvalidRow) -> str:
            row_index = row.number - 1
            is_parsed[row_index] = False
            has_content = row.text.strip(f' \t"{self._delimiter}')
            if has_content:
                message = f"the row has {row.actual_columns} columns, not {column_count}"
                errors.append(RowError(block.line_indices[row_index], message))
            return "skip"

        data = block.text.encode()
        # Arrow gets the columns' indices as names, since the real names may repeat.
        column_types = {str(index): pa.string() for index in range(column_count)}
        if data:
            read_options = pa.csv.ReadOptions(
                use_threads=False, block_size=len(data) + 1, column_names=list(column_types)
            )
            parse_options = pa.csv.ParseOptions(
                delimiter=self._delimiter,
                quote_char=False if self.settings.quotes is False else '"',
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=skip_invalid_row,
            )
            convert_options = pa.csv.ConvertOptions(
                check_utf8=False,
                column_types=column_types,
                null_values=[""],
                strings_can_be_null=True,
            )
            table = pa.csv.read_csv(
                pa.py_buffer(data), read_options, parse_options, convert_options
            )
        else:
            table = pa.schema(column_types).empty_table()

        batch = pa.record_batch([column.combine_chunks() for column in table.columns], self.columns)
        return batch, block.line_indices[is_parsed], errors

    def _describe_first_error(
        self, span: Span, first_line_number: int, errors: list[RowError]
    ) -> str:
        error = min(errors)
        location = self.format_location(span, first_line_number + error.line_index)
        return f"{location}: {error.message}."


class CriteoFile(DelimitedFile):
    """A headerless Criteo click log: a label, 13 integer features and 26 categorical features."""

    FEATURE_COLUMNS = (
        *(f"I{number}" for number in range(1, 14)),
        *(f"C{number}" for number in range(1, 27)),
    )

    def __init__(self, path: Path, settings: FileSettings, expected_columns: Sequence[str]) -> None:
        _, cells = split_line(_read_head(path, settings).split("\n")[0])
        has_label = len(cells) != len(self.FEATURE_COLUMNS)  # Criteo's test files have none
        columns = ("label", *self.FEATURE_COLUMNS) if has_label else self.FEATURE_COLUMNS
        super().__init__(path, settings.model_copy(update={"columns": columns}), expected_columns)

    def get_feature_preset(self, column: str) -> Feature:
        return Feature(transform="log" if column.startswith("I") else None)


def split_line(line: str, delimiter: str | None = None) -> tuple[str, list[str]]:
    """Return the delimiter, which is sniffed unless given, and the stripped cells of `line`."""
    delimiter = delimiter or sniff_delimiter(line)
    # Arrow generates the column names f0, f1, ...
    column_types = {f"f{index}": pa.string() for index in range(line.count(delimiter) + 1)}
    try:
        table = pa.csv.read_csv(
            pa.py_buffer(f"{line}\n".encode()),
            pa.csv.ReadOptions(use_threads=False, autogenerate_column_names=True),
            pa.csv.ParseOptions(delimiter=delimiter),
            pa.csv.ConvertOptions(column_types=column_types),
        )
    except pa.ArrowInvalid:  # a title line need not be valid CSV
        return delimiter, [line]
    return delimiter, [column[0].as_py().strip() for column in table.columns]


@lru_cache(maxsize=64)  # the files of one directory usually have the same header
def sniff_delimiter(line: str) -> str:
    """Detect the delimiter from one line. With more lines, a malformed row could mislead DuckDB."""
    import duckdb

    query = """SELECT Delimiter FROM sniff_csv(?, quote = '"', comment = '')"""
    with tempfile.TemporaryDirectory() as directory, connect_duckdb(None, 1) as database:
        sample_path = Path(directory, "line")
        sample_path.write_text(f"{line}\n" * 2, encoding="utf-8")
        try:
            return database.execute(query, [str(sample_path)]).fetchall()[0][0]
        except duckdb.Error:  # a title line need not be valid CSV
            return ","


def _read_head(path: Path, settings: FileSettings) -> str:
    """Return the complete lines within about the first `_HEAD_CHARS` characters."""
    blocks = read_lines(
        Span(path), settings.encoding, BadRowCounter(settings.max_bad_rows), _HEAD_CHARS
    )
    return next(blocks, "")


def _find_header(
    lines: dict[int, str], expected_columns: Sequence[str], delimiter: str | None
) -> _Header:
    """Select the line with the most expected columns, or the first line if none mentions any.

    `lines` holds the file's first nonblank lines, by line index.
    """
    expected_names = normalize_column_names(expected_columns)

    def count_expected_columns(header: _Header) -> int:
        return len(expected_names & normalize_column_names(header.columns))

    matching_indices = [
        index
        for index, line in lines.items()
        if any(name in normalize_column_name(line) for name in expected_names)
    ]
    candidates = []
    for index in matching_indices[:_MAX_HEADER_CANDIDATES] or [min(lines)]:
        line_delimiter, cells = split_line(lines[index], delimiter)
        candidates.append(_Header(index, line_delimiter, cells))
    return max(candidates, key=count_expected_columns)


def _is_same_column_list(left: Sequence[str], right: Sequence[str]) -> bool:
    return [normalize_column_name(name) for name in left] == [
        normalize_column_name(name) for name in right
    ]


def _get_nonempty_row_mask(batch: pa.RecordBatch) -> np.ndarray:
    """Return which rows have a cell with something other than white space."""
    is_nonempty = np.zeros(len(batch), bool)
    for column in batch.columns:
        if is_nonempty.all():
            break
        has_content = pc.not_equal(pc.utf8_trim_whitespace(column), "")
        is_nonempty |= np.asarray(has_content.fill_null(False))
    return is_nonempty
