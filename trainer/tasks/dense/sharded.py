"""A model distributed over ranks: sharded tables, and a replica of the dense layers per rank.

A training step has three stages:

1. The function from `create_loader` reads the step's rows into a batch record, ahead of time.
2. `prepare_arguments` looks up the batch's table rows.
3. `compute_loss` applies the dense layers. Only this stage runs under DDP and autocast.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import nn

from ....sharding.comm.world import World
from ....sharding.errors import UserError
from ....sharding.planner import StorageSpec, TableSpec
from ....sharding.tables.bags import Bags
from ....sharding.tables.groups import create_tables
from ....sharding.tables.sharded import StepRoute
from ...arrays import Arrays
from ...config.dense import DenseConfig
from ...data.prepared import DataSummary, SourceState
from ..model import InferenceOptions
from ..task import Step, ValidationResult
from .array_layout import get_row_layouts

log = logging.getLogger(__name__)

# Consecutive steps, each with the row indices of its examples. See `LOADS_GLOBAL_BATCH`.
StepIndices = list[tuple[Step, np.ndarray]]


class ModelContext(NamedTuple):
    """Everything from which a `ShardedModel` is built.

    Attributes:
        config: The run's settings.
        world: The ranks, and this rank's device.
        data: The summary of the prepared data.
        directory: Holds the data's key files and attachments.
        layers: The dense layers, for one device.
        specs: The tables.
        storage: How the tables are stored.
        is_bf16: Whether the dense layers run under bfloat16 autocast.
        identity: The identity of the checkpoint that the model is loaded from, if any.
        owner_pooled: The tables whose bags are summed by the owners of their rows.
    """

    config: DenseConfig
    world: World
    data: DataSummary
    directory: Path
    layers: nn.Module
    specs: list[TableSpec]
    storage: StorageSpec
    is_bf16: bool
    identity: str = ""
    owner_pooled: Sequence[str] = ()


class DeviceBatch[BatchT](NamedTuple):
    """One rank's part of a training step, on its device.

    Attributes:
        bags: For each group of tables, the bags that the step looks up, in lookup order.
        batch: The task's batch record.
        scale: The factor that converts the step's mean loss back into a sum.
        weight: The total sample weight of this rank's examples, which divides that sum in reports.
    """

    bags: list[list[Bags]]
    batch: BatchT
    scale: float
    weight: float


class ShardedModel[BatchT](ABC):
    """One rank's part of a model, whose training steps are records of type `BatchT`.

    Evaluation and prediction are collective: every rank must make the same calls.
    """

    selection_metric: str  # see `Task`
    # Whether the loader receives the row indices of all ranks, rather than only this rank's.
    LOADS_GLOBAL_BATCH: ClassVar[bool] = False

    def __init__(self, context: ModelContext) -> None:
        self.config = context.config
        self.world = context.world
        self.data = context.data
        self.schema = context.data.features
        self.features = context.data.open_feature_set(context.directory)
        self.identity = context.identity
        self.dense = context.layers.to(self.world.device)
        self.tables = create_tables(
            self.world, context.specs, context.storage, self.config.seed, context.owner_pooled
        )
        self._is_bf16 = context.is_bf16
        if context.owner_pooled and not self.tables.placement.cache_fraction:
            log.info("The owners of the rows sum the lists of: %s", ", ".join(context.owner_pooled))

    def initialize_from_data(self) -> None:
        """See `Task.initialize_from_data`."""
        return

    def remap_dense_state(
        self, state: dict[str, torch.Tensor], source: SourceState
    ) -> dict[str, torch.Tensor]:
        """Remap the id-indexed tensors in the dense `state` of `source` to this run's ids."""
        return state

    @abstractmethod
    def create_loader(
        self, arrays: Arrays
    ) -> Callable[[StepIndices], Iterable[DeviceBatch[BatchT]]]:
        """Create a function that loads steps from the training split `arrays`.

        Several threads call that function concurrently, ahead of training.
        """

    def find_extents(
        self, arrays: Arrays, example_ranges: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Find where ranges of training examples are stored, so that they can be paged in.

        Args:
            arrays: The training split.
            example_ranges: [ranges, 2], the start and stop of each range of examples.

        Yields:
            Each array that the loader reads, and the corresponding [ranges, 2] offsets in it.
        """
        for layout in get_row_layouts(self.schema, arrays):
            yield layout.values, layout.get_offsets(example_ranges)

    @abstractmethod
    def prepare_arguments(self, routes: Sequence[StepRoute] | None, batch: BatchT) -> Sequence[Any]:
        """Look up the table rows of `batch`, and return the arguments of `compute_loss`.

        `routes` has the route for each group of tables, if the step was routed ahead.
        """

    @abstractmethod
    def compute_loss(self, *arguments: Any) -> torch.Tensor:
        """Return this rank's term of the step's mean loss, which is the sum over all ranks."""

    def create_example_arguments(self, batch_size: int) -> Sequence[torch.Tensor] | None:
        """Return zeros shaped like the arguments of `compute_loss` for `batch_size` local examples.

        Return None if the loss cannot be replayed as a CUDA graph.
        """
        return None

    @abstractmethod
    def evaluate(self, arrays: Arrays, row_count: int) -> ValidationResult:
        """Compute metrics on prepared rows. Every rank gets the same result."""

    def validate(self, arrays: Arrays, row_count: int) -> ValidationResult:
        """Evaluate on the run's validation split."""
        return self.evaluate(arrays, row_count)

    def evaluate_training(self, arrays: Arrays, row_count: int) -> ValidationResult:
        """Evaluate on training rows that the model has not been trained on yet."""
        return self.evaluate(arrays, row_count)

    @abstractmethod
    def predict(
        self, arrays: Arrays, row_count: int, request: InferenceOptions
    ) -> Iterator[pa.RecordBatch]:
        """Yield at least one batch of results for this rank's partition of the rows, in order."""

    def autocast(self) -> torch.autocast:
        """Return the autocast context in which the dense layers run."""
        # A CUDA graph must repeat the casts of the weights, so they are not cached.
        return torch.autocast(
            self.world.device.type, torch.bfloat16, self._is_bf16, cache_enabled=False
        )

    def iterate_inference_blocks(self, indices: range, block_size: int) -> Iterator[np.ndarray]:
        """Switch the dense layers to evaluation mode, and yield this rank's `indices` in blocks.

        Lookups are collective, so every rank yields the same number of blocks, and at least one.
        A block may be empty.
        """
        self.dense.eval()
        max_index_count = max(self.world.all_gather_objects(len(indices)))
        for start in range(0, max(max_index_count, 1), block_size):
            block = indices[start : start + block_size]
            yield np.arange(block.start, block.stop)


def to_finite_array(results: torch.Tensor) -> np.ndarray:
    """Convert `results` to a float32 array. Raise UserError if any is NaN or infinite."""
    values = results.float().cpu().numpy()
    if not np.isfinite(values).all():
        raise UserError("Training diverged: some scores are NaN or infinite. Lower train.lr.")
    return values


class LossModule(nn.Module):
    """Wraps a model's loss in a module, as DDP and CUDA graphs require."""

    def __init__(self, model: ShardedModel) -> None:
        super().__init__()
        self.dense = model.dense  # registers the parameters
        self._model = model

    def forward(self, *arguments: Any) -> torch.Tensor:
        with self._model.autocast():
            return self._model.compute_loss(*arguments)
