"""The results of a click model do not depend on the number of ranks.

Starting ranks is slow, so all runs on three ranks share one launch, as do those on two.
"""

import json

import numpy as np
import pytest

from shardvec.launch.worker import STOPPED
from shardvec.trainer.models.registry import load_model
from shardvec.trainer.runs.run_directory import RunDirectory
from tests.integration.model_support import train_on_ranks
from tests.integration.synthetic_logs import (
    MULTI_LABEL_OVERRIDES,
    TABLE_WIDTHS,
    write_multi_label_train_log,
)
from tests.integration.unsharded_training import (
    train_unsharded_click_model,
    train_unsharded_multi_label_model,
)
from tests.support import (
    assert_same_state,
    evaluate_on_file,
    read_stored_state,
    read_summary,
    run_shardvec,
)

LIKE_WEIGHT = 3


@pytest.fixture(scope="module")
def dlrm_overrides(click_overrides):
    return [*click_overrides, "train.batch_size=1000", "model.bottom=[8]"]


@pytest.fixture(scope="module")
def multi_label_overrides(tmp_path_factory):
    log = write_multi_label_train_log(tmp_path_factory.mktemp("logs"))
    widths = [f"data.features.{name}.dim={width}" for name, width in TABLE_WIDTHS.items()]
    return [
        f"data.train={log}",
        *MULTI_LABEL_OVERRIDES,
        *widths,
        f"data.heads.like.weight={LIKE_WEIGHT}",
        "train.batch_size=1000",
        "train.l2=0",
        "model.hidden=[8]",
    ]


@pytest.fixture(scope="module")
def batch_norm_overrides(click_overrides):
    """Two epochs with batch normalization, and a batch size that the ranks do not divide."""
    return [
        *click_overrides,
        "train.epochs=2",
        "train.batch_size=1001",
        "train.schedule=linear",
        "model.batch_norm=true",
        "data.split.valid=0.2",
        "data.user=user",
    ]


@pytest.fixture(scope="module")
def multi_rank_runs(dlrm_overrides, multi_label_overrides, batch_norm_overrides, tmp_path_factory):
    """A directory with the runs of this module that train on several ranks.

    `dlrm-N` and `multi-label-N` are trained on N ranks. `uninterrupted` and `resumed` are trained
    with dropout on three ranks; the latter is stopped once, and continued by new processes.
    `resharded` is trained on three ranks and then on two, and is left unfinished.
    """
    directory = tmp_path_factory.mktemp("ranks")
    dropout_job = ["dcnv2", *batch_norm_overrides, "model.dropout=0.2"]
    resumed_job = [*dropout_job, f"run_dir={directory}/resumed"]
    uninterrupted_job = [*dropout_job, f"run_dir={directory}/uninterrupted"]
    resharded_job = ["dcnv2", *batch_norm_overrides, f"run_dir={directory}/resharded"]

    def create_jobs(rank_count, stop_step):
        return [
            ["dlrm", *dlrm_overrides, f"run_dir={directory}/dlrm-{rank_count}"],
            ["dcnv2", *multi_label_overrides, f"run_dir={directory}/multi-label-{rank_count}"],
            [*resharded_job, f"train.stop_at_step={stop_step}"],
        ]

    run_shardvec("train", *resumed_job, "train.stop_at_step=7", "--nproc=3", status=STOPPED)
    train_on_ranks(3, [resumed_job, uninterrupted_job, *create_jobs(3, stop_step=7)])
    assert RunDirectory(directory / "resharded").checkpoints.list_steps()[0] == 7
    train_on_ranks(2, create_jobs(2, stop_step=13))
    assert RunDirectory(directory / "resharded").checkpoints.list_steps()[0] == 13
    return directory


@pytest.fixture(scope="module")
def single_rank_run(train_model, batch_norm_overrides, tmp_path_factory):
    return train_model("dcnv2", tmp_path_factory.mktemp("single-rank"), *batch_norm_overrides)


@pytest.fixture(scope="module")
def single_rank_metrics(single_rank_run, world, click_log):
    return evaluate_on_file(world, single_rank_run, click_log)


