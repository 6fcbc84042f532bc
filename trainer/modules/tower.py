"""The tower: a network that maps an example's features to one vector."""

import torch
from torch import nn

from ..config.dense import TowerOptions
from ..data.batches import History
from ..features.schema import Schema
from .encoder import SequenceEncoder
from .input_spec import InputSpec
from .inputs import Inputs
from .mlp import build_mlp

_MIN_SQUARED_NORM = 1e-24


def create_tower_input_spec(options: TowerOptions, schema: Schema) -> InputSpec:
    """Describe a tower's inputs.

    The sequence encoder reads the first list feature. Other lists are pooled, as are all lists if
    the encoder is `mean`.
    """
    list_columns = [feature.column for feature in schema.active_ids if feature.is_list]
    history = None
    if list_columns and options.encoder != "mean":
        history = History(list_columns[0], options.length, is_in_order=True)
    return InputSpec(schema, options.dim, history)


def build_tower(options: TowerOptions, spec: InputSpec) -> nn.Module:
    """Build a `Tower`, with the projections that fields of mixed widths need."""
    return spec.add_projections(Tower(options, spec))


class Tower(nn.Module):
    """Sums an example's feature vectors, and adds the output of an optional MLP over them.

    The attribute names of submodules are keys in checkpoints.
    """

    def __init__(self, options: TowerOptions, spec: InputSpec) -> None:
        super().__init__()
        shape = spec.shape
        self._history_field = shape.position(spec.history.column) if spec.history else 0
        self.encoder = SequenceEncoder(options, is_causal=False) if spec.history else None
        self.numbers = nn.Linear(shape.numeric, shape.dim, bias=False) if shape.numeric else None
        widths = [shape.flat, *options.hidden]
        self.mlp = (
            build_mlp(widths).append(nn.Linear(widths[-1], shape.dim)) if options.hidden else None
        )

        # Randomly initialized outputs would dominate the tables' small initial values.
        if self.numbers is not None:
            _zero_parameters(self.numbers)
        if self.mlp is not None:
            _zero_parameters(self.mlp[-1])

    def forward(self, inputs: Inputs) -> torch.Tensor:
        """Return [batch, dim] vectors, which are not normalized."""
        if self.encoder is not None:
            # The mean of the encoder's states replaces the list's pooled embedding.
            states = self.encoder(inputs.history, inputs.history_mask)
            mask = inputs.history_mask[..., None]
            fields = list(inputs.fields.unbind(1))
            fields[self._history_field] = (states * mask).sum(1) / mask.sum(1).clamp_min(1)
            inputs = inputs._replace(fields=torch.stack([field.float() for field in fields], dim=1))

        vectors = inputs.fields.sum(1)
        if self.numbers is not None:
            vectors = vectors + self.numbers(inputs.numeric)
        if self.mlp is not None:
            vectors = vectors + self.mlp(inputs.flat())
        return vectors


def normalize_vectors(vectors: torch.Tensor, length: float = 1) -> torch.Tensor:
    """Scale each row of `vectors` to the L2 norm `length`.

    The backward pass of `functional.normalize` takes twice as long as this one.
    """
    squared_norms = (vectors * vectors).sum(1, keepdim=True).clamp_min(_MIN_SQUARED_NORM)
    return vectors * (squared_norms.rsqrt() * length)


def _zero_parameters(module: nn.Module) -> None:
    for parameter in module.parameters():
        nn.init.zeros_(parameter)
