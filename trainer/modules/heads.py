"""The output heads of a click model: a loss and a prediction for each label."""

import math
from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional

from ..config.dense import HeadOptions
from ..features.schema import Head

_MIN_POSITIVE_RATE = 1e-4
# Gives the squared error the curvature that the log loss has at a probability of 0.5.
_SQUARED_ERROR_DIVISOR = 8


class Heads(nn.Module):
    """Interprets a network's outputs. It has no parameters; outputs and labels are [batch, heads].

    Attributes:
        offsets: Added to the outputs, so that an output of 0 predicts the label's mean.
        scales: The unit of a regression's output. It is 1 for a binary label.
        weights: The weight of each head in the loss.
        corrections: The logit shift that undoes the downsampling of negatives.
        is_regression: False for a binary label.
    """

    offsets: torch.Tensor
    scales: torch.Tensor
    weights: torch.Tensor
    corrections: torch.Tensor
    is_regression: torch.Tensor

    def __init__(self, heads: Sequence[Head], options: Sequence[HeadOptions]) -> None:
        super().__init__()
        self._has_regression = any(head.loss == "regression" for head in heads)
        buffers = {
            "offsets": [_compute_offset(head) for head in heads],
            "scales": [float(head.scale) for head in heads],
            "weights": [float(head_options.weight) for head_options in options],
            "corrections": [math.log(head_options.negative_rate) for head_options in options],
            "is_regression": [head.loss == "regression" for head in heads],
        }
        for name, values in buffers.items():
            self.register_buffer(name, torch.tensor(values), persistent=False)

    def compute_loss(
        self, outputs: torch.Tensor, labels: torch.Tensor, example_weights: torch.Tensor
    ) -> torch.Tensor:
        """Sum the losses, weighted by [batch] `example_weights`. NaN labels are ignored."""
        weights = example_weights[:, None] * self.weights * ~labels.isnan()
        labels = labels.nan_to_num()

        logits = torch.where(self.is_regression, 0, outputs + self.offsets)
        losses = functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")
        if self._has_regression:
            targets = (labels - self.offsets) / self.scales
            squared_errors = (outputs - targets).square() / _SQUARED_ERROR_DIVISOR
            losses = torch.where(self.is_regression, squared_errors, losses)
        return (losses * weights).sum()

    def compute_logits(
        self, outputs: torch.Tensor, *, is_downsampled: bool = False
    ) -> torch.Tensor:
        """Return the logit of each binary head, and the predicted value of each regression.

        Args:
            outputs: The network's outputs.
            is_downsampled: Whether the rows' negatives are downsampled like the training data's.
                If not, the logits are corrected for real traffic.
        """
        values = outputs * self.scales + self.offsets
        if is_downsampled:
            return values
        return values + self.corrections * ~self.is_regression

    def forward(self, outputs: torch.Tensor) -> torch.Tensor:
        """Return the probability of each binary head, and the value of each regression."""
        logits = self.compute_logits(outputs)
        return torch.where(self.is_regression, logits, logits.sigmoid())


def _compute_offset(head: Head) -> float:
    """Return the offset with which a head starts at its label's mean, even for a rare label."""
    if head.mean is None or head.loss == "regression":
        return head.mean or 0.0
    rate = min(max(head.mean, _MIN_POSITIVE_RATE), 1 - _MIN_POSITIVE_RATE)
    return math.log(rate / (1 - rate))
