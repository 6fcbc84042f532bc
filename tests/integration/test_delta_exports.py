"""Delta exports, which contain only what has changed since a base export."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from shardvec import Embeddings, Scorer, UserError
from shardvec.sharding.comm.communicator import SINGLE_PROCESS
from shardvec.trainer.data.readers import file_discovery
from shardvec.trainer.engine.delta_base import open_delta_base
from shardvec.trainer.export.delta import write_delta
from shardvec.trainer.export.output import Output
from shardvec.trainer.models.registry import open_vectors
from tests.daily_logs import CLICKS, create_day, write_days
from tests.support import (
    export_for_serving,
    export_to_path,
    predict_on_file,
    read_vectors_by_key,
    run_shardvec,
)

DAY_COUNT = 11
DIM = 64
ROWS = pd.concat([create_day(day, 60) for day in range(DAY_COUNT + 1)]).to_dict("records")


class DailyExports(NamedTuple):
    """The exports of an incremental run.

    Attributes:
        directory: Has the serving export `N` and the user table `N.parquet` for each day N. Those
            of day 0 are full, and the others deltas. `full` is a full export of the last day.
        user_vectors: Each day's user table, by key.
    """

    directory: Path
    user_vectors: list[dict[str, np.ndarray]]


def export_day(run_dir, directory, day):
    """Write the exports of `day`. After day 0, they are deltas against the previous day's."""
    with open_vectors(run_dir, "user") as vectors:
        if day == 0:
            export_for_serving(run_dir, directory / "0")
            export_to_path(vectors, directory / "0.parquet")
            return
        with open_delta_base(run_dir, directory / str(day - 1), SINGLE_PROCESS) as base:
            export_for_serving(run_dir, directory / str(day), None, base)
        with open_delta_base(run_dir, directory / f"{day - 1}.parquet", SINGLE_PROCESS) as base:
            write_delta(vectors, base, "user", Output(directory / f"{day}.parquet"))


