"""DeepFM (Guo et al., 2017): a factorization machine beside an MLP."""

import torch
from torch import nn

from ..config.dense import ClickConfig, MlpOptions
from ..modules.inputs import Inputs, Shape
from ..modules.mlp import build_mlp
from ..tasks.ranking.model import MlpClickDefinition


class Config(ClickConfig):
    model: MlpOptions


class DeepFM(nn.Module):
    def __init__(self, options: MlpOptions, shape: Shape) -> None:
        super().__init__()
        widths = [shape.flat, *options.hidden]
        self.deep = nn.Sequential(build_mlp(widths, options), nn.Linear(widths[-1], shape.outputs))
        # First-order terms are computed from the vectors, which saves a second table per field.
        self.linear = nn.Linear(shape.flat, shape.outputs, bias=False)

    def forward(self, inputs: Inputs) -> torch.Tensor:
        fields = inputs.fields
        flat = inputs.flat()
        # The sum of the dot products of all pairs of fields, in linear time.
        pairs = (fields.sum(1).square() - fields.square().sum(1)).sum(1, keepdim=True) / 2
        return self.linear(flat) + pairs + self.deep(flat)


class DeepFMDefinition(MlpClickDefinition):
    NETWORK = DeepFM
