"""Each click model learns, and its serving export gives the scores of `predict`."""

import sys

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from tests.integration.model_support import create_scorer, predict_scores, read_metric
from tests.support import export_for_serving, run_command

pytestmark = pytest.mark.any_device

# Each job is a model kind followed by overrides.
SHIPPED_JOBS = {
    "dlrm": ["dlrm"],
    "deepfm": ["deepfm"],
    "dcnv2": ["dcnv2"],
    "dcnv2-without-mlp": ["dcnv2", "model.hidden=[]"],
    "finalmlp": ["finalmlp"],
}
NON_DEFAULT_JOBS = {
    "dcnv2-stacked-low-rank": [
        "dcnv2",
        "model.cross_rank=4",
        "model.bottom=[4]",
        "data.transform=log",
        "model.stacked=true",
        "train.dense_weight_decay=0.1",
    ],
    "finalmlp-gates": [
        "finalmlp",
        "model.gate=user",
        "model.second_gate=[item,price]",
        "model.dropout=0.1",
    ],
    "deepfm-batch-norm": [
        "deepfm",
        "model.batch_norm=true",
        "train.dense_optimizer=sgd",
        "train.dense_lr=0.1",
    ],
    "deepfm-fp16-adam": [
        "deepfm",
        "train.table_precision=fp16",
        "train.optimizer=adam",
        "train.lr=0.02",
    ],
    "dlrm-weighted-ids": ["dlrm", "data.transform=buckets", "data.features.user.weights=price"],
}


@pytest.fixture(scope="module", params=SHIPPED_JOBS)
def shipped_config_run(request, train_model, click_log, tmp_path_factory):
    kind, *overrides = SHIPPED_JOBS[request.param]
    return train_model(
        kind,
        tmp_path_factory.mktemp("shipped"),
        f"data.train={click_log}",
        "data.label=click",
        "data.split.valid=0.2",
        "train.epochs=12",
        "train.lr=0.2",
        *overrides,
    )


def test_shipped_config_learns_user_item_interactions(shipped_config_run):
    # Items and prices alone give an AUC of at most 0.75.
    assert read_metric(shipped_config_run, "auc") > 0.775


def test_shipped_config_serves_predicted_scores(shipped_config_run, world, click_log, tmp_path):
    rows = pa.csv.read_csv(click_log)[:50].drop_columns("click").to_pylist()
    rows.append({"user": "unknown", "item": 10**6, "price": 1e6})
    rows.append({"user": None, "item": 1, "price": None})
    table = pa.Table.from_pylist(rows)
    pq.write_table(table, tmp_path / "rows.parquet")
    expected = predict_scores(world, shipped_config_run, tmp_path / "rows.parquet")

    scorer = create_scorer(shipped_config_run, tmp_path)

    np.testing.assert_allclose(scorer.score(rows), expected, atol=1e-5)
    np.testing.assert_allclose(scorer.score(rows[-1:]), expected[-1:], atol=1e-5)
    np.testing.assert_allclose(scorer.score(table), expected, atol=1e-5)


@pytest.fixture(scope="module", params=NON_DEFAULT_JOBS)
def non_default_run(request, train_model, click_overrides, tmp_path_factory):
    kind, *overrides = NON_DEFAULT_JOBS[request.param]
    run_dir = tmp_path_factory.mktemp("non-default")
    return train_model(kind, run_dir, *click_overrides, "data.split.valid=0.2", *overrides)


def test_non_default_settings_learn(non_default_run):
    assert read_metric(non_default_run, "auc") > 0.72


def test_non_default_settings_serve_predicted_scores(non_default_run, world, click_log, tmp_path):
    served = create_scorer(non_default_run, tmp_path).score(pa.csv.read_csv(click_log))

    np.testing.assert_allclose(served, predict_scores(world, non_default_run, click_log), atol=1e-5)


@pytest.fixture(scope="module")
def history_log(tmp_path_factory):
    """A log in which an item is clicked exactly if it is in the row's history."""
    row_count = 10_000
    item_count = 40
    rng = np.random.default_rng(0)
    histories = [rng.integers(item_count, size=rng.integers(12)).tolist() for _ in range(row_count)]

    items = []
    clicks = []
    for history in histories:
        is_from_history = history and rng.random() < 0.4
        item = rng.choice(history) if is_from_history else rng.integers(item_count)
        items.append(item)
        clicks.append(int(item in history))

    sites = rng.integers(9, size=row_count)
    path = tmp_path_factory.mktemp("histories") / "log.parquet"
    pq.write_table(
        pa.table({"click": clicks, "item": items, "past": histories, "site": sites}), path
    )
    return path


@pytest.fixture(scope="module")
def din_run(train_model, history_log, tmp_path_factory):
    return train_model(
        "din",
        tmp_path_factory.mktemp("din"),
        f"data.train={history_log}",
        "data.label=click",
        "data.split.valid=0.2",
        "data.features.past.table=item",
        "data.features.site={mapping: hash, size: 5}",
        "model.history=past",
        "model.candidate=item",
        "model.history_length=10",
    )


def test_din_finds_the_candidate_in_the_history(din_run):
    assert read_metric(din_run, "auc") > 0.97


def test_din_is_served_without_torch(din_run, world, history_log, tmp_path):
    export_directory = export_for_serving(din_run, tmp_path / "serving")
    rows = pq.read_table(history_log)[:200].to_pylist()
    program = f"""
import sys
sys.modules["torch"] = None
sys.modules["torchrec"] = None
import shardvec
print(*shardvec.Scorer({str(export_directory)!r}).score({rows}))
"""

    served = np.array(run_command([sys.executable, "-c", program]).stdout.split(), float)

    expected = predict_scores(world, din_run, history_log)[: len(rows)]
    np.testing.assert_allclose(served, expected, atol=1e-5)
