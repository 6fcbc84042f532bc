"""GloVe's co-occurrence matrix, and its division into strata of blocks that train in parallel."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardvec.trainer.data.cooccurrences import CooccurrenceMatrix
from shardvec.trainer.features.key_files import read_keys
from shardvec.trainer.models.registry import load_model
from tests import reference

RANDOM_LINES = st.lists(st.lists(st.sampled_from("aaabbcdefghijk"), max_size=30), max_size=9)
# With this line, the vocabulary is never empty, and one word is always below `data.min_count`.
FIRST_LINE = ["a", "b", "rare", "a", "b"]


def prepare_glove_data(directory, lines, window):
    corpus = directory / "corpus.txt"
    corpus.write_text("\n".join(" ".join(line) for line in lines))
    overrides = [
        f"data.train={corpus}",
        f"run_dir={directory}",
        "data.min_count=2",
        f"model.window={window}",
    ]
    return load_model("glove", overrides).load_or_prepare_data()


def iterate_strata(matrix):
    """Yield each stratum as a list of blocks of records."""
    start = 0
    while start < len(matrix.records):
        examples = range(start, start + matrix.count_remaining_in_stratum(start))
        blocks = matrix.get_blocks(examples, range(matrix.group_count))
        yield blocks
        start += sum(len(block) for block in blocks)


@settings(max_examples=10)
@given(random_lines=RANDOM_LINES, window=st.integers(1, 20))
def test_the_strata_hold_each_reference_count_once(tmp_path_factory, random_lines, window):
    lines = [FIRST_LINE, *random_lines]
    data = prepare_glove_data(tmp_path_factory.mktemp("glove"), lines, window)

    records = []
    for blocks in iterate_strata(CooccurrenceMatrix(data)):
        records += np.concatenate(blocks).tolist()

    keys = read_keys(data.get_key_file("words")).to_pylist()
    lines_without_rare_words = [[word for word in line if word in keys] for line in lines]
    expected = reference.count_cooccurrences(lines_without_rare_words, window)
    actual = {(keys[word], keys[context]): count for word, context, count in records}
    assert len(records) == len(expected)
    assert actual == pytest.approx(expected)


@settings(max_examples=10)
@given(random_lines=RANDOM_LINES, window=st.integers(1, 20))
def test_the_blocks_of_a_stratum_have_disjoint_rows(tmp_path_factory, random_lines, window):
    data = prepare_glove_data(tmp_path_factory.mktemp("glove"), [FIRST_LINE, *random_lines], window)

    for blocks in iterate_strata(CooccurrenceMatrix(data)):
        for field in ("word", "context"):
            ids = [word_id for block in blocks for word_id in set(block[field])]
            assert len(ids) == len(set(ids))
