"""Incremental training: each file is trained on once, keys keep their ids, and ids expire."""

import gzip
import json
import logging
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

from shardvec import Embeddings, UserError
from shardvec.sharding.checkpoint.tensor_file import map_tensors
from shardvec.trainer.data.readers import file_discovery
from shardvec.trainer.data.vocabulary import hash_files
from shardvec.trainer.engine.preparing import prepare_next_job
from shardvec.trainer.features.key_files import get_pending_counts_path
from shardvec.trainer.models.registry import load_model, open_vectors
from shardvec.trainer.monitoring.report import write_report
from shardvec.trainer.runs.rollback import roll_back
from shardvec.trainer.runs.run_directory import RunDirectory
from tests.daily_logs import CLICKS, create_day, write_days
from tests.processes import start_process
from tests.support import (
    FIXTURES,
    SHARDVEC,
    assert_same_state,
    evaluate_on_file,
    export_to_path,
    predict_on_file,
    read_stored_state,
    read_summary,
    read_vectors_by_key,
    wait_until,
    write_topics,
)

NO_LEARNING = ["train.lr=1e-12", "train.dense_lr=1e-12"]
TWO_TOWER = ["data.user=user", "data.item=item", "model.dim=8"]
ROWS_PER_DAY = len(create_day(0))


class DailyJob:
    """An incremental training job on the files in `log_directory`, which starts empty."""

    def __init__(self, train_model, directory, kind="dcnv2", overrides=CLICKS):
        self.directory = directory
        self.log_directory = directory / "log"
        self.log_directory.mkdir()
        self.overrides = [f"data.train={self.log_directory}", "data.incremental=true", *overrides]
        self._train_model = train_model
        self._kind = kind

    def train(self, *overrides, run_name="run"):
        """Train on the files that are new to the run, and return the run directory."""
        run_dir = self.directory / run_name
        return self._train_model(self._kind, run_dir, *self.overrides, *overrides)

    def copy_run(self, name):
        """Return a snapshot of the run, which later increments do not change."""
        return shutil.copytree(self.directory / "run", self.directory / name)


@pytest.fixture(scope="module", autouse=True)
def disable_settle_delay():
    """Treat a file as complete as soon as it is closed."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(file_discovery, "SETTLE_SECONDS", 0)
        yield


@pytest.fixture
def job(train_model, tmp_path):
    return DailyJob(train_model, tmp_path)


def list_increment_files(run_dir):
    """Return the file names of each increment."""
    increments = read_summary(run_dir)["increments"]
    return [[Path(path).name for path in increment["files"]] for increment in increments]


def read_last_increment(run_dir):
    return read_summary(run_dir)["increments"][-1]


def read_keys(path, table="user"):
    """Return the keys in id order, with None for a free id."""
    with Embeddings(path, table) as embeddings:
        return embeddings.keys


def assert_same_model(actual_run, expected_run, tolerance=0.0):
    assert read_keys(actual_run) == read_keys(expected_run)
    assert_same_state(read_stored_state(actual_run), read_stored_state(expected_run), tolerance)


class TestDailySchedule:
    """A job that runs after each of three days, and once more without a new file."""

    DAYS = (1, 2, 10)

    @pytest.fixture(scope="class")
    def job(self, train_model, tmp_path_factory):
        return DailyJob(train_model, tmp_path_factory.mktemp("schedule"))

    @pytest.fixture(scope="class")
    def daily_run(self, job):
        for day in self.DAYS:
            write_days(job.log_directory, [day])
            job.train()
        return job.train()

    def test_each_file_is_trained_on_once(self, daily_run):
        assert list_increment_files(daily_run) == [["day-1.csv"], ["day-2.csv"], ["day-10.csv"]]
        assert read_summary(daily_run)["examples"] == 3 * ROWS_PER_DAY

    def test_one_job_on_all_files_gives_the_same_model(self, job, daily_run):
        assert_same_model(job.train(run_name="single-job"), daily_run)

    def test_chained_warm_starts_give_the_same_model(self, train_model, job, daily_run, tmp_path):
        source_overrides = []
        for day in self.DAYS:
            overrides = [*CLICKS, f"data.train={job.log_directory}/day-{day}.csv"]
            run_dir = train_model("dcnv2", tmp_path / f"day-{day}", *overrides, *source_overrides)
            source_overrides = [f"warm_start.source={run_dir}"]
        assert_same_model(run_dir, daily_run)


class EvaluatedIncrement(NamedTuple):
    """A run, and what its model gave on the last increment's file before training on it."""

    run_dir: Path
    expected_metrics: dict[str, float]
    expected_unknown_fraction: float


