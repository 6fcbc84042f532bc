"""Reading of a word model's input in blocks, and tokenization of those blocks."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ....sharding.errors import UserError
from ...config.words import TextData
from ...features.feature_set import CodedBlock
from ...features.key_normalization import KeyNormalizer
from ...features.lists import are_bracketed, split_cells
from ...features.values import BadValuesError, is_list
from ...ids import LINE_START_FLAG
from ..readers.bad_rows import BadRowCounter
from ..readers.rows import TableReader
from ..readers.spans import Part, Span, is_line_splittable, plan_parts
from ..readers.text import read_lines, read_text

# Either raw text, which may start within a line, or an array with one string or list per line.
type TextBlock = str | pa.Array

_MAX_WORD_CHARS = 4 << 20
_ASSUMED_CHARS_PER_LINE = 128
_BYTE_ORDER_MARK = "\ufeff"


class TextReader:
    """Reads text files, or the column `data.column` of tabular files."""

    def __init__(self, settings: TextData, paths: list[Path]) -> None:
        self._settings = settings
        self._paths = paths
        self._row_files = TableReader(paths, settings, [settings.column or ""])

    def split_into_parts(self) -> list[Part]:
        if self._settings.column is not None:
            return self._row_files.split_into_parts([self._settings.column])
        return plan_parts(
            self._paths, partial(is_line_splittable, encoding=self._settings.encoding)
        )

    def read_blocks(
        self, part: Part, normalizer: KeyNormalizer, bad_rows: BadRowCounter
    ) -> Iterator[TextBlock]:
        if self._settings.column is None:
            return self._read_text_files(part, normalizer, bad_rows)
        return self._read_column(self._settings.column, part, normalizer, bad_rows)

    def _read_text_files(
        self, part: Part, normalizer: KeyNormalizer, bad_rows: BadRowCounter
    ) -> Iterator[TextBlock]:
        separator = self._settings.separator
        encoding = self._settings.encoding
        for span in part:
            if separator and normalizer.reads_bracketed_lists:
                for text in read_lines(span, encoding, bad_rows):
                    yield pc.split_pattern(_split_lines(text), separator)
            else:
                yield from _read_at_word_boundaries(span, encoding, bad_rows)

    def _read_column(
        self, name: str, part: Part, normalizer: KeyNormalizer, bad_rows: BadRowCounter
    ) -> Iterator[TextBlock]:
        separator = self._settings.separator
        for rows in self._row_files.read_part(part, [name], [], bad_rows):
            column = rows.columns[name]
            item_type = column.type.value_type if is_list(column) else column.type
            if pa.types.is_nested(item_type):
                raise UserError(
                    f"{rows.reader.path}: data.column={name} must hold texts or lists of items, "
                    f"but its type is {column.type}."
                )

            if not is_list(column):
                column = column.cast(pa.string()).fill_null("")
                has_brackets = normalizer.reads_bracketed_lists and are_bracketed(column)
                if separator or has_brackets:
                    with _report_bad_values():
                        column = split_cells(column, separator or " ", brackets=has_brackets)
            yield column


def read_first_block(settings: TextData, path: Path, normalizer: KeyNormalizer) -> TextBlock:
    """Return the first block of a file, or an empty string if it has none."""
    reader = TextReader(settings, [path])
    blocks = reader.read_blocks((Span(path),), normalizer, BadRowCounter(settings.max_bad_rows))
    return next(blocks, "")


def sample_text(block: TextBlock, max_chars: int) -> str:
    """Return the beginning of the block's text, or an empty string for a block of lists."""
    if isinstance(block, str):
        return block[:max_chars]
    if is_list(block):
        return ""
    lines = block[: max_chars // _ASSUMED_CHARS_PER_LINE].to_pylist()
    return "\n".join(lines)[:max_chars]


def tokenize_block(
    block: TextBlock, normalizer: KeyNormalizer, directory: Path
) -> tuple[CodedBlock, int]:
    """Split a block into words.

    Args:
        block: The text.
        normalizer: Splits the text into words, and normalizes them.
        directory: The directory with the files that `normalizer` needs.

    Returns:
        The words, with `LINE_START_FLAG` set on the code of each word that starts a line, and the
        number of such words.
    """
    previous_line = -1
    if isinstance(block, str):
        keys, codes, line_indices = normalizer.tokenize_texts(_split_lines(block), directory)
        previous_line = 0  # raw text continues the previous block's line until its first newline
    elif is_list(block):
        keys, codes, line_indices = _encode_items(block, normalizer)
    else:
        keys, codes, line_indices = normalizer.tokenize_texts(block, directory)

    starts_line = np.diff(line_indices, prepend=previous_line) > 0
    # Multiplying by the mask avoids a branch for each word.
    tokens = CodedBlock(keys, codes | starts_line * LINE_START_FLAG)
    return tokens, int(np.count_nonzero(starts_line))


def _split_lines(text: str) -> pa.Array:
    return pc.split_pattern([text], "\n").flatten()


def _encode_items(
    lists: pa.Array, normalizer: KeyNormalizer
) -> tuple[pa.Array, np.ndarray, np.ndarray]:
    """Treat each list item as one word, and drop the missing ones.

    Returns:
        The keys, each word's index into the keys, and the index of each word's list.
    """
    with _report_bad_values():
        keys, codes = normalizer.encode_keys(lists.flatten())
    is_present = codes < len(keys)
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    return keys, codes[is_present], np.repeat(np.arange(len(lists)), lengths)[is_present]


def _read_at_word_boundaries(span: Span, encoding: str, bad_rows: BadRowCounter) -> Iterator[str]:
    """Yield raw text in blocks that never end within a word.

    A block that starts a line has a newline before its first word.
    """
    remainder = "\n"
    for block in read_text(span, encoding, bad_rows):
        # Concatenated files may have a byte-order mark at any position.
        text = remainder + block.replace(_BYTE_ORDER_MARK, "")

        # The last word may continue in the next block, so it is deferred.
        fragments = text.rsplit(maxsplit=1)
        if len(fragments) == 2:
            yield fragments[0]
            text = text[len(fragments[0]) :]
        if fragments and len(fragments[-1]) > _MAX_WORD_CHARS:
            raise UserError(
                f"{span.path} has no white space in over {_MAX_WORD_CHARS:,} characters."
            )
        remainder = text
    yield remainder


@contextmanager
def _report_bad_values() -> Iterator[None]:
    """Convert a `BadValuesError` into a `UserError` that names the setting."""
    try:
        yield
    except BadValuesError as error:
        raise UserError(f"data.column: {error.reason}.") from None
