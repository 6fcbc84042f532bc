"""Sampling the replayed pairs and the negatives of a two-tower step."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ....sharding.comm.world import World
from ...modules.sampled_softmax import NegativeSample, group_negatives
from .entities import ITEMS, USERS, Entities


class SampledPairs(NamedTuple):
    """One rank's partition of a step. The step's replayed pairs follow its training rows.

    Attributes:
        rows: The indices of this rank's training rows.
        replayed_users: The user ids of this rank's replayed pairs.
        sample: The negatives of the step.
        has_id: For this rank's partition of the flattened `sample.ids`, false where
            `model.item_dropout` drops the item's id embedding.
        global_size: The number of pairs in the step, over all ranks.
    """

    rows: np.ndarray
    replayed_users: np.ndarray
    sample: NegativeSample[np.ndarray]
    has_id: np.ndarray
    global_size: int


class PairSampler:
    """Draws the same global sample on every rank, and returns this rank's partition.

    The negatives are the positives of all ranks, plus uniformly drawn items. With `train.replay`,
    a step also includes pairs drawn uniformly from all distinct interactions so far.
    """

    def __init__(
        self, config: Any, entities: Mapping[str, Entities], row_items: np.ndarray, world: World
    ) -> None:
        """`row_items` is the item id of each training row. Every rank must call this."""
        self._options = config.model
        self._replay_ratio = config.train.replay
        self._seed = config.seed
        self._world = world
        self._row_items = row_items
        self._item_counts = entities[ITEMS].counts

        users = entities[USERS]
        self._seen_bounds = users.arrays["seen-bounds"]
        self._seen_items = users.arrays["seen"]
        self._item_degrees = None
        if self._replay_ratio:
            self._item_degrees = users.compute_item_degrees(len(self._item_counts), world)

    def sample_step(self, step_number: int, rows: np.ndarray) -> SampledPairs:
        """Sample for a step whose training rows, over all ranks, are `rows`."""
        rng = np.random.default_rng([self._seed, step_number])
        uniform_items = rng.integers(len(self._item_counts), size=self._options.negatives)
        replay_count = round(self._replay_ratio * len(rows))
        replayed_pairs = rng.integers(len(self._seen_items), size=replay_count)

        # The first `global_size` of these are the positives.
        drawn_items = np.concatenate(
            [self._row_items[rows], self._seen_items[replayed_pairs], uniform_items]
        )
        global_size = len(rows) + replay_count
        local = self._world.get_local_range(range(global_size))
        sample = group_negatives(
            positives=drawn_items[local.start : local.stop],
            drawn_ids=drawn_items,
            expected_counts=self._compute_expected_counts(drawn_items, len(rows), replay_count),
            group_count=math.ceil(global_size / self._options.group),
            first_query=local.start,
        )

        replay_start = max(local.start - len(rows), 0)
        replay_stop = max(local.stop - len(rows), 0)
        local_pairs = replayed_pairs[replay_start:replay_stop]
        has_id = rng.random(sample.ids.size) >= self._options.item_dropout
        return SampledPairs(
            rows=rows[local.start : local.stop],
            replayed_users=self._seen_bounds.searchsorted(local_pairs, "right") - 1,
            sample=sample,
            has_id=self._world.get_local_slice(has_id),
            global_size=global_size,
        )

    def _compute_expected_counts(
        self, items: np.ndarray, row_count: int, replay_count: int
    ) -> np.ndarray:
        """Return the expected number of draws of each of `items` in a step."""
        from_rows = row_count * self._item_counts[items] / len(self._row_items)
        from_uniform = self._options.negatives / len(self._item_counts)
        expected_counts = from_rows + from_uniform
        if self._item_degrees is not None:
            expected_counts += replay_count * self._item_degrees[items] / len(self._seen_items)
        return expected_counts