class TestProgressiveValidation:
    @pytest.fixture(scope="class")
    def increment(self, train_model, world, tmp_path_factory):
        job = DailyJob(train_model, tmp_path_factory.mktemp("validation"))
        write_days(job.log_directory, range(3), rows=3000)
        run_dir = job.train()

        (path,) = write_days(job.log_directory, [3], rows=3000)
        metrics = evaluate_on_file(world, run_dir, path)
        is_known = pd.read_csv(path)["user"].isin(read_keys(run_dir))
        return EvaluatedIncrement(job.train(), metrics, 1 - is_known.mean())

    @pytest.mark.any_device
    def test_increment_is_evaluated_before_it_is_trained_on(self, increment):
        actual = read_last_increment(increment.run_dir)["metrics"]
        assert actual == pytest.approx(increment.expected_metrics)
        assert increment.expected_metrics["auc"] > 0.7

    def test_increment_records_its_fraction_of_unknown_keys(self, increment):
        actual = read_last_increment(increment.run_dir)["changes"]["user"]["unknown"]
        assert actual == pytest.approx(increment.expected_unknown_fraction)

    def test_report_lists_the_metrics_of_the_increment(self, increment, tmp_path):
        write_report(increment.run_dir, tmp_path / "report.html")
        expected_cells = f"day-3.csv<td>3,000<td>{increment.expected_metrics['auc']:.4f}"
        assert expected_cells in (tmp_path / "report.html").read_text()


class TestExpiry:
    """User `a` occurs only on day 1 and expires on day 3. User `c` first occurs on day 4."""

    USERS_BY_DAY = (["a", "b"], ["b"], ["b"], ["b", "c"])

    @pytest.fixture(
        scope="class",
        params=[
            pytest.param(["data.expire_after=2d", "data.time=time"], id="time-column"),
            pytest.param(["data.expire_after=48h"], id="partition-date"),
            pytest.param(["data.expire_after_increments=2"], id="increment-count"),
        ],
    )
    def runs_by_day(self, request, train_model, tmp_path_factory):
        """A snapshot of the run after each day. Training on day 4 changes no weights."""
        overrides = [*CLICKS, *request.param, "data.min_count=1", "train.optimizer=adam"]
        job = DailyJob(train_model, tmp_path_factory.mktemp("expiry"), overrides=overrides)

        snapshots = {}
        for day, users in enumerate(self.USERS_BY_DAY, start=1):
            rows = create_day(day).assign(user=np.resize(users, ROWS_PER_DAY))
            if day == 2:
                rows.loc[0, "time"] += 10**9  # one wrong timestamp must not expire every id
            partition = job.log_directory / f"date=2026-03-0{day}"
            partition.mkdir()
            rows.to_parquet(partition / "part.parquet")

            day_overrides = NO_LEARNING if day == 4 else []
            job.train(*day_overrides)
            snapshots[day] = job.copy_run(f"after-day-{day}")
        return snapshots

    def test_id_expires_and_is_reused(self, runs_by_day):
        actual = [read_keys(run_dir) for run_dir in runs_by_day.values()]
        assert actual == [["a", "b"], ["a", "b"], [None, "b"], ["c", "b"]]

    @pytest.mark.parametrize(
        ("file_name", "expected_keys"), [("users.txt", ["b"]), ("users.npy", [None, "b"])]
    )
    def test_export_omits_the_expired_key(self, runs_by_day, tmp_path, file_name, expected_keys):
        with open_vectors(runs_by_day[3], "user") as vectors:
            export_to_path(vectors, tmp_path / file_name)
        assert read_keys(tmp_path / file_name, table=None) == expected_keys

    def test_free_id_is_not_a_neighbor(self, runs_by_day):
        with Embeddings(runs_by_day[3], "user") as embeddings:
            assert embeddings.neighbors("b") == []

    def test_optimizer_state_of_the_expired_id_is_reset(self, runs_by_day):
        assert read_stored_state(runs_by_day[2])["user/state"][0].all()
        assert not read_stored_state(runs_by_day[3])["user/state"][0].any()

    def test_reused_id_starts_from_the_row_for_unknown_keys(self, runs_by_day):
        retained_id = 1
        unknown_id = 2
        before = read_stored_state(runs_by_day[3])["user/weight"]
        after = read_stored_state(runs_by_day[4])["user/weight"]
        np.testing.assert_allclose(after[:2], before[[unknown_id, retained_id]], atol=1e-7)


