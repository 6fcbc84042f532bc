"""The training settings of click models, and the defaults that are derived from the data."""

import numpy as np
import pandas as pd
import pytest

from shardvec.launch.demo_data import write_synthetic_clicks
from shardvec.trainer.runs.run_directory import RunDirectory
from tests.integration.model_support import predict_scores, read_metric
from tests.integration.synthetic_logs import MULTI_LABEL_OVERRIDES, write_multi_label_train_log
from tests.support import (
    assert_same_state,
    evaluate_on_file,
    read_stored_state,
    read_summary,
    read_vectors_by_key,
)

PATIENCE = 3


@pytest.fixture(scope="module")
def early_stopped_run(train_model, click_overrides, click_log, tmp_path_factory):
    """A run that overfits the first 600 lines of `click_log`, and validates on all of it."""
    directory = tmp_path_factory.mktemp("early-stopping")
    lines = click_log.read_text().splitlines(keepends=True)
    (directory / "small.csv").write_text("".join(lines[:600]))
    return train_model(
        "dcnv2",
        directory / "run",
        *click_overrides,
        f"data.train={directory}/small.csv",
        f"data.valid={click_log}",
        "checkpoint.keep=1",
        "train.epochs=99",
        f"train.patience={PATIENCE}",
    )


def test_early_stopping_ends_patience_validations_after_the_best(early_stopped_run):
    records = RunDirectory(early_stopped_run).read_metrics()
    aucs = [record["auc"] for record in records if "auc" in record]

    assert read_metric(early_stopped_run, "auc") == max(aucs) == aucs[-1 - PATIENCE]


def test_early_stopping_retains_the_latest_and_the_best_checkpoint(early_stopped_run):
    summary = read_summary(early_stopped_run)
    steps = RunDirectory(early_stopped_run).checkpoints.list_steps()

    assert steps == [summary["step"], summary["best_step"]]


def test_evaluation_uses_the_best_checkpoint(early_stopped_run, world, click_log):
    validation_metrics = evaluate_on_file(world, early_stopped_run, None)

    assert evaluate_on_file(world, early_stopped_run, click_log) == validation_metrics


@pytest.mark.any_device
def test_scores_converge_to_the_weighted_label_means(train_model, world, tmp_path):
    log = tmp_path / "log.csv"
    log.write_text("y,item,w\n" + "1,a,3\n0,a,1\n1,b,1\n0,b,3\n" * 500)

    run_dir = train_model(
        "dcnv2",
        tmp_path / "run",
        f"data.train={log}",
        "data.label=y",
        "data.weight=w",
        "train.epochs=3",
        "train.schedule=cosine",
        "train.warmup_steps=5",
    )

    np.testing.assert_allclose(predict_scores(world, run_dir, log)[1:3], [0.75, 0.25], atol=0.03)


@pytest.mark.any_device
def test_l2_penalty_shrinks_the_tables(train_model, click_overrides, tmp_path):
    norms = {}
    for l2 in (0, 300):
        run_dir = train_model("dcnv2", tmp_path / str(l2), *click_overrides, f"train.l2={l2}")
        norms[l2] = np.linalg.norm(list(read_vectors_by_key(run_dir, "user").values()))

    assert norms[300] < norms[0] / 2


@pytest.mark.any_device
def test_bf16_is_close_to_fp32_and_stores_fp32_tables(train_model, click_overrides, tmp_path):
    fp32_run = train_model("dlrm", tmp_path / "fp32", *click_overrides, "train.precision=fp32")
    bf16_run = train_model("dlrm", tmp_path / "bf16", *click_overrides, "train.precision=bf16")

    assert 0 < abs(read_metric(fp32_run, "loss") - read_metric(bf16_run, "loss")) < 0.02
    assert read_stored_state(bf16_run)["user/weight"].dtype == np.float32


@pytest.fixture(scope="module")
def dense_data_overrides(tmp_path_factory):
    """Overrides for a log with hundreds of rows for each id."""
    log = tmp_path_factory.mktemp("dense-data") / "log.csv"
    write_synthetic_clicks(log, row_count=64_000)
    return [f"data.train={log}", "data.label=click", "data.split.valid=0.2", "model.hidden=[32]"]


