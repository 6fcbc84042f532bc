"""Phrases: pairs of adjacent words that are joined into one key, such as new_york."""

from functools import lru_cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .id_maps import Vocabulary

PHRASES_FILE = "phrases.safetensors"

# Tokenized texts: the distinct keys, each word's index into them, and the index of its text.
TokenizedTexts = tuple[pa.Array, np.ndarray, np.ndarray]

# A bigram is one int64, with the first word's code in the high bits.
_CODE_BITS = 32
_CODE_MASK = (1 << _CODE_BITS) - 1


def find_phrases(words: TokenizedTexts, min_count: int, threshold: float) -> pa.RecordBatch:
    """Find the bigrams whose normalized pointwise mutual information (Bouma, 2009) is high.

    Args:
        words: A sample of the corpus.
        min_count: The minimum number of occurrences of a bigram.
        threshold: The minimum NPMI, which ranges from -1 to 1.

    Returns:
        The columns `key`, with a space between the two words, and `count`.
    """
    keys, codes, _ = words
    bigrams, counts = np.unique(_list_bigrams(words)[1], return_counts=True)
    is_frequent = counts >= min_count
    bigrams = bigrams[is_frequent]
    counts = counts[is_frequent]

    word_counts = np.bincount(codes, minlength=len(keys)).clip(min=1)
    word_log_probs = np.log(word_counts / len(codes))
    joint_log_probs = np.log(counts / len(codes))
    first_log_probs = word_log_probs[bigrams >> _CODE_BITS]
    second_log_probs = word_log_probs[bigrams & _CODE_MASK]
    npmi = (first_log_probs + second_log_probs) / joint_log_probs - 1

    is_phrase = npmi >= threshold
    phrase_keys = _format_bigrams(keys, bigrams[is_phrase], " ")
    return pa.record_batch({"key": phrase_keys, "count": counts[is_phrase]})


def join_phrases(words: TokenizedTexts, directory: Path) -> TokenizedTexts:
    """Join the phrases stored in `directory`. Of two that overlap, the left one is joined."""
    keys, codes, text_indices = words
    path = directory / PHRASES_FILE
    phrases, first_words = _load_phrases(path, path.stat().st_mtime_ns)

    # Only the distinct bigrams that begin like a phrase are looked up.
    positions, bigrams = _list_bigrams(words)
    is_first_word = np.asarray(pc.is_in(keys.cast(first_words.type), first_words))
    is_candidate = is_first_word[codes[positions]]
    bigrams, bigram_indices = np.unique(bigrams[is_candidate], return_inverse=True)
    is_phrase = phrases.lookup_ids(_format_bigrams(keys, bigrams, " ")) < phrases.size

    is_match = is_phrase[bigram_indices]
    positions = positions[is_candidate][is_match]
    bigram_indices = bigram_indices[is_match]

    # In a run of overlapping matches, every second one is joined.
    is_run_start = np.diff(positions, prepend=-2) > 1
    run_starts = np.maximum.accumulate(np.where(is_run_start, positions, 0))
    is_joined = (positions - run_starts) % 2 == 0

    # A phrase gets a new code in the position of its first word, and its second word is deleted.
    phrase_codes = len(keys) + is_phrase.cumsum() - 1
    codes = codes.copy()
    codes[positions[is_joined]] = phrase_codes[bigram_indices[is_joined]]
    keys = pa.concat_arrays([keys, _format_bigrams(keys, bigrams[is_phrase], "_")])
    second_positions = positions[is_joined] + 1
    return keys, np.delete(codes, second_positions), np.delete(text_indices, second_positions)


def _list_bigrams(words: TokenizedTexts) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions of the words that are not last in their text, and their bigrams."""
    _, codes, text_indices = words
    positions = np.flatnonzero(np.diff(text_indices) == 0)
    return positions, codes[positions].astype(np.int64) << _CODE_BITS | codes[positions + 1]


def _format_bigrams(keys: pa.Array, bigrams: np.ndarray, separator: str) -> pa.Array:
    first_words = keys.take(bigrams >> _CODE_BITS)
    second_words = keys.take(bigrams & _CODE_MASK)
    return pc.binary_join_element_wise(first_words, second_words, pa.scalar(separator, keys.type))


@lru_cache(4)
def _load_phrases(path: Path, modified_ns: int) -> tuple[Vocabulary, pa.Array]:
    """Return the phrases and their distinct first words. `modified_ns` invalidates the cache."""
    phrases = Vocabulary(path)
    first_words = pc.replace_substring_regex(
        phrases.lookup_keys(np.arange(phrases.size)), " .*", ""
    )
    return phrases, first_words.unique()
