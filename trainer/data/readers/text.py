"""Decoding of text files, compressed or not, in blocks."""

import io
import lzma
import re
import zlib
from collections.abc import Iterator
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc

from ....sharding.errors import UserError
from .bad_rows import BadRowCounter
from .spans import Span

BLOCK_CHARS = 4 << 20
MAX_ROW_CHARS = 16 << 20

# NUL, and the lone surrogates that "surrogateescape" substitutes for undecodable bytes.
_INVALID_CHARACTER = "[\0\udc80-\udcff]"
_BYTE_ORDER_MARK = "\ufeff"


def read_text(
    span: Span,
    encoding: str,
    bad_rows: BadRowCounter | None = None,
    block_chars: int | None = None,
    newline: str | None = None,
) -> Iterator[str]:
    """Yield the decoded text of `span` in blocks, which may end in the middle of a line.

    Args:
        span: The byte range to read.
        encoding: The name of a Python codec.
        bad_rows: Counts the lines with NUL or undecodable bytes, which are replaced by empty
            lines. If None, the first such line is an error.
        block_chars: The approximate size of a block. The default is `BLOCK_CHARS`.
        newline: As for `open`: if None, every kind of line ending is translated to a line feed.
    """
    block_chars = block_chars or BLOCK_CHARS
    bad_rows = bad_rows or BadRowCounter(0)
    line_number = 1
    try:
        with span.open_stream() as stream:
            file = io.TextIOWrapper(stream, encoding, errors="surrogateescape", newline=newline)
            while block := file.read(block_chars):
                if _has_invalid_characters(block):
                    block += file.readline(block_chars)  # the last line may be an invalid one
                    block = _blank_invalid_lines(block, span, line_number, encoding, bad_rows)
                line_number += block.count("\n")
                yield block
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError) as error:
        file_line_number = span.to_file_line_number(line_number)
        raise UserError(
            f"Cannot read {span.path} past line {file_line_number:,}: {error}."
        ) from error


def read_lines(
    span: Span, encoding: str, bad_rows: BadRowCounter, block_chars: int | None = None
) -> Iterator[str]:
    """Yield blocks of complete lines, each terminated by a line feed, without byte order marks.

    A lone carriage return ends a line only if the file's first block has no other line endings.
    Otherwise it becomes a space. The parameters are those of `read_text`.
    """
    # None until the first block is read. A file that was split is known to have line feeds.
    has_cr_endings = None if span.is_whole_file else False
    remainder = ""

    blocks = read_text(span, encoding, bad_rows, block_chars, newline="\n")
    for block in chain(blocks, [""]):  # the empty block flushes the remainder
        if not block and remainder:
            block = "\n"
        text = (remainder + block).replace(_BYTE_ORDER_MARK, "")
        if has_cr_endings is None:
            has_cr_endings = "\r" in text.rstrip() and "\n" not in text.rstrip()

        last_ending = text.rfind("\n")
        if has_cr_endings:
            # A carriage return at the very end may be the first half of a CRLF.
            last_ending = max(last_ending, text.rfind("\r", 0, -1))
        remainder = text[last_ending + 1 :]
        text = text[: last_ending + 1]
        if len(remainder) > MAX_ROW_CHARS:
            raise UserError(f"{span.path} has a line of over {MAX_ROW_CHARS:,} characters.")

        if "\r" in text:
            text = text.replace("\r\r\n", "\n").replace("\r\n", "\n")
            text = text.replace("\r", "\n" if has_cr_endings else " ")
        if text:
            yield text


def split_lines(text: str) -> pa.Array:
    """Split a block of complete lines into an array of strings without their line feeds."""
    return pc.split_pattern([text], "\n").flatten()[:-1]


def _has_invalid_characters(text: str) -> bool:
    """Test for `_INVALID_CHARACTER` without the cost of a regular expression search."""
    if "\0" in text:
        return True
    if text.isascii():
        return False
    try:
        text.encode()
    except UnicodeEncodeError:  # a lone surrogate
        return True
    return False


def _blank_invalid_lines(
    block: str, span: Span, first_line_number: int, encoding: str, bad_rows: BadRowCounter
) -> str:
    """Replace the lines that have invalid characters by empty ones, and count them as bad rows."""
    lines = block.split("\n")
    invalid_indices = [
        index for index, line in enumerate(lines) if re.search(_INVALID_CHARACTER, line)
    ]

    def describe_first_error() -> str:
        line_number = span.to_file_line_number(first_line_number + invalid_indices[0])
        return (
            f"{span.path}, line {line_number:,}: this is not {encoding} text. "
            "If it is text, set data.encoding, for example to cp1252, utf-16 or gb18030."
        )

    bad_rows.add_rows(len(invalid_indices), describe_first_error)
    for index in invalid_indices:
        lines[index] = ""
    return "\n".join(lines)
