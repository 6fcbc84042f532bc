"""Training and its outputs neither destroy the user's files and results nor leave stale files."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from shardvec.sharding.errors import UserError
from shardvec.sharding.io.files import write_text_atomically
from shardvec.trainer.models.registry import load_model
from shardvec.trainer.runs.run_directory import RunDirectory
from tests.support import evaluate_on_file, predict_on_file, read_summary, run_shardvec

TRAINING_ROW_COUNT = 1500
ID_BYTES = 4
# With these, the model overfits early, so its best checkpoint is not its latest.
OVERFITTING_OVERRIDES = ["train.l2=0", "train.lr=0.3", "checkpoint.keep=1"]

# The buffers have dtypes and values that a checkpoint must store without conversion.
CUSTOM_MODULE = """
import torch

class Net(torch.nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.out = torch.nn.Linear(shape.flat, 1)
        self.register_buffer("steps", torch.zeros(1, dtype=torch.int32))
        self.register_buffer("gain", torch.ones(1, dtype=torch.bfloat16))
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))

    def forward(self, inputs):
        return self.out(inputs.flat()) * self.gain * 1
"""

# Prints a line when its temporary path exists, and then blocks on stdin.
BLOCKED_WRITER_PROGRAM = """
import sys
from pathlib import Path

from shardvec.sharding.io.files import replace_file_atomically

with replace_file_atomically(Path(sys.argv[1])):
    print(flush=True)
    input()
