"""DCNv2 (Wang et al., 2021): explicit feature crosses beside an MLP."""

from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import nn

from ..config.dense import ClickConfig, MlpOptions, Widths
from ..modules.inputs import Inputs, Shape
from ..modules.mlp import build_mlp
from ..tasks.ranking.model import MlpClickDefinition


class Options(MlpOptions):
    cross_layers: int = Field(
        ge=0,
        le=64,
        description=(
            "The cross network has this many layers. Each raises the degree of the feature crosses "
            "by one."
        ),
    )
    cross_rank: int | None = Field(
        None,
        ge=1,
        description="If this is set, each cross layer's matrix is factorized with this rank.",
    )
    bottom: Widths = Field(
        [],
        description=(
            "If this lists any widths, the numeric inputs first pass through an MLP with those "
            "layers."
        ),
    )
    stacked: bool = Field(
        False,
        description=(
            "If true, the MLP reads the output of the cross network. Otherwise, the two run in "
            "parallel."
        ),
    )


class Config(ClickConfig):
    model: Options


class DCNv2(nn.Module):
    def __init__(self, options: Options, shape: Shape) -> None:
        super().__init__()
        bottom_widths = [shape.numeric, *options.bottom] if shape.numeric else [0]
        self.bottom = build_mlp(bottom_widths, options)
        width = len(shape.fields) * shape.dim + bottom_widths[-1]
        self.crosses = nn.ModuleList(
            _build_cross_layer(width, options.cross_rank) for _ in range(options.cross_layers)
        )
        deep_widths = [width, *options.hidden]
        self.deep = build_mlp(deep_widths, options)
        self.is_stacked = options.stacked
        head_width = deep_widths[-1] if self.is_stacked else width + deep_widths[-1]
        self.head = nn.Linear(head_width, shape.outputs)

    def forward(self, inputs: Inputs) -> torch.Tensor:
        features = inputs._replace(numeric=self.bottom(inputs.numeric)).flat()
        crossed = features
        for cross in self.crosses:
            crossed = crossed.addcmul(features, cross(crossed))  # x + x0 * (W x + b)
        if self.is_stacked:
            return self.head(self.deep(crossed))
        return self.head(torch.cat([crossed, self.deep(features)], dim=1))


def _build_cross_layer(width: int, rank: int | None) -> nn.Module:
    if rank:
        return nn.Sequential(nn.Linear(width, rank, bias=False), nn.Linear(rank, width))
    return nn.Linear(width, width)


class DCNv2Definition(MlpClickDefinition):
    NETWORK = DCNv2
    EXTRA_DENSE_DATA_DEFAULTS: ClassVar[dict[str, Any]] = {"model.hidden": [400]}
