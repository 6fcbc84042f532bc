"""Models whose lists are summed by the owners of the rows train as they do on one rank."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardvec.launch.planning import describe_plan
from shardvec.trainer.models.registry import load_model
from tests.gpu.ranks import assert_same_training, read_log, train_on_gpu_ranks
from tests.support import read_summary

pytestmark = pytest.mark.any_device
ROW_COUNT = 3200
LIST_TABLE_SIZE = 200_000
TRAINING = ["train.precision=fp32", "train.batch_size=400", "train.epochs=1", "model.dim=64"]
EXPECTED_POOLED_TABLES = {
    "ragged": "ragged, weighted",
    "graph": "fixed",
    "frozen": "ragged, fixed",
    "history": "fixed",
    "widths": "fixed",
    "towers": "ragged, fixed",
}


def write_log(path):
    random = np.random.default_rng(0)
    ragged = [random.integers(LIST_TABLE_SIZE, size=random.integers(200)) for _ in range(ROW_COUNT)]
    weighted = [
        " ".join(
            f"w{key}:{weight:.2f}" for key, weight in zip(ids, random.random(20), strict=False)
        )
        for ids in ragged
    ]
    columns = {
        "label": random.integers(2, size=ROW_COUNT),
        "user": random.integers(500, size=ROW_COUNT),
        "item": random.integers(300, size=ROW_COUNT),
        "ragged": ragged,
        "fixed": list(random.integers(LIST_TABLE_SIZE, size=(ROW_COUNT, 100))),
        "weighted": weighted,
    }
    pq.write_table(pa.table(columns), path)


@pytest.fixture(scope="module")
def jobs(train_model, tmp_path_factory):
    """Each job's kind and settings, by name."""
    directory = tmp_path_factory.mktemp("lists")
    write_log(directory / "log.parquet")
    common = [f"data.train={directory}/log.parquet", "data.min_count=1", *TRAINING]
    clicks = [*common, "data.label=label", "model.hidden=[8]", "data.split.valid=0.1"]
    both_lists = [*clicks, "data.categorical=[item,ragged,fixed]"]
    source = train_model("dcnv2", directory / "source", *both_lists)
    weighted = "data.features.weighted={separator: ' ', weight_separator: ':'}"
    towers = ["data.user=user", "data.item=item", "train.l2=1"]
    return {
        "ragged": ["dcnv2", *clicks, "data.categorical=[item,ragged,weighted]", weighted],
        "graph": ["dlrm", *clicks, "data.categorical=[fixed,item]", "train.l2=0"],
        "frozen": [
            "dcnv2",
            *both_lists,
            f"warm_start.source={source}",
            "warm_start.freeze=[fixed]",
        ],
        "history": ["din", *both_lists, "model.history=ragged", "model.candidate=item"],
        "widths": ["dcnv2", *clicks, "data.categorical=[user,fixed]", "data.features.user.dim=8"],
        "towers": [
            "two_tower",
            *common,
            *towers,
            "data.user_features=[ragged]",
            "data.item_features=[fixed]",
        ],
    }


@pytest.fixture(scope="module")
def two_rank_runs(jobs, tmp_path_factory):
    directory = tmp_path_factory.mktemp("two-ranks")
    train_on_gpu_ranks(2, directory, jobs.items())
    return {name: directory / name for name in jobs}


@pytest.mark.parametrize("name", EXPECTED_POOLED_TABLES)
def test_two_ranks_train_as_one(train_model, jobs, two_rank_runs, tmp_path, name):
    kind, *settings = jobs[name]
    single_rank_run = train_model(kind, tmp_path, *settings)
    assert f"sum the lists of: {EXPECTED_POOLED_TABLES[name]}\n" in read_log(two_rank_runs[name])
    assert_same_training(two_rank_runs[name], single_rank_run, tolerance=2e-3)
    expected_metrics = read_summary(single_rank_run)["metrics"]
    assert read_summary(two_rank_runs[name])["metrics"] == pytest.approx(expected_metrics, abs=1e-3)


@pytest.mark.parametrize("name", ["graph", "widths"])
def test_several_groups_of_tables_replay_as_one_graph(two_rank_runs, name):
    assert "Steps replay as one CUDA graph" in read_log(two_rank_runs[name])


@pytest.mark.parametrize(("gpu_count", "is_pooled"), [(1, False), (2, True), (128, False)])
def test_the_plan_names_the_exchange(jobs, tmp_path, gpu_count, is_pooled):
    kind, *settings = jobs["graph"]
    model = load_model(kind, [*settings, f"run_dir={tmp_path}"])
    (line,) = [line for line in describe_plan(model, gpu_count, 80e9, 128e9) if "fixed:" in line]
    assert ("lists summed by the owners" in line) == is_pooled