@pytest.fixture(scope="module")
def dense_data_run(train_model, dense_data_overrides, tmp_path_factory):
    return train_model("dcnv2", tmp_path_factory.mktemp("dense-run"), *dense_data_overrides)


@pytest.mark.any_device
def test_dense_data_defaults_outperform_the_shipped_l2_penalty(
    train_model, dense_data_overrides, dense_data_run, tmp_path
):
    baseline_run = train_model("dcnv2", tmp_path, *dense_data_overrides, "train.l2=1")

    assert read_metric(dense_data_run, "auc") > read_metric(baseline_run, "auc") + 0.01


@pytest.mark.any_device
def test_warm_start_preserves_the_auc_of_a_dense_data_run(
    train_model, dense_data_overrides, dense_data_run, tmp_path
):
    warm_run = train_model(
        "dcnv2",
        tmp_path,
        *dense_data_overrides,
        f"warm_start.source={dense_data_run}",
        "train.lr=1e-12",
        "train.dense_lr=1e-12",
        "train.epochs=1",
    )

    expected = read_metric(dense_data_run, "auc")
    assert read_metric(warm_run, "auc") == pytest.approx(expected, abs=0.003)


@pytest.fixture(scope="module")
def multi_label_overrides(tmp_path_factory):
    log = write_multi_label_train_log(tmp_path_factory.mktemp("multi-label"))
    return [f"data.train={log}", *MULTI_LABEL_OVERRIDES]


@pytest.fixture(scope="module")
def restart_overrides(multi_label_overrides):
    """Overrides for three epochs of four steps, each of which reinitializes the tables."""
    settings = ["train.restart_tables=true", "train.epochs=3", "train.batch_size=2000"]
    return [*multi_label_overrides, *settings]


@pytest.fixture(scope="module")
def restart_states(train_model, restart_overrides, tmp_path_factory):
    """The states of one run, by `train.stop_at_step`. The key None has its final state."""
    run_dir = tmp_path_factory.mktemp("restarts")
    states = {}
    for step in (4, 5, None):
        train_model("dcnv2", run_dir, *restart_overrides, f"train.stop_at_step={step or 'null'}")
        states[step] = read_stored_state(run_dir)
    return states


def test_restart_tables_resets_the_optimizer_state_each_epoch(restart_states):
    assert restart_states[5]["user/state"].sum() < restart_states[4]["user/state"].sum() / 2


def test_restart_tables_resumes_exactly(train_model, restart_overrides, restart_states, tmp_path):
    uninterrupted_run = train_model("dcnv2", tmp_path, *restart_overrides)

    assert_same_state(restart_states[None], read_stored_state(uninterrupted_run))


def test_tables_start_from_parquet_and_npy_vectors(train_model, multi_label_overrides, tmp_path):
    item_ids = [7, 3, 900]
    item_vectors = np.random.default_rng(0).normal(size=(3, 24))
    items = pd.DataFrame({"item_id": item_ids, "embedding": list(item_vectors)})
    items.to_parquet(tmp_path / "items.parquet")
    shop_vectors = np.arange(20.0).reshape(5, 4)
    np.save(tmp_path / "shops.npy", shop_vectors)

    run_dir = train_model(
        "dcnv2",
        tmp_path / "run",
        *multi_label_overrides,
        "data.features.shop={mapping: identity, size: 5}",
        f"warm_start.vectors={{item: {tmp_path}/items.parquet, shop: {tmp_path}/shops.npy}}",
        "warm_start.freeze=[item,shop]",
    )

    stored_items = read_vectors_by_key(run_dir, "item")
    stored_shops = read_vectors_by_key(run_dir, "shop")
    np.testing.assert_allclose(
        [stored_items[str(key)] for key in item_ids], item_vectors, rtol=1e-6
    )
    np.testing.assert_array_equal(list(stored_shops.values()), shop_vectors)
