"""`data.max_bad_rows` limits the number of malformed rows that are skipped."""

import logging

import pytest

from shardvec.sharding.errors import UserError
from tests.prepared_data import (
    CLICK_COLUMNS,
    CLICK_CSV,
    CLICK_FEATURES,
    decode_columns,
    prepare_click_log,
    prepare_corpus,
    read_words,
)

# The inserted rows have a missing column, an invalid number and an invalid label.
CSV_WITH_THREE_BAD_ROWS = CLICK_CSV.replace("\n0,7", "\n1,x\n1,y,cheap\nmaybe,z,1\n0,7")


def test_bad_rows_within_the_limit_are_skipped(tmp_path):
    dataset = prepare_click_log(
        tmp_path, CSV_WITH_THREE_BAD_ROWS, *CLICK_FEATURES, "data.max_bad_rows=3"
    )
    assert decode_columns(dataset) == CLICK_COLUMNS


def test_bad_rows_beyond_the_limit_are_rejected(tmp_path):
    with pytest.raises(UserError, match="makes 3 bad rows"):
        prepare_click_log(tmp_path, CSV_WITH_THREE_BAD_ROWS, *CLICK_FEATURES, "data.max_bad_rows=2")


def test_corpus_line_with_an_invalid_byte_is_one_bad_row(tmp_path, caplog):
    with caplog.at_level(logging.WARNING, "shardvec"):
        dataset = prepare_corpus(tmp_path, b"a b\nc \xff d\nb e\n", "data.max_bad_rows=5")

    assert set(read_words(dataset)) == {"a", "b", "e"}
    assert "Skipped 1 bad row" in caplog.text
