"""Readers for word vectors: word2vec's text and binary formats, GloVe text, and fastText models."""

import logging
import mmap
import re
import struct
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa

from ....sharding.errors import UserError
from ...config.words import Subwords
from ...features.subwords import compute_subword_ids
from .spans import Span

log = logging.getLogger(__name__)

FASTTEXT_MAGIC = 793712314

# The sections of a fastText model, in file order.
_FASTTEXT_HEADER = struct.Struct("<14id")  # the magic number, the version, the training arguments
_FASTTEXT_DICTIONARY_HEADER = struct.Struct("<3i2q")  # entries, words, labels, tokens, pruned
_FASTTEXT_ENTRY_TRAILER = struct.Struct("<xqb")  # after each key: NUL, its count, its type
_FASTTEXT_MATRIX_HEADER = struct.Struct("<?2q")  # is quantized, rows, columns

_FLOAT32_BYTES = 4
_MAX_KEY_BYTES = 1 << 16
_READ_BYTES = 1 << 24
_WORDS_PER_BLOCK = 1 << 16
_UTF8_BYTE_ORDER_MARK = b"\xef\xbb\xbf"

_Records = Iterator[tuple[bytes, np.ndarray]]  # undecoded keys and their vectors


class _VectorFile(NamedTuple):
    declared_count: int | None  # None if the file has no header
    dim: int
    records: _Records


def read_word2vec(path: Path, dim: int | None) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the keys of a vector file in order, each with its float32 vector of shape [dim].

    Keys that are blank or not UTF-8, for example because a tool truncated them, are skipped with a
    warning.

    Args:
        path: The file, whose format is detected from its contents.
        dim: The required vector length, or None to accept that of the file.

    Raises:
        UserError: If the file is malformed, has another vector length, or has invalid keys for
            more than one vector and more than a tenth of all.
    """
    vector_count = 0
    skipped_numbers = []  # counted from 1
    try:
        with Span(path).open_stream() as stream:
            declared_count, file_dim, records = _open_vector_file(path, stream)
            dim = dim or max(file_dim, 1)
            if file_dim != dim:
                raise UserError(f"{path} has vectors of {file_dim} values, but model.dim is {dim}.")

            for raw_key, vector in records:
                if len(vector) != dim or not np.isfinite(vector).all():
                    raise ValueError(f"expected a key and {dim} finite numbers")
                vector_count += 1
                key = raw_key.decode(errors="ignore")
                if key.encode() == raw_key and raw_key.strip():
                    yield key, vector
                else:
                    skipped_numbers.append(vector_count)
    except (ValueError, EOFError, OSError, struct.error) as error:
        raise UserError(f"Cannot read vector {vector_count + 1:,} of {path}: {error}.") from error

    if declared_count not in (None, vector_count):
        raise UserError(
            f"{path} has {vector_count:,} vectors, but its header says {declared_count:,}."
        )
    _report_skipped_keys(path, skipped_numbers, vector_count)


def _report_skipped_keys(path: Path, skipped_numbers: list[int], vector_count: int) -> None:
    skipped_count = len(skipped_numbers)
    if skipped_count > max(vector_count // 10, 1) or skipped_count == vector_count:
        raise UserError(
            f"{skipped_count:,} of the {vector_count:,} keys of {path} are not UTF-8 text."
        )
    if skipped_count:
        message = "Skipped %d key(s) of %s that are blank or not UTF-8, the first in vector %d"
        log.warning(message, skipped_count, path, skipped_numbers[0])


def _open_vector_file(path: Path, stream: BinaryIO) -> _VectorFile:
    """Detect the format from the first two lines of `stream`, which holds the file's contents."""
    first_line = stream.readline(_MAX_KEY_BYTES).removeprefix(_UTF8_BYTE_ORDER_MARK)
    if first_line.startswith(struct.pack("<i", FASTTEXT_MAGIC)):
        return _open_fasttext_model(path)

    fields = first_line.split()
    has_header = len(fields) == 2 and all(field.isdigit() for field in fields)
    if not has_header:  # GloVe writes none
        dim = len(fields) - 1
        return _VectorFile(None, dim, _read_text_records(chain([first_line], stream), dim))

    declared_count, dim = map(int, fields)
    second_line = stream.readline(_MAX_KEY_BYTES)
    # A text record ends with numbers. A binary record that a byte 0x0A cuts short may look the
    # same, so in a .bin file the line must also be long enough for `dim` numbers.
    text_pattern = rb"\s*|.*?(\s+[-+.\w]+){%d}\s*" % min(dim, 2)
    resembles_text = re.fullmatch(text_pattern, second_line, re.DOTALL)
    if resembles_text and (len(second_line) > 2 * dim or ".bin" not in path.suffixes):
        records = _read_text_records(chain([second_line], stream), dim)
    else:
        records = _read_binary_records(second_line, stream, dim)
    return _VectorFile(declared_count, dim, records)


