"""A config is immutable, including the lists and dicts in it."""

import copy
import pickle

import pytest
from pydantic import ValidationError

from shardvec.trainer.config.resolution import resolve_config
from tests.unit.trainer.config.support import load_click_config


@pytest.fixture
def config():
    user_config = load_click_config("dcnv2", "data.features.x.min_count=3")
    return resolve_config(user_config, {"model.hidden": [400]})


@pytest.mark.parametrize(
    "statement",
    [
        "config.seed = 1",
        "config.train.epochs = 3",
        "del config.train.lr",
        "config.data.features['x'].min_count = 9",
        "config.data.features['y'] = config.data.features['x']",
        "config.data.ignore.append('x')",
        "config.model.hidden[0] = 1",
        "config.user_keys = frozenset()",
    ],
)
def test_resolved_config_rejects_mutation(config, statement):
    expected = config.model_dump()

    with pytest.raises((ValidationError, TypeError)):
        exec(statement, {"config": config})

    assert config.model_dump() == expected


def test_config_equals_its_deep_copy(config):
    assert copy.deepcopy(config) == config


def test_config_equals_its_unpickled_copy(config):
    assert pickle.loads(pickle.dumps(config)) == config