def test_absent_keys_keep_their_ids_and_rows_by_default(job):
    write_days(job.log_directory, [0])
    before = read_vectors_by_key(job.train(), "user")
    write_days(job.log_directory, range(20, 24))  # no user of day 0 occurs on these days
    after = read_vectors_by_key(job.train(), "user")

    assert len(after) > len(before)
    assert list(after)[: len(before)] == list(before)
    for key, row in before.items():
        np.testing.assert_array_equal(after[key], row)


def test_oldest_pending_counts_are_dropped_at_the_limit(job, monkeypatch):
    """Users 0 to 49 and 100 to 149 occur twice, but the first group's counts are dropped."""
    pending_key_limit = 100
    monkeypatch.setattr(hash_files, "MIN_PENDING_KEY_LIMIT", pending_key_limit)
    users_by_day = [range(100), range(100, 200), [*range(50), *range(100, 150)]]
    for day, users in enumerate(users_by_day):
        rows = create_day(day, len(users)).assign(user=[f"u{user}" for user in users])
        rows.to_csv(job.log_directory / f"{day}.csv", index=False)

    run_dir = job.train()

    assert set(read_keys(run_dir)) == {f"u{user}" for user in range(100, 150)}
    with RunDirectory(run_dir).open_best_checkpoint(lambda _: None) as checkpoint:
        pending_path = get_pending_counts_path(checkpoint.path / "keys-0.safetensors")
        assert len(map_tensors(pending_path)["seen"]) == pending_key_limit


def test_open_file_delays_itself_and_later_files(job, caplog):
    _, open_path, _ = write_days(job.log_directory, [1, 2, 3])
    with open_path.open("a"), caplog.at_level(logging.INFO, "shardvec"):
        assert list_increment_files(job.train()) == [["day-1.csv"]]
    assert "day-2.csv is still being written" in caplog.text

    assert list_increment_files(job.train()) == [["day-1.csv"], ["day-2.csv"], ["day-3.csv"]]


def test_partial_file_is_ignored_until_it_is_renamed(job):
    _, path = write_days(job.log_directory, [1, 2])
    partial_path = path.rename(path.with_suffix(".csv.part"))
    assert list_increment_files(job.train()) == [["day-1.csv"]]

    partial_path.rename(path)
    assert list_increment_files(job.train()) == [["day-1.csv"], ["day-2.csv"]]


def test_late_file_becomes_the_next_increment(job):
    write_days(job.log_directory, [1])
    job.train()
    write_days(job.log_directory, [0])
    assert list_increment_files(job.train()) == [["day-1.csv"], ["day-0.csv"]]