def _read_text_records(lines: Iterator[bytes], dim: int) -> _Records:
    """Parse lines of a key, which may contain spaces, followed by `dim` numbers."""
    for line in lines:
        fields = line.rsplit(maxsplit=dim)
        if not fields:
            continue
        has_blank_key = len(fields) == dim and line[:1].isspace()
        key = b"" if has_blank_key else fields.pop(0)
        yield key, np.array(fields, np.float32)


def _read_binary_records(buffer: bytes, stream: BinaryIO, dim: int) -> _Records:
    """Parse records of a key, a space and `dim` floats, from `buffer` and then from `stream`."""
    vector_bytes = _FLOAT32_BYTES * dim
    offset = 0
    while True:
        if len(buffer) - offset < _MAX_KEY_BYTES + vector_bytes:
            buffer = buffer[offset:] + stream.read(_READ_BYTES)
            offset = 0
            if not buffer.strip():
                return
        key_end = buffer.index(b" ", offset)
        key = buffer[offset:key_end].lstrip(b"\n")
        yield key, np.frombuffer(buffer, "<f4", count=dim, offset=key_end + 1)
        offset = key_end + 1 + vector_bytes


def _open_fasttext_model(path: Path) -> _VectorFile:
    with path.open("rb") as file:
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    magic, _, dim, *_, bucket_count, min_n, max_n, _, _ = _FASTTEXT_HEADER.unpack_from(data)
    offset = _FASTTEXT_HEADER.size
    entry_count, word_count, _, _, pruned_count = _FASTTEXT_DICTIONARY_HEADER.unpack_from(
        data, offset
    )
    offset += _FASTTEXT_DICTIONARY_HEADER.size
    if magic != FASTTEXT_MAGIC or pruned_count >= 0:  # it is -1 unless the model is quantized
        raise UserError(f"{path} is a compressed or quantized fastText model. Use its plain .bin.")

    keys = []
    for _ in range(entry_count):
        key_end = data.find(b"\0", offset)
        keys.append(data[offset:key_end])
        offset = key_end + _FASTTEXT_ENTRY_TRAILER.size
    del keys[word_count:]  # the labels of a classifier follow the words

    is_quantized, row_count, _ = _FASTTEXT_MATRIX_HEADER.unpack_from(data, offset)
    offset += _FASTTEXT_MATRIX_HEADER.size
    if is_quantized:
        raise UserError(f"{path} is a quantized fastText model. Use its plain .bin.")
    matrix = np.frombuffer(data, "<f4", count=row_count * dim, offset=offset)

    subwords = None
    if max_n and bucket_count:
        subwords = Subwords(min_n=max(min_n, 1), max_n=max_n, buckets=bucket_count)
    records = _compose_word_vectors(keys, matrix.reshape(row_count, dim), subwords)
    return _VectorFile(word_count, dim, records)


def _compose_word_vectors(
    keys: list[bytes], matrix: np.ndarray, subwords: Subwords | None
) -> _Records:
    """Yield each word with the mean of its row and the rows of its character n-grams.

    `matrix` has one row per key, followed by one row per n-gram bucket.
    """
    word_count = len(keys)
    for start in range(0, word_count, _WORDS_PER_BLOCK):
        block_keys = keys[start : start + _WORDS_PER_BLOCK]
        if subwords is None:
            offsets = np.zeros(len(block_keys) + 1, int)
            bucket_ids = np.empty(0, int)
        else:
            words = pa.array([key.decode(errors="ignore") for key in block_keys])
            offsets, bucket_ids = compute_subword_ids(words, subwords)

        for index, key in enumerate(block_keys):
            ngram_rows = word_count + bucket_ids[offsets[index] : offsets[index + 1]]
            yield key, matrix[np.append(start + index, ngram_rows)].mean(axis=0)
