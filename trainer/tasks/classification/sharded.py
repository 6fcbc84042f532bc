"""The loss, metrics and predictions of a classifier.

Its network returns [batch, classes] log-probabilities. It has a submodule `tower`, which encodes a
row as a vector, and a linear submodule `head` with one output for each class.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from ....sharding.errors import UserError
from ...arrays import Arrays, expand_ranges, to_vector_column
from ...data.chunks import build_index_grid
from ...data.prepared import SourceState
from ...metrics.calibration import compute_calibration_curve
from ...search.blockwise import merge_top_k
from ..dense.array_layout import get_key_layout
from ..dense.supervised import SupervisedArguments, SupervisedModel
from ..model import InferenceOptions
from ..task import ValidationResult

CLASSES = "data.label"  # the name of the class vocabulary
_NO_CLASS = -1  # pads a row's list of class ids
_NEW_CLASS_LOGIT_MARGIN = 2
_LOG_DECISION_THRESHOLD = math.log(0.5)
_MAX_LOG_PROBABILITY = -1e-12  # keeps log(1 - p) finite


class _RowStatistics(NamedTuple):
    """The [rows] arrays from which the metrics are computed.

    Attributes:
        is_correct: Whether the most probable class is one of the row's labels.
        has_known_class: Whether some label of the row occurred in training.
        confidence: The probability of the most probable class.
        loss: The row's loss.
        true_positive_count: The number of predicted classes that are labels.
        predicted_count: The number of predicted classes, those with a probability above 0.5.
        label_count: The number of labels.
    """

    is_correct: np.ndarray
    has_known_class: np.ndarray
    confidence: np.ndarray
    loss: np.ndarray
    true_positive_count: np.ndarray
    predicted_count: np.ndarray
    label_count: np.ndarray


class ShardedClassifier(SupervisedModel):
    """A multi-class classifier, or a multi-label one if training rows have several classes."""

    selection_metric = "accuracy"

    def remap_dense_state(
        self, state: dict[str, torch.Tensor], source: SourceState
    ) -> dict[str, torch.Tensor]:
        """Resize the head of `source` to this run's classes.

        A new class starts at the mean of the source's classes, with a lower bias. If every class
        is new, the head starts at zero.
        """
        if CLASSES not in source.summary.key_files:
            return state

        class_count = self.features.id_maps[CLASSES].size
        has_source_classes = self.data.changes[CLASSES].admitted < class_count
        margins = {"model/head.weight": 0, "model/head.bias": _NEW_CLASS_LOGIT_MARGIN}
        head_state = {}
        for name, margin in margins.items():
            if has_source_classes:
                retained_rows = state[name]
                initial_row = retained_rows.mean(0) - margin
            else:
                retained_rows = state[name][:0]
                initial_row = torch.zeros_like(state[name][0])
            new_rows = initial_row.expand(class_count - len(retained_rows), *initial_row.shape)
            head_state[name] = torch.cat([retained_rows, new_rows])
        return state | head_state

    def read_labels(self, arrays: Arrays, rows: np.ndarray) -> np.ndarray:
        """Return [rows, max classes per row] int64 class ids, padded with -1."""
        layout = get_key_layout(self.schema.active_keys[CLASSES], arrays)
        if layout.list_ends is None:
            return layout.values.take(rows).astype(np.int64)[:, None]

        starts = layout.get_offsets(rows)
        stops = layout.list_ends[rows]
        class_ids = np.append(_NO_CLASS, layout.values[expand_ranges(starts, stops)])
        return class_ids[build_index_grid(stops - starts)]

    def compute_loss(self, *arguments: torch.Tensor) -> torch.Tensor:
        step = SupervisedArguments(*arguments)
        losses = self._compute_row_losses(self.dense(step.get_inputs()), step.labels)
        return (losses * step.loss_weights).sum()

    def evaluate(self, arrays: Arrays, row_count: int) -> ValidationResult:
        """A class that did not occur in training counts as an error, but not in the log loss."""
        statistics = self._collect_statistics(arrays, row_count)
        ones = np.ones(len(statistics.loss))
        weights = self.world.get_local_slice(arrays["weight"]) if "weight" in arrays else ones

        summands = np.stack(
            [
                statistics.is_correct,
                ones,
                statistics.loss * statistics.has_known_class,
                statistics.has_known_class,
                2 * statistics.true_positive_count,
                statistics.predicted_count + statistics.label_count,
            ]
        )
        sums = self.world.all_reduce_sum(summands @ weights.astype(float)).tolist()
        correct_weight, total_weight, loss_sum, known_weight, f1_numerator, f1_denominator = sums
        if not known_weight:
            most_frequent = self.features.id_maps[CLASSES].lookup_keys(np.arange(1))[0].as_py()
            raise UserError(f"No row has a class that training saw, such as {most_frequent!r}.")

        metrics = {"accuracy": correct_weight / total_weight, "logloss": loss_sum / known_weight}
        if self._is_multi_label:
            metrics["f1"] = f1_numerator / f1_denominator
        curve = compute_calibration_curve(
            statistics.confidence, statistics.is_correct, weights, self.world
        )
        return ValidationResult(metrics, curve)

    def predict(
        self, arrays: Arrays, row_count: int, request: InferenceOptions
    ) -> Iterator[pa.RecordBatch]:
        if request.vectors:
            for vectors in self.run_inference(arrays, row_count, self.dense.get_submodule("tower")):
                yield pa.record_batch({"vector": to_vector_column(vectors)})
            return

        classes = self.features.id_maps[CLASSES]
        first_row = self.world.get_local_range(range(row_count)).start
        for log_probabilities in self.run_inference(arrays, row_count, self.dense):
            candidates = [(np.arange(classes.size), log_probabilities)]
            top_ids, top_scores = merge_top_k(
                candidates, len(log_probabilities), request.count or 1
            )

            columns = {}
            if request.count:
                rows, ranks = np.indices(top_ids.shape).reshape(2, -1)
                columns["row"] = first_row + rows
                columns["rank"] = ranks + 1
            columns["label"] = classes.lookup_keys(top_ids.ravel())
            columns["score"] = np.exp(top_scores.ravel())
            yield pa.record_batch(columns)
            first_row += len(log_probabilities)

    @property
    def _is_multi_label(self) -> bool:
        return bool(self.schema.key_lists and self.schema.key_lists.has_several)

    def _collect_statistics(self, arrays: Arrays, row_count: int) -> _RowStatistics:
        """Return the float64 statistics of this rank's partition of the rows."""
        local_rows = self.world.get_local_range(range(row_count))
        statistics = np.empty((len(_RowStatistics._fields), len(local_rows)))
        start = 0
        for log_probabilities in self.run_inference(arrays, row_count, self.dense):
            stop = start + len(log_probabilities)
            labels = self.read_labels(arrays, local_rows.start + np.arange(start, stop))
            statistics[:, start:stop] = self._compute_statistics(log_probabilities, labels)
            start = stop
        return _RowStatistics(*statistics)

    def _compute_statistics(
        self, log_probabilities: np.ndarray, labels: np.ndarray
    ) -> _RowStatistics:
        known_labels = np.where(labels < self.features.id_maps[CLASSES].size, labels, _NO_CLASS)
        is_known = known_labels != _NO_CLASS
        is_predicted = log_probabilities > _LOG_DECISION_THRESHOLD
        is_true_positive = np.take_along_axis(is_predicted, known_labels, 1) & is_known
        losses = self._compute_row_losses(
            torch.from_numpy(log_probabilities), torch.from_numpy(known_labels)
        )
        return _RowStatistics(
            is_correct=(log_probabilities.argmax(1)[:, None] == labels).any(1),
            has_known_class=is_known.any(1),
            confidence=np.exp(log_probabilities.max(1)),
            loss=losses.numpy(),
            true_positive_count=is_true_positive.sum(1),
            predicted_count=is_predicted.sum(1),
            label_count=(labels != _NO_CLASS).sum(1),
        )

    def _compute_row_losses(
        self, log_probabilities: torch.Tensor, labels: torch.Tensor
    ) -> torch.Tensor:
        """Return each row's cross-entropy, or for multi-label data its binary cross-entropy."""
        if not self._is_multi_label:
            return -log_probabilities.gather(1, labels[:, :1].clamp_min(0))[:, 0]

        # An extra first column receives the padding.
        row_count, class_count = log_probabilities.shape
        is_label = log_probabilities.new_zeros(row_count, class_count + 1, dtype=torch.bool)
        is_label.scatter_(1, labels + 1, True)
        log_complements = (-log_probabilities.clamp_max(_MAX_LOG_PROBABILITY).expm1()).log()
        return -torch.where(is_label[:, 1:], log_probabilities, log_complements).sum(1)
