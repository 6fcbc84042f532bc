"""Initializing user and item embeddings from the interaction graph, which saves several epochs.

Random item vectors are propagated to the users and back twice, weighted as in LightGCN (He et al.,
2020). The first component is then set from popularity, which unit vectors are slow to learn.
"""

from collections.abc import Callable

import numpy as np
import torch

from ....sharding.comm.world import World
from ....sharding.tables.shard import Shard
from ...arrays import iterate_id_blocks, l2_normalize
from ...kernels.cpu.propagation import scatter_user_vectors, sum_item_vectors
from .entities import Entities

# Larger graphs are skipped. The users are partitioned, but each rank holds two vectors per item.
MAX_PAIRS = 200_000_000
MAX_ITEM_VALUES = 1 << 26

_PROPAGATION_ROUNDS = 2
_MIN_RELATIVE_VARIANCE = 1e-3
# The root mean square of the values. It must be well above Adagrad's first update, which would
# otherwise erase the initialization.
_INITIAL_RMS = 0.04
# The first component of the unit vectors: constant for users, and log-popularity for items.
_USER_COMPONENT = 0.3
_ITEM_COMPONENT_PER_LOG_DEGREE = 0.15
_MAX_ITEM_COMPONENT = 0.8
_RESERVED_ID_COUNT = 2  # a table's last ids stand for unknown and for missing keys


def initialize_from_graph(
    users: Entities, items: Entities, user_shard: Shard, item_shard: Shard, seed: int, world: World
) -> None:
    """Overwrite the weights of both shards, whose tables must use the ids of `users` and `items`.

    Every rank must call this. It does nothing if the graph exceeds the size limits.
    """
    seen_bounds = users.arrays["seen-bounds"]
    seen_items = users.arrays["seen"]
    dim = item_shard.tensors["weight"].shape[1]
    if len(seen_items) > MAX_PAIRS or len(items) * dim > MAX_ITEM_VALUES:
        return

    degrees = users.compute_item_degrees(len(items), world).clip(min=1)[:, None]
    item_vectors = np.random.default_rng(seed).standard_normal((len(items), dim), np.float32)
    item_vectors /= np.sqrt(degrees)
    for _ in range(_PROPAGATION_ROUNDS):
        item_sums = np.zeros_like(item_vectors)
        for ids in iterate_id_blocks(len(users), dim, world):
            user_means = sum_item_vectors(seen_bounds, seen_items, item_vectors, ids)
            user_means /= (seen_bounds[ids + 1] - seen_bounds[ids]).clip(min=1)[:, None]
            scatter_user_vectors(seen_bounds, seen_items, user_means, ids, item_sums)
        np.divide(world.all_reduce_in_place(item_sums), degrees, out=item_sums)
        item_vectors = _whiten(item_sums, degrees)

    log_degrees = np.log(degrees[:, 0])
    item_components = _ITEM_COMPONENT_PER_LOG_DEGREE * (log_degrees - log_degrees.mean())
    item_components = item_components.clip(-_MAX_ITEM_COMPONENT, _MAX_ITEM_COMPONENT)

    def compute_item_vectors(ids: np.ndarray) -> np.ndarray:
        return _set_first_component(item_vectors[ids], item_components[ids])

    def compute_user_vectors(ids: np.ndarray) -> np.ndarray:
        sums = sum_item_vectors(seen_bounds, seen_items, item_vectors, ids)
        return _set_first_component(sums, _USER_COMPONENT)

    _fill_shard(item_shard, compute_item_vectors)
    _fill_shard(user_shard, compute_user_vectors)


def _whiten(vectors: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Normalize and whiten the rows, or propagation would collapse them to a few directions."""
    normalized = l2_normalize(vectors)
    second_moments = normalized.T @ (normalized * weights)
    variances, directions = np.linalg.eigh(second_moments.astype(float))
    variances = variances.clip(min=_MIN_RELATIVE_VARIANCE * variances[-1])
    whitening = (directions / np.sqrt(variances)) @ directions.T
    return normalized @ whitening.astype(np.float32)


def _set_first_component(vectors: np.ndarray, component: np.ndarray | float) -> np.ndarray:
    """Return unit vectors with this first component, and the direction of `vectors` elsewhere."""
    first_column = np.broadcast_to(component, len(vectors))[:, None]
    return np.hstack([first_column, l2_normalize(vectors[:, 1:]) * np.sqrt(1 - first_column**2)])


def _fill_shard(shard: Shard, compute_unit_vectors: Callable[[np.ndarray], np.ndarray]) -> None:
    """Set the rows of all ids but the reserved ones to their scaled unit vectors."""
    weight = shard.tensors["weight"]
    norm = _INITIAL_RMS * weight.shape[1] ** 0.5
    for rows, ids in shard.iterate_id_blocks():
        has_key = ids < shard.layout.size - _RESERVED_ID_COUNT
        vectors = compute_unit_vectors(ids[has_key]) * norm
        weight[rows[has_key]] = torch.from_numpy(vectors).to(weight)