def test_file_without_rows_joins_the_increment_that_follows_it_by_name(job):
    write_days(job.log_directory, [1, 3])
    job.train()
    write_days(job.log_directory, [2], rows=0)
    assert list_increment_files(job.train()) == [["day-1.csv"], ["day-3.csv"]]

    write_days(job.log_directory, [0, 4])
    assert list_increment_files(job.train())[2:] == [["day-0.csv"], ["day-2.csv", "day-4.csv"]]


def compress_file(path):
    path.with_suffix(".csv.gz").write_bytes(gzip.compress(path.read_bytes()))
    path.unlink()


def move_to_subdirectory(path):
    subdirectory = path.parent / "archive"
    subdirectory.mkdir()
    path.rename(subdirectory / path.name)


@pytest.mark.parametrize("modify_file", [compress_file, Path.touch, move_to_subdirectory])
def test_file_with_unchanged_rows_is_not_trained_on_again(job, modify_file):
    path, _ = write_days(job.log_directory, [1, 2])
    job.train()
    modify_file(path)
    assert len(list_increment_files(job.train())) == 2


def test_file_with_changed_rows_is_rejected(job):
    _, path = write_days(job.log_directory, [1, 3])
    run_dir = job.train()
    expected = read_stored_state(run_dir)
    text = path.read_text()
    path.write_text(text + text.splitlines()[-1])

    with pytest.raises(UserError, match=r"day-3\.csv has changed since increment 2"):
        job.train()
    assert_same_state(read_stored_state(run_dir), expected)


def test_partition_becomes_an_increment_once_it_has_a_success_marker(job):
    for day in (1, 2):
        write_days(job.log_directory / f"date={day}", [day, day + 10])
    (job.log_directory / "date=1/_SUCCESS").touch()
    run_dir = job.train()
    assert list_increment_files(run_dir) == [["day-1.csv", "day-11.csv"]]

    (job.log_directory / "date=2/_SUCCESS").touch()
    model = load_model("dcnv2", [f"run_dir={run_dir}", *job.overrides])
    assert prepare_next_job(model).data.summary.increment == 2
    assert list_increment_files(job.train())[1:] == [["day-2.csv", "day-12.csv"]]


def test_rollback_to_a_deleted_increment_lists_the_available_ones(job):
    write_days(job.log_directory, range(5))
    run_dir = job.train("checkpoint.keep_increments=2")
    with pytest.raises(UserError, match="It has 3, 4, 5"):
        roll_back(RunDirectory(run_dir), 2)


def test_rollback_gives_the_model_that_never_trained_on_the_bad_file(job):
    paths = write_days(job.log_directory, range(5))
    run_dir = job.train("checkpoint.keep_increments=2")

    undone_files = roll_back(RunDirectory(run_dir), 3)
    assert [file.name for file in undone_files] == ["day-3.csv", "day-4.csv"]
    assert len(list_increment_files(run_dir)) == 3

    paths[3].unlink()
    assert_same_model(job.train(), job.train(run_name="clean"))


def test_format_1_run_can_be_the_first_increment(train_model, world, tmp_path):
    run_dir = shutil.copytree(FIXTURES / "float-ids", tmp_path / "run")
    config_path = tmp_path / "config.yaml"
    config_path.write_text(json.dumps(RunDirectory(run_dir).read_state().config))
    log_directory = tmp_path / "log"
    log_directory.mkdir()
    first_path = shutil.copyfile(FIXTURES / "float-ids.csv", log_directory / "1.csv")
    overrides = [f"data.train={log_directory}", "train.stop_at_step="]
    train_model(str(config_path), run_dir, *overrides)
    expected = predict_on_file(world, run_dir, first_path)["score"]

    shutil.copyfile(first_path, log_directory / "2.csv")
    train_model(str(config_path), run_dir, *overrides, "data.incremental=true", *NO_LEARNING)

    assert list_increment_files(run_dir) == [["1.csv"], ["2.csv"]]
    assert predict_on_file(world, run_dir, first_path)["score"] == pytest.approx(expected, abs=1e-5)


