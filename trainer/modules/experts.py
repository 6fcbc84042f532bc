"""Mixture-of-experts layers, for models with several labels."""

import torch
from torch import nn

from ..config.dense import ExpertOptions, MlpOptions
from .mlp import build_mlp


class Gate(nn.Module):
    """Mixes the outputs of experts, with softmax weights computed from an input vector."""

    def __init__(self, width: int, expert_count: int) -> None:
        super().__init__()
        self.scores = nn.Linear(width, expert_count)

    def forward(self, gate_inputs: torch.Tensor, expert_outputs: torch.Tensor) -> torch.Tensor:
        """Map [batch, width] and [batch, experts, expert width] to [batch, expert width]."""
        weights = self.scores(gate_inputs).softmax(1)
        return (weights[..., None] * expert_outputs).sum(1)


class Experts(nn.ModuleList):
    """`count` independent MLPs that receive the same input."""

    def __init__(self, count: int, widths: list[int], options: MlpOptions) -> None:
        super().__init__(build_mlp(widths, options) for _ in range(count))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        """Map [batch, widths[0]] to [batch, experts, widths[-1]]."""
        return torch.stack([expert(inputs) for expert in self], 1)


class LabelTowers(nn.ModuleList):
    """One MLP for each of `count` labels, which computes that label's logit."""

    def __init__(self, count: int, width: int, options: ExpertOptions) -> None:
        widths = [width, *options.tower]
        super().__init__(
            build_mlp(widths, options).append(nn.Linear(widths[-1], 1)) for _ in range(count)
        )

    def forward(self, vectors: list[torch.Tensor]) -> torch.Tensor:
        """Map one [batch, width] tensor per label to [batch, labels] logits."""
        logits = [tower(vector) for tower, vector in zip(self, vectors, strict=True)]
        return torch.cat(logits, 1)
