"""The base definitions of click models, which differ only in their networks and defaults."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, cast

import torch
from torch import nn

from ....sharding.checkpoint.reader import Checkpoint
from ....sharding.errors import UserError, suggest_alternative
from ...config.dense import MAX_WIDTH, ClickConfig, MlpOptions
from ...data.batches import History
from ...data.prepared import DataSummary
from ...modules.heads import Heads
from ...modules.input_spec import InputSpec
from ...modules.inputs import Inputs, Shape
from ...runs.state import RunState
from ..dense.model import DenseDefinition
from ..dense.serving import ServingSpec
from ..dense.sharded import ModelContext
from ..model import JoinRanks
from .sharded import ShardedRanker

# Data is dense if it has at least this many examples for each table row, and sparse otherwise.
_DENSE_EXAMPLES_PER_ROW = 16
_MIN_DENSE_EXAMPLES = 50_000
_MAX_MULTI_EPOCH_EXAMPLES = 5_000_000  # more would make many epochs slow
# After batch normalization, a strong L2 penalty shrinks only rare ids' rows, not all inputs.
_DENSE_DATA_DEFAULTS = {
    "model.batch_norm": True,
    "train.l2": 4000.0,
    "train.schedule": "linear",
    "train.epochs": 16,
    "train.patience": None,
}


class ClickDefinition(DenseDefinition):
    """Predicts labels from ids and numbers. A subclass needs only to set `NETWORK`."""

    # Built from the `model` settings and the `Shape`. It maps `Inputs` to [batch, labels] logits.
    NETWORK: Callable[[Any, Shape], nn.Module]
    # Whether every step runs the same operations, so that a GPU can replay it as a CUDA graph.
    IS_STATIC = True
    # Whether sparse data sets `train.restart_tables` even with a single label.
    RESTARTS_TABLES_ON_SPARSE_DATA = False
    BATCHES_PER_GPU = 2
    config: ClickConfig

    def build_network(self, shape: Shape, directory: Path) -> nn.Module:
        return self.NETWORK(self.config.model, shape)

    def build_heads(self, data: DataSummary) -> Heads:
        """Build the loss and the link function of each label."""
        heads = data.features.heads
        return Heads(heads, [self.config.data.get_head_options(head.column) for head in heads])

    def get_history(self) -> History | None:
        """Return the list column that the network reads as `Inputs.history`, and its length."""
        return None

    def get_input_spec(self, data: DataSummary) -> InputSpec:
        history = self.get_history()
        list_columns = [feature.column for feature in data.features.ids if feature.is_list]
        if history and history.column not in list_columns:
            hint = (
                suggest_alternative(history.column, list_columns)
                if list_columns
                else "The data has none."
            )
            raise UserError(f"model.history must name a column of lists. {hint}")
        return InputSpec(data.features, self.config.model.dim, history)

    def build_dense_layers(self, data: DataSummary, directory: Path) -> nn.Module:
        inputs = self.get_input_spec(data)
        return inputs.add_projections(self.build_network(inputs.shape, directory))

    def list_input_specs(self, data: DataSummary) -> list[InputSpec]:
        return [self.get_input_spec(data)]

    def build_sharded_model(self, context: ModelContext) -> ShardedRanker:
        inputs = self.get_input_spec(context.data)
        return ShardedRanker(context, inputs, self.build_heads(context.data), self.IS_STATIC)

    def build_serving_spec(
        self, checkpoint: Checkpoint, layers: nn.Module, join: JoinRanks
    ) -> ServingSpec:
        data = RunState.from_checkpoint(checkpoint).data
        labels = [head.column for head in data.features.heads]
        scores = _Scores(layers, self.build_heads(data))
        return ServingSpec(scores, self.get_input_spec(data), {"labels": labels})

    def get_data_defaults(self, data: DataSummary) -> dict[str, Any]:
        """On sparse data, tables overfit in their second epoch. Dense data rewards many epochs."""
        example_count = data.examples["train"]
        if example_count > _MAX_MULTI_EPOCH_EXAMPLES:
            return {}

        row_count = sum(table.size for table in data.features.tables.values())
        if example_count < _DENSE_EXAMPLES_PER_ROW * row_count:
            should_restart = self.RESTARTS_TABLES_ON_SPARSE_DATA or len(data.features.heads) > 1
            return {"train.restart_tables": True} if should_restart else {}
        if example_count >= _MIN_DENSE_EXAMPLES and not self.config.data.incremental:
            return self.get_dense_data_defaults()
        return {}

    def get_dense_data_defaults(self) -> dict[str, Any]:
        return {}

    def get_warm_start_defaults(self, data: DataSummary) -> dict[str, Any]:
        """The earlier data has already applied its fraction of the L2 penalty."""
        example_count = data.examples["train"]
        new_fraction = example_count / (example_count + data.source_example_count)
        defaults = {"train.l2": float(f"{self.config.train.l2 * new_fraction:.2g}")}
        if not self.config.data.has_validation:
            defaults["train.epochs"] = 1
        return defaults

    def get_search_space(self) -> dict[str, Any]:
        l2 = max(self.config.train.l2, 0.1)
        return super().get_search_space() | {
            "train.l2": (l2 / 8, l2 * 8),
            "train.optimizer": ["rowwise_adagrad", "adagrad"],
        }


class MlpClickDefinition(ClickDefinition):
    """A click model whose `model` settings extend `MlpOptions`."""

    EXTRA_DENSE_DATA_DEFAULTS: ClassVar[dict[str, Any]] = {}

    def get_dense_data_defaults(self) -> dict[str, Any]:
        """They work only together, so none applies if the user set one of them."""
        if any(self.config.is_set_by_user(key) for key in _DENSE_DATA_DEFAULTS):
            return {}
        return _DENSE_DATA_DEFAULTS | self.EXTRA_DENSE_DATA_DEFAULTS

    def get_search_space(self) -> dict[str, Any]:
        widths = list(cast(MlpOptions, self.config.model).hidden)
        doubled_widths = [min(2 * width, MAX_WIDTH) for width in widths]
        return super().get_search_space() | {
            "model.hidden": [widths, doubled_widths],
            "model.dropout": [0, 0.2],
        }


class _Scores(nn.Module):
    """Maps `Inputs` to [batch, labels] scores, or to [batch] for a single label."""

    def __init__(self, layers: nn.Module, heads: Heads) -> None:
        super().__init__()
        self.layers = layers
        self.heads = heads

    def forward(self, inputs: Inputs) -> torch.Tensor:
        label_count = len(self.heads.weights)
        scores = self.heads(self.layers(inputs).reshape(-1, label_count))
        return scores if label_count > 1 else scores[:, 0]
