"""The contract between a model definition and the engine."""

import copy
import sys

import pytest

from shardvec.trainer import models
from shardvec.trainer.config import loader
from shardvec.trainer.engine import training
from shardvec.trainer.models.registry import load_model
from tests.support import evaluate_on_file, predict_on_file

NEW_MODULE = '''
"""An MLP on the concatenated fields."""

from torch import nn

from ..config.dense import ClickConfig, MlpOptions
from ..modules.mlp import build_mlp
from ..tasks.ranking.model import MlpClickDefinition


class Config(ClickConfig):
    model: MlpOptions


class Network(nn.Module):
    def __init__(self, options, shape):
        super().__init__()
        widths = [shape.flat, *options.hidden]
        head = nn.Linear(widths[-1], shape.outputs)
        self.layers = nn.Sequential(build_mlp(widths, options), head)

    def forward(self, inputs):
        return self.layers(inputs.flat())


class Definition(MlpClickDefinition):
    NETWORK = Network
'''
NEW_CONFIG = """
data: {min_count: 2, transform: buckets}
model: {kind: new_mlp, dim: 16, hidden: [64]}
train: {lr: 0.05, dense_lr: 0.003}
"""


@pytest.fixture
def new_kind(tmp_path, monkeypatch):
    """Install the module and the config as if they were in trainer/models/ and configs/."""
    kind = "new_mlp"
    config_path = tmp_path / f"{kind}.yaml"
    config_path.write_text(NEW_CONFIG)
    (tmp_path / f"{kind}.py").write_text(NEW_MODULE)

    configs = loader.list_shipped_configs() | {kind: config_path}
    monkeypatch.setattr(models, "__path__", [*models.__path__, str(tmp_path)])
    monkeypatch.setattr(loader, loader.list_shipped_configs.__name__, lambda: configs)
    yield kind
    sys.modules.pop(f"{models.__name__}.{kind}", None)


@pytest.mark.any_device
def test_new_click_model_needs_only_a_short_module_and_a_yaml_file(
    new_kind, train_model, world, click_overrides, click_log, tmp_path
):
    assert len(NEW_MODULE.splitlines()) < 40

    run_dir = train_model(new_kind, tmp_path / "run", *click_overrides)

    assert evaluate_on_file(world, run_dir, click_log)["auc"] > 0.6
    assert len(predict_on_file(world, run_dir, click_log)["score"]) == 12_000


def test_training_leaves_the_config_of_the_definition_unchanged(click_overrides, world, tmp_path):
    model = load_model("dcnv2", [*click_overrides, f"run_dir={tmp_path}", "train.stop_at_step=1"])
    expected = copy.deepcopy(model.config)

    training.train(model, world)

    assert model.config == expected
