"""`Scorer.top` on a serving export gives the results of `predict` on its run."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from shardvec import Scorer, UserError
from tests.support import export_for_serving, predict_on_file

pytestmark = pytest.mark.any_device


class ExportedModel(NamedTuple):
    run_dir: Path
    scorer: Scorer


def train_and_export(train_model, world, kind, directory, *overrides):
    """Write the run to `directory/run`, and its serving export to `directory/served`."""
    run_dir = train_model(kind, directory / "run", *overrides)
    return ExportedModel(run_dir, Scorer(export_for_serving(run_dir, directory / "served", world)))


def assert_top_matches_predict(world, model, rows, directory, key_column="item", count=5):
    """Compare the top `count` results for `rows`, as a DataFrame, dicts and an Arrow table."""
    path = directory / "rows.parquet"
    rows.to_parquet(path)
    expected = pd.DataFrame(predict_on_file(world, model.run_dir, path, count=count))

    for request in (rows, rows.to_dict("records"), pa.Table.from_pandas(rows)):
        results = model.scorer.top(request, count)
        pairs = [pair for row_results in results for pair in row_results]
        actual = pd.DataFrame(pairs, columns=["key", "score"])
        assert actual["score"].tolist() == pytest.approx(expected["score"].tolist(), abs=1e-5)
        assert np.mean(actual["key"] == expected[key_column]) > 0.98  # rounding may swap near ties


class TestTwoTower:
    ROWS = pd.DataFrame(
        {"user": ["u1", "u299", "new", "new", None], "price": [1.5, None, 2.5, None, None]}
    )
    FEATURES = ("data.user_features=price", "data.item_features=genre")

    @pytest.fixture(
        scope="class",
        params=[
            pytest.param([], id="ids"),
            pytest.param([*FEATURES, "model.exclude_seen=false"], id="features"),
            pytest.param(
                [*FEATURES, "data.features={price: {dim: 4}, item: {dim: 12}}"], id="mixed-dims"
            ),
            pytest.param(
                ["data.user_features=price", "data.features.price.transform=log"], id="dense"
            ),
        ],
    )
    def model(self, request, train_model, world, two_tower_overrides, tmp_path_factory):
        directory = tmp_path_factory.mktemp("two_tower")
        overrides = [*two_tower_overrides, *request.param]
        return train_and_export(train_model, world, "two_tower", directory, *overrides)

    def test_top_matches_predict(self, world, model, tmp_path):
        assert_top_matches_predict(world, model, self.ROWS, tmp_path)

    def test_score_is_rejected(self, model):
        with pytest.raises(UserError, match="Call `top`"):
            model.scorer.score(self.ROWS)


class TestBiEncoder:
    NEW_QUERIES = ("topic3", "more about topic11")

    @pytest.fixture(scope="class")
    def model(self, train_model, world, tmp_path_factory):
        directory = tmp_path_factory.mktemp("bi_encoder")
        topics = [f"topic{index % 20}" for index in range(600)]
        pairs = {
            "query": [f"about {topic} v{index % 3}" for index, topic in enumerate(topics)],
            "passage": [f"all on {topic}" for topic in topics],
        }
        pd.DataFrame(pairs).to_parquet(directory / "pairs.parquet")
        overrides = [
            f"data.train={directory}/pairs.parquet",
            "data.user=query",
            "data.item=passage",
            "data.text=[query,passage]",
        ]
        return train_and_export(train_model, world, "two_tower", directory, *overrides)

    def test_top_matches_predict(self, world, model, tmp_path):
        rows = pd.DataFrame({"query": [*self.NEW_QUERIES, "about topic0 v0", "unseen words", ""]})
        assert_top_matches_predict(world, model, rows, tmp_path)

    def test_new_queries_retrieve_the_passages_on_their_topics(self, model):
        results = model.scorer.top({"query": list(self.NEW_QUERIES)}, 1)
        assert [key for ((key, _),) in results] == ["all on topic3", "all on topic11"]


class TestClassifier:
    @pytest.fixture(scope="class", params=["mean", "transformer"])
    def model(self, request, train_model, world, tmp_path_factory):
        directory = tmp_path_factory.mktemp("classifier")
        lines = [
            f"__label__{index % 3} Wörd{index % 7}, and x{index % 3}.\n" for index in range(300)
        ]
        (directory / "texts").write_text("".join(lines))
        overrides = [f"data.train={directory}/texts", f"model.encoder={request.param}"]
        return train_and_export(train_model, world, "classifier", directory, *overrides)

    def test_top_matches_predict(self, world, model, tmp_path):
        rows = pd.DataFrame({"text": ["WÖRD1 and x2!", "never seen", "", "x0"]})
        assert_top_matches_predict(world, model, rows, tmp_path, key_column="label", count=2)

    def test_correct_label_has_the_highest_score(self, model):
        scores = model.scorer.score([{"text": "wörd1, and x2"}])
        assert model.scorer.labels[scores.argmax()] == "2"


def test_large_catalog_matches_predict(train_model, world, tmp_path):
    """The catalog has over 8,192 items, whose skewed frequencies give vectors of unequal norms."""
    rng = np.random.default_rng(0)
    items = np.append(np.arange(9000).repeat(2), rng.zipf(1.3, 30_000) % 9000)
    sequences = rng.permutation(items).reshape(-1, 10)
    pd.DataFrame({"items": sequences.tolist()}).to_parquet(tmp_path / "lists.parquet")
    overrides = [
        f"data.train={tmp_path}/lists.parquet",
        "data.column=items",
        "data.min_count=1",
        "model.encoder=mean",
        "model.dim=16",
        "train.epochs=2",
    ]
    model = train_and_export(train_model, world, "sequence", tmp_path, *overrides)

    rows = pd.DataFrame({"items": sequences[:100].tolist()})
    assert_top_matches_predict(world, model, rows, tmp_path, count=20)
    assert len(np.load(tmp_path / "served/catalogue.npy")) == 9000


@pytest.mark.parametrize("encoder", ["transformer", "lstm", "mean"])
def test_sequence_model_matches_predict(train_model, world, sequence_overrides, tmp_path, encoder):
    overrides = [f"model.encoder={encoder}", "train.epochs=1"]
    model = train_and_export(
        train_model, world, "sequence", tmp_path, *sequence_overrides, *overrides
    )
    rows = pd.DataFrame({"items": [[1, 2, 3], list(range(20)), [5, 99, 4], [7]]})
    assert_top_matches_predict(world, model, rows, tmp_path)
