"""`shardvec plan`: the placement of tables, and the estimates behind it."""

import pytest

from shardvec.launch.planning import describe_plan
from shardvec.sharding.errors import UserError
from shardvec.trainer.models.registry import load_model
from shardvec.trainer.tasks.performance import estimate_step
from tests.support import read_summary

SMALL_MACHINE = {"gpu_gb": 4, "host_gb": 1}


def render_plan(overrides, gpu_count, gpu_gb=80, host_gb=128):
    model = load_model("dcnv2", overrides)
    return "\n".join(describe_plan(model, gpu_count, gpu_gb * 1e9, host_gb * 1e9))


@pytest.fixture(scope="module")
def large_table_overrides(click_overrides, tmp_path_factory):
    """A model whose user table takes 4.1 GB."""
    return [
        *click_overrides,
        f"run_dir={tmp_path_factory.mktemp('plan')}",
        "train.batch_size=4096",
        "model.dim=1024",
        "data.features.user={mapping: hash, size: 1000000}",
    ]


@pytest.fixture(scope="module")
def eight_gpu_plan(large_table_overrides):
    return render_plan(large_table_overrides, gpu_count=8)


@pytest.fixture(scope="module")
def adam_overrides(click_overrides):
    return [*click_overrides, "train.optimizer=adam", "model.dim=200"]


@pytest.fixture(scope="module")
def adam_run(train_model, adam_overrides, tmp_path_factory):
    return train_model("dcnv2", tmp_path_factory.mktemp("adam"), *adam_overrides, exchanges=True)


@pytest.fixture(scope="module")
def adam_workload(adam_overrides, adam_run):
    model = load_model("dcnv2", [*adam_overrides, f"run_dir={adam_run}"])
    return model.estimate_workload(model.load_or_prepare_data(), 1)


def test_large_table_is_sharded_and_small_table_is_replicated(eight_gpu_plan):
    assert "user: 1,000,002 x 1024, row-wise (GPU)" in eight_gpu_plan
    assert "item: 32 x 1024, replicated" in eight_gpu_plan


def test_plan_states_the_checkpoint_size(eight_gpu_plan):
    assert "checkpoint: 4.3 GB" in eight_gpu_plan


def test_plan_recommends_fewer_gpus_if_they_are_as_fast(eight_gpu_plan):
    assert "More ranks do not help: 1 GPU(s)" in eight_gpu_plan


def test_table_above_the_gpu_memory_limit_is_placed_on_the_host(large_table_overrides):
    plan = render_plan([*large_table_overrides, "train.gpu_memory_gb=1"], gpu_count=1)

    assert "host, 24." in plan


def test_oversized_job_gets_a_rank_count_and_a_dimension_that_fit(large_table_overrides):
    with pytest.raises(UserError, match=r"need 4\.1 GB.*would fit with 3 ranks.*model\.dim=396"):
        render_plan(large_table_overrides, gpu_count=1, **SMALL_MACHINE)


def test_suggested_rank_count_fits(large_table_overrides):
    assert "(GPU)" in render_plan(large_table_overrides, gpu_count=3, **SMALL_MACHINE)


def test_suggested_dimension_fits(large_table_overrides):
    overrides = [*large_table_overrides, "model.dim=396"]

    assert "(GPU)" in render_plan(overrides, gpu_count=1, **SMALL_MACHINE)


def test_estimated_rows_per_step_match_training(adam_run, adam_workload):
    summary = read_summary(adam_run)
    actual_row_count = summary["row_requests_by_rank"][0] / summary["step"]

    estimated_row_count = sum(adam_workload.distinct_row_counts.values())
    assert estimated_row_count == pytest.approx(actual_row_count, rel=0.05)


def test_estimated_checkpoint_size_matches_training(adam_run, adam_workload):
    actual_bytes = sum(path.stat().st_size for path in adam_run.glob("checkpoints/*/rank-*"))

    estimated_bytes = estimate_step(adam_workload, 1).plan.checkpoint_bytes
    assert estimated_bytes == pytest.approx(actual_bytes, rel=0.01)
