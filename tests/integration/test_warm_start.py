"""A warm start preserves the keys, weights and optimizer state of its source."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

from shardvec import Embeddings
from shardvec.trainer.models.registry import open_vectors
from shardvec.trainer.runs.run_directory import RunDirectory
from tests.support import (
    FIXTURES,
    export_to_path,
    predict_on_file,
    read_stored_state,
    read_summary,
    read_vectors_by_key,
)

NO_LEARNING = ["train.lr=1e-12", "train.dense_lr=1e-12", "train.epochs=1"]
CLICK_OVERRIDES = ["data.label=click", "model.hidden=[8]"]
OVERRIDES_BY_KIND = {
    "dcnv2": CLICK_OVERRIDES,
    "dlrm": CLICK_OVERRIDES,
    "deepfm": CLICK_OVERRIDES,
    "finalmlp": CLICK_OVERRIDES,
    "din": [*CLICK_OVERRIDES, "model.history=tags", "model.candidate=item"],
    "classifier": ["data.label=topic", "data.numeric=price", "data.categorical=user"],
    "two_tower": ["data.user=user", "data.item=item", "data.item_features=[price,tags]"],
    "sequence": ["data.column=text", "model.negatives=5"],
}


def create_log(seed, row_count, key_count, max_price):
    """Return rows with columns for every model kind.

    Args:
        seed: The random seed. It also selects the most frequent topic.
        row_count: The number of rows.
        key_count: The number of possible users, and of possible words.
        max_price: The upper bound of the `price` column.
    """
    rng = np.random.default_rng(seed)
    texts = [
        " ".join(f"w{word}" for word in rng.integers(key_count, size=4)) for _ in range(row_count)
    ]
    return pd.DataFrame(
        {
            "click": rng.integers(2, size=row_count),
            "user": [f"u{user}" for user in rng.integers(key_count, size=row_count)],
            "item": rng.integers(12, size=row_count),
            "price": rng.random(row_count) * max_price,
            "tags": [[f"t{index % 5}", f"t{index % 3}"] for index in range(row_count)],
            "text": texts,
            "topic": rng.choice(["a", "b", "c"], row_count, p=np.roll([0.6, 0.3, 0.1], seed)),
        }
    )


class WarmStart(NamedTuple):
    """A finished warm start, with the overrides and the training file that it used."""

    kind: str
    source_run: Path
    run_dir: Path
    overrides: list[str]
    train_path: Path


def predict_comparable_columns(world, kind, run_dir, path):
    """Return the predictions that new training data cannot change except through learning."""
    if kind == "sequence":  # its catalog grows, so its top items may change
        return predict_on_file(world, run_dir, path, vectors=True)
    columns = predict_on_file(world, run_dir, path)
    if kind == "two_tower":  # unknown users get popular items, and new rows change the popularity
        return pd.DataFrame(columns).dropna().to_dict("list")
    return columns


@pytest.mark.any_device
class TestWithoutLearning:
    """The new data has more keys, another price range and the reverse column order."""

    @pytest.fixture(scope="class", params=OVERRIDES_BY_KIND)
    def warm_start(self, request, train_model, tmp_path_factory):
        kind = request.param
        directory = tmp_path_factory.mktemp(kind)
        source_rows = create_log(seed=0, row_count=400, key_count=90, max_price=1)
        if kind == "two_tower":  # new rows would change the seen items and the items' features
            new_rows = source_rows.drop_duplicates("item", keep="last")[3:]
        else:
            new_rows = create_log(seed=1, row_count=300, key_count=130, max_price=50)
        source_path = directory / "source.parquet"
        train_path = directory / "new.parquet"
        source_rows.to_parquet(source_path)
        new_rows[new_rows.columns[::-1]].to_parquet(train_path)

        overrides = [*OVERRIDES_BY_KIND[kind], "model.dim=4", "model.init_range=0.5"]
        source_run = train_model(
            kind, directory / "source", f"data.train={source_path}", *overrides
        )
        overrides += [f"data.train={train_path}", f"warm_start.source={source_run}", *NO_LEARNING]
        run_dir = train_model(kind, directory / "run", *overrides)
        return WarmStart(kind, source_run, run_dir, overrides, train_path)

    def test_predictions_equal_those_of_the_source(self, world, warm_start, tmp_path):
        path = tmp_path / "rows.parquet"
        create_log(seed=2, row_count=50, key_count=130, max_price=2).to_parquet(path)

        actual = predict_comparable_columns(world, warm_start.kind, warm_start.run_dir, path)
        expected = predict_comparable_columns(world, warm_start.kind, warm_start.source_run, path)
        for name in expected.keys() - {"key"}:
            if name in ("score", "vector"):
                np.testing.assert_allclose(actual[name], expected[name], atol=1e-5)
            else:
                assert actual[name] == expected[name]

    def test_run_resumes_when_its_data_is_prepared_again(self, train_model, warm_start, tmp_path):
        run_dir = shutil.copytree(warm_start.run_dir, tmp_path / "run")
        warm_start.train_path.touch()  # invalidates the cache of prepared data

        train_model(warm_start.kind, run_dir, *warm_start.overrides, "train.epochs=2")
        assert read_summary(run_dir)["examples"] > len(pd.read_parquet(warm_start.train_path))


def test_keys_of_a_format_1_source_are_normalized(train_model, world, tmp_path):
    """The source stores integer ids as floats, such as `7.0`."""
    source_run = FIXTURES / "float-ids"
    log_path = FIXTURES / "float-ids.csv"
    pd.read_csv(log_path, dtype={"site": str}).to_parquet(tmp_path / "log.parquet")
    config = RunDirectory(source_run).read_state().config
    model_overrides = [f"model.{key}={json.dumps(value)}" for key, value in config["model"].items()]
    overrides = [
        f"data.train={tmp_path}/log.parquet",
        "data.label=click",
        f"data.features={json.dumps(config['data']['features'])}",
        f"warm_start.source={source_run}",
        *model_overrides,
        *NO_LEARNING,
    ]

    run_dir = train_model(config["model"]["kind"], tmp_path / "run", *overrides)

    expected = predict_on_file(world, source_run, log_path)["score"]
    assert predict_on_file(world, run_dir, log_path)["score"] == pytest.approx(expected, abs=1e-5)
    assert all(key.isdigit() for key in read_vectors_by_key(run_dir, "user"))


def test_adam_does_not_update_a_frozen_table(train_model, click_overrides, tmp_path):
    overrides = [*click_overrides, "train.optimizer=adam"]
    source_run = train_model("dcnv2", tmp_path / "source", *overrides)
    overrides += [f"warm_start.source={source_run}", "warm_start.freeze=user"]
    run_dir = train_model("dcnv2", tmp_path / "run", *overrides)

    before = read_stored_state(source_run)
    after = read_stored_state(run_dir)
    np.testing.assert_array_equal(after["user/weight"], before["user/weight"])
    assert not np.array_equal(after["item/weight"], before["item/weight"])


class TransferredState(NamedTuple):
    """The tensors of a source and of its warm start, and their user keys in id order."""

    before: dict[str, np.ndarray]
    after: dict[str, np.ndarray]
    source_users: list[str]
    users: list[str]

    @property
    def source_row_ids(self):
        """For each row of the source's user table, its id after the warm start."""
        reserved_ids = [-2, -1]  # the two rows without a key are at the end of a table
        return [self.users.index(user) for user in self.source_users] + reserved_ids


