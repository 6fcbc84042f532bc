"""The multilayer perceptron that all models use."""

from collections.abc import Sequence
from itertools import pairwise

from torch import nn

from ..config.dense import MlpOptions


def build_mlp(widths: Sequence[int], options: MlpOptions | None = None) -> nn.Sequential:
    """Build linear layers, each followed by a ReLU.

    Args:
        widths: The input width, and then the output width of each layer.
        options: May add batch normalization before each ReLU, and dropout after it.
    """
    has_batch_norm = bool(options and options.batch_norm)
    layers = nn.Sequential()
    for input_width, output_width in pairwise(widths):
        layers.append(nn.Linear(input_width, output_width, bias=not has_batch_norm))
        if has_batch_norm:
            layers.append(nn.BatchNorm1d(output_width))
        layers.append(nn.ReLU(inplace=True))
        if options and options.dropout:
            layers.append(nn.Dropout(options.dropout))
    return layers
