"""Training of skip-gram, CBOW, fastText and GloVe on one rank.

tests/gpu/test_training.py checks that each of these models also learns on a GPU.
"""

import numpy as np
import pytest

from shardvec import Embeddings
from shardvec.sharding.errors import UserError
from tests.support import (
    WORD_MODELS,
    assert_same_state,
    compute_topic_purity,
    read_stored_state,
    read_summary,
    read_vectors_by_key,
)
from tests.word_support import write_corpus


@pytest.fixture(scope="module", params=WORD_MODELS, ids=" ".join)
def train_word_model(request, train_model, word_model_overrides):
    """A function like `train_model` for each of `WORD_MODELS`. It defaults to one thread."""
    kind, *model_overrides = request.param
    base_overrides = [*word_model_overrides, *model_overrides, "train.threads=1"]

    def train(run_dir, *overrides, **options):
        return train_model(kind, run_dir, *base_overrides, *overrides, **options)

    return train


@pytest.fixture(scope="module")
def uninterrupted_run(train_word_model, tmp_path_factory):
    return train_word_model(tmp_path_factory.mktemp("uninterrupted"))


def test_each_model_learns_the_topics(uninterrupted_run):
    assert compute_topic_purity(uninterrupted_run) > 0.97


def test_each_model_resumes_bit_identically(train_word_model, uninterrupted_run, tmp_path):
    train_word_model(tmp_path, "train.stop_at_step=7")
    train_word_model(tmp_path, "train.stop_at_step=null")

    assert_same_state(read_stored_state(tmp_path), read_stored_state(uninterrupted_run))


def test_each_model_learns_the_topics_through_the_row_exchange(train_word_model, tmp_path):
    train_word_model(tmp_path, "train.threads=3", exchanges=True)
    assert compute_topic_purity(tmp_path) > 0.97


def test_skipgram_separates_the_topics_of_a_noiseless_corpus(word_run):
    assert compute_topic_purity(word_run) == 1


def test_every_word_of_every_epoch_counts_as_an_example(word_run):
    assert read_summary(word_run)["examples"] == 2 * 12_000 * 8  # epochs * lines * words per line


def test_a_run_directory_has_the_config_the_metrics_and_the_logs(word_run):
    assert {path.name for path in word_run.iterdir()} >= {"config.yaml", "metrics.jsonl", "logs"}


def test_eight_threads_learn_as_well_as_one(train_model, sgns_overrides, word_run, tmp_path):
    train_model("sgns", tmp_path, *sgns_overrides, "train.threads=8", "train.batch_size=48000")

    assert compute_topic_purity(tmp_path) == 1
    single_thread_loss = read_summary(word_run)["metrics"]["loss"]
    assert read_summary(tmp_path)["metrics"]["loss"] < 1.2 * single_thread_loss


def test_skipgram_resumes_bit_identically_in_each_epoch(
    train_model, sgns_overrides, word_run, tmp_path
):
    for stop_step in (5, 20, "null"):
        train_model(
            "sgns", tmp_path, *sgns_overrides, "train.threads=1", f"train.stop_at_step={stop_step}"
        )

    assert_same_state(read_stored_state(tmp_path), read_stored_state(word_run))


@pytest.mark.parametrize(
    "overrides", [["model.dim=1"], ["model.negatives=13", "model.window=40"]], ids=" ".join
)
def test_a_corpus_of_four_words_trains(train_model, tmp_path, overrides):
    corpus = write_corpus(tmp_path / "corpus.txt", [["a", "b", "c"], ["b"]])

    run_dir = train_model(
        "sgns", tmp_path / "run", f"data.train={corpus}", "data.min_count=1", *overrides
    )

    assert list(read_vectors_by_key(run_dir)) == ["b", "a", "c"]


@pytest.mark.parametrize("thread_count", [1, 2])
def test_divergence_stops_the_run(train_model, sgns_overrides, tmp_path, thread_count):
    overrides = [*sgns_overrides, "train.lr=1000", f"train.threads={thread_count}"]
    with pytest.raises(UserError, match=r"diverged.*train\.lr"):
        train_model("sgns", tmp_path, *overrides)


@pytest.mark.any_device
def test_a_corpus_that_is_mostly_one_item_does_not_diverge(train_model, tmp_path):
    random = np.random.default_rng(0)
    items = random.integers(1, 200, (4000, 30))
    items[random.random(items.shape) >= 0.1] = 0
    corpus = write_corpus(tmp_path / "corpus.txt", items)

    run_dir = train_model("sgns", tmp_path / "run", f"data.train={corpus}", "data.sample=0")

    untrained_loss = 6 * np.log(2)  # one positive and five negatives, each with probability 1/2
    assert read_summary(run_dir)["metrics"]["loss"] < untrained_loss


@pytest.mark.any_device
def test_default_subsampling_retains_enough_of_the_walks_on_a_small_graph(train_model, tmp_path):
    # The graph has two communities of 17 nodes, and a walk rarely crosses from one to the other.
    random = np.random.default_rng(0)
    walks = []
    for _ in range(340):
        crossing_counts = (random.random(20) < 0.08).cumsum()
        communities = (crossing_counts + random.integers(2)) % 2
        walks.append([f"{community}-{random.integers(17)}" for community in communities])
    corpus = write_corpus(tmp_path / "walks.txt", walks)

    run_dir = train_model("sgns", tmp_path / "run", f"data.train={corpus}")

    with Embeddings(run_dir) as embeddings:
        is_same_community = [
            node[0] == neighbor[0]
            for node in embeddings.keys
            for neighbor, _ in embeddings.neighbors(node, 5)
        ]
    assert np.mean(is_same_community) > 0.97