class TestStateTransfer:
    """The warm start adds the user `new`, freezes the user table and halves the batch size."""

    @pytest.fixture(scope="class")
    def state(self, train_model, click_overrides, tmp_path_factory):
        directory = tmp_path_factory.mktemp("transfer")
        source_run = train_model(
            "dcnv2", directory / "source", *click_overrides, "train.batch_size=128"
        )
        (directory / "new.csv").write_text("click,user,item,price\n" + "1,new,1,5\n0,u3,2,9\n" * 4)
        overrides = [
            f"data.train={directory}/new.csv",
            f"warm_start.source={source_run}",
            "warm_start.freeze=[user]",
            "train.dense_lr=1e-9",
            "train.batch_size=64",
        ]
        run_dir = train_model("dcnv2", directory / "run", *click_overrides, *overrides)
        return TransferredState(
            before=read_stored_state(source_run),
            after=read_stored_state(run_dir),
            source_users=list(read_vectors_by_key(source_run, "user")),
            users=list(read_vectors_by_key(run_dir, "user")),
        )

    def test_vocabulary_has_the_source_keys_and_the_new_key(self, state):
        assert set(state.users) == {*state.source_users, "new"}

    def test_table_rows_are_copied(self, state):
        actual = state.after["user/weight"][state.source_row_ids]
        np.testing.assert_array_equal(actual, state.before["user/weight"])

    def test_optimizer_state_is_scaled_to_the_batch_size(self, state):
        """In a mean over half as many examples, a row's squared gradient is 4 times as large."""
        actual = state.after["user/state"][state.source_row_ids]
        np.testing.assert_array_equal(actual, 4 * state.before["user/state"])

    def test_new_key_has_no_optimizer_state(self, state):
        assert state.after["user/state"][state.users.index("new")] == 0

    def test_dense_layers_are_copied(self, state):
        name = "model/head.weight"
        np.testing.assert_allclose(state.after[name], state.before[name], atol=1e-6)


