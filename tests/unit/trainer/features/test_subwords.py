"""The hashed character n-grams of fastText."""

import numpy as np
import pyarrow as pa
from gensim.models.fasttext import ft_ngram_hashes
from hypothesis import given
from hypothesis import strategies as st

from shardvec.trainer.config.words import Subwords
from shardvec.trainer.features.subwords import compute_subword_ids

WORDS = st.text(st.characters(codec="utf-8"), min_size=1)


@given(words=st.lists(WORDS, min_size=1), min_length=st.integers(1, 4))
def test_subword_ids_match_fasttext(words, min_length):
    settings = Subwords(min_n=min_length, max_n=5, buckets=1000)

    bounds, ids = compute_subword_ids(pa.array(words), settings)

    actual = [word_ids.tolist() for word_ids in np.split(ids, bounds[1:-1])]
    expected = [
        ft_ngram_hashes(word, min_length, settings.max_n, settings.buckets) for word in words
    ]
    assert actual == expected
