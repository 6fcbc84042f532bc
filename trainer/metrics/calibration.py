"""The calibration curve (reliability diagram) of predicted probabilities."""

import numpy as np

from ...sharding.comm.communicator import Communicator

CalibrationCurve = list[
    tuple[float, float]
]  # (mean predicted probability, observed rate) for each bin

_BIN_COUNT = 10
_MAX_SAMPLE_ROWS = 1 << 20


def compute_calibration_curve(
    probabilities: np.ndarray,
    outcomes: np.ndarray,
    weights: np.ndarray | None,
    communicator: Communicator,
) -> CalibrationCurve:
    """Compute the curve from an evenly spaced sample of all ranks' rows. This is a collective call.

    Args:
        probabilities: The predictions for this rank's rows, of shape [rows].
        outcomes: The observed outcomes, from 0 to 1.
        weights: The rows' weights, or None for equal weights.
        communicator: The ranks that hold the rows.

    Returns:
        One point per decile of the probabilities, in ascending order, on every rank. Deciles
        without weight are omitted.
    """
    # The stride runs through the ranks' rows as one sequence, so any rank count gives one sample.
    row_counts = communicator.all_gather_objects(len(outcomes))
    stride = sum(row_counts) // _MAX_SAMPLE_ROWS + 1
    preceding_row_count = sum(row_counts[: communicator.rank])
    sample = slice(-preceding_row_count % stride, None, stride)

    sample_weights = np.ones(len(outcomes[sample])) if weights is None else weights[sample]
    rows = np.stack([probabilities[sample], outcomes[sample], sample_weights], axis=1)
    (rows,) = communicator.exchange_rows(np.zeros(len(rows), int), rows)  # all go to rank 0

    curve = []
    for bin_rows in np.array_split(rows[rows[:, 0].argsort()], _BIN_COUNT):
        bin_weights = bin_rows[:, 2]
        if bin_weights.any():
            probability, rate = np.average(bin_rows[:, :2], axis=0, weights=bin_weights).tolist()
            curve.append((probability, rate))
    return communicator.all_gather_objects(curve)[0]
