"""Preparing a word model's corpus, from text files or from a column of a table."""

import tempfile
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardvec.sharding.errors import UserError
from shardvec.trainer.data.readers import text as text_reader
from shardvec.trainer.features.key_files import read_counts
from tests.prepared_data import (
    CORPUS_LINES,
    CORPUS_TEXT,
    decode_lines,
    prepare_corpus,
    read_words,
)

SESSIONS = [["7", "3", "7"], ["3"]]
# By file name: a table whose column `items` holds `SESSIONS`, and the overrides that it requires.
SESSION_TABLES = {
    "spaces.csv": ("user,Items\nann,7 3 7\nbob,\ncy,3\n", []),
    "commas.tsv": ("user\titems\nann\t7,3,7\ncy\t3\n", ["data.separator=,"]),
    "literals.csv": ('user,items\nann,"[7, 3, 7]"\ncy,[3]\n', []),
    "lists.jsonl": ('{"items": [7, 3, 7]}\n{"items": []}\n{"items": [3]}\n', []),
    "lists.parquet": (pa.table({"items": [[7, 3, None, 7], None, [3]]}), []),
}


@given(
    suffix=st.text("abcé語 \t\n\r\u3000", max_size=200),
    block_chars=st.integers(3, 50),
    min_count=st.integers(1, 2),
)
def test_words_counts_and_lines_do_not_depend_on_the_block_size(suffix, block_chars, min_count):
    text = f"a b a b {suffix}"  # a vocabulary needs at least two words
    counts = Counter(text.split())
    expected_words = [word for word in counts if counts[word] >= min_count]
    expected_words.sort(key=lambda word: (-counts[word], word))
    expected_lines = [
        [word if word in expected_words else None for word in line.split()]
        for line in text.splitlines()
        if line.split()
    ]

    with (
        tempfile.TemporaryDirectory() as directory,
        patch.object(text_reader, "BLOCK_CHARS", block_chars),
    ):
        dataset = prepare_corpus(Path(directory), text, f"data.min_count={min_count}")

        assert read_words(dataset) == expected_words
        actual_counts = read_counts(dataset.get_key_file("words")).tolist()
        assert actual_counts == [counts[word] for word in expected_words]
        assert decode_lines(dataset) == expected_lines


def test_lowercase_applies_to_every_word(tmp_path):
    dataset = prepare_corpus(tmp_path, CORPUS_TEXT.upper(), "data.lowercase=true")
    assert decode_lines(dataset) == CORPUS_LINES


@pytest.mark.parametrize("file_name", SESSION_TABLES)
def test_cells_of_a_column_are_read_as_lines(tmp_path, file_name):
    contents, overrides = SESSION_TABLES[file_name]
    dataset = prepare_corpus(
        tmp_path, contents, "data.column=items", *overrides, file_name=file_name
    )
    assert decode_lines(dataset) == SESSIONS


def test_items_of_a_list_literal_are_not_tokenized(tmp_path):
    text = "items\n\"['TV-100', 'PC 200']\"\n"
    dataset = prepare_corpus(tmp_path, text, "data.column=items", file_name="a.csv")
    assert set(read_words(dataset)) == {"TV-100", "PC 200"}


def test_escaped_newline_in_a_json_column_separates_words(tmp_path):
    dataset = prepare_corpus(tmp_path, '{"text": "a\\nb"}', "data.column=text")
    assert set(read_words(dataset)) == {"a", "b"}


@pytest.mark.parametrize("file_name", SESSION_TABLES)
def test_table_without_a_column_setting_is_rejected(tmp_path, file_name):
    contents, _ = SESSION_TABLES[file_name]
    with pytest.raises(UserError, match=r"looks like a table.*data\.column"):
        prepare_corpus(tmp_path, contents, file_name=file_name)


@pytest.mark.parametrize(
    ("text", "overrides"),
    [('{"id": 1, "text": "Caf\\u00e9\\nThe end"}\n', []), ("a b\n", ["data.format=jsonl"])],
    ids=["detected", "declared"],
)
def test_json_lines_without_a_column_setting_are_rejected(tmp_path, text, overrides):
    with pytest.raises(UserError, match=r"data\.column"):
        prepare_corpus(tmp_path, text, *overrides)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" \n\n", "holds no words"),
        ("one one", "vocabulary is one word"),
        ("a\nb\n" * 50, "one word to a line"),
    ],
    ids=["no words", "one distinct word", "one word per line"],
)
def test_corpus_without_word_pairs_is_rejected(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        prepare_corpus(tmp_path, text)
