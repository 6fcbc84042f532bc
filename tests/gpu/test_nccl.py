"""Several NCCL ranks, each on its own GPU if the host has enough, and otherwise on one."""

import os
import signal
import time
from pathlib import Path

import pytest

from tests.daily_logs import CLICKS, write_days
from tests.gpu.ranks import assert_same_training, create_rank_command, read_log, train_on_gpu_ranks
from tests.processes import get_rank_pids, start_process, wait_for_new_checkpoint
from tests.support import (
    ROOT,
    WORD_MODELS,
    compute_topic_purity,
    read_summary,
    run_command,
    wait_until,
)

pytestmark = pytest.mark.gpu
FP32_TRAINING = ["train.precision=fp32", "data.split.valid=0.2", "train.epochs=2"]
TIMEOUT_SECONDS = 20
with_rank_counts = pytest.mark.parametrize("rank_count", [2, 4])


@pytest.fixture
def compare_with_one_rank(train_model, tmp_path, rank_count):
    """Train named jobs on `rank_count` ranks and on one. A repeated name resumes its run."""

    def compare(jobs, tolerance):
        train_on_gpu_ranks(rank_count, tmp_path, jobs)
        for name, (kind, *settings) in dict(jobs).items():
            single_rank_run = train_model(kind, tmp_path / f"{name}-single", *settings)
            assert_same_training(tmp_path / name, single_rank_run, tolerance)

    return compare


@with_rank_counts
@pytest.mark.parametrize("program", ["table_program", "bag_program"])
def test_tables_equal_plain_pytorch(rank_count, program):
    command = create_rank_command(rank_count, f"tests.sharding.{program}", "cuda")
    assert float(run_command(command, cwd=ROOT).stdout)


def test_sharded_embedding_equals_pytorch_and_resumes_on_other_rank_counts(tmp_path):
    for rank_count in (4, 2):
        arguments = "tests.sharding.embedding_program", "gpu-module", tmp_path
        run_command(create_rank_command(rank_count, *arguments), cwd=ROOT)
    assert len(list(tmp_path.glob("*/step-*"))) == 3


@with_rank_counts
def test_click_models_replay_resume_and_train_as_on_one_rank(
    compare_with_one_rank, click_overrides, tmp_path
):
    settings = [*click_overrides, *FP32_TRAINING, "train.batch_size=800"]
    custom_settings = [setting for setting in settings if "hidden" not in setting]
    custom_settings.append(f"model.module={ROOT}/tests/custom_model.py:Linear")
    jobs = [(kind, [kind, *settings]) for kind in ["dlrm", "deepfm", "finalmlp", "mmoe", "ple"]]
    jobs += [
        ("resumed", ["dcnv2", *settings, "train.stop_at_step=9"]),
        ("resumed", ["dcnv2", *settings]),
        ("widths", ["dcnv2", *settings, "data.features.user.dim=12"]),
        ("layers", ["dcnv2", *settings, "train.cuda_graph=layers"]),
        ("batch_norm", ["dcnv2", *settings, "model.batch_norm=true"]),
        ("custom", ["custom", *custom_settings]),
    ]
    compare_with_one_rank(jobs, tolerance=2e-3)

    eager_runs = [name for name, _ in jobs if "Steps replay" not in read_log(tmp_path / name)]
    assert eager_runs == ["layers", "batch_norm", "custom"]


@with_rank_counts
def test_retrieval_models_train_as_on_one_rank(
    compare_with_one_rank, two_tower_overrides, sequence_overrides
):
    sequence_settings = [*sequence_overrides, "model.dropout=0", "train.batch_size=128"]
    jobs = [
        ("towers", ["two_tower", *two_tower_overrides, *FP32_TRAINING]),
        ("sequence", ["sequence", *sequence_settings, *FP32_TRAINING]),
    ]
    compare_with_one_rank(jobs, tolerance=2e-2)


