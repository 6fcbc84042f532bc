"""Applying derived defaults to a config, and reading the resume rule of a setting."""

import pytest

from shardvec.sharding.errors import UserError
from shardvec.trainer.config.base import OnResume
from shardvec.trainer.config.resolution import get_resume_rule, resolve_config
from shardvec.trainer.models.registry import get_config_class
from tests.unit.trainer.config.support import load_click_config

DERIVED_DEFAULTS = {"train.l2": 4000, "train.epochs": 16}


@pytest.fixture
def user_config():
    return load_click_config("dcnv2", "data.valid=b", "train.l2=3")


def test_derived_defaults_replace_only_values_that_the_user_did_not_set(user_config):
    train = resolve_config(user_config, DERIVED_DEFAULTS).train
    assert (train.l2, train.epochs, train.patience) == (3, 16, 2)


def test_resolved_config_records_the_origin_of_its_values(user_config):
    resolved = resolve_config(user_config, DERIVED_DEFAULTS)

    assert resolved.derived_defaults == {"train.epochs": 16}
    assert resolved.is_set_by_user("train.l2")
    assert not resolved.is_set_by_user("train.epochs")


def test_resolving_leaves_the_original_config_unchanged(user_config):
    resolve_config(user_config, DERIVED_DEFAULTS)

    assert user_config.train.epochs == 10
    assert user_config.derived_defaults == {}


@pytest.mark.parametrize(
    ("derived_defaults", "message"),
    [
        ({"train.epochs": -5}, "train.epochs: .*greater than or equal to 1; got '-5'"),
        ({"train.epoch": 3}, "Unknown key train.epoch. Did you mean 'train.epochs'"),
        ({"model.heads": 7}, "heads must divide"),
    ],
)
def test_derived_defaults_are_validated(derived_defaults, message):
    config = load_click_config("finalmlp")
    with pytest.raises(UserError, match=message):
        resolve_config(config, derived_defaults)


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("model.dim", OnResume.FIXED),
        ("data.features.user.min_count", OnResume.FIXED),
        ("train.dense_lr", OnResume.ADJUSTABLE),
        ("train.epochs", OnResume.FREE),
        ("data.features.user.max_ids", OnResume.FREE),
        ("warm_start.vectors.user", OnResume.FREE),
    ],
)
def test_resume_rule_is_read_from_the_field(key, expected):
    assert get_resume_rule(get_config_class("dcnv2"), key) is expected
