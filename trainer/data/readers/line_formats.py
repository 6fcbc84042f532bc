"""Readers for formats with one row per line: plain text, libFM, and the base of JSON Lines."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...config.tabular import Feature, FileSettings
from .bad_rows import BadRowCounter
from .base import LocatedBatch, RowReader
from .spans import Span
from .text import read_lines, split_lines

_LABEL_PREFIX = "__label__"
_WHITESPACE = r"\s\v\x85\pZ"  # in RE2, \s matches only ASCII characters
_LABEL_PATTERN = rf"{_LABEL_PREFIX}(?P<label>[^{_WHITESPACE}]+)"

_LIBFM_ROW_PATTERN = r"^[^\s:]+(\s+[^\s:]+:[^\s:]+)*$"
# Below 1, so that a few malformed rows do not change the columns of a libFM file.
_MIN_FIXED_WIDTH_FRACTION = 0.99


class LineFile(RowReader):
    """A file with one row per line. Subclasses validate and parse blocks of lines.

    Attributes:
        expected_syntax: A description of a valid line, for error messages.
        HAS_EMPTY_ROWS: Whether a blank line is a valid row in this format.
    """

    expected_syntax: str
    HAS_EMPTY_ROWS = False

    def read_batches(
        self, span: Span, columns: Sequence[str], bad_rows: BadRowCounter, keep_empty_rows: bool
    ) -> Iterator[LocatedBatch]:
        keep_blank_lines = keep_empty_rows and self.HAS_EMPTY_ROWS
        for line_numbers, lines in self._read_line_blocks(span, bad_rows, keep_blank_lines):
            is_valid = self._get_valid_line_mask(lines)
            invalid_line_numbers = line_numbers[~is_valid]
            describe_error = partial(self._describe_first_error, span, invalid_line_numbers)
            bad_rows.add_rows(len(invalid_line_numbers), describe_error)
            if is_valid.any():
                yield LocatedBatch(
                    self._parse_lines(lines.filter(is_valid), columns), line_numbers[is_valid]
                )

    @abstractmethod
    def _get_valid_line_mask(self, lines: pa.Array) -> np.ndarray:
        """Return which of `lines` are well-formed."""

    @abstractmethod
    def _parse_lines(self, lines: pa.Array, columns: Sequence[str]) -> pa.RecordBatch:
        """Parse well-formed `lines` into a batch that has at least `columns`."""

    def _describe_first_error(self, span: Span, line_numbers: np.ndarray) -> str:
        return f"{self.format_location(span, line_numbers[0])}: expected {self.expected_syntax}."

    def _read_first_lines(self) -> pa.Array:
        """Return the nonblank lines of the first block that has any."""
        blocks = self._read_line_blocks(Span(self.path), BadRowCounter(self.settings.max_bad_rows))
        return next((lines for _, lines in blocks), pa.array([], pa.string()))

    def _read_line_blocks(
        self, span: Span, bad_rows: BadRowCounter, keep_blank_lines: bool = False
    ) -> Iterator[tuple[np.ndarray, pa.Array]]:
        """Yield blocks of stripped lines as (line numbers, lines), counting from 1 in `span`."""
        first_line_number = 1
        for text in read_lines(span, self.settings.encoding, bad_rows):
            lines = pc.utf8_trim(split_lines(text), " \t")
            if keep_blank_lines:
                indices = np.arange(len(lines))
            else:
                indices = np.flatnonzero(pc.binary_length(lines).to_numpy())
            if len(indices):
                yield first_line_number + indices, lines.take(indices)
            first_line_number += len(lines)


class TextLinesFile(LineFile):
    """Plain text, read as the column `text`.

    As in fastText's format, tokens of the form `__label__x` are moved to the column `label`.
    """

    HAS_EMPTY_ROWS = True

    def __init__(self, path: Path, settings: FileSettings, expected_columns: Sequence[str]) -> None:
        super().__init__(path, settings)
        is_labeled = pc.any(pc.match_substring(self._read_first_lines(), _LABEL_PREFIX)).as_py()
        self.columns = ["text", "label"] if is_labeled else ["text"]

    def _get_valid_line_mask(self, lines: pa.Array) -> np.ndarray:
        return np.ones(len(lines), bool)

    def _parse_lines(self, lines: pa.Array, columns: Sequence[str]) -> pa.RecordBatch:
        has_multiple_labels = pc.max(pc.count_substring(lines, _LABEL_PREFIX)).as_py() > 1
        if has_multiple_labels:
            # Each segment after a prefix starts with a label.
            segments = pc.list_slice(pc.split_pattern(lines, _LABEL_PREFIX), 1)
            names = pc.replace_substring_regex(segments.flatten(), f"[{_WHITESPACE}].*", "")
            labels = pa.ListArray.from_arrays(segments.offsets, names)
        else:
            labels = pc.struct_field(pc.extract_regex(lines, _LABEL_PATTERN), "label")
        texts = pc.replace_substring_regex(lines, _LABEL_PATTERN, "")
        return pa.record_batch({"text": texts, "label": labels})


class LibfmFile(LineFile):
    """A libFM or LIBSVM file, whose lines are a label followed by `index:value` pairs.

    If the rows have a fixed number of pairs, those become the columns `f1`, `f2`, ... Otherwise,
    or if `expected_columns` contains `features`, they become the list column `features`.
    """

    def __init__(self, path: Path, settings: FileSettings, expected_columns: Sequence[str]) -> None:
        super().__init__(path, settings)
        cells = pc.utf8_split_whitespace(self._read_first_lines())
        widths = pc.list_value_length(cells).to_numpy()
        modal_width = np.bincount(widths, minlength=1).argmax()
        is_fixed_width = (widths == modal_width).sum() > _MIN_FIXED_WIDTH_FRACTION * len(widths)

        self._pair_count = None
        if is_fixed_width and "features" not in expected_columns:
            self._pair_count = modal_width - 1
            self.columns = ["label", *(f"f{number}" for number in range(1, modal_width))]
        else:
            self.columns = ["label", "features"]
        quantity = self._pair_count or "any number of"
        self.expected_syntax = f"a label and {quantity} index:value pairs"

    def get_feature_preset(self, column: str) -> Feature:
        return Feature(weight_separator=":", pooling="sum")

    def _get_valid_line_mask(self, lines: pa.Array) -> np.ndarray:
        is_valid = pc.match_substring_regex(lines, _LIBFM_ROW_PATTERN)
        if self._pair_count is not None:
            has_all_pairs = pc.equal(pc.count_substring(lines, ":"), self._pair_count)
            is_valid = pc.and_(is_valid, has_all_pairs)
        return is_valid.to_numpy(zero_copy_only=False)

    def _parse_lines(self, lines: pa.Array, columns: Sequence[str]) -> pa.RecordBatch:
        cells = pc.utf8_split_whitespace(lines)
        if self._pair_count is None:
            arrays = [pc.list_element(cells, 0), pc.list_slice(cells, 1)]
        else:
            arrays = [pc.list_element(cells, index) for index in range(len(self.columns))]
        return pa.record_batch(arrays, names=self.columns)
