"""Sequence models on a log of events, each of which has a user, an item and a time."""

import json

import pandas as pd
import pytest

from shardvec.trainer.data.readers import file_discovery
from tests.integration.model_support import create_scorer, read_metric
from tests.integration.synthetic_logs import (
    EVENT_ITEM_COUNT,
    EVENT_LOG_OVERRIDES,
    generate_event_log,
)
from tests.support import evaluate_on_file, predict_on_file, read_summary, run_shardvec


@pytest.fixture(scope="module")
def events():
    return generate_event_log()


@pytest.fixture(scope="module")
def event_run(train_model, events, tmp_path_factory):
    """A run on all events except each user's last."""
    directory = tmp_path_factory.mktemp("events")
    events[events["from_end"] > 1].to_csv(directory / "log.csv", date_format="%d.%m.%Y")
    return train_model(
        "sequence",
        directory / "run",
        f"data.train={directory}/log.csv",
        *EVENT_LOG_OVERRIDES,
        "data.split.by=last",
        "train.epochs=8",
    )


@pytest.fixture(scope="module")
def complete_log(events, tmp_path_factory):
    path = tmp_path_factory.mktemp("complete") / "log.parquet"
    events.to_parquet(path)
    return path


@pytest.fixture(scope="module")
def last_event_metrics(event_run, events, world, tmp_path_factory):
    """The metrics on a file that has only each user's last event."""
    path = tmp_path_factory.mktemp("last") / "log.parquet"
    events[events["from_end"] == 1].to_parquet(path)
    return evaluate_on_file(world, event_run, path)


@pytest.fixture(scope="module")
def scorer(event_run, tmp_path_factory):
    return create_scorer(event_run, tmp_path_factory.mktemp("export"))


@pytest.mark.any_device
def test_next_event_is_predicted_from_the_stored_history(event_run, last_event_metrics):
    assert read_metric(event_run, "ndcg@10") > 0.8
    assert last_event_metrics["ndcg@10"] > 0.8


@pytest.mark.any_device
def test_evaluation_skips_the_events_of_the_training_log(
    event_run, world, complete_log, last_event_metrics
):
    assert evaluate_on_file(world, event_run, complete_log) == pytest.approx(last_event_metrics)


def test_evaluate_on_two_ranks_matches_one_rank(event_run, complete_log, last_event_metrics):
    result = run_shardvec("evaluate", event_run, complete_log, "--nproc=2")

    assert json.loads(result.stdout) == pytest.approx(last_event_metrics)


@pytest.fixture(scope="module")
def unique_last_item_overrides(tmp_path_factory):
    """Overrides for a log in which each user's last item occurs nowhere else."""
    rows = []
    for user in range(200):
        rows += [(user, (user + day) % 9, day) for day in range(4)]
        rows.append((user, f"only-{user}", 4))

    path = tmp_path_factory.mktemp("unique-items") / "log.csv"
    pd.DataFrame(rows, columns=["user", "item", "at"]).to_csv(path)
    return [f"data.train={path}", *EVENT_LOG_OVERRIDES, "train.epochs=20"]


@pytest.mark.any_device
def test_events_held_out_as_last_are_not_trained_on(
    train_model, unique_last_item_overrides, tmp_path
):
    train_model("sequence", tmp_path, *unique_last_item_overrides, "data.split.by=last")

    assert read_metric(tmp_path, "recall@10") < 0.15


@pytest.mark.any_device
def test_events_held_out_by_time_are_not_trained_on(
    train_model, unique_last_item_overrides, tmp_path
):
    split = "data.split={by: time, valid: 0.2}"

    train_model("sequence", tmp_path, *unique_last_item_overrides, split)

    assert read_metric(tmp_path, "recall@10") == 0  # no held-out item is in the vocabulary


@pytest.fixture(scope="module")
def user_file(tmp_path_factory):
    """Users with 2, 10 and 0 events in the training log."""
    path = tmp_path_factory.mktemp("users") / "users.csv"
    pd.DataFrame({"user": ["u0", "u8", "new"]}).to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def user_results(event_run, world, user_file):
    return pd.DataFrame(predict_on_file(world, event_run, user_file, count=99))


@pytest.mark.any_device
def test_items_in_the_stored_history_are_excluded(user_results):
    expected = [EVENT_ITEM_COUNT - 2, EVENT_ITEM_COUNT - 10, EVENT_ITEM_COUNT]

    assert user_results.groupby("row").size().tolist() == expected


@pytest.mark.any_device
def test_exclude_seen_can_be_disabled_for_prediction(event_run, world, user_file):
    settings = ["model.exclude_seen=false"]

    results = predict_on_file(world, event_run, user_file, settings=settings, count=99)

    assert len(results["row"]) == 3 * EVENT_ITEM_COUNT


@pytest.mark.any_device
def test_stored_histories_are_served(scorer, user_file, user_results):
    rankings = scorer.top(pd.read_csv(user_file), 99)

    scores = [score for ranking in rankings for _, score in ranking]
    assert scores == pytest.approx(user_results["score"].tolist(), abs=1e-4)


@pytest.fixture(scope="module")
def new_event_results(event_run, world, tmp_path_factory):
    """The top item after new events: one of a known user, and two of a new user, out of order."""
    rows = [("new", 31, "2026-05-02"), ("u8", 0, "2026-05-01"), ("new", 30, "2026-05-01")]
    path = tmp_path_factory.mktemp("new-events") / "log.csv"
    pd.DataFrame(rows, columns=["user", "item", "at"]).to_csv(path)
    return predict_on_file(world, event_run, path, count=1)


@pytest.mark.any_device
def test_new_events_give_one_prediction_for_each_user(new_event_results):
    assert new_event_results["row"] == [1, 2]
    assert new_event_results["user"] == ["u8", None]
    assert new_event_results["item"][1] == "32"


@pytest.mark.any_device
def test_new_events_are_served(scorer, new_event_results):
    rankings = scorer.top([{"user": "u8", "item": [0]}, {"user": "new", "item": [30, 31]}], 1)

    scores = [score for ranking in rankings for _, score in ranking]
    assert scores == pytest.approx(new_event_results["score"], abs=1e-4)


@pytest.mark.any_device
def test_histories_accumulate_over_increments(train_model, events, tmp_path, monkeypatch):
    monkeypatch.setattr(file_discovery, "SETTLE_SECONDS", 0)
    log_directory = tmp_path / "log"
    log_directory.mkdir()
    events[events["from_end"] > 2].to_parquet(log_directory / "0.parquet")
    events[events["from_end"] == 2].to_parquet(log_directory / "1.parquet")
    events[events["from_end"] == 1].to_parquet(log_directory / "2.parquet")

    run_dir = train_model(
        "sequence",
        tmp_path / "run",
        f"data.train={log_directory}",
        *EVENT_LOG_OVERRIDES,
        "data.incremental=true",
        "train.epochs=8",
    )

    # The last file has one event for each user, so its inputs come from the previous files.
    assert read_summary(run_dir)["increments"][2]["metrics"]["ndcg@10"] > 0.8
