"""Skip-gram (Mikolov et al., 2013): each word of a window predicts its center.

`train_window` is the algorithm with negative sampling. Training runs it as fused kernels, which
also offer a hierarchical softmax; see `kernels/cpu/windows.py` and `kernels/gpu/windows.py`.
"""

from typing import Any

import numpy as np

from ..config.words import WindowConfig, WindowMode
from ..tasks.words.model import WindowDefinition

Config = WindowConfig


def train_window(
    words: np.ndarray, contexts: np.ndarray, window: np.ndarray, targets: np.ndarray, rate: float
) -> float:
    """Take one SGD step in place, and return the loss.

    Args:
        words: [vocabulary, dim] input vectors.
        contexts: [vocabulary, dim] output vectors.
        window: The ids of the words around the center.
        targets: The center's id, followed by the negatives' ids.
        rate: The learning rate.
    """
    loss, updates = apply_negative_sampling(words[window], contexts, targets, rate)
    np.add.at(words, window, updates)
    return loss


def apply_negative_sampling(
    inputs: np.ndarray, contexts: np.ndarray, targets: np.ndarray, rate: float
) -> tuple[float, np.ndarray]:
    """Update `contexts`, and return the loss and the updates of the [n, dim] `inputs`.

    Input x costs -log sigmoid(x . contexts[center]) - sum(log sigmoid(-x . contexts[negative])).
    """
    outputs = contexts[targets]
    is_center = np.arange(len(targets)) == 0
    probabilities = 1 / (1 + np.exp(-inputs @ outputs.T))
    errors = rate * (is_center - probabilities)

    np.add.at(contexts, targets, errors.T @ inputs)
    loss = -np.log(np.where(is_center, probabilities, 1 - probabilities)).sum()
    return float(loss), errors @ outputs


class SkipGramDefinition(WindowDefinition):
    def get_window_mode(self) -> WindowMode:
        return WindowMode.SKIP_GRAM

    def compute_predictors(self, window_vectors: Any) -> Any:
        """Select, from [..., words, dim] vectors, those that each predict the center."""
        return window_vectors
