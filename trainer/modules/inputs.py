"""The inputs of a click model's network, and their shape."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from ...sharding.errors import UserError, suggest_alternative


class Inputs(NamedTuple):
    """A batch of features whose embeddings have been looked up.

    Attributes:
        fields: [batch, fields, dim]. One vector for each column of ids or buckets.
        numeric: [batch, numeric]. The other numeric columns, transformed, and then the vectors.
        history: [batch, history_length, dim]. For a click model, the latest item comes first.
        history_mask: [batch, history_length] bool, false for padding.
    """

    fields: torch.Tensor
    numeric: torch.Tensor
    history: torch.Tensor
    history_mask: torch.Tensor

    def flat(self) -> torch.Tensor:
        """Concatenate the fields and the numeric features into [batch, Shape.flat]."""
        fields = self.fields.flatten(1)
        if not self.numeric.shape[1]:
            return fields
        return torch.cat([fields, self.numeric], dim=1)


@dataclass(frozen=True)
class Shape:
    """The sizes from which a network is built.

    Attributes:
        fields: The names of the fields, in the order of `Inputs.fields`.
        dim: The width of each field's vector.
        numeric: The width of `Inputs.numeric`.
        outputs: The number of labels, each of which needs one output.
    """

    fields: list[str]
    dim: int
    numeric: int
    outputs: int = 1

    @property
    def flat(self) -> int:
        """The width of `Inputs.flat()`."""
        return len(self.fields) * self.dim + self.numeric

    def position(self, column: str) -> int:
        """Return the index of `column` in `fields`, or raise UserError if it is not a field."""
        if column not in self.fields:
            suggestion = suggest_alternative(column, self.fields)
            raise UserError(f"The model names {column!r}, which is not a field. {suggestion}")
        return self.fields.index(column)


class ProjectedNetwork(nn.Module):
    """Projects fields of different `widths` to `dim`, and then applies a network.

    It receives `Inputs.fields` concatenated, as [batch, 1, sum(widths)]. The attribute names
    `layers` and `maps` are keys in checkpoints.
    """

    def __init__(self, widths: list[int], dim: int, network: nn.Module) -> None:
        super().__init__()
        self.widths = widths
        self.layers = network
        self.maps = nn.ModuleList(
            nn.Identity() if width == dim else nn.Linear(width, dim, bias=False) for width in widths
        )

    def forward(self, inputs: Inputs) -> torch.Tensor:
        fields = inputs.fields[:, 0].split(self.widths, 1)
        projected_fields = torch.stack(
            [project(field) for project, field in zip(self.maps, fields, strict=True)], 1
        )
        return self.layers(inputs._replace(fields=projected_fields))
