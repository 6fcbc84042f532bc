"""Division of input files into byte ranges that ranks read in parallel.

A *span* is a byte range of one file. A *part* is the unit of work: either one span of a large file,
or several whole small files.
"""

import io
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO, NamedTuple

from xopen import xopen

from ....sharding.io.s3_path import open_arrow_file

# The size of a part depends only on the data, so that results do not depend on the rank count.
MIN_PART_BYTES = 32 << 20
_MAX_PART_BYTES = 1 << 30
_TARGET_PART_COUNT = 256

_BLOCK_BYTES = 1 << 20
_STATEFUL_ENCODINGS = ("iso2022", "utf-7", "hz")


class IncompleteRowError(Exception):
    """A span ends inside a quoted cell, so the next span does not start at a row boundary."""


class Span(NamedTuple):
    """The lines, or Parquet row groups, that start in the byte range [start, stop) of a file.

    If `stop` is None, the range extends to the end of the file.
    """

    path: Path
    start: int = 0
    stop: int | None = None

    @property
    def is_whole_file(self) -> bool:
        return self.start == 0 and self.stop is None

    @contextmanager
    def open_stream(self) -> Iterator[BinaryIO]:
        """Open the span's lines as a binary stream. A whole file is decompressed if necessary."""
        if self.is_whole_file:
            with self.path.open("rb") as raw, xopen(raw, "rb", threads=0) as decompressed:
                yield decompressed
            return

        with open_arrow_file(self.path) as file:
            start = _find_line_start(self.path, self.start)
            stop = file.size() if self.stop is None else _find_line_start(self.path, self.stop)
            yield io.BufferedReader(file.get_stream(start, stop - start), _BLOCK_BYTES)

    def to_file_line_number(self, line_number: int) -> int:
        """Convert a line number within the span to one within the file.

        This reads everything before the span, so it is meant for error messages only.
        """
        if self.start == 0:
            return line_number
        return line_number + _count_lines(Span(self.path, 0, self.start))


Part = tuple[Span, ...]


def plan_parts(paths: Sequence[Path], is_splittable: Callable[[Path], bool]) -> list[Part]:
    """Split large files into several parts, and combine consecutive small files into one.

    Args:
        paths: The files, whose order the parts preserve.
        is_splittable: Returns whether a file may be split. It is called only for large files.
    """
    file_sizes = [path.stat().st_size for path in paths]
    part_bytes = min(max(sum(file_sizes) // _TARGET_PART_COUNT, MIN_PART_BYTES), _MAX_PART_BYTES)

    parts: list[Part] = []
    free_bytes = 0  # in the last part
    for path, file_bytes in zip(paths, file_sizes, strict=True):
        if file_bytes > part_bytes and is_splittable(path):
            parts += [(span,) for span in _split_file(path, file_bytes, part_bytes)]
            free_bytes = 0
        elif parts and file_bytes <= free_bytes:
            parts[-1] += (Span(path),)
            free_bytes -= file_bytes
        else:
            parts.append((Span(path),))
            free_bytes = part_bytes - file_bytes
    return parts


def is_line_splittable(path: Path, encoding: str) -> bool:
    """Return whether every byte 0x0A in the file ends a line, after which decoding can start."""
    with path.open("rb") as raw, Span(path).open_stream() as decompressed:
        head = raw.read(_BLOCK_BYTES)
        is_compressed = head != decompressed.read(_BLOCK_BYTES)
    if is_compressed or encoding.startswith(_STATEFUL_ENCODINGS):
        return False
    return "\n".encode(encoding) == b"\n" and b"\n" in head


def _split_file(path: Path, file_bytes: int, max_span_bytes: int) -> list[Span]:
    """Divide a file into the fewest spans of about equal size that fit `max_span_bytes`."""
    span_count = math.ceil(file_bytes / max_span_bytes)
    starts = range(0, file_bytes, math.ceil(file_bytes / span_count))
    spans = [Span(path, start, stop) for start, stop in pairwise(starts)]
    return [*spans, Span(path, starts[-1])]


def _find_line_start(path: Path, offset: int) -> int:
    """Return the byte offset of the first line that starts at or after `offset`."""
    if offset == 0:
        return 0
    with path.open("rb") as file:
        file.seek(offset - 1)
        while block := file.readline(_BLOCK_BYTES):
            if block.endswith(b"\n"):
                break
        return file.tell()


def _count_lines(span: Span) -> int:
    line_count = 0
    with span.open_stream() as stream:
        while block := stream.read(_BLOCK_BYTES):
            line_count += block.count(b"\n")
    return line_count
