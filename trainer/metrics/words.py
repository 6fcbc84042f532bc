"""Evaluation of word vectors on analogies and similarity ratings, following gensim's rules.

Matching is case-insensitive: a word refers to its most frequent case variant. Questions and pairs
that contain an unknown word are skipped.
"""

from collections.abc import Sequence

import numpy as np

from ..arrays import l2_normalize

_SCORES_PER_BATCH = 1 << 25


class WordVectorEvaluator:
    """Evaluates the vectors of one vocabulary.

    Args:
        words: The vocabulary, in order of descending frequency.
        vectors: One vector per word, of shape [words, dim].
    """

    def __init__(self, words: Sequence[str], vectors: np.ndarray) -> None:
        self._ids_by_word: dict[str, int] = {}  # the keys are in upper case
        # For each id, the id of the word's most frequent case variant.
        self._canonical_ids = np.array(
            [self._ids_by_word.setdefault(word.upper(), index) for index, word in enumerate(words)]
        )
        self._unit_vectors = l2_normalize(vectors)

    def compute_analogy_accuracy(
        self, questions: Sequence[Sequence[str]]
    ) -> tuple[float | None, int]:
        """Answer questions (a, b, c, d), meaning "a is to b as c is to d", by 3CosAdd.

        Returns:
            The accuracy, and the number of questions without unknown words. The accuracy is None
            if that number is 0.
        """
        _, question_ids = self._look_up_known_rows(questions)
        question_count = len(question_ids)
        if not question_count:
            return None, 0

        vectors = self._unit_vectors
        variant_ids = np.flatnonzero(self._canonical_ids != np.arange(len(vectors)))
        batch_size = _SCORES_PER_BATCH // len(vectors) + 1
        correct_count = 0
        for start in range(0, question_count, batch_size):
            a, b, c, expected_ids = question_ids[start : start + batch_size].T
            scores = (vectors[b] - vectors[a] + vectors[c]) @ vectors.T
            # The question's own words and their case variants are not candidates.
            for input_ids in (a, b, c):
                scores[np.arange(len(input_ids)), input_ids] = -np.inf
                rows, columns = np.nonzero(input_ids[:, None] == self._canonical_ids[variant_ids])
                scores[rows, variant_ids[columns]] = -np.inf
            predicted_ids = self._canonical_ids[scores.argmax(axis=1)]
            correct_count += int((predicted_ids == expected_ids).sum())
        return correct_count / question_count, question_count

    def compute_rank_correlation(
        self, pairs: Sequence[Sequence[str]], ratings: Sequence[float]
    ) -> tuple[float | None, int]:
        """Compute Spearman's correlation between `ratings` and the cosines of word `pairs`.

        Returns:
            The correlation, and the number of pairs without unknown words. The correlation is None
            if there are fewer than two such pairs, or if their ratings or cosines are all equal.
        """
        pair_indices, ids = self._look_up_known_rows(pairs)
        pair_count = len(pair_indices)
        if pair_count < 2:
            return None, pair_count

        vectors = self._unit_vectors
        cosines = np.einsum("ij,ij->i", vectors[ids[:, 0]], vectors[ids[:, 1]])
        rating_ranks = _compute_ranks(np.array(ratings)[pair_indices])
        cosine_ranks = _compute_ranks(cosines)
        if np.ptp(rating_ranks) == 0 or np.ptp(cosine_ranks) == 0:
            return None, pair_count
        return float(np.corrcoef(rating_ranks, cosine_ranks)[0, 1]), pair_count

    def _look_up_known_rows(self, rows: Sequence[Sequence[str]]) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the rows that have only known words, and those words' ids."""
        ids = np.array([[self._ids_by_word.get(word.upper(), -1) for word in row] for row in rows])
        known_indices = np.flatnonzero((ids >= 0).all(axis=1))
        return known_indices, ids[known_indices]


def _compute_ranks(values: np.ndarray) -> np.ndarray:
    """Rank `values` from 1 in ascending order. Equal values get the mean of their ranks."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[inverse]
