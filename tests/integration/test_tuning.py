"""`shardvec tune`."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from shardvec.trainer.config.trees import flatten_tree
from shardvec.trainer.runs.run_directory import RunDirectory
from tests.forked_commands import run_forked_shardvec
from tests.support import evaluate_on_file, read_summary

TRIAL_COUNT = 9
COMPLETED_TRIAL = re.compile(r"Trial (?P<number>\d+): (?P<score>\d\.\d+)")
LOGGED_SCORE_TOLERANCE = 1e-4  # the log rounds to four decimals
RETRAINING_TOLERANCE = 2e-3  # a trial may have run on another number of ranks


@dataclass(frozen=True)
class Search:
    """A search that was started on two ranks, and resumed on one."""

    directory: Path
    initial_log: str
    resumed_log: str
    result: dict[str, Any]

    @property
    def scores_by_trial(self):
        matches = COMPLETED_TRIAL.finditer(self.initial_log + self.resumed_log)
        return {int(match["number"]): float(match["score"]) for match in matches}


@pytest.fixture(scope="module")
def overrides(click_overrides):
    return [*click_overrides, "data.split.valid=0.2", "train.epochs=4", "train.batch_size=600"]


@pytest.fixture(scope="module")
def search(overrides, tmp_path_factory):
    directory = tmp_path_factory.mktemp("search")
    arguments = ["tune", "dcnv2", *overrides, f"run_dir={directory}"]
    initial = run_forked_shardvec(*arguments, "--trials=2", "--nproc=2")
    resumed = run_forked_shardvec(*arguments, f"--trials={TRIAL_COUNT}")
    return Search(directory, initial.stderr, resumed.stderr, json.loads(resumed.stdout))


@pytest.fixture(scope="module")
def default_auc(train_model, overrides, tmp_path_factory):
    run_dir = train_model("dcnv2", tmp_path_factory.mktemp("defaults"), *overrides)
    return read_summary(run_dir)["metrics"]["auc"]


def test_trials_share_the_prepared_data(search):
    assert (search.initial_log + search.resumed_log).count("Prepared in") == 1


def test_resumed_search_runs_only_the_remaining_trials(search):
    assert "Trial 1" in search.initial_log
    assert "Trial 1" not in search.resumed_log
    assert search.result["trials"] == TRIAL_COUNT


def test_unpromising_trials_are_pruned(search):
    assert "pruned" in search.resumed_log


def test_settings_that_the_user_set_are_not_searched(search):
    assert "train.lr" in search.result["settings"]
    assert "model.dim" not in search.result["settings"]


def test_first_trial_has_the_default_settings(search, default_auc):
    assert search.scores_by_trial[0] == pytest.approx(default_auc, abs=RETRAINING_TOLERANCE)


def test_search_improves_on_the_default_settings(search, default_auc):
    assert search.result["score"] > default_auc + LOGGED_SCORE_TOLERANCE
    assert search.result["score"] > search.scores_by_trial[0] + LOGGED_SCORE_TOLERANCE


def test_result_is_the_highest_score_of_all_trials(search):
    highest_score = max(search.scores_by_trial.values())

    assert search.result["score"] == pytest.approx(highest_score, abs=LOGGED_SCORE_TOLERANCE)


def test_best_run_has_the_reported_score(search, world):
    metrics = evaluate_on_file(world, search.directory / "best", None)

    assert metrics["auc"] == search.result["score"]


def test_best_run_has_the_reported_settings(search):
    config = flatten_tree(RunDirectory(search.directory / "best").read_state().config)

    expected = search.result["settings"]
    assert {key: config[key] for key in expected} == expected


def test_best_config_reproduces_the_score(search, train_model, tmp_path):
    run_dir = train_model(str(search.directory / "best.yaml"), tmp_path)

    auc = read_summary(run_dir)["metrics"]["auc"]
    assert auc == pytest.approx(search.result["score"], abs=RETRAINING_TOLERANCE)


def test_nonempty_run_dir_is_rejected(overrides, tmp_path):
    (tmp_path / "notes.txt").touch()

    result = run_forked_shardvec("tune", "dcnv2", *overrides, f"run_dir={tmp_path}", status=1)

    assert "is not empty" in result.stderr


def test_validation_data_is_required(click_overrides, tmp_path):
    result = run_forked_shardvec("tune", "dcnv2", *click_overrides, f"run_dir={tmp_path}", status=1)

    assert "needs validation data" in result.stderr
