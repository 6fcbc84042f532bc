"""The labels of click models: binary, soft and regression heads, and calibration."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import r2_score, roc_auc_score

from shardvec import UserError
from tests.integration.model_support import create_scorer, read_metric
from tests.integration.synthetic_logs import (
    LABELS,
    MULTI_LABEL_OVERRIDES,
    generate_multi_label_log,
    write_multi_label_test_log,
    write_multi_label_train_log,
)
from tests.support import evaluate_on_file, predict_on_file

pytestmark = pytest.mark.any_device

KINDS = ["dcnv2", "dlrm", "deepfm", "finalmlp", "mmoe", "ple"]
SERVED_KINDS = ["finalmlp", "ple"]


class ScoredRun(NamedTuple):
    """A run, with the results of `evaluate` and `predict` on the held-out log."""

    run_dir: Path
    metrics: dict[str, float]
    scores: pd.DataFrame


@pytest.fixture(scope="module")
def train_log(tmp_path_factory):
    return write_multi_label_train_log(tmp_path_factory.mktemp("logs"))


@pytest.fixture(scope="module")
def held_out_log(tmp_path_factory):
    return write_multi_label_test_log(tmp_path_factory.mktemp("logs"))


@pytest.fixture(scope="module")
def get_scored_run(train_model, world, train_log, held_out_log, tmp_path_factory):
    """A function from a model kind to its `ScoredRun`, which trains each kind once."""
    runs = {}

    def get_or_train(kind):
        if kind not in runs:
            run_dir = train_model(
                kind,
                tmp_path_factory.mktemp(kind),
                f"data.train={train_log}",
                *MULTI_LABEL_OVERRIDES,
                # DLRM uses a field only in dot products, so it needs the constant fields.
                "data.categorical=[user,item,shop,a,b]",
                "train.epochs=3",
                "model.hidden=[32]",
            )
            metrics = evaluate_on_file(world, run_dir, held_out_log)
            scores = pd.DataFrame(predict_on_file(world, run_dir, held_out_log))
            runs[kind] = ScoredRun(run_dir, metrics, scores)
        return runs[kind]

    return get_or_train


@pytest.mark.parametrize("kind", KINDS)
def test_model_learns_binary_soft_and_regression_labels(get_scored_run, held_out_log, kind):
    _, metrics, scores = get_scored_run(kind)
    rows = pd.read_csv(held_out_log)

    assert list(scores) == [f"score_{label}" for label in LABELS]
    assert metrics["auc_click"] > 0.8
    assert metrics["auc_like"] > 0.8
    assert metrics["r2_seconds"] > 0.8
    assert (scores["score_share"] - rows["share"]).abs().mean() < 0.06


@pytest.mark.parametrize("kind", KINDS)
def test_missing_labels_are_not_trained_as_negatives(get_scored_run, kind):
    like_rate = 0.02 + 0.5 / 4

    assert get_scored_run(kind).scores["score_like"].mean() == pytest.approx(like_rate, rel=0.25)


@pytest.mark.parametrize("kind", KINDS)
def test_label_metrics_match_scikit_learn(get_scored_run, held_out_log, kind):
    _, metrics, scores = get_scored_run(kind)
    rows = pd.read_csv(held_out_log)
    has_like = rows["like"].notna()

    expected_auc = roc_auc_score(rows["like"][has_like], scores["score_like"][has_like])
    expected_r2 = r2_score(rows["seconds"], scores["score_seconds"])

    assert metrics["auc_like"] == pytest.approx(expected_auc, abs=1e-4)
    assert metrics["r2_seconds"] == pytest.approx(expected_r2, abs=1e-5)


@pytest.mark.parametrize("kind", SERVED_KINDS)
def test_every_label_is_served(get_scored_run, held_out_log, tmp_path, kind):
    run = get_scored_run(kind)

    scorer = create_scorer(run.run_dir, tmp_path)

    assert scorer.labels == LABELS
    served = scorer.score(pd.read_csv(held_out_log))
    np.testing.assert_allclose(served, run.scores, rtol=1e-5, atol=1e-5)


@pytest.fixture(scope="module")
def validation_overrides(train_log):
    settings = ["data.split.valid=0.1", "train.epochs=1"]
    return [f"data.train={train_log}", *MULTI_LABEL_OVERRIDES, *settings]


@pytest.fixture(scope="module")
def validated_run(train_model, validation_overrides, tmp_path_factory):
    return train_model("dcnv2", tmp_path_factory.mktemp("validated"), *validation_overrides)


def test_mean_score_averages_one_metric_of_each_label(validated_run):
    names = ["auc_click", "auc_like", "auc_share", "r2_seconds"]
    expected = np.mean([read_metric(validated_run, name) for name in names])

    assert read_metric(validated_run, "mean_score") == pytest.approx(expected)


def test_file_is_evaluated_on_the_labels_that_it_has(validated_run, world, tmp_path):
    rows = generate_multi_label_log(seed=2, row_count=99).drop(columns=["click", "like", "share"])
    rows.to_csv(tmp_path / "seconds.csv")

    metrics = evaluate_on_file(world, validated_run, tmp_path / "seconds.csv")

    assert set(metrics) == {"mean_score", "rmse_seconds", "mae_seconds", "r2_seconds"}


def test_soft_label_must_be_a_probability(train_model, validation_overrides, tmp_path):
    with pytest.raises(UserError, match=r"line 2, column 'seconds'.* is not from 0 to 1"):
        train_model("dcnv2", tmp_path, *validation_overrides, "data.heads.seconds.loss=soft")


def test_negative_rate_calibrates_a_downsampled_log(train_model, world, held_out_log, tmp_path):
    rows = generate_multi_label_log(seed=0, row_count=30_000)
    is_retained = (rows["click"] == 1) | (rows.index % 10 == 0)
    rows[is_retained].to_csv(tmp_path / "downsampled.csv")

    run_dir = train_model(
        "dcnv2",
        tmp_path / "run",
        f"data.train={tmp_path}/downsampled.csv",
        "data.label=click",
        "data.categorical=item",
        "data.split.valid=0.2",
        "data.negative_rate=0.1",
        "train.epochs=2",
        "train.schedule=linear",
    )

    held_out_metrics = evaluate_on_file(world, run_dir, held_out_log)
    assert held_out_metrics["calibration"] == pytest.approx(1, abs=0.05)
    assert read_metric(run_dir, "calibration") == pytest.approx(1, abs=0.05)
