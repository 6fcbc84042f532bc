"""The noise distribution from which negatives are drawn, for a whole vocabulary and for a step."""

import numpy as np
import pytest
import torch

from shardvec.trainer.data.windows import WindowBuffers
from shardvec.trainer.models.registry import load_model
from shardvec.trainer.tasks.words.row_lists import as_signed_tensor
from tests.word_support import draw_windows, write_corpus

CPU = torch.device("cpu")


def build_sgns_spec(directory, lines, *overrides, rank_count=1):
    corpus = write_corpus(directory / "corpus.txt", lines)
    model = load_model(
        "sgns", [f"data.train={corpus}", f"run_dir={directory}", "data.min_count=1", *overrides]
    )
    return model.build_window_spec(model.load_or_prepare_data(), rank_count)


@pytest.mark.parametrize(
    ("overrides", "expected_weights"),
    [
        pytest.param([], [64, 8, 1], id="default"),
        pytest.param(["model.noise_power=1"], [256, 16, 1], id="1"),
        pytest.param(["model.noise_power=0"], [1, 1, 1], id="0"),
        pytest.param(["model.noise_power=-0.5"], [1, 4, 16], id="-0.5"),
    ],
)
def test_negatives_are_drawn_by_their_count_to_the_noise_power(
    tmp_path, overrides, expected_weights
):
    spec = build_sgns_spec(tmp_path, [["a"] * 256, ["b"] * 16, ["c"]], *overrides)
    word_set = spec.create_word_set_builder(CPU).build_for_vocabulary()
    words, _, states = draw_windows(np.zeros(20_000, np.uint32), keep_probabilities=[1], window=1)

    outputs = spec.loss.build_cpu_outputs(word_set.targets, word_set.noise_table, words, states)

    output_rows = outputs.lists.slots.numpy().reshape(len(words), -1)
    negatives = output_rows[:, 1 : 1 + spec.loss.negative_count].ravel()
    expected = np.array(expected_weights) / sum(expected_weights)
    np.testing.assert_allclose(np.bincount(negatives) / len(negatives), expected, atol=0.005)


def test_the_negatives_of_steps_follow_the_distribution_of_the_whole_vocabulary(tmp_path):
    # The ids follow Zipf's law, and each step contains only a small part of the vocabulary.
    ids = (5000 ** np.random.default_rng(0).random((4000, 50))).astype(int)
    tokens_per_step = 1000
    spec = build_sgns_spec(tmp_path, ids, rank_count=8)
    builder = spec.create_word_set_builder(CPU)

    entry_counts = np.zeros(spec.corpus.counts.vocabulary_size)
    for start in range(0, ids.size, tokens_per_step):
        examples = range(start, start + tokens_per_step)
        buffers = WindowBuffers(tokens_per_step + 1)
        words, _, _ = spec.corpus.sample_context_windows(0, examples, buffers)
        word_set, _ = builder.build_for_step(as_signed_tensor(words), tokens_per_step, [start])
        output_ids = word_set.row_frequencies[-1].ids
        np.add.at(entry_counts, output_ids[word_set.noise_table[:, -1]], 1)

    # A rare word has too few entries to compare, so the probabilities are summed by range of ids.
    range_starts = [0, 30, 500, 1500, 3000]
    probabilities = spec.loss.probabilities.repeat(spec.corpus.counts.run_lengths)
    actual = np.add.reduceat(entry_counts / entry_counts.sum(), range_starts)
    assert actual == pytest.approx(np.add.reduceat(probabilities, range_starts), rel=0.05)
