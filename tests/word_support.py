"""Helpers for the tests of word models and their kernels."""

import numpy as np
import torch
from hypothesis import strategies as st

from shardvec.trainer.data.windows import WindowBuffers
from shardvec.trainer.data.word_counts import WordCounts
from shardvec.trainer.ids import LINE_START_FLAG
from shardvec.trainer.kernels.cpu.sampling import sample_windows
from shardvec.trainer.tasks.words.huffman import HuffmanTree

# A few texts, each a list of words. With only three distinct words, their n-grams often repeat.
SHORT_TEXTS = st.lists(st.lists(st.sampled_from("abc"), max_size=7), min_size=1, max_size=4)

_MAX_VOCABULARY_SIZE = 2**31


def write_corpus(path, lines):
    """Write each of `lines`, a sequence of words or ids, as a line of text. Returns `path`."""
    path.write_text("".join(" ".join(map(str, line)) + "\n" for line in lines))
    return path


def encode_tokens(ids, is_line_start):
    """Return uint32 tokens in the format of a prepared corpus."""
    ids = ids.astype(np.uint32)
    return np.where(is_line_start, ids | LINE_START_FLAG, ids)


def draw_windows(tokens, keep_probabilities, window, token_range=None, key=1):
    """Run `sample_windows` on the (start, stop) `token_range`, by default on all of `tokens`.

    Returns:
        The `words`, `spans` and `states` of the retained tokens.
    """
    buffers = WindowBuffers(len(tokens) + 1)
    count = sample_windows(
        tokens,
        np.array([token_range or (0, len(tokens))]),
        np.uint64(key),
        np.float32(keep_probabilities),
        _MAX_VOCABULARY_SIZE,
        window,
        buffers.words,
        buffers.spans,
        buffers.states,
    )
    return buffers.words[:count], buffers.spans[:count], buffers.states[:count]


def compute_huffman_paths(counts, length_multiple):
    """Return the `bounds`, `nodes` and `codes` of all words' paths. `counts` is descending."""
    tree = HuffmanTree(WordCounts.from_counts(counts), torch.device("cpu"))
    paths = tree.compute_paths(torch.arange(len(counts)), length_multiple)
    return paths.bounds.numpy(), paths.slots.numpy(), paths.codes.numpy()
