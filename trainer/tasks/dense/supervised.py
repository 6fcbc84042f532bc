"""Models that predict labels from the features of each row: click models and classifiers."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ....sharding.tables.sharded import StepRoute
from ...arrays import Arrays
from ...modules.input_spec import InputSpec
from ...modules.inputs import Inputs
from ...modules.lookup import InputBatch, get_bags_by_group, look_up_inputs
from .sharded import DeviceBatch, ModelContext, ShardedModel, StepIndices, to_finite_array

# Rows per rank and inference block. A row with a history takes more memory.
_BLOCK_SIZE = 8192
_BLOCK_SIZE_WITH_HISTORY = 512


class SupervisedBatch(NamedTuple):
    """One rank's examples of a step, before their table rows are looked up.

    Attributes:
        features: The addresses and numeric features.
        labels: [batch, labels] float32 for a click model. For a classifier, [batch, max classes
            per row] int64 class ids, padded with -1.
        loss_weights: [batch] float32. The sample weights divided by `global_size`.
        global_size: The number of examples in the step, over all ranks.
    """

    features: InputBatch
    labels: torch.Tensor
    loss_weights: torch.Tensor
    global_size: int


class SupervisedArguments(NamedTuple):
    """The arguments of the loss: a flat sequence of tensors, as a CUDA graph requires.

    The first two fields are those of `SupervisedBatch`, and the others those of `Inputs`.
    """

    labels: torch.Tensor
    loss_weights: torch.Tensor
    fields: torch.Tensor
    numeric: torch.Tensor
    history: torch.Tensor
    history_mask: torch.Tensor

    def get_inputs(self) -> Inputs:
        return Inputs(self.fields, self.numeric, self.history, self.history_mask)


class SupervisedModel(ShardedModel[SupervisedBatch]):
    """Loads labeled rows and runs inference. A subclass defines the labels, loss and metrics."""

    def __init__(self, context: ModelContext, input_spec: InputSpec) -> None:
        super().__init__(context)
        self.input_spec = input_spec

    @abstractmethod
    def read_labels(self, arrays: Arrays, rows: np.ndarray) -> np.ndarray:
        """Return the labels of `rows`, in the form of `SupervisedBatch.labels`."""

    def create_loader(
        self, arrays: Arrays
    ) -> Callable[[StepIndices], Iterator[DeviceBatch[SupervisedBatch]]]:
        read_features = self.input_spec.create_reader(self.tables, arrays, self.config)

        def load_steps(steps: StepIndices) -> Iterator[DeviceBatch[SupervisedBatch]]:
            local_sizes = [len(step_rows) for _, step_rows in steps]
            global_sizes = [len(step.examples) for step, _ in steps]
            rows = np.concatenate([step_rows for _, step_rows in steps])

            if self.schema.weight:
                weights = arrays["weight"][rows]
            else:
                weights = np.ones(len(rows), np.float32)
            weight_sums = _sum_segments(weights, local_sizes)
            weights /= np.repeat(global_sizes, local_sizes)

            stream = self.tables.side_stream
            labels, loss_weights = stream.upload([self.read_labels(arrays, rows), weights])
            batches = map(
                SupervisedBatch,
                read_features(rows, local_sizes),
                labels.split(local_sizes),
                loss_weights.split(local_sizes),
                global_sizes,
            )
            return (
                DeviceBatch(
                    get_bags_by_group([batch.features]), batch, batch.global_size, weight_sum
                )
                for batch, weight_sum in zip(batches, weight_sums, strict=True)
            )

        return load_steps

    def prepare_arguments(
        self, routes: Sequence[StepRoute] | None, batch: SupervisedBatch
    ) -> SupervisedArguments:
        l2 = self.config.train.l2 / batch.global_size
        (inputs,) = look_up_inputs(self.tables, [batch.features], routes, l2)
        return SupervisedArguments(batch.labels, batch.loss_weights, *inputs)

    def run_inference(
        self, arrays: Arrays, row_count: int, network: Callable[[Inputs], torch.Tensor]
    ) -> Iterator[np.ndarray]:
        """Yield blocks of the outputs of `network` for this rank's partition of the rows."""
        read_features = self.input_spec.create_reader(self.tables, arrays)
        block_size = _BLOCK_SIZE_WITH_HISTORY if self.input_spec.history else _BLOCK_SIZE
        for rows in self.iterate_inference_blocks(
            self.world.get_local_range(range(row_count)), block_size
        ):
            with torch.no_grad(), self.autocast():
                (inputs,) = look_up_inputs(self.tables, list(read_features(rows, [len(rows)])))
                outputs = network(inputs)
            del inputs  # free them before the next block is read
            yield to_finite_array(outputs)


def _sum_segments(values: np.ndarray, sizes: list[int]) -> list[float]:
    """Sum consecutive segments of `values` in float64. A segment may be empty."""
    prefix_sums = np.append(0, values.cumsum(dtype=float))
    boundaries = np.cumsum([0, *sizes])
    return np.diff(prefix_sums[boundaries]).tolist()
