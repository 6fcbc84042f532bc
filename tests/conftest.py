import os
import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import settings

from shardvec.launch.demo_data import write_synthetic_clicks
from shardvec.sharding.comm.rendezvous import Rendezvous
from shardvec.sharding.comm.world import World
from shardvec.trainer.engine import training
from shardvec.trainer.models.registry import load_model
from tests.support import write_topics

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the tests for a GPU, and only those")


def pytest_configure(config):
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # spinning threads would starve parallel tests
    if not config.getoption("gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # tests start more ranks than a machine has GPUs
        os.environ["TRITON_INTERPRET"] = "1"


def pytest_ignore_collect(collection_path, config):
    """A GPU's host need not have the peers that other tests import."""
    is_test = collection_path.name.startswith("test_") and collection_path.suffix == ".py"
    if config.getoption("gpu") and is_test:
        return not re.search(r"mark\.(gpu|any_device)", collection_path.read_text())
    return None


def pytest_collection_modifyitems(config, items):
    def is_selected(item):
        marks = {mark.name for mark in item.iter_markers()}
        return "any_device" in marks or ("gpu" in marks) == config.getoption("gpu")

    config.hook.pytest_deselected(items=[item for item in items if not is_selected(item)])
    items[:] = filter(is_selected, items)


@pytest.fixture(scope="session")
def world(pytestconfig):
    device = "cuda" if pytestconfig.getoption("gpu") else "cpu"
    return World.from_rendezvous(Rendezvous.from_environment(), device, timeout_seconds=60)


@pytest.fixture(scope="session")
def train_model(world):
    """Train in this process, on one rank. Returns the run directory."""

    def train(kind, run_dir, *overrides, exchanges=False):
        model = load_model(kind, [f"run_dir={run_dir}", *overrides])
        training.train(model, replace(world, uses_exchange=exchanges))
        return run_dir

    return train


@pytest.fixture(scope="session")
def word_model_overrides(tmp_path_factory):
    """Overrides that train any word model on a small corpus."""
    # GloVe learns only from pairs that occur, so it needs some that occur rarely.
    corpus = write_topics(tmp_path_factory.mktemp("corpus") / "topics.txt", noise_fraction=0.1)
    return [f"data.train={corpus}", f"data.cache={corpus.parent}/cache", "model.dim=20"]


@pytest.fixture(scope="session")
def sgns_overrides(tmp_path_factory):
    """Overrides that train `sgns` on a corpus without noise."""
    corpus = write_topics(tmp_path_factory.mktemp("corpus") / "topics.txt")
    return [f"data.train={corpus}", "data.sample=0", "model.dim=20", "train.epochs=2"]


@pytest.fixture(scope="session")
def click_log(tmp_path_factory):
    path = tmp_path_factory.mktemp("clicks") / "clicks.csv"
    write_synthetic_clicks(path, row_count=12_000)
    return path


@pytest.fixture(scope="session")
def click_overrides(click_log):
    """Overrides that train a small click model."""
    columns = ["data.label=click", "data.categorical=[user,item]", "data.numeric=[price]"]
    return [f"data.train={click_log}", *columns, "model.dim=6", "model.hidden=[16]"]


@pytest.fixture(scope="session")
def word_run(train_model, sgns_overrides, tmp_path_factory):
    return train_model("sgns", tmp_path_factory.mktemp("words"), *sgns_overrides, "train.threads=1")


@pytest.fixture(scope="session")
def copy_to_device(world):
    """Copies an array to the device, with unsigned numbers read as signed."""

    def copy_array(array):
        signed = array.view(f"i{array.itemsize}") if array.dtype.kind == "u" else array
        return torch.tensor(signed, device=world.device)

    return copy_array


@pytest.fixture(scope="session")
def two_tower_overrides(tmp_path_factory):
    """Overrides for two towers. A user has 12 of the 20 items that end in the same digit."""
    path = tmp_path_factory.mktemp("pairs") / "log.csv"
    random = np.random.default_rng(0)
    pairs = [
        (user, 10 * tens + user % 10) for user in range(300) for tens in random.permutation(20)[:12]
    ]
    rows = (f"u{user},{item},g{item % 10},{item % 7}.5\n" for user, item in pairs)
    path.write_text("user,item,genre,price\n" + "".join(rows))
    columns = ["data.user=user", "data.item=item", "data.split.valid=0.2", "model.dim=8"]
    return [
        f"data.train={path}",
        *columns,
        "train.epochs=8",
        "train.batch_size=200",
        "train.lr=0.05",
        "model.temperature=0.3",
    ]


@pytest.fixture(scope="session")
def sequence_overrides(tmp_path_factory):
    """Overrides for a sequence model. Each list steps up or down through a cycle of 30 items."""
    path = tmp_path_factory.mktemp("walks") / "walks.parquet"
    random = np.random.default_rng(0)
    lists = [(random.integers(30) + (-1) ** n * np.arange(n % 19)) % 30 for n in range(700)]
    pq.write_table(pa.table({"items": lists}), path)
    columns = ["data.column=items", "data.split.valid=0.2", "model.length=8", "model.negatives=20"]
    return [f"data.train={path}", *columns, "model.dim=16", "model.layers=1"]