class TwoTowerRuns(NamedTuple):
    """Snapshots of an incremental two-tower run. Item 999 occurs only in its first increment.

    Attributes:
        first_run: After the first increment, which has most of `train_rows`.
        updated_run: After three small increments, which have the rest.
        expired_run: After two more, with expiry. The last adds the user `new` and the item 777.
        train_rows: The user-item pairs of the first four increments, apart from those that expire.
        test_path: A file of held-out pairs.
        last_path: The file of the last increment.
    """

    first_run: Path
    updated_run: Path
    expired_run: Path
    train_rows: pd.DataFrame
    test_path: Path
    last_path: Path


def create_user_item_pairs():
    """Return 3,600 shuffled pairs. A user has 12 of the 20 items that end in the user's digit."""
    rng = np.random.default_rng(0)
    pairs = [
        (f"u{user}", 10 * tens + user % 10)
        for user in range(300)
        for tens in rng.permutation(20)[:12]
    ]
    return pd.DataFrame(pairs, columns=["user", "item"]).sample(frac=1, random_state=0)


def rank_all_items(world, run_dir, path):
    """The result count exceeds the size of the catalog."""
    return pd.DataFrame(predict_on_file(world, run_dir, path, count=300))


@pytest.mark.any_device
class TestTwoTower:
    @pytest.fixture(scope="class")
    def runs(self, train_model, tmp_path_factory):
        overrides = [*TWO_TOWER, "train.lr=0.05", "model.temperature=0.3"]
        job = DailyJob(train_model, tmp_path_factory.mktemp("two_tower"), "two_tower", overrides)
        rows = create_user_item_pairs()
        test_path = job.directory / "test.csv"
        rows[:600].to_csv(test_path)
        train_rows = rows[600:]

        expiring_rows = pd.DataFrame({"user": ["expiring", "u1"], "item": [0, 999]})
        pd.concat([train_rows[:2400], expiring_rows]).to_csv(job.log_directory / "0.csv")
        job.train()
        first_run = job.copy_run("first")

        for day, start in enumerate([2400, 2600, 2800], start=1):
            train_rows[start : start + 200].to_csv(job.log_directory / f"{day}.csv")
        job.train()
        updated_run = job.copy_run("updated")

        train_rows.to_csv(job.log_directory / "4.csv")
        job.train("data.expire_after_increments=2")
        last_path = job.log_directory / "5.csv"
        pd.DataFrame({"user": ["new", "u1"], "item": [777, 0]}).to_csv(last_path)
        expired_run = job.train("data.expire_after_increments=2")
        return TwoTowerRuns(first_run, updated_run, expired_run, train_rows, test_path, last_path)

    def test_small_increments_with_replay_improve_the_model(self, world, runs):
        first_ndcg = evaluate_on_file(world, runs.first_run, runs.test_path)["ndcg@20"]
        updated_ndcg = evaluate_on_file(world, runs.updated_run, runs.test_path)["ndcg@20"]
        assert updated_ndcg > first_ndcg > 0.4

    def test_seen_items_of_every_increment_are_excluded(self, world, runs):
        results = rank_all_items(world, runs.updated_run, runs.test_path)
        assert results.astype({"item": int}).merge(runs.train_rows).empty

    def test_catalog_retains_an_absent_item_without_expiry(self, world, runs):
        results = rank_all_items(world, runs.updated_run, runs.test_path)
        assert "999" in set(results["item"])

    def test_expired_item_leaves_the_catalog(self, world, runs):
        assert read_summary(runs.expired_run)["increments"][4]["changes"]["item"]["expired"] == 1
        results = rank_all_items(world, runs.expired_run, runs.last_path)
        assert "999" not in set(results.query("user == 'new'")["item"])

    def test_reused_ids_inherit_no_seen_pairs(self, world, runs):
        """`new` has the id of a user who saw item 0, and 777 that of an item that `u1` saw."""
        results = rank_all_items(world, runs.expired_run, runs.last_path)
        assert "0" in set(results.query("user == 'new'")["item"])
        assert "777" in set(results.query("user == 'u1'")["item"])