"""


@dataclass(frozen=True)
class RevalidatedRun:
    """A run that stopped early on a.csv, and was then resumed with b.csv as its validation data.

    Attributes:
        overrides: The run's overrides, without `data.valid`.
        original_summary: The run's summary before it was resumed.
        original_predictions: Its predictions for b.csv before it was resumed.
    """

    run_dir: Path
    overrides: list[str]
    validation_path: Path
    original_summary: dict
    original_predictions: dict


def write_logs(click_log, directory):
    """Write train.csv, a.csv and b.csv, and return the overrides that train on the first."""
    header, *rows = click_log.read_text().splitlines(keepends=True)
    rows_by_name = {"train": rows[:TRAINING_ROW_COUNT], "a": rows[8000:10_000], "b": rows[10_000:]}
    for name, file_rows in rows_by_name.items():
        (directory / f"{name}.csv").write_text(header + "".join(file_rows))
    return [f"data.train={directory}/train.csv", "data.label=click", "model.dim=4"]


def find_prepared_id_files(run_dir):
    return list(run_dir.glob("prepared/*/train/id0.uint32"))


@pytest.fixture
def overrides(click_log, tmp_path):
    return write_logs(click_log, tmp_path)


@pytest.fixture(scope="module")
def revalidated_run(train_model, world, click_log, tmp_path_factory):
    directory = tmp_path_factory.mktemp("revalidated")
    overrides = [*write_logs(click_log, directory), *OVERFITTING_OVERRIDES]
    run_dir = train_model("dcnv2", directory / "run", *overrides, f"data.valid={directory}/a.csv")

    summary = read_summary(run_dir)
    assert summary["best_step"] < summary["step"]
    assert summary["examples"] < 10 * TRAINING_ROW_COUNT
    validation_path = directory / "b.csv"
    predictions = predict_on_file(world, run_dir, validation_path)

    train_model("dcnv2", run_dir, *overrides, f"data.valid={validation_path}")
    return RevalidatedRun(run_dir, overrides, validation_path, summary, predictions)


@pytest.fixture(scope="module")
def project_directory(train_model, click_log, tmp_path_factory):
    """A directory with the logs, a symlink to train.csv, and a run that validates on a.csv."""
    directory = tmp_path_factory.mktemp("project")
    overrides = [*write_logs(click_log, directory), f"data.valid={directory}/a.*", "train.epochs=1"]
    train_model("dcnv2", directory / "run", *overrides)
    (directory / "link.csv").symlink_to("train.csv")
    return directory


def test_new_validation_data_does_not_change_the_best_model(world, revalidated_run):
    predictions = predict_on_file(world, revalidated_run.run_dir, revalidated_run.validation_path)
    assert predictions == revalidated_run.original_predictions


def test_new_validation_data_replaces_the_reported_metrics(world, revalidated_run):
    run_dir = revalidated_run.run_dir
    expected_auc = evaluate_on_file(world, run_dir, revalidated_run.validation_path)["auc"]

    assert read_summary(run_dir)["metrics"]["auc"] == expected_auc
    assert evaluate_on_file(world, run_dir, None)["auc"] == expected_auc


def test_training_on_without_validation_retains_the_best_checkpoint(
    train_model, revalidated_run, tmp_path
):
    run_dir = shutil.copytree(revalidated_run.run_dir, tmp_path / "run")

    train_model("dcnv2", run_dir, *revalidated_run.overrides, "train.epochs=11")

    best_step = revalidated_run.original_summary["best_step"]
    assert best_step in RunDirectory(run_dir).checkpoints.list_steps()


@pytest.mark.parametrize("name", ["train.csv", "link.csv", "a.csv", "b.csv", "run/metrics.jsonl"])
def test_prediction_does_not_overwrite_its_input_or_the_runs_files(world, project_directory, name):
    output_path = project_directory / name
    contents = output_path.read_bytes()

    with pytest.raises(UserError, match="Name another file"):
        predict_on_file(world, project_directory / "run", project_directory / "b.csv", output_path)

    assert output_path.read_bytes() == contents


@pytest.mark.parametrize(
    "command", [["report"], ["export", "--table=user", "--format=glove"]], ids=["report", "export"]
)
def test_command_does_not_overwrite_the_training_data(project_directory, command):
    training_path = project_directory / "train.csv"
    contents = training_path.read_bytes()

    result = run_shardvec(*command, project_directory / "run", training_path, status=1)

    assert "the run's data" in result.stderr
    assert training_path.read_bytes() == contents


def test_run_preserves_the_users_files_in_its_directory(train_model, overrides, tmp_path):
    user_directory = tmp_path / "prepared/mine"
    user_directory.mkdir(parents=True)
    user_events = tmp_path / "logs/tensorboard/events.out.tfevents.1.host"
    user_events.parent.mkdir(parents=True)
    user_events.touch()
    train_model("dcnv2", tmp_path, *overrides)

    user_config = "model: {kind: dcnv2}  # mine\n"
    (tmp_path / "config.yaml").write_text(user_config)
    train_model("dcnv2", tmp_path, *overrides, "train.epochs=2")

    assert (tmp_path / "config.yaml").read_text() == user_config
    assert user_directory.exists()
    assert user_events.exists()
    assert len(list(user_events.parent.iterdir())) == 2


class TestCustomRunStoresItsModule:
    @pytest.fixture
    def module_path(self, tmp_path):
        path = tmp_path / "net.py"
        path.write_text(CUSTOM_MODULE)
        return path

    @pytest.fixture
    def custom_overrides(self, overrides, module_path):
        return [*overrides, f"model.module={module_path}:Net"]

    @pytest.fixture
    def run_dir(self, train_model, custom_overrides, tmp_path):
        return train_model("custom", tmp_path / "run", *custom_overrides)

    def test_editing_the_module_does_not_change_predictions(
        self, world, run_dir, module_path, tmp_path
    ):
        expected = predict_on_file(world, run_dir, tmp_path / "a.csv")

        module_path.write_text(CUSTOM_MODULE.replace("* 1", "* 2"))

        assert predict_on_file(world, run_dir, tmp_path / "a.csv") == expected

    def test_moved_run_predicts_and_resumes_without_the_module(
        self, train_model, world, run_dir, custom_overrides, module_path, tmp_path
    ):
        expected = predict_on_file(world, run_dir, tmp_path / "a.csv")

        module_path.unlink()
        moved_run_dir = run_dir.rename(tmp_path / "moved")

        assert predict_on_file(world, moved_run_dir, tmp_path / "a.csv") == expected
        train_model("custom", moved_run_dir, *custom_overrides, "train.epochs=2")
        assert read_summary(moved_run_dir)["examples"] == 2 * TRAINING_ROW_COUNT


@pytest.mark.parametrize("change", ["truncated array", "touched input"])
def test_invalid_prepared_data_is_replaced(train_model, overrides, tmp_path, change):
    run_dir = train_model("dcnv2", tmp_path / "run", *overrides)
    if change == "truncated array":
        (id_file,) = find_prepared_id_files(run_dir)
        os.truncate(id_file, 100)
    else:
        (tmp_path / "train.csv").touch()

    train_model("dcnv2", run_dir, *overrides, "train.epochs=2")

    assert read_summary(run_dir)["examples"] == 2 * TRAINING_ROW_COUNT
    (id_file,) = find_prepared_id_files(run_dir)
    assert id_file.stat().st_size == ID_BYTES * TRAINING_ROW_COUNT


def test_temporary_directory_is_removed_only_after_its_writer_dies(tmp_path):
    command = [sys.executable, "-c", BLOCKED_WRITER_PROGRAM, tmp_path / "a"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        write_text_atomically(tmp_path / "b", "")
        assert len(list(tmp_path.iterdir())) == 2
        writer.kill()

    write_text_atomically(tmp_path / "b", "")
    assert [path.name for path in tmp_path.iterdir()] == ["b"]


def test_url_is_rejected_as_a_run_directory(overrides):
    with pytest.raises(UserError, match="must be on a file system"):
        load_model("dcnv2", [*overrides, "run_dir=s3://bucket/run"])


def test_oversized_table_is_rejected_before_preparation(train_model, overrides, tmp_path):
    table_overrides = ["data.features.user={mapping: hash, size: 2000000000}", "model.dim=1024"]

    with pytest.raises(UserError, match="The tables need"):
        train_model("dcnv2", tmp_path / "run", *overrides, *table_overrides)

    assert not (tmp_path / "run/prepared").exists()
