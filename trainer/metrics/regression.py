"""Regression metrics, computed exactly over the rows of all ranks."""

import numpy as np

from ...sharding.comm.communicator import SINGLE_PROCESS, Communicator


def compute_regression_metrics(
    predictions: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray | None,
    communicator: Communicator = SINGLE_PROCESS,
) -> dict[str, float]:
    """Compute `rmse`, `mae` and `r2` (the coefficient of determination) in a collective call.

    Args:
        predictions: The predicted values for this rank's rows, of shape [rows].
        labels: The true values.
        weights: The rows' weights, or None for equal weights.
        communicator: The ranks that hold the rows.

    Returns:
        The metrics that are defined: none if the total weight is 0, and no `r2` if all labels are
        equal.
    """
    weights = np.ones(len(labels)) if weights is None else weights.astype(float)
    errors = predictions.astype(float) - labels
    sums = communicator.all_reduce_sum(
        [weights @ errors**2, weights @ abs(errors), weights @ labels, weights.sum()]
    )
    total_weight = sums[-1]
    if not total_weight:
        return {}

    mean_squared_error, mean_absolute_error, label_mean = (sums[:-1] / total_weight).tolist()
    metrics = {"rmse": mean_squared_error**0.5, "mae": mean_absolute_error}
    label_variance = float(
        communicator.all_reduce_sum(weights @ (labels - label_mean) ** 2) / total_weight
    )
    if label_variance:
        metrics["r2"] = 1 - mean_squared_error / label_variance
    return metrics
