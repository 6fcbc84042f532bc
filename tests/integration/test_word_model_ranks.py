"""Training of word models on several ranks, compared with one rank."""

import json

import numpy as np
import pytest

from tests.support import (
    ROOT,
    assert_same_state,
    compute_topic_purity,
    create_torchrun_command,
    read_stored_state,
    read_summary,
    read_vectors_by_key,
    run_command,
    run_shardvec,
)

SGNS_EPOCHS = "train.epochs=4"  # enough for the loss to converge
GLOVE_EPOCHS = "train.epochs=3"
NEGATIVE_COUNT = 5  # the default of `model.negatives`
STOPPED_EXIT_STATUS = 75


@pytest.fixture(scope="module")
def multi_rank_runs(sgns_overrides, word_model_overrides, tmp_path_factory):
    """Run directories by kind. Both finish on three ranks, and `sgns` starts on two."""
    run_dirs = {kind: tmp_path_factory.mktemp(kind) for kind in ("sgns", "glove")}
    sgns_job = ["sgns", *sgns_overrides, SGNS_EPOCHS, f"run_dir={run_dirs['sgns']}"]
    sgns_job.append("train.threads=2")
    glove_job = ["glove", *word_model_overrides, GLOVE_EPOCHS, f"run_dir={run_dirs['glove']}"]

    run_shardvec(
        "train", *sgns_job, "train.stop_at_step=9", "--nproc=2", status=STOPPED_EXIT_STATUS
    )
    jobs = json.dumps([sgns_job, glove_job])
    run_command(create_torchrun_command(3, "-m", "tests.train_jobs", jobs), cwd=ROOT)
    return run_dirs


def compute_exact_loss(run_dir):
    """Return the SGNS loss over all pairs of words. The loss in the summary is a noisy sample."""
    words = read_vectors_by_key(run_dir, "words")
    contexts = read_vectors_by_key(run_dir, "contexts")
    scores = np.array(list(words.values())) @ np.array(list(contexts.values())).T

    topics = np.array([key.partition("_")[0] for key in words])
    is_same_topic = topics == topics[:, None]
    positive_loss = np.logaddexp(0, -scores)[is_same_topic].mean()
    negative_loss = np.logaddexp(0, scores).mean()
    return positive_loss + NEGATIVE_COUNT * negative_loss


def test_skipgram_resumed_on_more_ranks_learns_as_well_as_on_one(
    multi_rank_runs, train_model, sgns_overrides, tmp_path
):
    multi_rank_run = multi_rank_runs["sgns"]
    single_rank_run = train_model("sgns", tmp_path, *sgns_overrides, SGNS_EPOCHS, "train.threads=1")

    assert compute_topic_purity(multi_rank_run) == 1
    assert read_summary(multi_rank_run)["examples"] == read_summary(single_rank_run)["examples"]
    assert compute_exact_loss(multi_rank_run) < 1.1 * compute_exact_loss(single_rank_run)


def test_row_requests_are_balanced_across_ranks(multi_rank_runs):
    request_counts = read_summary(multi_rank_runs["sgns"])["row_requests_by_rank"]
    assert max(request_counts) < 1.3 * np.mean(request_counts)


def test_glove_has_the_same_result_on_three_ranks_as_on_one(
    multi_rank_runs, train_model, word_model_overrides, tmp_path
):
    single_rank_run = train_model("glove", tmp_path, *word_model_overrides, GLOVE_EPOCHS)

    actual = read_stored_state(multi_rank_runs["glove"])
    assert_same_state(actual, read_stored_state(single_rank_run), tolerance=1e-4)
