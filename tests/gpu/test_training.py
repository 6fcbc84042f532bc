"""Training on one GPU, compared with training on CPUs and with other settings."""

from dataclasses import replace
from itertools import islice

import pytest
import torch

from shardvec.sharding.errors import UserError
from shardvec.trainer.engine.loop import schedule_steps
from shardvec.trainer.models.registry import load_model
from shardvec.trainer.runs.state import TrainingProgress
from shardvec.trainer.tasks.words import gpu_text
from tests.sharding import table_program
from tests.support import (
    WORD_MODELS,
    assert_same_state,
    compute_topic_purity,
    read_stored_state,
    read_summary,
    run_shardvec,
)

pytestmark = pytest.mark.gpu
FP32_TRAINING = ["train.precision=fp32", "train.batch_size=1000"]
STOPPED_STATUS = 75
with_and_without_exchange = pytest.mark.parametrize("uses_exchange", [False, True])


def train_on_two_cpu_ranks(kind, run_directory, settings, stop_step):
    run_shardvec(
        "train",
        kind,
        *settings,
        f"run_dir={run_directory}",
        f"train.stop_at_step={stop_step}",
        "train.device=cpu",
        "train.threads=1",
        "--nproc=2",
        status=STOPPED_STATUS,
    )


@with_and_without_exchange
@pytest.mark.parametrize("storage", [{}, {"gpu_bytes": 1}], ids=["resident", "cached"])
def test_fused_updates_equal_plain_pytorch(world, uses_exchange, storage):
    assert table_program.check(replace(world, uses_exchange=uses_exchange), **storage)


@pytest.mark.parametrize(
    "options",
    [
        ["dlrm"],
        ["dcnv2", "model.batch_norm=true", "model.dropout=0.1"],
        ["dcnv2", "train.compile=true"],
        ["deepfm", "train.table_precision=fp16"],
        ["finalmlp", "model.gate=[user]", "train.optimizer=adam", "train.lr=0.02"],
    ],
    ids=" ".join,
)
def test_bf16_learns_as_well_as_fp32(train_model, click_overrides, tmp_path, options):
    kind, *settings = [*options, *click_overrides, "data.split.valid=0.3", "train.epochs=3"]
    fp32 = ["train.precision=fp32", "train.table_precision=fp32", "train.compile=false"]
    fp32_run = train_model(kind, tmp_path / "fp32", *settings, *fp32)
    expected_auc = read_summary(fp32_run)["metrics"]["auc"]
    assert expected_auc > 0.65

    for uses_exchange in (False, True):
        run = train_model(kind, tmp_path / str(uses_exchange), *settings, exchanges=uses_exchange)
        assert read_summary(run)["metrics"]["auc"] == pytest.approx(expected_auc, abs=0.015)


@pytest.mark.parametrize("kind", ["sgns", "dlrm", "dcnv2"])
def test_steps_never_wait_for_the_gpu(world, sgns_overrides, click_overrides, tmp_path, kind):
    overrides = sgns_overrides if kind == "sgns" else click_overrides
    model = load_model(kind, [*overrides, f"run_dir={tmp_path}"])
    data = model.load_or_prepare_data()
    task = model.create_task(world, data)
    steps = task.train(schedule_steps(task, data.summary.examples["train"], 2, TrainingProgress()))
    next(steps)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert len(list(islice(steps, 10))) == 10
    finally:
        torch.cuda.set_sync_debug_mode("default")
        steps.close()


def test_tables_four_times_the_budget_train_to_the_same_result(
    train_model, click_overrides, tmp_path, caplog
):
    caplog.set_level("INFO")
    large_tables = ["model.dim=64", "data.features.user={mapping: hash, size: 4000}"]
    settings = [*click_overrides, *FP32_TRAINING, *large_tables]
    expected = read_stored_state(train_model("dcnv2", tmp_path / "resident", *settings))
    table_bytes = sum(
        tensor.nbytes for name, tensor in expected.items() if name.startswith(("user", "item"))
    )
    budget = f"train.gpu_memory_gb={table_bytes / 4e9}"

    train_model("dcnv2", tmp_path / "cached", *settings, budget, "train.stop_at_step=5")
    train_model("dcnv2", tmp_path / "cached", *settings, budget)
    assert "each GPU caches" in caplog.text
    assert_same_state(read_stored_state(tmp_path / "cached"), expected, tolerance=1e-4)


