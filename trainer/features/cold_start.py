"""The cold-start rule of two-tower retrieval, for evaluation, prediction and serving.

An item's score is its inner product with the user's vector, plus a weight times its popularity:

| User                         | Vector           | Weight of popularity |
|------------------------------|------------------|----------------------|
| known                        | from the tower   | 0                    |
| new, with a known feature    | from the tower   | `popularity_weight`  |
| new, with no known feature   | zeros            | 1                    |
"""

import numpy as np

from ..arrays import Arrays, expand_ranges
from .schema import Schema


def find_featureless_rows(
    schema: Schema, arrays: Arrays, row_indices: np.ndarray, user_column: str
) -> np.ndarray:
    """Return a mask of the rows in which every feature is missing or unknown.

    Args:
        schema: The features of the user's tower.
        arrays: Prepared rows.
        row_indices: The rows to test.
        user_column: If it holds a single id, it is not counted as a feature. If it holds a text or
            a list, as a bi-encoder's query does, it is.
    """
    is_featureless = np.ones(len(row_indices), bool)
    for number in schema.active_numbers:
        is_featureless &= np.isnan(arrays[number.array][row_indices])
    for vector in schema.active_vectors:
        is_featureless &= np.isnan(vector.get_rows(arrays)[row_indices, 0])

    for feature in schema.active_ids:
        ids, ends, _ = feature.get_arrays(arrays)
        table_size = schema.tables[feature.table].size
        if ends is not None:
            starts = np.where(row_indices > 0, ends[row_indices - 1], 0)
            stops = ends[row_indices]
            is_known = ids[expand_ranges(starts, stops)] < table_size
            parent_indices = np.arange(len(row_indices)).repeat(stops - starts)
            is_featureless[parent_indices[is_known]] = False
        elif feature.column != user_column:
            is_featureless &= ids[row_indices] >= table_size
    return is_featureless


def build_cold_start_queries(
    vectors: np.ndarray, is_new: np.ndarray, is_featureless: np.ndarray, popularity_weight: float
) -> np.ndarray:
    """Build each user's query by the cold-start rule.

    Args:
        vectors: The output of the user's tower, float32, [users, dim].
        is_new: Whether each user is absent from the users' vocabulary.
        is_featureless: From `find_featureless_rows`.
        popularity_weight: The weight at which popularity and the inner product both count as
            logits.

    Returns:
        float32, [users, dim + 1]: the vector, and then the weight of the items' popularity.
    """
    is_new = is_new[:, None]
    is_cold = is_new & is_featureless[:, None]
    weights = np.where(is_new, popularity_weight, 0)
    weights = np.where(is_cold, 1, weights).astype(np.float32)
    return np.hstack([vectors * ~is_cold, weights])
