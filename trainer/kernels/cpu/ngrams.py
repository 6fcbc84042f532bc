"""Hashing of character n-grams and word n-grams into buckets.

String i is `utf8[bounds[i] : bounds[i + 1]]`, as in an Arrow string array.
"""

import numpy as np
from numba import njit

from .hashing import hash_text

_FNV32_OFFSET_BASIS = 2166136261
_FNV32_PRIME = 16777619
_UINT32_MASK = 0xFFFFFFFF


@njit(nogil=True, cache=True)
def hash_character_ngrams(
    bounds: np.ndarray, utf8: np.ndarray, min_length: int, max_length: int, bucket_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Hash the character n-grams of each word, exactly as fastText does.

    Args:
        bounds: [words + 1]. Offsets into `utf8`.
        utf8: The words, each with its start and end markers. A marker alone is not an n-gram.
        min_length: The length of the shortest n-grams, in code points.
        max_length: The length of the longest.
        bucket_count: The modulus of the hash.

    Returns:
        int64 [words + 1] offsets into the buckets, and the uint32 buckets.
    """
    bucket_bounds = np.zeros(len(bounds), np.int64)
    buckets = np.empty(0, np.uint32)
    # The first pass counts the n-grams, and the second writes their buckets.
    for is_writing in (False, True):
        buckets = np.empty(bucket_bounds[-1], np.uint32)
        count = 0
        for word in range(len(bounds) - 1):
            start = bounds[word]
            stop = bounds[word + 1]
            for ngram_start in range(start, stop):
                state = _FNV32_OFFSET_BASIS
                length = 0
                position = ngram_start
                while (
                    position < stop
                    and length < max_length
                    and not _is_continuation_byte(utf8[ngram_start])
                ):
                    # 32-bit FNV-1a, except that fastText sign-extends each byte.
                    state = ((state ^ int(np.int8(utf8[position]))) * _FNV32_PRIME) & _UINT32_MASK
                    position += 1
                    if position == stop or not _is_continuation_byte(utf8[position]):
                        length += 1
                        is_marker = length == 1 and (ngram_start == start or position == stop)
                        if length >= min_length and not is_marker:
                            if is_writing:
                                buckets[count] = state % bucket_count
                            count += 1
            bucket_bounds[word + 1] = count
    return bucket_bounds, buckets


@njit(nogil=True, cache=True)
def hash_word_ngrams(
    bounds: np.ndarray, utf8: np.ndarray, text_ends: np.ndarray, max_length: int, bucket_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Hash each text's n-grams of 2 to `max_length` words.

    The start of a text counts as a word, because the first words of a text are informative.

    Args:
        bounds: [words + 1]. Offsets into `utf8`.
        utf8: The words of all texts, concatenated.
        text_ends: [texts]. The index after each text's last word.
        max_length: The length of the longest n-grams, in words.
        bucket_count: The modulus of the hash.

    Returns:
        int64 [texts], the index after each text's last bucket, and the uint32 buckets.
    """
    bucket_ends = np.empty(len(text_ends), np.int64)
    buckets = np.empty(len(bounds) * (max_length - 1), np.uint32)
    count = 0
    for text in range(len(text_ends)):
        text_start = text_ends[text - 1] if text else 0
        for last_word in range(text_start, text_ends[text]):
            # A `first_word` of `text_start - 1` stands for the start of the text.
            for first_word in range(last_word - 1, max(last_word - max_length, text_start - 2), -1):
                digest = hash_text(utf8, bounds[max(first_word, text_start)], bounds[last_word + 1])
                buckets[count] = digest % np.uint64(bucket_count)
                count += 1
        bucket_ends[text] = count
    return bucket_ends, buckets[:count]


@njit(forceinline=True)
def _is_continuation_byte(byte: int) -> bool:
    """Test for the bit pattern 10xxxxxx, with which no UTF-8 code point starts."""
    return byte & 0xC0 == 0x80


@njit(nogil=True, cache=True)
def add_listed_rows(
    bounds: np.ndarray, row_indices: np.ndarray, rows: np.ndarray, sums: np.ndarray
) -> None:
    """Add the `rows` at `row_indices[bounds[i] : bounds[i + 1]]` to `sums[i]`.

    Indices outside `rows` are skipped, so a table can be processed one chunk at a time.
    """
    for i in range(len(sums)):
        for row in row_indices[bounds[i] : bounds[i + 1]]:
            if 0 <= row < len(rows):
                for column in range(rows.shape[1]):
                    sums[i, column] += rows[row, column]
