"""The default of `data.sample`, which word models derive from the size of the vocabulary."""

import pytest

from shardvec.sharding.errors import UserError
from shardvec.trainer.runs.run_directory import RunDirectory


def train_on_line(train_model, directory, line):
    corpus_path = directory / "corpus.txt"
    corpus_path.write_text(f"{line}\n" * 50)
    overrides = [f"data.train={corpus_path}", "model.dim=4", "train.epochs=1"]
    return train_model("sgns", directory / "run", *overrides)


def test_the_smallest_vocabulary_gets_a_valid_threshold(train_model, tmp_path):
    run_dir = train_on_line(train_model, tmp_path, "yes no yes no")
    assert RunDirectory(run_dir).read_state().config["data"]["sample"] == 0.5


def test_a_one_word_vocabulary_is_refused(train_model, tmp_path):
    with pytest.raises(UserError, match="The vocabulary is one word"):
        train_on_line(train_model, tmp_path, "word word word word")
