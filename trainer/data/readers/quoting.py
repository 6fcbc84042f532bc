"""Detection of row boundaries in delimited text whose quotes are not all closed on their line.

A CSV parser silently reads everything between two stray quotes as one cell. So rows with irregular
quoting are validated here, and rewritten as RFC 4180 requires, before the parser receives them.
"""

import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .text import MAX_ROW_CHARS, split_lines

# A quoted cell. RFC 4180 escapes a quote by doubling it, and Spark does so with a backslash.
_RFC_QUOTED = r'"(?:[^"]|"")*+"'
_BACKSLASH_QUOTED = r'"(?:[^"\\]|\\.)*+"'
_RFC_QUOTED_RE2 = r'"(?:[^"]|"")*"'  # Arrow's regex engine has no possessive quantifiers

# Thresholds of `_detect_unclosed_quote`.
_MIN_ROW_LIKE_FRACTION = 0.9
_MIN_ROW_LIKE_DELIMITERS = 6  # fewer commas or spaces may well be those of prose
_LOOKBEHIND_CHARS = 2000


class RowError(NamedTuple):
    """A malformed row, with the zero-based index of its first line in the block."""

    line_index: int
    message: str


class RepairedBlock(NamedTuple):
    """A block of delimited text that a CSV parser can read safely.

    Attributes:
        text: Complete rows with RFC 4180 quoting.
        line_indices: For each row of `text`, the zero-based index of its first line in the input.
        errors: The rows that were omitted from `text`.
        remainder: The input from the start of a row that may continue in the next block.
    """

    text: str
    line_indices: np.ndarray
    errors: list[RowError]
    remainder: str


