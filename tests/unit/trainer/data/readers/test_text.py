"""Decompressing and decoding text files."""

import bz2
import gzip
import lzma

import pytest

from shardvec.sharding.errors import UserError
from tests.prepared_data import CORPUS_LINES, CORPUS_TEXT, decode_lines, prepare_corpus

# By file name: the file's contents, and the overrides that it requires.
ENCODED_FILES = {
    "a.txt.gz": (gzip.compress(CORPUS_TEXT.encode()), []),
    "a.bz2": (bz2.compress(CORPUS_TEXT.encode()), []),
    "a.xz": (lzma.compress(CORPUS_TEXT.encode()), []),
    "windows [1].txt": (CORPUS_TEXT.replace("\n", "\r\n").encode("utf-8-sig"), []),
    "utf-16.txt": (CORPUS_TEXT.encode("utf-16"), ["data.encoding=utf-16"]),
}


@pytest.mark.parametrize("file_name", ENCODED_FILES)
def test_compression_and_encoding_do_not_change_the_words(tmp_path, file_name):
    contents, overrides = ENCODED_FILES[file_name]
    dataset = prepare_corpus(tmp_path, contents, *overrides, file_name=file_name)
    assert decode_lines(dataset) == CORPUS_LINES


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "is empty"),
        (b"fine\nfine\ncaf\xe9\n", r"line 3: this is not utf-8 text.*data\.encoding"),
        (CORPUS_TEXT.encode("utf-16-le"), "line 1: this is not utf-8"),
        (gzip.compress(CORPUS_TEXT.encode() * 99, mtime=0)[:-12], "Cannot read"),
        (b"x" * 9_000_000, "no white space"),
    ],
    ids=["empty", "latin-1", "utf-16", "truncated gzip", "no whitespace"],
)
def test_unreadable_file_is_rejected_with_the_cause(tmp_path, contents, message):
    with pytest.raises(UserError, match=message):
        prepare_corpus(tmp_path, contents)
