"""The scan of int8-quantized vectors in exact search."""

import numpy as np
from numba import njit


@njit(nogil=True, cache=True, fastmath=True)
def multiply_codes(codes: np.ndarray, query: np.ndarray) -> np.ndarray:
    """Compute the inner product of `query` with each item's codes.

    Args:
        codes: int8, [blocks, dim, items per block]. Items are the innermost axis, so the inner
            loop vectorizes without a horizontal sum for each item.
        query: float32, [dim].

    Returns:
        float32, [blocks, items per block].
    """
    block_count, dim, block_items = codes.shape
    products = np.zeros((block_count, block_items), np.float32)
    for block in range(block_count):
        sums = products[block]
        for d in range(dim):
            block_codes = codes[block, d]
            factor = query[d]
            for item in range(block_items):
                sums[item] += factor * np.float32(block_codes[item])
    return products
