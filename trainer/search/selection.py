"""The rules of every top-k search: how items are excluded, and how ties are broken.

An excluded item has the score -inf. Among equal scores the lower id ranks first, so that a result
depends neither on how the items are split into blocks nor on the number of ranks.
"""

from typing import Any

import numpy as np

from ..arrays import find_sorted_indices

# Two arrays of equal length: the index of a query, and the id of an item that it must not return.
Exclusions = tuple[np.ndarray, np.ndarray]

_MAX_FULL_SORT_LENGTH = 256  # above this, partitioning before sorting is faster


def mask_excluded(scores: Any, item_ids: np.ndarray, exclusions: Exclusions) -> None:
    """Set the scores of excluded items to -inf, in place.

    Args:
        scores: A NumPy array or torch tensor, [queries, items].
        item_ids: The id of each column of `scores`, in ascending order.
        exclusions: Pairs whose item is not in `item_ids` are ignored.
    """
    query_indices, excluded_ids = exclusions
    columns = find_sorted_indices(item_ids, excluded_ids)
    is_present = columns >= 0
    scores[query_indices[is_present], columns[is_present]] = -np.inf


def select_top_indices(scores: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the `count` highest of 1-D `scores`, best first.

    Ties go to the lower index.
    """
    if len(scores) <= max(count, _MAX_FULL_SORT_LENGTH):
        return (-scores).argsort(stable=True)[:count]

    threshold = np.partition(scores, -count)[-count]
    candidates = np.flatnonzero(scores >= threshold)
    return candidates[(-scores[candidates]).argsort(stable=True)[:count]]


def select_top_columns(scores: np.ndarray, count: int) -> np.ndarray:
    """Return the columns of each row's `count` highest scores, in no particular order.

    Ties go to the lower column.

    Args:
        scores: [queries, items], with more than `count` items.
        count: At least 1.

    Returns:
        Column indices, [queries, count].
    """
    # One extra column shows whether a tie crosses the cutoff, where `argpartition` is arbitrary.
    columns = scores.argpartition(-count - 1)[:, -count - 1 :]
    top_scores = np.take_along_axis(scores, columns, axis=1)
    is_tied = top_scores[:, 0] == top_scores[:, 1:].min(axis=1)

    columns = columns[:, 1:]
    for row in np.flatnonzero(is_tied):
        columns[row] = select_top_indices(scores[row], count)
    return columns
