"""The random draws of word models: subsampling, window sizes and negatives."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardvec.trainer.kernels.cpu.sampling import build_alias_table, draw_outputs
from tests.word_support import draw_windows, encode_tokens


@given(
    line_lengths=st.lists(st.integers(1, 12), min_size=1, max_size=20),
    window=st.integers(1, 6),
    key=st.integers(0, 99),
)
def test_windows_stay_inside_their_line(line_lengths, window, key):
    # Each token's id is its position, so a retained word's id gives its line.
    line_indices = np.repeat(np.arange(len(line_lengths)), line_lengths)
    is_line_start = np.diff(line_indices, prepend=-1) > 0
    tokens = encode_tokens(np.arange(len(line_indices)), is_line_start)

    words, spans, _ = draw_windows(tokens, np.full(len(tokens), 0.6), window, key=key)

    word_lines = line_indices[words]
    for center, span in enumerate(spans.tolist()):
        line_positions = np.flatnonzero(word_lines == word_lines[center])
        words_before = center - line_positions[0]
        words_after = line_positions[-1] - center
        valid_spans = [
            [min(words_before, radius), min(words_after, radius)] for radius in range(1, window + 1)
        ]
        assert span in valid_spans


@pytest.fixture(scope="module")
def subsampled_text():
    """The windows of a line in which each of three words occurs 100,000 times."""
    tokens = np.tile(np.arange(3, dtype=np.uint32), 100_000)
    return draw_windows(tokens, keep_probabilities=[1, 0.25, 0], window=5)


def test_words_are_retained_with_their_keep_probabilities(subsampled_text):
    words, _, _ = subsampled_text
    np.testing.assert_allclose(np.bincount(words, minlength=3), [100_000, 25_000, 0], rtol=0.02)


def test_window_radii_are_uniformly_distributed(subsampled_text):
    words, spans, _ = subsampled_text
    radius_fractions = np.bincount(spans[:, 0])[1:] / len(words)
    np.testing.assert_allclose(radius_fractions, [0.2] * 5, atol=0.005)


def test_draws_do_not_depend_on_how_the_text_is_partitioned():
    tokens = np.arange(1000, dtype=np.uint32)
    keep_probabilities = np.full(1000, 0.5)

    _, _, all_states = draw_windows(tokens, keep_probabilities, window=5)
    _, _, first_states = draw_windows(tokens, keep_probabilities, window=5, token_range=(0, 333))
    _, _, last_states = draw_windows(tokens, keep_probabilities, window=5, token_range=(333, 1000))

    assert np.array_equal(np.concatenate([first_states, last_states]), all_states)


@given(weights=st.lists(st.integers(0, 1000), min_size=1, max_size=30).filter(any))
def test_negatives_are_drawn_in_proportion_to_their_weights(weights):
    weights = np.array(weights, float)
    alias_table = build_alias_table(weights, np.arange(len(weights), dtype=np.uint32))
    words, _, states = draw_windows(np.zeros(20_000, np.uint32), keep_probabilities=[1], window=1)
    positive = 77
    negative_count = 10

    # Each row receives the positive, the negatives, and the positive again as padding.
    outputs = np.empty((len(words), negative_count + 2), np.uint32)
    positives = np.array([positive], np.uint32)
    draw_outputs(words, states, positives, alias_table, negative_count, outputs)

    assert (outputs[:, [0, -1]] == positive).all()
    negatives = outputs[:, 1:-1].ravel()
    fractions = np.bincount(negatives, minlength=len(weights)) / len(negatives)
    np.testing.assert_allclose(fractions, weights / weights.sum(), atol=0.006)
    assert not fractions[weights == 0].any()
