"""The CPU kernel of skip-gram, update by update.

tests/gpu/test_word_kernels.py covers CBOW, subwords and the hierarchical softmax.
"""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from shardvec.trainer.kernels.cpu.windows import WindowExamples, train_windows
from tests import reference
from tests.word_support import draw_windows, encode_tokens

WORD_COUNT = 40  # each word has one input row, and occurs once
ROW_COUNT = 60  # the output rows follow the input rows, and are few enough to repeat in a window
LEARNING_RATE = 0.05


@given(
    seed=st.integers(0, 1000),
    width=st.sampled_from([8, 56, 128]),
    output_count=st.sampled_from([6, 18]),
    window=st.integers(1, 7),
    split_row=st.integers(0, ROW_COUNT),
    trainable=st.tuples(st.booleans(), st.booleans()),
)
def test_skipgram_matches_the_reference(seed, width, output_count, window, split_row, trainable):
    random = np.random.default_rng(seed)
    weights = random.normal(0, width**-0.25, (ROW_COUNT, width)).astype(np.float32)
    inputs = random.permutation(WORD_COUNT).astype(np.uint32)
    tokens = encode_tokens(inputs, is_line_start=random.random(WORD_COUNT) < 0.2)
    _, spans, _ = draw_windows(tokens, np.ones(WORD_COUNT), window, key=seed)
    outputs = random.integers(WORD_COUNT, ROW_COUNT, (WORD_COUNT, output_count), np.uint32)

    expected = weights.astype(np.float64)
    reference.train_skipgram(expected, inputs, outputs, spans, LEARNING_RATE, trainable)

    # The kernel addresses the rows of three separately allocated matrices.
    matrices = tuple(rows.copy() for rows in np.split(weights, [split_row // 2, split_row]))
    examples = WindowExamples(
        inputs=inputs,
        spans=spans,
        targets=np.arange(WORD_COUNT, dtype=np.uint32),
        subword_bounds=np.zeros(1, np.int64),
        subword_slots=np.zeros(0, np.uint32),
        output_bounds=np.arange(WORD_COUNT + 1) * output_count,
        output_slots=outputs.ravel(),
        codes=np.ones(WORD_COUNT, np.int64),
    )
    train_windows(
        matrices,
        examples,
        is_cbow=False,
        learning_rate=LEARNING_RATE,
        trainable=trainable,
        inputs_per_update=2 * window,
    )

    np.testing.assert_allclose(np.concatenate(matrices), expected, atol=1e-3)
