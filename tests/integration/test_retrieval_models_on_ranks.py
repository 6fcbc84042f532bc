"""The results of a retrieval model do not depend on the number of ranks.

Starting ranks is slow, so all runs on two ranks share one launch.
"""

import pytest

from shardvec.trainer.models.registry import load_model
from tests.integration.model_support import train_on_ranks
from tests.integration.synthetic_logs import EVENT_LOG_OVERRIDES, generate_event_log
from tests.integration.unsharded_training import train_unsharded_sequence_model
from tests.support import assert_same_state, read_stored_state, read_summary

# Settings that `train_unsharded_sequence_model` reproduces.
COMMON_OVERRIDES = [
    "train.epochs=1",
    "train.dense_optimizer=sgd",
    "train.schedule=constant",
    "model.dropout=0",
]
SEQUENCE_VARIANTS = {
    "tied": ["model.tied=true", "train.optimizer=sgd"],
    "untied": ["model.output_dim=8", "train.optimizer=adagrad"],
}
TWO_TOWER_VARIANTS = {
    "features": ["data.item_features=[genre]", "model.hidden=[8]", "model.prefixes=[4]"],
    "ids": ["model.negatives=7", "train.batch_size=301", "model.group=45"],
}


@pytest.fixture(scope="module")
def jobs(sequence_overrides, two_tower_overrides):
    """The model kind and the overrides of each variant."""
    jobs = {}
    for name, overrides in SEQUENCE_VARIANTS.items():
        jobs[name] = ["sequence", *sequence_overrides, *COMMON_OVERRIDES, *overrides]
    for name, overrides in TWO_TOWER_VARIANTS.items():
        jobs[name] = ["two_tower", *two_tower_overrides, *COMMON_OVERRIDES, *overrides]
    return jobs


@pytest.fixture(scope="module")
def event_log(tmp_path_factory):
    path = tmp_path_factory.mktemp("events") / "log.parquet"
    generate_event_log().to_parquet(path)
    return path


@pytest.fixture(scope="module")
def event_overrides(event_log):
    return [
        f"data.train={event_log}",
        *EVENT_LOG_OVERRIDES,
        "data.split.valid=0.5",
        "train.epochs=1",
        "train.batch_size=200",
        "train.dense_optimizer=sgd",
    ]


@pytest.fixture(scope="module")
def two_rank_runs(jobs, event_overrides, tmp_path_factory):
    """A directory with a finished run for each of `jobs`, and the unfinished run `events`."""
    directory = tmp_path_factory.mktemp("ranks")
    variant_jobs = [[*job, f"run_dir={directory / name}"] for name, job in jobs.items()]
    event_job = [
        "sequence",
        *event_overrides,
        f"run_dir={directory}/events",
        "train.stop_at_step=2",
    ]
    train_on_ranks(2, [*variant_jobs, event_job])
    return directory


@pytest.mark.parametrize("variant", SEQUENCE_VARIANTS)
def test_sequence_model_on_two_ranks_matches_unsharded_pytorch(
    world, jobs, two_rank_runs, tmp_path, variant
):
    kind, *overrides = jobs[variant]
    model = load_model(kind, [*overrides, f"run_dir={tmp_path}"])

    expected = train_unsharded_sequence_model(model, world)

    assert_same_state(read_stored_state(two_rank_runs / variant), expected, tolerance=1e-3)


@pytest.mark.parametrize("variant", [*SEQUENCE_VARIANTS, *TWO_TOWER_VARIANTS])
def test_run_on_two_ranks_matches_one_rank(train_model, jobs, two_rank_runs, tmp_path, variant):
    kind, *overrides = jobs[variant]
    two_rank_run = two_rank_runs / variant

    one_rank_run = train_model(kind, tmp_path, *overrides)

    assert_same_state(
        read_stored_state(two_rank_run), read_stored_state(one_rank_run), tolerance=1e-3
    )
    expected_metrics = read_summary(one_rank_run)["metrics"]
    assert read_summary(two_rank_run)["metrics"] == pytest.approx(expected_metrics, abs=0.01)


def test_event_log_run_from_two_ranks_resumes_on_one_rank(
    train_model, event_log, event_overrides, two_rank_runs, tmp_path
):
    event_log.touch()  # a new modification time must not prevent resuming

    resumed_run = train_model("sequence", two_rank_runs / "events", *event_overrides)

    uninterrupted_run = train_model("sequence", tmp_path, *event_overrides)
    assert_same_state(
        read_stored_state(resumed_run), read_stored_state(uninterrupted_run), tolerance=1e-3
    )
