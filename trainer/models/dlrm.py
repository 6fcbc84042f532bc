"""DLRM (Naumov et al., 2019): an MLP on the dot products of all pairs of fields."""

import torch
from pydantic import Field
from torch import nn

from ...sharding.errors import UserError
from ..config.dense import ClickConfig, MlpOptions, Widths
from ..modules.inputs import Inputs, Shape
from ..modules.interactions import compute_pairwise_dots
from ..modules.mlp import build_mlp
from ..tasks.ranking.model import MlpClickDefinition


class Options(MlpOptions):
    bottom: Widths = Field(
        description=(
            "The MLP that embeds the numeric inputs has hidden layers of these widths, followed by "
            "a layer of width `model.dim`."
        )
    )


class Config(ClickConfig):
    model: Options


class DLRM(nn.Module):
    def __init__(self, options: Options, shape: Shape) -> None:
        super().__init__()
        bottom_widths = [shape.numeric, *options.bottom, shape.dim]
        self.bottom = build_mlp(bottom_widths, options) if shape.numeric else None
        vector_count = len(shape.fields) + (1 if shape.numeric else 0)
        if vector_count < 2:
            raise UserError("DLRM needs two features or more. Try dcnv2.")
        pair_count = vector_count * (vector_count - 1) // 2
        widths = [pair_count + (shape.dim if shape.numeric else 0), *options.hidden]
        self.top = nn.Sequential(build_mlp(widths, options), nn.Linear(widths[-1], shape.outputs))

    def forward(self, inputs: Inputs) -> torch.Tensor:
        if self.bottom is None:
            return self.top(compute_pairwise_dots(inputs.fields[:, :1], inputs.fields[:, 1:]))
        numbers = self.bottom(inputs.numeric)
        products = compute_pairwise_dots(numbers[:, None], inputs.fields)
        return self.top(torch.cat([numbers, products], dim=1))


class DLRMDefinition(MlpClickDefinition):
    NETWORK = DLRM
