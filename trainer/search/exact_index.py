"""Exact maximum inner product search for one query at a time.

Scoring every item is limited by memory bandwidth. A large index therefore scans an int8 copy of
the vectors, a quarter of their size. The Cauchy-Schwarz inequality bounds the error of each
estimated score, and every item that could still be among the best is rescored in float32. The
result is that of scoring all items.
"""

import numpy as np

from ..kernels.cpu.search import multiply_codes
from .selection import mask_excluded, select_top_indices

MIN_QUANTIZED_ITEMS = 1 << 13  # with fewer items, scoring them all in float32 is as fast

_BLOCK_ITEMS = 1024  # the partial sums of one block stay in the L1 cache
_MAX_CODE = 127
_MAX_GATHERED_FRACTION = 0.25  # above this fraction of the rows, a full scan beats a gather
_FLOAT32 = np.finfo(np.float32)


class ExactIndex:
    """Scores an item as `vector @ query + bias_weight * bias`. Any number of threads may search."""

    def __init__(
        self, vectors: np.ndarray, item_ids: np.ndarray, biases: np.ndarray | None = None
    ) -> None:
        """Build the index.

        Args:
            vectors: float32, [ids, dim]. It may be memory-mapped, and is not copied.
            item_ids: The rows of `vectors` that a search may return, in ascending order.
            biases: float32, [ids]. Required for a nonzero `bias_weight`.
        """
        self._vectors = vectors
        self._item_ids = item_ids
        self._biases = np.zeros(len(item_ids), np.float32) if biases is None else biases[item_ids]
        self._indices_by_bias = (-self._biases).argsort(stable=True)

        self._quantized = None
        if len(item_ids) >= MIN_QUANTIZED_ITEMS:
            self._quantized = _QuantizedVectors(vectors, item_ids)

    def search(
        self, query: np.ndarray, count: int, excluded_ids: np.ndarray, bias_weight: float = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Find the best items for one query. Ties go to the lower id.

        Args:
            query: float32, [dim].
            count: The maximum number of results.
            excluded_ids: Items that must not be returned, in any order.
            bias_weight: The nonnegative factor of the items' biases.

        Returns:
            The ids and the scores of up to `count` items, best first.
        """
        weight = np.float32(bias_weight)
        candidates = self._find_candidates(query, count + len(excluded_ids), weight)
        ids = self._item_ids[candidates]

        scores = self._compute_products(ids, query)
        if weight:
            scores += weight * self._biases[candidates]
        if len(excluded_ids):
            query_indices = np.zeros(len(excluded_ids), np.int64)
            mask_excluded(scores[None], ids, (query_indices, excluded_ids))

        top_indices = select_top_indices(scores, count)
        top_indices = top_indices[scores[top_indices] > -np.inf]
        return ids[top_indices], scores[top_indices]

    def _find_candidates(
        self, query: np.ndarray, count: int, bias_weight: np.float32
    ) -> np.ndarray | slice:
        """Return ascending indices into `item_ids` that include those of the `count` best."""
        if bias_weight and not query.any():
            return np.sort(self._indices_by_bias[:count])
        if self._quantized is None or count >= len(self._item_ids):
            return slice(None)

        lower_bounds, upper_bounds = self._quantized.bound_products(query)
        if bias_weight:
            weighted_biases = bias_weight * self._biases
            lower_bounds += weighted_biases
            upper_bounds += weighted_biases

        # At least `count` items score this much, so no item that must score less is needed.
        lower_bounds.partition(-count)
        threshold = lower_bounds[-count]
        return np.flatnonzero(upper_bounds >= threshold)

    def _compute_products(self, ids: np.ndarray, query: np.ndarray) -> np.ndarray:
        if len(ids) > _MAX_GATHERED_FRACTION * len(self._vectors):
            return (self._vectors @ query)[ids]
        return self._vectors[ids] @ query


class _QuantizedVectors:
    """Vectors as int8 codes, with a scale and an error bound for each."""

    def __init__(self, vectors: np.ndarray, item_ids: np.ndarray) -> None:
        dim = vectors.shape[1]
        starts = range(0, len(item_ids), _BLOCK_ITEMS)
        self._codes = np.zeros((len(starts), dim, _BLOCK_ITEMS), np.int8)
        self._scales = np.empty(len(item_ids), np.float32)
        self._errors = np.empty(len(item_ids), np.float32)  # for a query of norm 1

        # Bounds the float32 rounding of an estimate and of the exact score, relative to the norm.
        rounding_error = 4 * (dim + 1) * _FLOAT32.eps

        for block, start in enumerate(starts):
            items = slice(start, start + _BLOCK_ITEMS)
            rows = vectors[item_ids[items]]
            scales = (np.abs(rows).max(axis=1) / _MAX_CODE).clip(min=_FLOAT32.tiny)
            codes = np.rint(rows / scales[:, None])
            residuals = rows - codes * scales[:, None]

            self._codes[block, :, : len(rows)] = codes.T
            self._scales[items] = scales
            self._errors[items] = np.linalg.norm(residuals, axis=1)
            self._errors[items] += rounding_error * np.linalg.norm(rows, axis=1)

    def bound_products(self, query: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a lower and an upper bound of each vector's inner product with `query`."""
        estimates = multiply_codes(self._codes, query).ravel()[: len(self._scales)]
        estimates *= self._scales
        margins = self._errors * np.linalg.norm(query)
        return estimates - margins, estimates + margins
