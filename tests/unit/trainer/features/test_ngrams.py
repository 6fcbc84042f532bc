"""The hashed word n-grams of a classifier."""

from itertools import chain

import numpy as np
import pandas as pd
from hypothesis import given
from hypothesis import strategies as st

from shardvec.trainer.config.tabular import Feature
from shardvec.trainer.features.ngrams import WORD_NGRAMS, compute_word_list_ngrams
from shardvec.trainer.features.schema import IdFeature
from tests.word_support import SHORT_TEXTS


def list_word_ngrams(words, max_length):
    """List the n-grams of 2 to `max_length` words, by last word and then by length.

    The start of the text counts as an empty word before the first one.
    """
    padded_words = ["", *words]
    ngrams = []
    for stop in range(2, len(padded_words) + 1):
        for length in range(2, min(max_length, stop) + 1):
            ngrams.append("".join(padded_words[stop - length : stop]))
    return ngrams


def number_by_first_occurrence(values):
    codes, _ = pd.factorize(np.array(values))
    return codes.tolist()


@given(texts=SHORT_TEXTS, max_length=st.integers(2, 4))
def test_word_ngrams_have_equal_ids_if_and_only_if_their_words_are_equal(texts, max_length):
    feature = IdFeature(
        column="",
        table="",
        part=WORD_NGRAMS,
        is_list=True,
        ngrams=(2, max_length),
        reading=Feature(mapping="hash", size=2**30),
    )
    words = list(chain.from_iterable(texts))
    word_ends = np.cumsum([len(text) for text in texts])

    ids, id_ends, _ = compute_word_list_ngrams(feature, words, word_ends)

    ngrams_by_text = [list_word_ngrams(text, max_length) for text in texts]
    assert id_ends.tolist() == np.cumsum([len(ngrams) for ngrams in ngrams_by_text]).tolist()
    all_ngrams = list(chain.from_iterable(ngrams_by_text))
    assert number_by_first_occurrence(ids) == number_by_first_occurrence(all_ngrams)
