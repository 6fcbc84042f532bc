"""Training a two-tower model, and retrieving with it.

In the log of `two_tower_overrides`, a user has only items whose id ends in the user's last digit.
That digit is also the item's genre.
"""

import time
from itertools import pairwise

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardvec.trainer.runs.run_directory import RunDirectory
from shardvec.trainer.tasks.dense.task import DenseTask
from tests.integration.model_support import predict_on_columns, read_metric
from tests.support import (
    assert_same_state,
    evaluate_on_file,
    predict_on_file,
    read_stored_state,
    read_vectors_by_key,
)

SECONDS_PER_HOUR = 3600
GENRE_COUNT = 10


@pytest.fixture(scope="module", params=[False, True], ids=["local", "exchange"])
def id_only_run(request, train_model, two_tower_overrides, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("ids")
    return train_model("two_tower", run_dir, *two_tower_overrides, exchanges=request.param)


@pytest.mark.any_device
def test_held_out_items_are_retrieved(id_only_run):
    assert read_metric(id_only_run, "recall@20") > 0.9


@pytest.mark.any_device
def test_known_and_unknown_users_get_ranked_items(id_only_run, world, tmp_path):
    users = {"user": ["u7", "unknown"]}

    results = predict_on_columns(world, id_only_run, tmp_path, users, count=3)

    assert results["row"] == [0, 0, 0, 1, 1, 1]
    assert results["rank"] == [1, 2, 3, 1, 2, 3]
    assert results["user"] == ["u7", "u7", "u7", None, None, None]
    assert [int(item) % GENRE_COUNT for item in results["item"][:3]] == [7, 7, 7]


@pytest.mark.any_device
def test_user_vector_has_unit_length(id_only_run, world, tmp_path):
    results = predict_on_columns(world, id_only_run, tmp_path, {"user": ["u7"]}, vectors=True)

    assert np.linalg.norm(results["vector"]) == pytest.approx(1, abs=1e-5)


@pytest.mark.any_device
def test_seen_items_are_excluded(id_only_run, world, tmp_path):
    items = predict_on_columns(world, id_only_run, tmp_path, {"user": ["u7"]}, count=999)["item"]

    assert len(set(items)) == len(items)
    assert 180 <= len(items) < 195  # of 200


def compute_nearest_item_accuracy(run_dir):
    """Return the fraction of users whose highest-scoring item is of their genre."""
    user_vectors = read_vectors_by_key(run_dir, "user")
    item_vectors = read_vectors_by_key(run_dir, "item")
    items = list(item_vectors)
    item_matrix = np.array(list(item_vectors.values()))

    is_correct = []
    for user, vector in user_vectors.items():
        nearest_item = items[(item_matrix @ vector).argmax()]
        is_correct.append(user[-1] == nearest_item[-1])
    return np.mean(is_correct)


@pytest.fixture(params=[1, 10], ids=["min_count=1", "min_count=10"])
def untrained_overrides(request, two_tower_overrides):
    """Overrides for a run whose checkpoint has practically its initial values."""
    return [
        *two_tower_overrides,
        f"data.min_count={request.param}",
        "model.dim=32",
        "train.stop_at_step=1",
        "train.lr=1e-9",
    ]


@pytest.mark.any_device
def test_graph_start_initializes_users_near_their_items(train_model, untrained_overrides, tmp_path):
    train_model("two_tower", tmp_path, *untrained_overrides)

    assert compute_nearest_item_accuracy(tmp_path) == 1


def test_initial_vectors_are_random_without_graph_start(train_model, untrained_overrides, tmp_path):
    train_model("two_tower", tmp_path, *untrained_overrides, "model.graph_start=false")

    assert compute_nearest_item_accuracy(tmp_path) < 0.3


def test_recorded_throughput_excludes_validation_time(
    train_model, two_tower_overrides, tmp_path, monkeypatch
):
    original_monotonic = time.monotonic
    original_validate = DenseTask.validate
    clock_offset = 0

    def validate_for_an_hour(task):
        nonlocal clock_offset
        clock_offset += SECONDS_PER_HOUR
        return original_validate(task)

    monkeypatch.setattr(time, "monotonic", lambda: original_monotonic() + clock_offset)
    monkeypatch.setattr(DenseTask, "validate", validate_for_an_hour)

    train_model("two_tower", tmp_path, *two_tower_overrides, "train.epochs=2")

    records = RunDirectory(tmp_path).read_metrics()
    assert records[-1]["train_seconds"] > 2 * SECONDS_PER_HOUR
    for previous, record in pairwise(records):
        example_count = record["examples"] - previous["examples"]
        assert example_count / record["examples_per_second"] < SECONDS_PER_HOUR


@pytest.mark.any_device
def test_item_features_retrieve_items_absent_from_training(
    train_model, world, two_tower_overrides, tmp_path
):
    run_dir = train_model(
        "two_tower",
        tmp_path / "run",
        *two_tower_overrides,
        "data.item_features=[genre,price]",
        "data.features.item.min_count=999",
        "model.hidden=[16]",
    )
    (tmp_path / "new.csv").write_text("user,item,genre,price\nu3,new,g3,1.5\nu4,newer,g4,1.5\n")

    assert evaluate_on_file(world, run_dir, tmp_path / "new.csv")["recall@20"] == 1


@pytest.mark.any_device
@pytest.mark.parametrize("encoder", ["mean", "transformer"])
def test_bi_encoder_matches_new_queries_to_new_documents(train_model, tmp_path, encoder):
    word_ids = np.random.default_rng(0).integers(60, size=(3000, 3))
    queries = [" ".join(f"q{word_id}" for word_id in row) for row in word_ids]
    documents = [query.replace("q", "d") for query in queries]
    pq.write_table(pa.table({"q": queries, "d": documents}), tmp_path / "pairs.parquet")

    run_dir = train_model(
        "two_tower",
        tmp_path / "run",
        f"data.train={tmp_path}/pairs.parquet",
        "data.user=q",
        "data.item=d",
        "data.text=[q,d]",
        "data.split.valid=0.1",
        "model.dim=32",
        f"model.encoder={encoder}",
        "train.epochs=3",
        "train.batch_size=100",
    )

    assert read_metric(run_dir, "recall@10") > 0.9


def test_lists_pooled_by_fbgemm_and_by_torch_train_the_same_model(train_model, tmp_path):
    lines = [f"u{row % 9},i{row % 7},a:2|{row % 3}:0.5,{'x|' * (row % 3)}\n" for row in range(200)]
    (tmp_path / "log.csv").write_text("user,item,tags,kinds\n" + "".join(lines))
    overrides = [
        f"data.train={tmp_path}/log.csv",
        "data.user=user",
        "data.item=item",
        "data.item_features=[tags,kinds]",
        "data.features.kinds.separator=|",
        "data.features.tags={separator: '|', weight_separator: ':'}",
        "train.epochs=1",
    ]

    fbgemm_run = train_model("two_tower", tmp_path / "fbgemm", *overrides, "train.l2=0")
    # Any L2 penalty needs the row of each id in a list, so torch does the pooling.
    torch_run = train_model("two_tower", tmp_path / "torch", *overrides, "train.l2=1e-9")

    assert_same_state(read_stored_state(fbgemm_run), read_stored_state(torch_run), tolerance=1e-3)


@pytest.fixture(scope="module")
def genre_overrides(two_tower_overrides):
    return [
        *two_tower_overrides,
        "data.item_features=genre",
        "model.graph_start=false",
        "model.exclude_seen=false",
    ]


@pytest.fixture(scope="module")
def weighted_run(train_model, genre_overrides, tmp_path_factory):
    """A run on a log in which three quarters of the pairs are random and have weight 0."""
    directory = tmp_path_factory.mktemp("weighted")
    source_log = genre_overrides[0].removeprefix("data.train=")
    pairs = pd.read_csv(source_log).assign(weight=1)
    shuffled_users = pairs["user"].sample(frac=1, random_state=0).to_numpy()
    noise = pairs.assign(user=shuffled_users, weight=0)
    pd.concat([pairs, noise, noise, noise]).to_csv(directory / "log.csv")

    return train_model(
        "two_tower",
        directory / "run",
        *genre_overrides,
        f"data.train={directory}/log.csv",
        "data.weight=weight",
    )


@pytest.fixture(scope="module")
def new_item_log(tmp_path_factory):
    """Row n has user n, and an item of genre n that is absent from training."""
    users = [f"u{genre}" for genre in range(GENRE_COUNT)]
    genres = [f"g{genre}" for genre in range(GENRE_COUNT)]
    path = tmp_path_factory.mktemp("new-items") / "new.csv"
    pd.DataFrame({"user": users, "item": "new", "genre": genres}).to_csv(path)
    return path


@pytest.mark.any_device
def test_pairs_of_weight_zero_are_not_learned(weighted_run, world, new_item_log):
    results = pd.DataFrame(predict_on_file(world, weighted_run, new_item_log))

    is_correct_genre = results["item"].astype(int) % GENRE_COUNT == results["row"]
    assert is_correct_genre.mean() > 0.95


@pytest.mark.any_device
def test_item_tower_encodes_a_new_item_by_its_features(weighted_run, world, new_item_log):
    users = predict_on_file(world, weighted_run, new_item_log, vectors=True, tower="user")
    items = predict_on_file(world, weighted_run, new_item_log, vectors=True, tower="item")

    scores = np.array(users["vector"]) @ np.array(items["vector"]).T
    assert scores.argmax(1).tolist() == list(range(GENRE_COUNT))


@pytest.mark.any_device
def test_sampled_validation_approximates_full_validation(train_model, genre_overrides, tmp_path):
    sampled_run = train_model(
        "two_tower", tmp_path / "sampled", *genre_overrides, "train.validation_queries=60"
    )
    full_run = train_model(
        "two_tower", tmp_path / "full", *genre_overrides, "train.validation_queries=999"
    )

    sampled_recall = read_metric(sampled_run, "recall@10")
    full_recall = read_metric(full_run, "recall@10")
    assert sampled_recall != full_recall
    assert sampled_recall == pytest.approx(full_recall, abs=0.15)
