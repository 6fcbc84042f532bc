"""The interface between the training loop and a model with its data."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ...sharding.tables.sharded import ShardedTables
from ..data.prepared import SourceState
from ..metrics.calibration import CalibrationCurve


@dataclass(frozen=True)
class Step:
    """One global batch. Every rank receives the same step, and trains on its partition of it.

    Attributes:
        number: The index of the step in the run, from 0.
        epoch: The index of the epoch, from 0.
        examples: The step's positions in the epoch's order of examples.
        progress: The fraction of the run that is complete at the middle of this step.
    """

    number: int
    epoch: int
    examples: range
    progress: float


class LossSum(NamedTuple):
    """A weighted sum of losses, whose mean is `total / weight`.

    On a GPU both may be tensors, because reading their values would block the host.
    """

    total: Any
    weight: Any

    def merge_with(self, other: "LossSum") -> "LossSum":
        return LossSum(self.total + other.total, self.weight + other.weight)


class ValidationResult(NamedTuple):
    """Metrics by name, and a calibration curve if the model predicts probabilities."""

    metrics: dict[str, float]
    calibration: CalibrationCurve | None = None


TrainedSteps = Generator[tuple[Step, LossSum], None, None]


class Task(ABC):
    """One rank's part in training a model.

    Attributes:
        selection_metric: The validation metric that selects the best checkpoint. Higher is better.
        tables: The embedding tables.
        batch_size: The number of examples in a full step, over all ranks.
    """

    selection_metric: str
    tables: ShardedTables
    batch_size: int

    @abstractmethod
    def train(self, steps: Iterator[Step]) -> TrainedSteps:
        """Train on this rank's partition of each step, and then yield the step and its loss.

        An implementation may read ahead in `steps` to prefetch data, but must not train ahead.
        """

    def initialize_from_data(self) -> None:
        """Initialize the tables from the training data, in a run that has no source to load."""
        return

    def get_step_size(self, examples_done: int) -> int:
        """Return the number of examples in the next step, which is at most `batch_size`."""
        return self.batch_size

    def should_validate_after(self, step: Step) -> bool:
        return False

    def validate(self) -> ValidationResult:
        """Compute metrics on the validation data. Every rank gets the same result."""
        raise NotImplementedError

    def get_dense_state(self) -> dict[str, torch.Tensor]:
        """Return all training state outside the tables, for a checkpoint."""
        return {}

    def load_source_dense_state(self, state: dict[str, torch.Tensor], source: SourceState) -> bool:
        """Load the dense state of the run `source` if it is compatible. Return whether it was."""
        return False

    def load_dense_state(self, state: dict[str, torch.Tensor]) -> None:
        """Restore the result of `get_dense_state`, to resume the run."""
        assert not state
