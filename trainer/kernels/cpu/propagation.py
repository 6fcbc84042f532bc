"""Propagation of vectors along the edges of the user-item graph.

The graph is in CSR form: the items of user u are `items[bounds[u] : bounds[u + 1]]`.
"""

import numpy as np
from numba import njit


@njit(nogil=True, cache=True, fastmath=True)
def sum_item_vectors(
    bounds: np.ndarray, items: np.ndarray, item_vectors: np.ndarray, users: np.ndarray
) -> np.ndarray:
    """Return float32 [len(users), dim]: for each of `users`, the sum of their items' vectors."""
    sums = np.zeros((len(users), item_vectors.shape[1]), np.float32)
    for i, user in enumerate(users):
        for edge in range(bounds[user], bounds[user + 1]):
            for column in range(item_vectors.shape[1]):
                sums[i, column] += item_vectors[items[edge], column]
    return sums


@njit(nogil=True, cache=True, fastmath=True)
def scatter_user_vectors(
    bounds: np.ndarray,
    items: np.ndarray,
    user_vectors: np.ndarray,
    users: np.ndarray,
    item_sums: np.ndarray,
) -> None:
    """Add `user_vectors[i]` to the row of `item_sums` of every item of `users[i]`."""
    for i, user in enumerate(users):
        for edge in range(bounds[user], bounds[user + 1]):
            for column in range(user_vectors.shape[1]):
                item_sums[items[edge], column] += user_vectors[i, column]
