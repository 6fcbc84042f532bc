"""Invalid input raises a `UserError` that names the cause and the fix."""

from pathlib import Path

import pytest

from shardvec.sharding.errors import UserError
from shardvec.trainer.engine import training
from shardvec.trainer.export.neighbors import find_neighbors
from shardvec.trainer.models.registry import load_model, open_vectors
from tests.user_errors import TRAINING_ERRORS, create_input_files


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch, click_log, word_run):
    create_input_files(tmp_path, click_log, word_run)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("arguments", "pattern"), TRAINING_ERRORS)
def test_training_rejects_invalid_input(world, arguments, pattern):
    config, *overrides = arguments.split()

    with pytest.raises(UserError, match=pattern):
        training.train(load_model(config, overrides), world)


@pytest.mark.parametrize(
    ("run_dir", "pattern"),
    [
        ("wrds", r"wrds is not a run directory\. Did you mean 'words'"),
        (".", r"is not a run directory\. Choose from: words"),
        ("empty", r"is not a run directory\. Name the run_dir"),
    ],
    ids=["misspelled", "parent", "empty"],
)
def test_opening_vectors_rejects_a_directory_without_a_run(run_dir, pattern):
    with pytest.raises(UserError, match=pattern), open_vectors(Path(run_dir), None):
        pass


def test_unknown_key_gets_a_suggestion():
    with (
        open_vectors(Path("words"), None) as vectors,
        pytest.raises(UserError, match=r"not among the keys\. Did you mean 't1_é1'"),
    ):
        find_neighbors(vectors, "T1_É1", 1)