class QuoteRepairer:
    """Validates and repairs the quoting of one file's rows.

    Args:
        delimiter: The character between cells.
        column_count: The number of cells in a valid row.
        quotes: The value of `data.quotes`. If True, quotes always enclose cells. If False, they are
            ordinary characters. If None, they enclose cells where that gives a valid row.
    """

    def __init__(self, delimiter: str, column_count: int, quotes: bool | None) -> None:
        self._delimiter = delimiter
        self._column_count = column_count
        self._quotes = quotes

        escaped_delimiter = f"\\x{ord(delimiter):02x}"
        trailing_spaces = "" if delimiter == " " else " *"
        unquoted = f'[^"{escaped_delimiter}\n][^{escaped_delimiter}\n]*'

        def build_cell_pattern(quoted: str) -> str:
            return f"(?:{quoted}{trailing_spaces}|{unquoted}|)"

        def compile_terminated_cell(quoted: str) -> re.Pattern[str]:
            return re.compile(f"({build_cell_pattern(quoted)})({escaped_delimiter}|\n)", re.DOTALL)

        cell = build_cell_pattern(_RFC_QUOTED_RE2)
        self._regular_line = f"^{cell}(?:{escaped_delimiter}{cell})*$"
        self._rfc_cell = compile_terminated_cell(_RFC_QUOTED)
        self._backslash_cell = compile_terminated_cell(_BACKSLASH_QUOTED)
        self._unclosed_cell = re.compile(f'(?:^|{escaped_delimiter})"[^"]*$')

    def repair_quoting(self, text: str, is_last_block: bool) -> RepairedBlock:
        """Rewrite or omit the rows of `text` whose quoting is irregular.

        Args:
            text: Complete lines, the first of which starts a row.
            is_last_block: Whether the file ends after `text`, so that no row can continue.
        """
        if self._quotes is False or '"' not in text:
            return RepairedBlock(text, np.arange(text.count("\n")), [], "")

        lines = split_lines(text)
        is_row_start = np.ones(len(lines), bool)
        segments: list[str] = []
        errors: list[RowError] = []
        consumed = 0  # `segments` covers `text[:consumed]`

        for line_index, start in self._find_irregular_lines(lines):
            if start < consumed:  # a later line of a multiline row
                continue
            segments.append(text[consumed:start])
            row, stop = self._match_quoted_row(text, start)
            if row is None and not is_last_block and len(text) - start < MAX_ROW_CHARS:
                line_indices = np.flatnonzero(is_row_start[:line_index])
                return RepairedBlock("".join(segments), line_indices, errors, text[start:])

            if row is None:
                stop = text.index("\n", start) + 1
                row, error_message = self._escape_literal_quotes(text[start : stop - 1])
            else:
                preceding_text = text[max(start - _LOOKBEHIND_CHARS, 0) : start]
                error_message = self._detect_unclosed_quote(row, preceding_text)

            if error_message:  # omit only the first line, since the others may be valid rows
                errors.append(RowError(line_index, error_message))
                is_row_start[line_index] = False
                consumed = text.index("\n", start) + 1
            else:
                segments.append(row)
                is_row_start[line_index + 1 : line_index + text.count("\n", start, stop)] = False
                consumed = stop

        segments.append(text[consumed:])
        return RepairedBlock("".join(segments), np.flatnonzero(is_row_start), errors, "")

    def _find_irregular_lines(self, lines: pa.Array) -> list[tuple[int, int]]:
        """Return the index and character offset of each line that is not valid CSV by itself."""
        indices = np.flatnonzero(pc.invert(pc.match_substring_regex(lines, self._regular_line)))
        if not len(indices):
            return []
        offsets = np.append(0, np.cumsum(pc.utf8_length(lines).to_numpy() + 1))
        return list(zip(indices.tolist(), offsets[indices].tolist(), strict=True))

    def _match_quoted_row(self, text: str, start: int) -> tuple[str | None, int]:
        """Match a possibly multiline row at offset `start`, in either style of escaping.

        Returns:
            The row with RFC 4180 quoting, and its end offset in `text`. The row is None if neither
            style gives the expected number of cells.
        """
        cells, stop = self._match_cells(self._rfc_cell, text, start)
        if cells:
            return text[start:stop], stop
        cells, stop = self._match_cells(self._backslash_cell, text, start)
        if cells:
            return self._delimiter.join(map(_convert_backslash_escapes, cells)) + "\n", stop
        return None, start

    def _match_cells(
        self, cell_pattern: re.Pattern[str], text: str, start: int
    ) -> tuple[list[str], int]:
        """Return the cells and end offset of the row at `start`, or no cells if it is invalid."""
        cells: list[str] = []
        stop = start
        while len(cells) < self._column_count:
            match = cell_pattern.match(text, stop)
            if match is None:
                break
            cell, terminator = match.groups()
            cells.append(cell)
            stop = match.end()
            if terminator == "\n":
                if len(cells) == self._column_count:
                    return cells, stop
                break
        return [], start

    def _detect_unclosed_quote(self, row: str, preceding_text: str) -> str | None:
        """Return an error message if nearly every line of a multiline `row` resembles a row."""
        lines = [line for line in row.split("\n") if line]
        if self._quotes or self._column_count == 1 or len(lines) == 1:
            return None
        delimiters_per_row = self._column_count - 1
        row_like_count = sum(line.count(self._delimiter) == delimiters_per_row for line in lines)
        if row_like_count <= _MIN_ROW_LIKE_FRACTION * len(lines):
            return None

        # A few commas or spaces are weak evidence, so the lines must also start as other rows do.
        delimiter_count = (len(lines) - 1) * delimiters_per_row
        if self._delimiter in (",", " ") and delimiter_count < _MIN_ROW_LIKE_DELIMITERS:
            row_templates = self._get_first_cell_templates([lines[0], *preceding_text.split("\n")])
            if not self._get_first_cell_templates(lines[1:]) <= row_templates:
                return None
        return (
            f"a quote may have been left open, since it holds {len(lines):,} lines that look like "
            "rows. Set data.quotes to false if quotes are plain text, or to true if it is one row"
        )

    def _get_first_cell_templates(self, lines: list[str]) -> set[str]:
        """Return the lines' first cells, with every number replaced by 0."""
        return {re.sub(r"\d+", "0", line.split(self._delimiter)[0]) for line in lines}

    def _escape_literal_quotes(self, line: str) -> tuple[str, str | None]:
        """Treat the quotes of `line` as ordinary characters, as they are in most TSV files.

        Returns:
            The row with RFC 4180 quoting and None, or an empty string and an error message.
        """
        if self._quotes or (self._delimiter != "\t" and self._unclosed_cell.search(line)):
            return "", "a quote is never closed. If quotes are plain text, set data.quotes=false"
        cells = (cell.replace('"', '""') for cell in line.split(self._delimiter))
        return self._delimiter.join(f'"{cell}"' for cell in cells) + "\n", None


def _convert_backslash_escapes(cell: str) -> str:
    """Rewrite a cell's escaped quotes and backslashes as RFC 4180 writes them."""
    if not cell.startswith('"'):
        return cell
    return re.sub(r'\\(["\\])', lambda match: match[1].replace('"', '""'), cell)
