"""The GPU trainers, end to end on two ranks, with CPU tensors and Triton's interpreter."""

from dataclasses import replace

import numpy as np
import pytest

from shardvec.trainer.engine import training
from shardvec.trainer.models.registry import load_model
from shardvec.trainer.runs.run_directory import RunDirectory
from tests.gpu.ranks import read_log, train_on_gpu_ranks
from tests.support import assert_same_state, read_stored_state, read_summary, read_vectors_by_key

WINDOW_TRAINING = ["data.sample=0", "train.lr=0.2", "train.batch_size=96", "train.epochs=3"]
WORD_JOBS = {
    "sgns": ["sgns", *WINDOW_TRAINING],
    "cbow": ["cbow", *WINDOW_TRAINING, "model.loss=hs"],
    "fasttext": ["fasttext", *WINDOW_TRAINING, "model.subwords.buckets=50", "train.lr=0.4"],
    "glove": ["glove", "train.epochs=12"],
}
# Two ranks reach 0.98 to 1.22 times the loss of one rank.
MAX_LOSS_RATIO = 1.3


@pytest.fixture(scope="module")
def jobs(click_overrides, two_tower_overrides, tmp_path_factory):
    """Each job's kind and settings, by name."""
    text = tmp_path_factory.mktemp("text") / "text"
    text.write_text("a b c d\ne f g h\ni j k l\n" * 24)
    jobs = {name: [*job, f"data.train={text}", "model.dim=8"] for name, job in WORD_JOBS.items()}
    clicks = [*click_overrides, "data.split.valid=0.2"]
    fp32 = "train.precision=fp32"
    jobs["dcnv2"] = ["dcnv2", *clicks, fp32, "train.batch_size=1000", "train.epochs=2"]
    jobs["towers"] = ["two_tower", *two_tower_overrides, fp32, "train.epochs=1"]
    jobs["bf16"] = ["deepfm", *clicks, "train.epochs=3"]
    return jobs


@pytest.fixture(scope="module")
def two_rank_runs(jobs, tmp_path_factory):
    directory = tmp_path_factory.mktemp("two-ranks")
    train_on_gpu_ranks(2, directory, jobs.items())
    return {name: directory / name for name in jobs}


@pytest.mark.parametrize("name", WORD_JOBS)
def test_word_models_learn_nearly_as_much_as_on_one_rank(
    world, jobs, two_rank_runs, tmp_path, name
):
    kind, *settings = jobs[name]
    model = load_model(kind, [*settings, f"run_dir={tmp_path}"])
    training.train(model, replace(world, uses_gpu_code=True))
    expected = read_summary(tmp_path)
    actual = read_summary(two_rank_runs[name])
    first_loss = RunDirectory(two_rank_runs[name]).read_metrics()[0]["loss"]

    assert actual["examples"] == expected["examples"]
    assert actual["metrics"]["loss"] < 0.8 * first_loss
    assert actual["metrics"]["loss"] < MAX_LOSS_RATIO * expected["metrics"]["loss"]


@pytest.mark.parametrize("name", ["sgns", "cbow", "fasttext"])
def test_words_of_one_line_become_similar(two_rank_runs, name):
    vectors = read_vectors_by_key(two_rank_runs[name])
    units = {word: vector / np.linalg.norm(vector) for word, vector in vectors.items()}
    assert units["b"] @ units["c"] > max(units["b"] @ units[other] for other in "fgjk")


@pytest.mark.parametrize("name", ["dcnv2", "towers"])
def test_dense_models_train_as_on_cpus(train_model, jobs, two_rank_runs, tmp_path, name):
    kind, *settings = jobs[name]
    expected = read_stored_state(train_model(kind, tmp_path, *settings))
    assert_same_state(read_stored_state(two_rank_runs[name]), expected, tolerance=1e-3)


def test_bf16_rows_and_layers_learn(train_model, jobs, two_rank_runs, tmp_path):
    kind, *settings = jobs["bf16"]
    fp32_auc = read_summary(train_model(kind, tmp_path, *settings))["metrics"]["auc"]
    bf16_auc = read_summary(two_rank_runs["bf16"])["metrics"]["auc"]
    assert 0 < abs(fp32_auc - bf16_auc) < 0.015


def test_a_click_model_replays_its_steps_as_one_graph(two_rank_runs):
    assert "Steps replay as one CUDA graph" in read_log(two_rank_runs["dcnv2"])
