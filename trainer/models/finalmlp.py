"""FinalMLP (Mao et al., 2023): two MLPs on differently gated inputs, fused bilinearly."""

from typing import Self

import torch
from pydantic import Field, model_validator
from torch import nn

from ..config.base import Names
from ..config.dense import ClickConfig, MlpOptions, Widths
from ..modules.inputs import Inputs, Shape
from ..modules.mlp import build_mlp
from ..tasks.ranking.model import MlpClickDefinition


class Options(MlpOptions):
    second_hidden: Widths = Field(
        description=(
            "The second MLP has one hidden layer for each of these widths. `model.hidden` "
            "describes the first."
        )
    )
    heads: int = Field(
        ge=1,
        description=(
            "The bilinear fusion splits the output of each MLP into this many heads. It must "
            "divide the last width of both MLPs."
        ),
    )
    gate_hidden: int = Field(
        64, ge=1, description="A gate with input fields has a hidden layer of this width."
    )
    gate: Names = Field(
        [],
        description=(
            "The first MLP's gate is computed from these fields, such as the user. Without any, it "
            "is a learned constant."
        ),
    )
    second_gate: Names = Field(
        [],
        description=(
            "The second MLP's gate is computed from these fields, such as the item. Without any, "
            "it is a learned constant."
        ),
    )

    @model_validator(mode="after")
    def _check_heads_divide_widths(self) -> Self:
        if any(
            not widths or widths[-1] % self.heads for widths in [self.hidden, self.second_hidden]
        ):
            raise ValueError("heads must divide the last widths of hidden and second_hidden")
        return self


class Config(ClickConfig):
    model: Options


class Stream(nn.Module):
    """An MLP on gated inputs. It returns its last layer's output and its logits."""

    def __init__(self, options: Options, shape: Shape, hidden: list[int], gate: list[str]) -> None:
        super().__init__()
        self.gate_field_indices = [shape.position(name) for name in gate]
        # A gate without input fields is a learned constant.
        self.constant = None if gate else nn.Parameter(torch.zeros(shape.flat))
        self.gate = nn.Sequential()
        if gate:
            self.gate = build_mlp([len(gate) * shape.dim, options.gate_hidden])
            self.gate.append(nn.Linear(options.gate_hidden, shape.flat))
        self.mlp = build_mlp([shape.flat, *hidden], options)
        self.linear = nn.Linear(hidden[-1], shape.outputs)

    def forward(self, inputs: Inputs) -> tuple[torch.Tensor, torch.Tensor]:
        gate_fields = [inputs.fields[:, index] for index in self.gate_field_indices]
        context = torch.cat(gate_fields, dim=1) if gate_fields else self.constant
        output = self.mlp(inputs.flat() * (2 * self.gate(context).sigmoid()))
        return output, self.linear(output)


class FinalMLP(nn.Module):
    def __init__(self, options: Options, shape: Shape) -> None:
        super().__init__()
        self.first = Stream(options, shape, options.hidden, options.gate)
        self.second = Stream(options, shape, options.second_hidden, options.second_gate)
        first_width = options.hidden[-1] // options.heads
        second_width = options.second_hidden[-1] // options.heads
        self.fusion = nn.Parameter(
            torch.zeros(options.heads, first_width, second_width * shape.outputs)
        )

    def forward(self, inputs: Inputs) -> torch.Tensor:
        x, x_logit = self.first(inputs)
        y, y_logit = self.second(inputs)
        # For each label, the sum over the heads of the bilinear form x_h W_h y_h.
        heads, width, _ = self.fusion.shape
        mapped = torch.einsum("bhi,hij->bhj", x.unflatten(1, (heads, width)), self.fusion)
        products = mapped.unflatten(2, (x_logit.shape[1], -1)) * y.unflatten(1, (heads, 1, -1))
        return x_logit + y_logit + products.sum((1, 3))


class FinalMLPDefinition(MlpClickDefinition):
    NETWORK = FinalMLP
