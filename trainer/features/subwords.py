"""fastText's subwords: a word's vector is the mean of its row and its character n-grams' rows."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..arrays import get_string_buffers
from ..config.words import Subwords

_END_OF_LINE = "</s>"  # fastText gives this word no n-grams


def compute_subword_ids(words: pa.Array, settings: Subwords) -> tuple[np.ndarray, np.ndarray]:
    """Hash each word's character n-grams.

    Returns:
        The bounds of each word's ids, [words + 1], and those ids in the table of n-grams.
    """
    from ..kernels.cpu.ngrams import hash_character_ngrams

    prefix = pa.scalar("<", words.type)
    suffix = pa.scalar(">", words.type)
    empty = pa.scalar("", words.type)
    delimited_words = pc.binary_join_element_wise(prefix, words, suffix, empty)
    delimited_words = pc.if_else(pc.equal(words, _END_OF_LINE), empty, delimited_words)

    bounds, utf8 = get_string_buffers(delimited_words)
    return hash_character_ngrams(bounds, utf8, settings.min_n, settings.max_n, settings.buckets)
