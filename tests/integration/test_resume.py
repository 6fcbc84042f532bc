"""Resuming a run: which changes of config and data are accepted, and recovery from corruption."""

import os
import shutil

import pytest

from shardvec import UserError
from shardvec.trainer.runs.run_directory import RunDirectory
from tests.support import assert_same_state, read_stored_state, read_summary

EPOCH_SIZE = 12_000  # the row count of the `click_log` fixture


def read_run_files(run_dir):
    """Return the contents of each file by path, without the logs and the data cache."""
    contents = {}
    for path in run_dir.rglob("*"):
        if path.is_file() and {"logs", "prepared"}.isdisjoint(path.relative_to(run_dir).parts):
            contents[path] = path.read_bytes()
    return contents


@pytest.fixture(scope="module")
def train_clicks(train_model, click_overrides):
    """A function that trains a click model in `run_dir`, and returns that directory."""

    def train_in_directory(run_dir, *overrides):
        return train_model("dcnv2", run_dir, *click_overrides, *overrides)

    return train_in_directory


@pytest.fixture(scope="module")
def two_epoch_run(train_clicks, tmp_path_factory):
    """A finished run, which tests must not change."""
    return train_clicks(tmp_path_factory.mktemp("two_epochs"), "train.epochs=2")


def test_finished_run_is_not_trained_further(train_clicks, tmp_path):
    expected = read_stored_state(train_clicks(tmp_path))
    assert_same_state(read_stored_state(train_clicks(tmp_path)), expected)


def test_raising_epochs_continues_a_finished_run(train_clicks, two_epoch_run, tmp_path):
    train_clicks(tmp_path)
    run_dir = train_clicks(tmp_path, "train.epochs=2")

    assert_same_state(read_stored_state(run_dir), read_stored_state(two_epoch_run))
    assert read_summary(run_dir)["examples"] == 2 * EPOCH_SIZE


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.dim=8", "model.dim was 6 and is now 8"),
        ("seed=1", "seed was 0 and is now 1"),
        ("data.min_count=9", "data.min_count was 2"),
        ("train.optimizer=sgd", "train.optimizer was rowwise_adagrad"),
        ("train.epochs=1", "already past train.epochs=1"),
        ("train.lr=0.5", "it has finished"),
    ],
)
def test_incompatible_config_is_rejected_and_changes_no_file(
    train_clicks, two_epoch_run, override, message
):
    expected = read_run_files(two_epoch_run)
    with pytest.raises(UserError, match=message):
        train_clicks(two_epoch_run, "train.epochs=2", override)
    assert read_run_files(two_epoch_run) == expected


class TestTrainingDataAtAnotherPath:
    @pytest.fixture
    def stopped_run(self, train_clicks, tmp_path):
        return train_clicks(tmp_path / "run", "train.stop_at_step=3")

    def test_identical_data_is_accepted(self, train_clicks, stopped_run, click_log, tmp_path):
        path = shutil.copy(click_log, tmp_path / "copy.csv")
        train_clicks(stopped_run, f"data.train={path}")
        assert read_summary(stopped_run)["examples"] == EPOCH_SIZE

    def test_changed_data_is_rejected_until_it_is_restored(
        self, train_clicks, stopped_run, click_log, tmp_path
    ):
        path = tmp_path / "copy.csv"
        path.write_text(click_log.read_text().replace("\n1,", "\n0,", 1))  # flips one label
        with pytest.raises(UserError, match="training data differs"):
            train_clicks(stopped_run, f"data.train={path}")

        shutil.copy(click_log, path)
        train_clicks(stopped_run, f"data.train={path}")
        assert read_summary(stopped_run)["examples"] == EPOCH_SIZE


def test_corrupt_checkpoint_is_quarantined_and_its_steps_are_repeated(train_clicks, tmp_path):
    train_clicks(tmp_path, "train.stop_at_step=50")
    run = RunDirectory(train_clicks(tmp_path))
    expected_state = read_stored_state(tmp_path)
    expected_steps = [record["step"] for record in run.read_metrics()]

    latest_checkpoint = run.checkpoints.get_step_path(run.checkpoints.list_steps()[0])
    os.truncate(next(latest_checkpoint.glob("rank-*")), 100)
    with run.metrics.open("a") as file:
        file.write('{"step": 9')  # a record that a crash truncated
    train_clicks(tmp_path)

    assert_same_state(read_stored_state(tmp_path), expected_state)
    assert [record["step"] for record in run.read_metrics()] == expected_steps
    assert len(list(run.checkpoints.path.glob("*.damaged"))) == 1


def test_directory_with_user_files_is_not_overwritten(train_clicks, tmp_path):
    (tmp_path / "config.yaml").write_text("user content")
    with pytest.raises(UserError, match="would overwrite"):
        train_clicks(tmp_path)
    assert (tmp_path / "config.yaml").read_text() == "user content"
