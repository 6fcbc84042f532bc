"""MMoE (Ma et al., 2018): shared experts, mixed by a separate gate for each label."""

import torch
from torch import nn

from ..config.dense import ClickConfig, EpochDefaults, ExpertOptions
from ..modules.experts import Experts, Gate, LabelTowers
from ..modules.inputs import Inputs, Shape
from ..tasks.ranking.model import MlpClickDefinition


class Config(ClickConfig):
    EPOCHS = EpochDefaults(without_validation=3, with_validation=10, patience=2)

    model: ExpertOptions


class MMoE(nn.Module):
    def __init__(self, options: ExpertOptions, shape: Shape) -> None:
        super().__init__()
        self.experts = Experts(options.experts, [shape.flat, *options.hidden], options)
        self.gates = nn.ModuleList(Gate(shape.flat, options.experts) for _ in range(shape.outputs))
        self.towers = LabelTowers(shape.outputs, options.hidden[-1], options)

    def forward(self, inputs: Inputs) -> torch.Tensor:
        flat = inputs.flat()
        experts = self.experts(flat)
        return self.towers([gate(flat, experts) for gate in self.gates])


class MMoEDefinition(MlpClickDefinition):
    NETWORK = MMoE
    RESTARTS_TABLES_ON_SPARSE_DATA = True  # it trains for several epochs by default