@pytest.mark.any_device
class TestWordModels:
    """The second increment adds the word `new`, and lacks `t0_é0` and `t1_é0`, which expire."""

    @pytest.fixture(
        scope="class",
        params=[
            pytest.param(["sgns", "data.sample=0"], id="sgns"),
            pytest.param(
                ["fasttext", "data.sample=0", "model.subwords.buckets=3000"], id="fasttext"
            ),
            pytest.param(["glove"], id="glove"),
        ],
    )
    def run_dir(self, request, train_model, tmp_path_factory):
        kind, *overrides = request.param
        overrides += ["model.dim=20", "data.expire_after_increments=1"]
        job = DailyJob(train_model, tmp_path_factory.mktemp(kind), kind, overrides)
        write_topics(job.log_directory / "0.txt", noise_fraction=0.1)
        path = write_topics(job.log_directory / "1.txt", lines=3000, noise_fraction=0.1)
        path.write_text(path.read_text().replace("t0_é0", "new").replace("t1_é0", ""))
        return job.train()

    def test_words_are_admitted_and_expired(self, run_dir):
        changes = read_last_increment(run_dir)["changes"]["words"]
        assert changes["admitted"] == 1
        assert changes["expired"] == 2
        with Embeddings(run_dir) as embeddings:
            assert embeddings.keys.count(None) == 1
            assert "t1_é0" not in embeddings

    def test_retained_words_keep_their_neighbors(self, run_dir):
        assert read_last_increment(run_dir)["metrics"]["neighbour_auc"] > 0.8
        with Embeddings(run_dir) as embeddings:
            assert all(word.startswith("t2_") for word, _ in embeddings.neighbors("t2_é0", 5))

    def test_export_has_the_vector_of_the_admitted_word(self, run_dir, tmp_path):
        with open_vectors(run_dir, None) as vectors:
            export_to_path(vectors, tmp_path / "vectors.bin")
        with Embeddings(tmp_path / "vectors.bin") as exported:
            assert read_vectors_by_key(run_dir)["new"] == pytest.approx(exported["new"], abs=1e-6)


def train_until_killed(command, run_dir, step):
    """Run `command`, and send it SIGKILL once `run_dir` has a checkpoint at or after `step`."""
    checkpoints = RunDirectory(run_dir).checkpoints
    with start_process(command):
        wait_until(lambda: max(checkpoints.list_steps(), default=0) >= step)


@pytest.mark.parametrize(
    ("kind", "model_overrides"),
    [
        pytest.param("dcnv2", CLICKS, id="dcnv2"),
        pytest.param("two_tower", [*TWO_TOWER, "train.epochs=1"], id="two_tower"),
    ],
)
def test_run_that_is_killed_and_resumed_on_other_rank_counts_gives_the_same_model(
    train_model, tmp_path, kind, model_overrides
):
    overrides = [
        *model_overrides,
        "data.expire_after_increments=2",
        "data.max_ids=250",
        "train.batch_size=40",
        "train.threads=1",
        # SGD does not amplify the rounding differences between rank counts.
        "train.optimizer=sgd",
        "train.dense_optimizer=sgd",
    ]
    job = DailyJob(train_model, tmp_path, kind, overrides)
    write_days(job.log_directory, range(5))
    run_dir = tmp_path / "run"
    command = [*SHARDVEC, "train", kind, *job.overrides]
    command += [f"run_dir={run_dir}", "checkpoint.every_seconds=0"]

    train_until_killed([*command, "--nproc=2"], run_dir, step=22)
    train_until_killed([*command, "--nproc=1"], run_dir, step=50)
    shutil.rmtree(run_dir / "prepared")
    job.train()

    assert read_summary(run_dir)["examples"] == 5 * ROWS_PER_DAY
    assert_same_model(run_dir, job.train(run_name="uninterrupted"), tolerance=1e-4)
