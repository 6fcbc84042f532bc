"""CBOW (Mikolov et al., 2013): the mean of a window's words predicts its center.

`train_window` is the algorithm with negative sampling. Training runs it as fused kernels, which
also offer a hierarchical softmax; see `kernels/cpu/windows.py` and `kernels/gpu/windows.py`.
"""

from typing import Any

import numpy as np

from ..config.words import WindowConfig, WindowMode
from ..tasks.words.model import WindowDefinition
from .sgns import apply_negative_sampling

Config = WindowConfig


def train_window(
    words: np.ndarray, contexts: np.ndarray, window: np.ndarray, targets: np.ndarray, rate: float
) -> float:
    """Take one SGD step in place, and return the loss. The arguments are as in `sgns.py`."""
    mean = words[window].mean(0, keepdims=True)
    loss, update = apply_negative_sampling(mean, contexts, targets, rate)
    # As in word2vec, each word gets the mean's whole update, not divided by the window's size.
    np.add.at(words, window, update)
    return loss


class CbowDefinition(WindowDefinition):
    def get_window_mode(self) -> WindowMode:
        return WindowMode.CBOW

    def compute_predictors(self, window_vectors: Any) -> Any:
        """Reduce [..., words, dim] vectors to the [..., 1, dim] mean that predicts the center."""
        return window_vectors.mean(-2)[..., None, :]