def test_a_job_that_cannot_fit_is_refused(train_model, click_overrides, tmp_path):
    huge_table = ["model.dim=1024", "data.features.user={mapping: hash, size: 300000000}"]
    with pytest.raises(UserError, match=r"on its GPU.*would fit with \d+ ranks"):
        train_model("dcnv2", tmp_path, *click_overrides, *huge_table)


@pytest.mark.parametrize("optimizer", ["rowwise_adagrad", "adam"])
def test_a_click_run_moves_between_a_gpu_and_two_cpu_ranks(
    train_model, click_overrides, tmp_path, optimizer
):
    settings = [*click_overrides, *FP32_TRAINING, f"train.optimizer={optimizer}"]
    expected = read_stored_state(train_model("dcnv2", tmp_path / "uninterrupted", *settings))

    run = train_model("dcnv2", tmp_path / "moved", *settings, "train.stop_at_step=4")
    train_on_two_cpu_ranks("dcnv2", run, settings, stop_step=8)
    train_model("dcnv2", run, *settings)
    assert_same_state(read_stored_state(run), expected, tolerance=1e-3)


def test_a_word_run_moves_between_a_gpu_and_two_cpu_ranks(train_model, sgns_overrides, tmp_path):
    settings = [*sgns_overrides, "train.epochs=4"]
    train_model("sgns", tmp_path, *settings, "train.stop_at_step=20")
    train_on_two_cpu_ranks("sgns", tmp_path, settings, stop_step=40)
    assert compute_topic_purity(train_model("sgns", tmp_path, *settings)) == 1


@pytest.mark.parametrize("dim", [1, 20, 300, 1024])
def test_sgns_learns_at_any_width(train_model, sgns_overrides, tmp_path, dim):
    train_model("sgns", tmp_path, *sgns_overrides, f"model.dim={dim}", "train.epochs=4")
    assert read_summary(tmp_path)["metrics"]["loss"] < 2.75
    assert dim == 1 or compute_topic_purity(tmp_path) == 1


def test_sgns_learns_from_streamed_text(train_model, sgns_overrides, tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_text, "MAX_RESIDENT_BYTES", 0)
    train_model("sgns", tmp_path, *sgns_overrides, "train.epochs=4")
    assert compute_topic_purity(tmp_path) == 1


def test_sgns_learns_through_the_exchange(train_model, sgns_overrides, tmp_path):
    train_model("sgns", tmp_path, *sgns_overrides, "train.epochs=4", exchanges=True)
    assert compute_topic_purity(tmp_path) == 1


def test_sgns_learns_with_tables_in_host_memory(train_model, sgns_overrides, tmp_path):
    train_model("sgns", tmp_path, *sgns_overrides, "train.epochs=4", "train.gpu_memory_gb=2e-5")
    assert compute_topic_purity(tmp_path) == 1


@with_and_without_exchange
@pytest.mark.parametrize("options", WORD_MODELS, ids=" ".join)
def test_the_other_word_models_learn(
    train_model, word_model_overrides, tmp_path, options, uses_exchange
):
    kind, *settings = options
    train_model(kind, tmp_path, *word_model_overrides, *settings, exchanges=uses_exchange)
    assert compute_topic_purity(tmp_path) > 0.97


def test_divergence_stops_a_word_run(train_model, sgns_overrides, tmp_path):
    with pytest.raises(UserError, match=r"diverged.*train\.lr"):
        train_model("sgns", tmp_path, *sgns_overrides, "train.lr=1000")