@pytest.fixture(scope="module")
def exports(train_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("exports")
    overrides = [
        f"data.train={directory}/log",
        "data.incremental=true",
        "data.expire_after_increments=3",
        *CLICKS,
        f"model.dim={DIM}",
        "model.cross_layers=0",
    ]

    user_vectors = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(file_discovery, "SETTLE_SECONDS", 0)
        for day in range(DAY_COUNT):
            row_count = 100 if day % 3 == 2 else 1500
            write_days(directory / "log", [day], rows=row_count)
            run_dir = train_model("dcnv2", directory / "run", *overrides)
            export_day(run_dir, directory, day)
            vectors = read_vectors_by_key(run_dir, "user")
            user_vectors.append({key: row for key, row in vectors.items() if key})

    export_for_serving(run_dir, directory / "full")
    return DailyExports(directory, user_vectors)


def assert_same_scorer(scorer, expected):
    assert scorer.identity == expected.identity
    np.testing.assert_array_equal(scorer.score(ROWS), expected.score(ROWS))
    frame = pd.DataFrame(ROWS)
    assert scorer.unknown_shares(frame) == expected.unknown_shares(frame)


def test_applied_deltas_score_as_the_full_export(exports):
    scorer = Scorer(exports.directory / "0")
    for day in range(1, DAY_COUNT):
        scorer.apply(exports.directory / str(day))
    assert_same_scorer(scorer, Scorer(exports.directory / "full"))


def test_opening_a_delta_applies_its_chain_of_bases(exports):
    assert_same_scorer(Scorer(exports.directory / "10"), Scorer(exports.directory / "full"))


def test_deltas_score_as_predict(exports, world, tmp_path):
    pd.DataFrame(ROWS).to_csv(tmp_path / "rows.csv")
    expected = predict_on_file(world, exports.directory / "run", tmp_path / "rows.csv")["score"]
    assert Scorer(exports.directory / "10").score(ROWS) == pytest.approx(expected, abs=1e-5)


def test_threads_see_only_complete_states_while_deltas_are_applied(exports):
    scorer = Scorer(exports.directory / "0")
    stop_event = threading.Event()
    observed_scores = set()

    def score_until_stopped():
        while not stop_event.is_set():
            observed_scores.add(scorer.score(ROWS).tobytes())

    valid_scores = {scorer.score(ROWS).tobytes()}
    with ThreadPoolExecutor(2) as executor:
        futures = [executor.submit(score_until_stopped) for _ in range(2)]
        try:
            for day in range(1, DAY_COUNT):
                scorer.apply(exports.directory / str(day))
                valid_scores.add(scorer.score(ROWS).tobytes())
        finally:
            stop_event.set()
    for future in futures:
        future.result()

    assert len(valid_scores) == DAY_COUNT
    assert len(observed_scores) > 1
    assert observed_scores <= valid_scores


def test_delta_size_is_within_20_percent_of_its_changes(exports):
    before, after = exports.user_vectors[-2:]
    changed_keys = [key for key, row in after.items() if not np.array_equal(before.get(key), row)]
    assert 0 < len(changed_keys) < len(after)

    delta = exports.directory / "10"
    item_count = 30
    row_bytes = 4 * DIM * (len(changed_keys) + item_count)
    key_bytes = sum(len(key) for key in after.keys() ^ before.keys())
    minimum_bytes = row_bytes + key_bytes + (delta / "dense.onnx").stat().st_size
    assert sum(path.stat().st_size for path in delta.iterdir()) < 1.2 * minimum_bytes


@pytest.mark.parametrize(
    ("export_name", "message"),
    [
        ("1", "applied already"),
        ("3", "follows 2"),
        ("full", "not a delta"),
        ("99", "no model.json"),
    ],
)
def test_export_other_than_the_next_delta_is_rejected(exports, export_name, message):
    scorer = Scorer(exports.directory / "1")
    expected = scorer.score(ROWS)

    with pytest.raises(UserError, match=message):
        scorer.apply(exports.directory / export_name)
    np.testing.assert_array_equal(scorer.score(ROWS), expected)


def corrupt_file(path):
    path.write_bytes(path.read_bytes()[:-2] + b"7}")


@pytest.mark.parametrize("damage_file", [Path.unlink, corrupt_file])
def test_delta_with_any_damaged_file_is_rejected(exports, tmp_path, damage_file):
    scorer = Scorer(exports.directory / "1")
    expected = scorer.score(ROWS)

    for path in (exports.directory / "2").iterdir():
        delta = shutil.copytree(path.parent, tmp_path / "2", dirs_exist_ok=True)
        damage_file(delta / path.name)
        with pytest.raises(UserError, match=r"damaged|no model"):
            scorer.apply(delta)
    np.testing.assert_array_equal(scorer.score(ROWS), expected)


def test_delta_cannot_be_opened_without_its_base(exports, tmp_path):
    delta = shutil.copytree(exports.directory / "3", tmp_path / "3")
    with pytest.raises(UserError, match="its base 2 is not beside it"):
        Scorer(delta)


def test_parquet_deltas_keep_a_key_value_store_up_to_date(exports):
    store = {}
    identity = None
    for day, expected in enumerate(exports.user_vectors):
        table = pq.read_table(exports.directory / f"{day}.parquet")
        assert table.schema.metadata.get(b"shardvec.base") == identity
        identity = table.schema.metadata[b"shardvec.identity"]

        changes = dict(zip(table["key"].to_pylist(), table["vector"].to_pylist(), strict=True))
        assert all(store.get(key) != row for key, row in changes.items())
        store = {key: row for key, row in (store | changes).items() if row is not None}
        assert store == {key: row.tolist() for key, row in expected.items()}


def test_opening_a_parquet_delta_applies_its_chain_of_bases(exports):
    with Embeddings(exports.directory / "10.parquet") as embeddings:
        assert set(embeddings.keys) == set(exports.user_vectors[-1])


def test_two_ranks_write_a_delta_since_an_increment_number(exports, tmp_path):
    run_shardvec("export", exports.directory / "run", tmp_path / "delta", "--since=10", "--nproc=2")
    scorer = Scorer(exports.directory / "9")
    scorer.apply(tmp_path / "delta")
    assert_same_scorer(scorer, Scorer(exports.directory / "full"))
