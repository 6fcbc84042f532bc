"""The loss, metrics and predictions that all click models compute from their networks' outputs."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import torch

from ....sharding.errors import UserError
from ...arrays import Arrays
from ...features.schema import Head
from ...metrics.calibration import compute_calibration_curve
from ...metrics.clicks import compute_click_metrics, sigmoid
from ...metrics.regression import compute_regression_metrics
from ...modules.heads import Heads
from ...modules.input_spec import InputSpec
from ...modules.inputs import Inputs
from ..dense.sharded import ModelContext
from ..dense.supervised import SupervisedArguments, SupervisedModel
from ..model import InferenceOptions
from ..task import ValidationResult

_MEAN_METRIC = "mean_score"


class ShardedRanker(SupervisedModel):
    """A click model. With several labels, the names of metrics and scores end with the label's."""

    def __init__(
        self, context: ModelContext, input_spec: InputSpec, heads: Heads, is_static: bool
    ) -> None:
        """`is_static` says that the network runs the same operations at every step."""
        super().__init__(context, input_spec)
        self._heads = heads.to(self.world.device)
        self._is_static = is_static
        self._head_count = len(self.schema.heads)
        if self._head_count == 1:
            self.selection_metric = _get_primary_metric(self.schema.heads[0])
        else:
            self.selection_metric = _MEAN_METRIC

    def read_labels(self, arrays: Arrays, rows: np.ndarray) -> np.ndarray:
        columns = [arrays[head.array].take(rows) for head in self.schema.heads]
        return np.stack(columns, axis=1, dtype=np.float32)

    def compute_loss(self, *arguments: torch.Tensor) -> torch.Tensor:
        step = SupervisedArguments(*arguments)
        outputs = self._run_network(step.get_inputs())
        return self._heads.compute_loss(outputs, step.labels, step.loss_weights)

    def create_example_arguments(self, batch_size: int) -> SupervisedArguments | None:
        if not self._is_static:
            return None
        labels = torch.zeros(batch_size, self._head_count, device=self.world.device)
        loss_weights = labels.new_zeros(batch_size)
        inputs = self.input_spec.create_example_inputs(self.tables, batch_size)
        return SupervisedArguments(labels, loss_weights, *inputs)

    def validate(self, arrays: Arrays, row_count: int) -> ValidationResult:
        # Rows that are split off the training files are downsampled like those files.
        return self.evaluate(arrays, row_count, is_downsampled=self.config.data.split is not None)

    def evaluate_training(self, arrays: Arrays, row_count: int) -> ValidationResult:
        return self.evaluate(arrays, row_count, is_downsampled=True)

    def evaluate(
        self, arrays: Arrays, row_count: int, *, is_downsampled: bool = False
    ) -> ValidationResult:
        """Evaluate each label in `arrays`. See `Heads.compute_logits` for `is_downsampled`."""

        def compute_logits(inputs: Inputs) -> torch.Tensor:
            outputs = self._run_network(inputs)
            return self._heads.compute_logits(outputs, is_downsampled=is_downsampled)

        logits = np.concatenate(list(self.run_inference(arrays, row_count, compute_logits)))

        metrics = {}
        first_curve = None
        for head, head_logits in zip(self.schema.heads, logits.T, strict=True):
            if head.array not in arrays:
                continue
            result = self._evaluate_head(head, head_logits, arrays)
            for name, value in result.metrics.items():
                metrics[self._add_label_suffix(name, head)] = value
            if first_curve is None:
                first_curve = result.calibration
        return ValidationResult(
            {self.selection_metric: self._average_primary_metrics(metrics)} | metrics, first_curve
        )

    def predict(
        self, arrays: Arrays, row_count: int, request: InferenceOptions
    ) -> Iterator[pa.RecordBatch]:
        if request.vectors:
            raise UserError(
                "A click model gives scores, not --vectors. `export` writes its tables."
            )

        def compute_scores(inputs: Inputs) -> torch.Tensor:
            return self._heads(self._run_network(inputs))

        names = [self._add_label_suffix("score", head) for head in self.schema.heads]
        for scores in self.run_inference(arrays, row_count, compute_scores):
            yield pa.record_batch(list(scores.T), names=names)

    def _evaluate_head(self, head: Head, logits: np.ndarray, arrays: Arrays) -> ValidationResult:
        """Evaluate one label on the rows that have it, given this rank's `logits`."""
        world = self.world
        labels = world.get_local_slice(arrays[head.array])
        has_label = ~np.isnan(labels)
        logits = logits[has_label]
        labels = labels[has_label]
        weights = world.get_local_slice(arrays["weight"])[has_label] if "weight" in arrays else None
        if head.loss == "regression":
            return ValidationResult(compute_regression_metrics(logits, labels, weights, world))

        users = world.get_local_slice(arrays["user"])[has_label] if "user" in arrays else None
        metrics = compute_click_metrics(logits, labels, weights, users, world)
        return ValidationResult(
            metrics, compute_calibration_curve(sigmoid(logits), labels, weights, world)
        )

    def _average_primary_metrics(self, metrics: dict[str, float]) -> float:
        """Average the primary metric of each head that has one, weighted as in the loss."""
        values = []
        weights = []
        for head, weight in zip(self.schema.heads, self._heads.weights.tolist(), strict=True):
            name = self._add_label_suffix(_get_primary_metric(head), head)
            if name in metrics:
                values.append(metrics[name])
                weights.append(weight)
        if not values:
            columns = ", ".join(repr(head.column) for head in self.schema.heads)
            raise UserError(
                "No label has two different values in these rows, so none can be scored. "
                f"The label columns are: {columns}."
            )
        return float(np.average(values, weights=weights))

    def _add_label_suffix(self, name: str, head: Head) -> str:
        return f"{name}_{head.column}" if self._head_count > 1 else name

    def _run_network(self, inputs: Inputs) -> torch.Tensor:
        """Return the network's outputs as [batch, heads] float32."""
        outputs = self.dense(inputs)
        batch_size = len(inputs.fields)
        if outputs.numel() != batch_size * self._head_count:
            raise UserError(
                f"The model must return one logit per example and label, not {outputs.shape}. "
                f"The expected shape is [{batch_size}, {self._head_count}]."
            )
        return outputs.float().reshape(batch_size, self._head_count)


def _get_primary_metric(head: Head) -> str:
    return "r2" if head.loss == "regression" else "auc"
