"""Estimation of the curvature of a window model's loss, from a sample of a step's windows.

The Hessian of a logistic loss with respect to one row is p (1 - p) times the outer product of the
other row, where p is the predicted probability. `damping` uses the estimate.
"""

from collections.abc import Callable

import torch

from .damping import Curvatures
from .row_lists import WordRows
from .spec import WindowSpec

MAX_SAMPLED_OUTPUTS = 24  # per window
_MAX_SAMPLED_WINDOWS = 256
_MAX_SAMPLED_RADIUS = 3  # context words on each side
_SAMPLED_SUBWORDS = 16  # per word

# Maps slots of any shape to their rows, [*shape, width].
RowReader = Callable[[torch.Tensor], torch.Tensor]


def select_sample_windows(window_count: int, device: torch.device) -> torch.Tensor:
    """Return the indices of the evenly spaced windows from which curvatures are estimated."""
    stride = window_count // _MAX_SAMPLED_WINDOWS + 1
    return torch.arange(0, window_count, stride, device=device)


def estimate_curvatures(
    spec: WindowSpec,
    read_rows: RowReader,
    inputs: WordRows,
    spans: torch.Tensor,
    output_slots: torch.Tensor,
) -> Curvatures:
    """Estimate the curvatures of the input rows (index 0) and of the output rows (index 1).

    Args:
        spec: The model.
        read_rows: Reads the current values of rows.
        inputs: The input rows of each window's center word.
        spans: [windows, 2]. The number of context words before and after each center.
        output_slots: [sampled windows, outputs]. For each of `select_sample_windows`, its first
            output slots. Repetitions of the first slot are padding.
    """
    windows = select_sample_windows(len(inputs.indices), inputs.indices.device)
    context_sizes = spans[windows].sum(1, keepdim=True)
    hidden = _compute_hidden_vectors(spec, read_rows, inputs, windows)
    outputs = read_rows(output_slots)

    # The number of real outputs that each sampled one represents.
    weights = (output_slots != output_slots[:, :1]).float()
    weights[:, 0] = 1
    if spec.loss.negative_count:
        weights[:, 1:] *= spec.loss.negative_count / (output_slots.shape[1] - 1)

    probabilities = (outputs * hidden[:, None]).sum(2).sigmoid()
    slopes = probabilities * (1 - probabilities) * weights / len(windows)
    mean_slopes = slopes.sum(1, keepdim=True) / weights.sum(1, keepdim=True)
    prediction_counts = context_sizes.sign() if spec.is_cbow else context_sizes
    output_slopes = mean_slopes * prediction_counts

    input_factor = (outputs * (slopes * context_sizes)[..., None].sqrt()).flatten(0, 1)
    output_factor = hidden * output_slopes.sqrt()
    return Curvatures.from_factors([input_factor, output_factor], spec.options.dim)


def _compute_hidden_vectors(
    spec: WindowSpec, read_rows: RowReader, inputs: WordRows, windows: torch.Tensor
) -> torch.Tensor:
    """Return [windows, width]: a typical vector that predicts each window's center word."""
    words, subword_lists = inputs
    radius = min(spec.options.window, _MAX_SAMPLED_RADIUS)
    offsets = torch.arange(-radius, radius, device=words.device)
    # Adding 1 to the nonnegative offsets skips the center.
    positions = (windows[:, None] + offsets + (offsets >= 0)) % max(len(words), 1)
    context = words[positions]

    if subword_lists is None:
        vectors = read_rows(context)
    else:
        vectors = read_rows(subword_lists.get_spaced_slots(context, _SAMPLED_SUBWORDS)).mean(2)

    if spec.is_cbow:
        return vectors.mean(1)
    return vectors[:, radius]  # the word after the center
