"""The mode in which a job starts, and the input files that a run records."""

import os

import pytest

from shardvec.trainer.data.prepared import StartMode
from shardvec.trainer.data.readers import file_discovery
from shardvec.trainer.engine.preparing import prepare_next_job
from shardvec.trainer.models.registry import load_model
from shardvec.trainer.runs.run_directory import RunDirectory
from tests.daily_logs import CLICKS, write_days
from tests.support import read_summary


@pytest.fixture
def overrides(tmp_path, monkeypatch):
    """Overrides for a click model on the directory `log`, which has the file of one day."""
    monkeypatch.setattr(file_discovery, "SETTLE_SECONDS", 0)
    write_days(tmp_path / "log", [1])
    return [*CLICKS, f"data.train={tmp_path}/log"]


def plan_job(run_dir, *overrides):
    return prepare_next_job(load_model("dcnv2", [f"run_dir={run_dir}", *overrides]))


def test_empty_directory_starts_a_new_run(overrides, tmp_path):
    plan = plan_job(tmp_path / "run", *overrides)
    assert plan.mode is StartMode.NEW_RUN
    assert plan.source is None


def test_warm_start_is_resumed_once_it_has_a_checkpoint(train_model, overrides, tmp_path):
    source = train_model("dcnv2", tmp_path / "source", *overrides)
    overrides.append(f"warm_start.source={source}")
    assert plan_job(tmp_path / "run", *overrides).mode is StartMode.WARM_START

    train_model("dcnv2", tmp_path / "run", *overrides, "train.stop_at_step=1")
    assert plan_job(tmp_path / "run", *overrides).mode is StartMode.RESUME


def test_new_file_starts_an_increment(train_model, overrides, tmp_path):
    run_dir = train_model("dcnv2", tmp_path / "run", *overrides, "data.incremental=true")
    new_files = write_days(tmp_path / "log", [2])

    plan = plan_job(run_dir, *overrides, "data.incremental=true")
    assert plan.mode is StartMode.INCREMENT
    assert [fingerprint.resolved_path for fingerprint in plan.input_files["train"]] == new_files


def test_run_records_the_files_of_each_split(train_model, overrides, tmp_path):
    (valid_file,) = write_days(tmp_path / "valid", [2])
    run_dir = train_model(
        "dcnv2", tmp_path / "run", *overrides, f"data.valid={valid_file}", "train.epochs=1"
    )

    recorded = RunDirectory(run_dir).read_state().input_files
    train_paths = [fingerprint.resolved_path for fingerprint in recorded["train"]]
    assert train_paths == [tmp_path / "log/day-1.csv"]
    assert [fingerprint.bytes for fingerprint in recorded["valid"]] == [valid_file.stat().st_size]


def test_recorded_files_become_the_first_increment(train_model, overrides, tmp_path):
    """The late file sorts first and predates the run, so only `input_files` shows it is new."""
    run_dir = train_model("dcnv2", tmp_path / "run", *overrides)
    (late_file,) = write_days(tmp_path / "log", [0])
    os.utime(late_file, (1, 1))

    train_model("dcnv2", run_dir, *overrides, "data.incremental=true")
    actual = [increment["files"] for increment in read_summary(run_dir)["increments"]]
    assert actual == [[f"{tmp_path}/log/day-1.csv"], [str(late_file)]]
