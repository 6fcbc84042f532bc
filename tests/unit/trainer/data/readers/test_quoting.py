"""Quotes never merge rows silently: a file is read correctly, or rejected with a line number."""

import csv
import io
import tempfile
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardvec.sharding.errors import UserError
from shardvec.trainer.data.readers.base import RowReader
from tests.prepared_data import (
    CLICK_CSV,
    CLICK_FEATURES,
    prepare_click_log,
    read_rows,
    write_input,
)


def generate_title_rows(row_count, titles_by_index):
    """Return (id, title) rows, whose title is `title` unless `titles_by_index` has another."""
    return [[str(index), titles_by_index.get(index, "title")] for index in range(row_count)]


def write_unquoted_rows(path, header, rows, delimiter):
    return write_input(path, "".join(delimiter.join(row) + "\n" for row in [header, *rows]))


@given(
    texts=st.lists(st.text('ab"\\,\t\n é', min_size=1), min_size=1, max_size=12),
    delimiter=st.sampled_from(",\t;"),
    block_chars=st.integers(20, 200),
)
def test_valid_quoting_is_read_with_any_block_size(texts, delimiter, block_chars):
    header = ["id", "text", "z"]
    rows = [[f"r{index}", text, "end"] for index, text in enumerate(texts)]
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter).writerows([header, *rows])

    # A cell with both a delimiter and a newline resembles several rows, so it needs `quotes`.
    is_ambiguous = any(delimiter in text and "\n" in text for text in texts)
    quotes = True if is_ambiguous else None

    with (
        tempfile.TemporaryDirectory() as directory,
        patch.object(RowReader, "block_chars", block_chars),
    ):
        path = write_input(Path(directory, "a.csv"), buffer.getvalue())
        assert read_rows(path, header, quotes=quotes) == rows


@pytest.mark.parametrize("later_title", ['12" single', "plain", '"Live" again'])
def test_stray_quotes_in_a_tsv_file_are_literal(tmp_path, later_title):
    header = ["id", "title", "z"]
    rows = [[*row, "x"] for row in generate_title_rows(4000, {100: '"Heroes', 3100: later_title})]
    path = write_unquoted_rows(tmp_path / "a.tsv", header, rows, "\t")
    assert read_rows(path, header) == rows


@pytest.mark.parametrize("delimiter", ["\t", ","], ids=["tab", "comma"])
class TestStrayQuotesThatFormAPair:
    """The quotes in rows 3 and 30 are either literal, or enclose one cell of 28 lines."""

    ROWS = generate_title_rows(40, {3: '"Heroes', 30: 'a 12"'})

    @pytest.fixture
    def path(self, tmp_path, delimiter):
        return write_unquoted_rows(tmp_path / "a.csv", ["id", "t"], self.ROWS, delimiter)

    def test_are_rejected_by_default(self, path):
        message = r"line 5: a quote may have been left open.*data\.quotes"
        with pytest.raises(UserError, match=message):
            read_rows(path, ["id"])

    def test_are_literal_if_quotes_are_disabled(self, path):
        assert read_rows(path, ["id", "t"], quotes=False) == self.ROWS

    def test_enclose_one_cell_if_quotes_are_enabled(self, path):
        assert len(read_rows(path, ["id"], quotes=True)) == 13


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLICK_CSV + '1,"a,1\n0,b",2\n', "line 7: a quote may have been left open"),
        ('click,user_id,price,note\n1,a,1,\n0,b,2,"oops\n1,c,3,\n', "line 3: a quote is never"),
    ],
    ids=["closed in the next row", "never closed"],
)
def test_unclosed_quote_is_reported_with_its_line(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        prepare_click_log(tmp_path, text, *CLICK_FEATURES)


def test_line_numbers_count_quoted_newlines(tmp_path):
    path = write_input(tmp_path / "a.csv", 'label,text\na,"one\n\ntwo"\n\nb\n')
    with pytest.raises(UserError, match="line 6: the row has 1 columns"):
        read_rows(path, ["text"])
