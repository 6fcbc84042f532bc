"""Click metrics agree with scikit-learn."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import log_loss, roc_auc_score

from shardvec.trainer.metrics.clicks import compute_click_metrics

MISSING_USER = 0


def compute_reference_user_auc(logits, labels, weights, users):
    """Return the weighted mean AUC of the users who have both clicks and non-clicks."""
    user_aucs = []
    user_weights = []
    for user in set(users) - {MISSING_USER}:
        mask = users == user
        if len(set(labels[mask])) == 2:
            user_aucs.append(roc_auc_score(labels[mask], logits[mask], sample_weight=weights[mask]))
            user_weights.append(weights[mask].sum())
    return np.average(user_aucs, weights=user_weights)


def compute_reference_metrics(logits, labels, weights, users):
    probabilities = 1 / (1 + np.exp(-logits))
    click_rate = np.average(labels, weights=weights)
    loss = log_loss(labels, probabilities, sample_weight=weights)
    baseline_loss = log_loss(labels, np.full(len(labels), click_rate), sample_weight=weights)
    return {
        "auc": roc_auc_score(labels, logits, sample_weight=weights),
        "logloss": loss,
        "normalized_entropy": loss / baseline_loss,
        "calibration": np.average(probabilities, weights=weights) / click_rate,
        "user_auc": compute_reference_user_auc(logits, labels, weights, users),
    }


@given(seed=st.integers(0, 10_000), row_count=st.integers(4, 300), is_weighted=st.booleans())
def test_metrics_agree_with_scikit_learn(seed, row_count, is_weighted):
    rng = np.random.default_rng(seed)
    logits = rng.normal(size=row_count).round(1)  # rounding creates ties
    # The first two rows give user 1 both labels, so that every metric is defined.
    labels = np.append([0, 1], rng.integers(2, size=row_count - 2))
    users = np.append([1, 1], rng.integers(20, size=row_count - 2))
    weights = rng.random(row_count) + 0.1 if is_weighted else np.ones(row_count)

    actual = compute_click_metrics(logits, labels, weights if is_weighted else None, users)

    assert actual == pytest.approx(compute_reference_metrics(logits, labels, weights, users))