@with_rank_counts
def test_dense_models_train_with_fewer_examples_than_ranks(compare_with_one_rank, tmp_path):
    log = tmp_path / "log.csv"
    rows = (f"{n % 2},i{n % 5},i{n % 3} i{n % 7},w{n % 2} w{n % 4} x\n" for n in range(13))
    log.write_text("y,item,seen,text\n" + "".join(rows))
    settings = [f"data.train={log}", "data.label=y", "data.min_count=1", "train.precision=fp32"]
    settings += ["train.epochs=1", "train.batch_size=3"]
    history = ["data.categorical=[item,seen]", "data.features.seen={table: item, separator: ' '}"]
    history += ["model.history=seen", "model.candidate=item"]
    jobs = [
        ("classifier", ["classifier", *settings, "data.text=text"]),
        ("din", ["din", *settings, *history]),
        ("dcnv2", ["dcnv2", *settings, "data.categorical=[item]", "train.batch_size=1"]),
    ]
    compare_with_one_rank(jobs, tolerance=2e-2)


@with_rank_counts
def test_increments_train_as_on_one_rank(compare_with_one_rank, tmp_path):
    write_days(tmp_path / "log", range(3))
    an_hour_ago = time.time() - 3600  # a file that has just changed counts as unfinished
    for file in (tmp_path / "log").iterdir():
        os.utime(file, (an_hour_ago, an_hour_ago))
    settings = [f"data.train={tmp_path}/log", "data.incremental=true", "train.precision=fp32"]
    compare_with_one_rank([("daily", ["dcnv2", *CLICKS, *settings])], tolerance=2e-2)


@with_rank_counts
@pytest.mark.parametrize("half", [0, 1])
def test_word_models_learn_and_resume(word_model_overrides, tmp_path, rank_count, half):
    models = [["sgns", "data.sample=0"], *WORD_MODELS][half::2]
    jobs = [(str(index), [*model, *word_model_overrides]) for index, model in enumerate(models)]
    first_name, first_job = jobs[0]
    interrupted_job = (first_name, [*first_job, "train.stop_at_step=9"])
    train_on_gpu_ranks(rank_count, tmp_path, [interrupted_job, *jobs])
    assert min(compute_topic_purity(tmp_path / name) for name, _ in jobs) > 0.97


def test_word_models_train_with_fewer_words_than_ranks(tmp_path):
    (tmp_path / "text").write_text("a b c d\n" * 5)
    job = ["sgns", f"data.train={tmp_path}/text", "train.batch_size=3", "train.epochs=1"]
    train_on_gpu_ranks(4, tmp_path, [("run", job)])
    assert read_summary(tmp_path / "run")["examples"] == 20


def test_a_click_model_learns_in_bf16(click_overrides, tmp_path):
    job = ["deepfm", *click_overrides, "data.split.valid=0.2", "train.epochs=2"]
    train_on_gpu_ranks(4, tmp_path, [("run", job)])
    assert read_summary(tmp_path / "run")["metrics"]["auc"] > 0.72


@pytest.mark.parametrize(("rank_count", "kind"), [(2, "sgns"), (4, "dcnv2")])
def test_a_stuck_rank_is_named(
    sgns_overrides, click_overrides, tmp_path, monkeypatch, rank_count, kind
):
    monkeypatch.chdir(ROOT)
    settings = [
        *(sgns_overrides if kind == "sgns" else click_overrides),
        f"run_dir={tmp_path}",
        "train.threads=2",
        "train.epochs=9999",
        "checkpoint.every_seconds=0",
        f"train.timeout_seconds={TIMEOUT_SECONDS}",
    ]
    with start_process(
        create_rank_command(rank_count, "shardvec", "train", kind, *settings)
    ) as job:
        for _ in range(2):
            wait_for_new_checkpoint(tmp_path)
        pids = get_rank_pids(job)
        os.kill(pids[1], signal.SIGSTOP)
        try:
            wait_until(lambda: not Path(f"/proc/{pids[0]}").exists(), seconds=TIMEOUT_SECONDS + 20)
        finally:
            os.kill(pids[1], signal.SIGKILL)
        _, errors = job.communicate(timeout=60)
    assert "error: Rank 1 died or stopped responding" in errors
