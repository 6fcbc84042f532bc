"""Merging a model's defaults, a YAML file and overrides into a validated config."""

from pathlib import Path

import pytest

from shardvec.sharding.errors import UserError
from shardvec.trainer.config.loader import dump_yaml
from tests.unit.trainer.config.support import REQUIRED_OVERRIDES, load_click_config, load_config

# YAML would read these names as an integer, a boolean and floats.
AMBIGUOUS_NAME_OVERRIDES = [
    "data.categorical=[007,no,1.50]",
    "data.features.no={separator: ',', table: 1e3}",
]


def test_overrides_take_precedence_over_the_file_and_the_file_over_defaults(tmp_path):
    path = tmp_path / "my.yaml"
    path.write_text("model: {kind: sgns, dim: 50, window: 3}\ntrain:\n")

    config = load_config(path, *REQUIRED_OVERRIDES, "model.dim=7", "train.lr=1e-3")

    assert (config.model.dim, config.model.window, config.model.negatives) == (7, 3, 5)
    assert (config.train.lr, config.train.epochs) == (0.001, 5)


@pytest.mark.parametrize(
    "file_name", ["*.txt", "a b #2.txt", 'it\'s: "x"', "2024", "no", "a=b", "[1].txt"]
)
def test_path_override_is_not_parsed_as_yaml(file_name):
    config = load_click_config("dlrm", f"data.train={file_name}")
    assert config.data.train == [Path.cwd() / file_name]


def test_column_names_are_not_converted_to_numbers_or_booleans():
    config = load_click_config("dcnv2", *AMBIGUOUS_NAME_OVERRIDES)
    assert config.data.categorical == ["007", "no", "1.50"]


def test_dumped_config_loads_with_the_same_values(tmp_path):
    config = load_click_config("dcnv2", *AMBIGUOUS_NAME_OVERRIDES, "data.valid=b")
    path = tmp_path / "config.yaml"
    path.write_text(dump_yaml(config))

    assert load_config(path).model_dump() == config.model_dump()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.dims=8", "Unknown key model.dims. Did you mean 'model.dim'"),
        ("trian.lr=1", "Unknown key trian.lr. Did you mean 'train.lr'"),
        ("model.dim=big", "model.dim: .*integer.*'big'"),
        ("model.dim=0", "model.dim: .*greater than or equal to 1"),
        ("train.lr=nan", "train.lr: .*finite"),
        ("train.device=gpu", "train.device: .*'cuda'"),
        ("model.kind=dcn2", "Did you mean 'dcnv2'"),
        ("data.label=", "data.label is required"),
        ("data.encoding=klingon", "unknown encoding"),
        ("data.features.x.mapping=hash", "both need it"),
        ("epochs", "key=value"),
        ("data.numeric=[a,[b]", "not valid YAML"),
    ],
)
def test_invalid_override_is_rejected_with_an_explanation(override, message):
    with pytest.raises(UserError, match=message):
        load_click_config("dcnv2", override)
