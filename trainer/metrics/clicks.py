"""Metrics of click predictions, computed exactly over the rows of all ranks.

Every function that takes a communicator is a collective call. A row has a *positive weight* as a
click and a *negative weight* as a non-click, so that labels may be fractional.
"""

from typing import NamedTuple

import numpy as np

from ...sharding.comm.communicator import SINGLE_PROCESS, Communicator

_SAMPLED_SCORES_PER_RANK = 256  # for choosing the splitters of the distributed sort
_MISSING_USER = 0


class _MergedRows(NamedTuple):
    """Rows sorted by group and then by score, with the weights of tied rows summed into one."""

    scores: np.ndarray
    positive_weights: np.ndarray
    negative_weights: np.ndarray
    groups: np.ndarray


def compute_click_metrics(
    logits: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray | None,
    users: np.ndarray | None,
    communicator: Communicator = SINGLE_PROCESS,
) -> dict[str, float]:
    """Compute `auc`, `logloss`, `normalized_entropy`, `calibration` and `user_auc`.

    Args:
        logits: The predictions for this rank's rows, of shape [rows].
        labels: Values from 0 to 1. A fractional label counts as that fraction of a click.
        weights: The rows' weights, or None for equal weights.
        users: An integer that identifies each row's user, with 0 for a missing user. If None,
            `user_auc` is not computed.
        communicator: The ranks that hold the rows.

    Returns:
        The metrics that are defined. There are none unless both clicks and non-clicks occur.
    """
    weights = np.ones(len(labels)) if weights is None else weights.astype(np.float64)
    positive_weights = weights * labels
    negative_weights = weights * (1 - labels)
    loss = positive_weights @ np.logaddexp(0, -logits) + negative_weights @ np.logaddexp(0, logits)
    total_clicks, total_loss, total_predicted, total_weight = communicator.all_reduce_sum(
        [positive_weights.sum(), loss, weights @ sigmoid(logits), weights.sum()]
    )
    if not 0 < total_clicks < total_weight:
        return {}

    click_rate = total_clicks / total_weight
    predicted_rate = total_predicted / total_weight
    log_loss = total_loss / total_weight
    entropy = -(click_rate * np.log(click_rate) + (1 - click_rate) * np.log1p(-click_rate))
    metrics = {
        "auc": _compute_auc(logits, positive_weights, negative_weights, communicator),
        "logloss": log_loss,
        "normalized_entropy": log_loss / entropy,
        "calibration": predicted_rate / click_rate,
    }
    if users is not None:
        metrics["user_auc"] = _compute_user_auc(
            logits, positive_weights, negative_weights, users, communicator
        )
    return {name: float(value) for name, value in metrics.items() if value is not None}


def sigmoid(logits: np.ndarray) -> np.ndarray:
    """Convert logits to probabilities without overflow."""
    return np.exp(-np.logaddexp(0, -logits))


def _compute_auc(
    scores: np.ndarray,
    positive_weights: np.ndarray,
    negative_weights: np.ndarray,
    communicator: Communicator,
) -> float | None:
    """Return the probability that a positive outscores a negative, with ties counting half."""
    rows = _merge_ties(scores, positive_weights, negative_weights, np.zeros(len(scores), bool))
    if communicator.size > 1:
        rows = _partition_by_score(rows, communicator)

    local_sums = _sum_concordant_pairs(rows).sum(axis=1)
    concordant, positives, negatives = np.array(
        communicator.all_gather_objects(local_sums)
    ).T  # by rank
    pair_weight = positives.sum() * negatives.sum()
    if not pair_weight:
        return None
    # A rank's positives also outscore all the negatives of lower ranks.
    lower_negatives = negatives.cumsum() - negatives
    return (concordant.sum() + positives @ lower_negatives) / pair_weight


def _partition_by_score(rows: _MergedRows, communicator: Communicator) -> _MergedRows:
    """Sample-sort `rows`, so that each rank holds one range of scores, in ascending rank order."""
    stride = len(rows.scores) // _SAMPLED_SCORES_PER_RANK + 1
    sample = np.sort(communicator.all_gather_rows(rows.scores[::stride]))
    splitters = sample[np.arange(1, communicator.size) * len(sample) // communicator.size]
    return _merge_ties(*communicator.exchange_rows(splitters.searchsorted(rows.scores), *rows))


def _compute_user_auc(
    scores: np.ndarray,
    positive_weights: np.ndarray,
    negative_weights: np.ndarray,
    users: np.ndarray,
    communicator: Communicator,
) -> float | None:
    """Return the mean of the users' AUCs, weighted by the total weight of each user's rows.

    Users with only positives or only negatives are excluded. The result is None if all are.
    """
    # Move all rows of a user to the same rank.
    has_user = users != _MISSING_USER
    scores, positive_weights, negative_weights, users = communicator.exchange_rows(
        users[has_user] % communicator.size,
        scores[has_user],
        positive_weights[has_user],
        negative_weights[has_user],
        users[has_user],
    )

    sums = _sum_concordant_pairs(_merge_ties(scores, positive_weights, negative_weights, users))
    has_both_classes = (sums[1:] > 0).all(axis=0)
    concordant, positives, negatives = sums[:, has_both_classes]
    user_aucs = concordant / (positives * negatives)
    user_weights = positives + negatives
    weighted_sum, total_weight = communicator.all_reduce_sum(
        [user_aucs @ user_weights, user_weights.sum()]
    )
    return weighted_sum / total_weight if total_weight else None


def _merge_ties(
    scores: np.ndarray,
    positive_weights: np.ndarray,
    negative_weights: np.ndarray,
    groups: np.ndarray,
) -> _MergedRows:
    order = np.lexsort((scores, groups)) if groups.any() else scores.argsort()
    scores = scores[order]
    groups = groups[order]
    tie_starts = np.flatnonzero(_mark_run_starts(scores) | _mark_run_starts(groups))
    positive_sums = np.add.reduceat(positive_weights[order], tie_starts)
    negative_sums = np.add.reduceat(negative_weights[order], tie_starts)
    return _MergedRows(scores[tie_starts], positive_sums, negative_sums, groups[tie_starts])


def _sum_concordant_pairs(rows: _MergedRows) -> np.ndarray:
    """Return each group's weights of concordant pairs, positives and negatives, as [3, groups].

    A pair is concordant if its positive outscores its negative. A tie counts half.
    """
    _, positive_weights, negative_weights, groups = rows
    group_starts = np.flatnonzero(_mark_run_starts(groups))
    group_sizes = np.diff(group_starts, append=len(groups))

    # For each row, the weight of its group's negatives that have a lower score.
    lower_negatives = negative_weights.cumsum() - negative_weights
    lower_negatives -= np.repeat(lower_negatives[group_starts], group_sizes)
    concordant_weights = positive_weights * (lower_negatives + negative_weights / 2)

    columns = concordant_weights, positive_weights, negative_weights
    return np.array([np.add.reduceat(column, group_starts) for column in columns])


def _mark_run_starts(values: np.ndarray) -> np.ndarray:
    """Return a mask of the first element of each run of equal values."""
    is_run_start = np.ones(len(values), bool)
    is_run_start[1:] = values[1:] != values[:-1]
    return is_run_start
