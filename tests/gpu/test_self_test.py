"""A fault on one of two GPU ranks stops the job, or makes both ranks train without a graph."""

import json

import pytest

from tests.gpu.ranks import create_rank_command, read_log
from tests.support import ROOT, assert_same_state, read_stored_state, run_command

pytestmark = pytest.mark.any_device
SETTINGS = ["train.precision=fp32", "train.batch_size=1000", "train.epochs=1"]


@pytest.fixture
def train_with_fault(world, click_overrides, tmp_path):
    """Train `dcnv2` in `tmp_path` on two ranks, and return what they wrote to stderr."""

    def train(fault, status):
        jobs = json.dumps([["dcnv2", *click_overrides, *SETTINGS, f"run_dir={tmp_path}"]])
        device = "cuda" if world.has_gpu else "gpu-path"
        command = create_rank_command(2, "tests.gpu.faulty_rank", fault, jobs, device)
        return run_command(command, status, cwd=ROOT).stderr

    return train


@pytest.fixture(scope="module")
def single_rank_state(train_model, click_overrides, tmp_path_factory):
    return read_stored_state(
        train_model("dcnv2", tmp_path_factory.mktemp("single"), *click_overrides, *SETTINGS)
    )


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("rows", "rank 1 received wrong rows"), ("gradients", "rank 1 applied wrong updates")],
)
def test_a_corrupted_exchange_stops_the_job(train_with_fault, tmp_path, fault, cause):
    errors = train_with_fault(fault, status=1)
    assert f"The self-test of the exchange between ranks failed: {cause}" in errors
    assert not list(tmp_path.glob("checkpoints/step-*"))


@pytest.mark.parametrize("fault", ["graph-replay", "self-test-capture", "step-capture"])
def test_all_ranks_train_eagerly_if_the_graph_fails_on_one(
    train_with_fault, single_rank_state, tmp_path, fault
):
    train_with_fault(fault, status=0)
    for rank in range(2):
        log = read_log(tmp_path, rank)
        assert "Steps run eagerly" in log
        assert "Steps replay" not in log
    assert_same_state(read_stored_state(tmp_path), single_rank_state, tolerance=2e-3)