@pytest.fixture(scope="module")
def unsharded_multi_label_state(world, multi_label_overrides, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("unsharded")
    model = load_model("dcnv2", [*multi_label_overrides, f"run_dir={run_dir}"])
    return train_unsharded_multi_label_model(model, world, label_weights=[1, LIKE_WEIGHT, 1])


@pytest.mark.any_device
@pytest.mark.parametrize("exchanges", [False, True])
def test_dlrm_on_one_rank_matches_unsharded_pytorch(
    world, train_model, dlrm_overrides, tmp_path, exchanges
):
    overrides = [*dlrm_overrides, "train.precision=fp32"]

    train_model("dlrm", tmp_path, *overrides, exchanges=exchanges)

    model = load_model("dlrm", [*overrides, f"run_dir={tmp_path}"])
    expected = train_unsharded_click_model(model, world)
    assert_same_state(read_stored_state(tmp_path), expected, tolerance=1e-4)


@pytest.mark.parametrize("rank_count", [2, 3])
def test_dlrm_on_several_ranks_matches_unsharded_pytorch(
    world, dlrm_overrides, multi_rank_runs, rank_count
):
    run_dir = multi_rank_runs / f"dlrm-{rank_count}"
    model = load_model("dlrm", [*dlrm_overrides, f"run_dir={run_dir}"])

    expected = train_unsharded_click_model(model, world)

    assert_same_state(read_stored_state(run_dir), expected, tolerance=1e-4)


def test_mixed_widths_and_labels_on_one_rank_match_unsharded_pytorch(
    train_model, multi_label_overrides, unsharded_multi_label_state, tmp_path
):
    train_model("dcnv2", tmp_path, *multi_label_overrides)

    assert_same_state(read_stored_state(tmp_path), unsharded_multi_label_state, tolerance=1e-3)


@pytest.mark.parametrize("rank_count", [2, 3])
def test_mixed_widths_and_labels_on_several_ranks_match_unsharded_pytorch(
    multi_rank_runs, unsharded_multi_label_state, rank_count
):
    state = read_stored_state(multi_rank_runs / f"multi-label-{rank_count}")

    assert_same_state(state, unsharded_multi_label_state, tolerance=1e-3)


def test_run_resumed_on_fewer_ranks_matches_an_uninterrupted_run(
    train_model, batch_norm_overrides, multi_rank_runs, single_rank_run
):
    run_dir = train_model("dcnv2", multi_rank_runs / "resharded", *batch_norm_overrides)

    assert_same_state(
        read_stored_state(run_dir), read_stored_state(single_rank_run), tolerance=1e-3
    )
    summary = read_summary(run_dir)
    expected = read_summary(single_rank_run)
    assert summary["examples"] == expected["examples"]
    assert summary["metrics"] == pytest.approx(expected["metrics"], abs=1e-4)


def test_run_resumed_on_as_many_ranks_is_bit_identical(multi_rank_runs):
    expected = read_stored_state(multi_rank_runs / "uninterrupted")

    assert_same_state(read_stored_state(multi_rank_runs / "resumed"), expected)


def test_evaluate_on_two_ranks_matches_one_rank(single_rank_run, single_rank_metrics, click_log):
    result = run_shardvec("evaluate", single_rank_run, click_log, "--nproc=2")

    assert json.loads(result.stdout) == pytest.approx(single_rank_metrics)


def test_predict_on_three_ranks_reproduces_the_logloss_of_one_rank(
    single_rank_run, single_rank_metrics, click_log, tmp_path
):
    run_shardvec("predict", single_rank_run, click_log, tmp_path / "scores.csv", "--nproc=3")

    scores = np.loadtxt(tmp_path / "scores.csv", skiprows=1)
    labels = np.loadtxt(click_log, usecols=0, skiprows=1, delimiter=",")
    logloss = -np.log(np.where(labels, scores, 1 - scores)).mean()
    assert logloss == pytest.approx(single_rank_metrics["logloss"])
