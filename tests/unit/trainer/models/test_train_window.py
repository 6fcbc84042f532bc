"""The algorithms that sgns.py and cbow.py show are the ones that the kernels are tested against."""

import numpy as np
import pytest

from shardvec.trainer.models import cbow, sgns
from tests import reference

WORD_COUNT = 10
DIM = 4
RATE = 0.1
TEXT = np.array([3, 1, 7, 3, 5])  # a word occurs twice, so its updates must accumulate
CENTER_INDEX = 2
TARGETS = np.array([TEXT[CENTER_INDEX], 2, 9, 2])  # the center, followed by the negatives


def run_reference_step(weights, compute_predictors):
    """Update `weights`, the input rows followed by the output rows, and return the loss."""
    spans = np.zeros((len(TEXT), 2), int)  # each window's reach to the left and to the right
    spans[CENTER_INDEX] = 2
    windows = list(
        reference.iterate_window_inputs(len(weights), TEXT[:, None], spans, compute_predictors)
    )
    reads, writes = windows[CENTER_INDEX]
    labels = np.arange(len(TARGETS)) == 0
    return reference.apply_logistic_update(
        weights, reads, writes, WORD_COUNT + TARGETS, 1, labels, RATE
    )


@pytest.mark.parametrize(
    ("train_window", "definition_class"),
    [(sgns.train_window, sgns.SkipGramDefinition), (cbow.train_window, cbow.CbowDefinition)],
    ids=["sgns", "cbow"],
)
def test_train_window_matches_the_reference_of_the_kernels(train_window, definition_class):
    expected_weights = np.random.default_rng(0).normal(size=(2 * WORD_COUNT, DIM))
    weights = expected_weights.copy()
    expected_loss = run_reference_step(expected_weights, definition_class(None).compute_predictors)

    words, contexts = np.split(weights, 2)
    loss = train_window(words, contexts, np.delete(TEXT, CENTER_INDEX), TARGETS, RATE)

    assert loss == pytest.approx(expected_loss)
    np.testing.assert_allclose(weights, expected_weights)
