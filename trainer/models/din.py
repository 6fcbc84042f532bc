"""DIN (Zhou et al., 2018): the candidate item attends over the user's history."""

import torch
from pydantic import Field
from torch import nn

from ..config.dense import ClickConfig, MlpOptions
from ..data.batches import History
from ..modules.inputs import Inputs, Shape
from ..modules.mlp import build_mlp
from ..tasks.ranking.model import MlpClickDefinition


class Options(MlpOptions):
    history: str = Field(
        description=(
            "This column lists the user's past items, with the latest last. Give it the same table "
            "as `model.candidate`, with `data.features.*.table`."
        )
    )
    candidate: str = Field(description="This column holds the item to score.")
    history_length: int = Field(
        ge=1, le=4096, description="Attention covers at most this many of the latest past items."
    )
    attention_hidden: int = Field(
        32, ge=1, description="The attention network's hidden layer has this width."
    )


class Config(ClickConfig):
    model: Options


class DIN(nn.Module):
    def __init__(self, options: Options, shape: Shape) -> None:
        super().__init__()
        self.candidate_index = shape.position(options.candidate)
        width = options.attention_hidden
        self.attention = build_mlp([3 * shape.dim, width]).append(nn.Linear(width, 1))
        # Without it, the products of the small initial vectors would not affect the attention.
        self.norm = nn.LayerNorm(shape.dim)
        widths = [shape.flat + 2 * shape.dim, *options.hidden]
        self.top = nn.Sequential(build_mlp(widths, options), nn.Linear(widths[-1], shape.outputs))

    def forward(self, inputs: Inputs) -> torch.Tensor:
        history = self.norm(inputs.history)
        candidate = self.norm(inputs.fields[:, self.candidate_index, None])
        matches = history * candidate
        scores = self.attention(torch.cat([history, candidate.expand_as(history), matches], dim=2))
        mask = inputs.history_mask[:, :, None]
        weights = scores.masked_fill(~mask, -1e4).softmax(1) * mask
        interest = [
            (weights * inputs.history).sum(1),
            (weights * matches).sum(1) / matches.shape[2],
        ]
        return self.top(torch.cat([inputs.flat(), *interest], dim=1))


class DINDefinition(MlpClickDefinition):
    NETWORK = DIN
    config: Config

    def get_history(self) -> History:
        return History(self.config.model.history, self.config.model.history_length)
