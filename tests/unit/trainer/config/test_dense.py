"""The defaults that the settings of models with dense layers derive from each other."""

import pytest

from tests.unit.trainer.config.support import load_click_config


@pytest.mark.parametrize(
    ("overrides", "expected_epochs", "expected_patience"),
    [([], 1, None), (["data.valid=b"], 10, 2), (["data.valid=b", "train.epochs=4"], 4, None)],
)
def test_validation_data_enables_early_stopping_unless_epochs_are_set(
    overrides, expected_epochs, expected_patience
):
    train = load_click_config("dlrm", *overrides).train
    assert (train.epochs, train.patience) == (expected_epochs, expected_patience)