class TestWordSource:
    """The new corpus has two words that the source has, and two that it lacks."""

    @pytest.fixture(params=["source-run", "vectors.txt", "vectors.bin"])
    def source_path(self, request, word_run, tmp_path):
        path = tmp_path / request.param
        if path.suffix:
            with open_vectors(word_run, None) as vectors:
                export_to_path(vectors, path, None)
        else:
            shutil.copytree(word_run, path)
        return path

    @pytest.fixture
    def overrides(self, sgns_overrides, source_path, tmp_path):
        corpus_path = tmp_path / "new.txt"
        corpus_path.write_text("new t1_é1 t1_é2 newer\n" * 50)
        return [*sgns_overrides, f"data.train={corpus_path}", f"warm_start.source={source_path}"]

    def test_frozen_table_keeps_source_vectors_and_adds_new_words(
        self, train_model, word_run, overrides, tmp_path
    ):
        run_dir = train_model("sgns", tmp_path / "run", *overrides, "warm_start.freeze=words")

        before = read_vectors_by_key(word_run)
        after = read_vectors_by_key(run_dir)
        assert after.keys() == {*before, "new", "newer"}
        for word, vector in before.items():
            np.testing.assert_array_equal(after[word], vector)

    def test_run_resumes_without_its_source_and_updates_only_the_corpus_words(
        self, train_model, word_run, source_path, overrides, tmp_path
    ):
        run_dir = train_model("sgns", tmp_path / "run", *overrides, "train.stop_at_step=1")
        source_path.rename(tmp_path / "moved")
        train_model("sgns", run_dir, *overrides)

        before = read_vectors_by_key(word_run)
        after = read_vectors_by_key(run_dir)
        changed_words = {word for word in before if not np.array_equal(after[word], before[word])}
        assert changed_words == {"t1_é1", "t1_é2"}


def test_word_model_inherits_key_normalization_and_lowers_its_learning_rate(train_model, tmp_path):
    """The second job resumes the warm start, so it must restore both derived defaults."""
    (tmp_path / "source.txt").write_text("The cat sat, the dog sat.\n" * 900)
    (tmp_path / "new.txt").write_text("The Cat Sat.\n" * 5 + "The Cat Sat\n" * 195)
    source_run = train_model(
        "sgns", tmp_path / "source", f"data.train={tmp_path}/source.txt", "data.lowercase=true"
    )
    overrides = [f"data.train={tmp_path}/new.txt", f"warm_start.source={source_run}"]

    for epoch_count in (1, 2):
        run_dir = train_model("sgns", tmp_path / "run", *overrides, f"train.epochs={epoch_count}")
        assert RunDirectory(run_dir).read_state().config["train"]["lr"] == 0.005
        with Embeddings(run_dir) as embeddings:
            assert set(embeddings.keys) == {"the", "cat", "sat", "dog"}
