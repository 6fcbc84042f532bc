"""The word n-grams and character n-grams of texts, as ids in hashed tables."""

from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..arrays import get_string_buffers
from .schema import IdArrays, IdFeature

# Values of `IdFeature.part`.
WORD_NGRAMS = "word_ngrams"
CHAR_NGRAMS = "char_ngrams"


def compute_column_ngrams(feature: IdFeature, words: pa.Array, ends: np.ndarray) -> IdArrays:
    """Compute each text's n-gram ids.

    Args:
        feature: A feature whose `part` is WORD_NGRAMS or CHAR_NGRAMS.
        words: The words of all texts, concatenated.
        ends: The end of each text in `words`.
    """
    delimited_words = pc.binary_join_element_wise("<", words.cast(pa.string()), ">", "")
    bounds, utf8 = get_string_buffers(delimited_words)
    return _hash_ngrams(feature, bounds, utf8, ends)


def compute_word_list_ngrams(feature: IdFeature, words: list[str], ends: np.ndarray) -> IdArrays:
    """Like `compute_column_ngrams`, for Python strings and without Arrow's overhead per call."""
    delimited_words = [f"<{word}>".encode(errors="surrogatepass") for word in words]
    bounds = np.array(list(accumulate(map(len, delimited_words), initial=0)))
    utf8 = np.frombuffer(b"".join(delimited_words), np.uint8)
    return _hash_ngrams(feature, bounds, utf8, ends)


def _hash_ngrams(
    feature: IdFeature, bounds: np.ndarray, utf8: np.ndarray, ends: np.ndarray
) -> IdArrays:
    from ..kernels.cpu.ngrams import hash_character_ngrams, hash_word_ngrams

    assert feature.ngrams
    min_length, max_length = feature.ngrams
    bucket_count = feature.reading.size

    if feature.part == WORD_NGRAMS:
        id_ends, ids = hash_word_ngrams(bounds, utf8, ends, max_length, bucket_count)
        return IdArrays(ids, id_ends, None)

    word_bounds, ids = hash_character_ngrams(bounds, utf8, min_length, max_length, bucket_count)
    return IdArrays(ids, word_bounds[ends], None)
