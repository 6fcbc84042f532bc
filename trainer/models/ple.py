"""PLE (Tang et al., 2020): at each level, a label mixes shared and label-specific experts."""

import torch
from pydantic import Field
from torch import nn

from ..config.dense import ClickConfig, EpochDefaults, ExpertOptions
from ..modules.experts import Experts, Gate, LabelTowers
from ..modules.inputs import Inputs, Shape
from ..tasks.ranking.model import MlpClickDefinition


class Options(ExpertOptions):
    own_experts: int = Field(
        ge=1,
        le=64,
        description="At each level, each label has this many experts that no other label uses.",
    )
    levels: int = Field(
        ge=1, le=8, description="The model stacks this many levels of experts and gates."
    )


class Config(ClickConfig):
    EPOCHS = EpochDefaults(without_validation=3, with_validation=10, patience=2)

    model: Options


class Level(nn.Module):
    """Maps one vector for each label, followed by a shared vector, to the same.

    The last level returns no shared vector.
    """

    def __init__(self, options: Options, width: int, label_count: int, is_last: bool) -> None:
        super().__init__()
        widths = [width, *options.hidden]
        specific_count = options.own_experts
        shared_count = options.experts
        group_sizes = [specific_count] * label_count + [shared_count]
        self.experts = nn.ModuleList(Experts(size, widths, options) for size in group_sizes)
        self.gates = nn.ModuleList(
            Gate(width, specific_count + shared_count) for _ in range(label_count)
        )
        self.shared_gate = None if is_last else Gate(width, sum(group_sizes))

    def forward(self, vectors: list[torch.Tensor]) -> list[torch.Tensor]:
        outputs = [experts(vector) for experts, vector in zip(self.experts, vectors, strict=True)]
        shared_outputs = outputs[-1]
        mixed = [
            gate(vector, torch.cat([specific_outputs, shared_outputs], 1))
            for gate, vector, specific_outputs in zip(self.gates, vectors, outputs, strict=False)
        ]
        if self.shared_gate is not None:
            mixed.append(self.shared_gate(vectors[-1], torch.cat(outputs, 1)))
        return mixed


class PLE(nn.Module):
    def __init__(self, options: Options, shape: Shape) -> None:
        super().__init__()
        expert_width = options.hidden[-1]
        self.levels = nn.Sequential()
        for index in range(options.levels):
            input_width = shape.flat if index == 0 else expert_width
            is_last = index == options.levels - 1
            self.levels.append(Level(options, input_width, shape.outputs, is_last))
        self.towers = LabelTowers(shape.outputs, expert_width, options)

    def forward(self, inputs: Inputs) -> torch.Tensor:
        return self.towers(self.levels([inputs.flat()] * (len(self.towers) + 1)))


class PLEDefinition(MlpClickDefinition):
    NETWORK = PLE
    RESTARTS_TABLES_ON_SPARSE_DATA = True  # it trains for several epochs by default
