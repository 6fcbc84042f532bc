"""Loading the training steps of a two-tower model."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ....sharding.tables.sharded import ShardedTables
from ...arrays import Arrays
from ...features.schema import Schema
from ...modules.input_spec import InputReader
from ...modules.lookup import InputBatch, get_bags_by_group
from ...modules.sampled_softmax import NegativeSample
from ..dense.sharded import DeviceBatch, StepIndices
from .entities import ITEMS, USERS
from .pair_sampler import PairSampler, SampledPairs
from .towers import Towers

# A replayed pair gets the mean sample weight of this many training rows.
_WEIGHT_SAMPLE_SIZE = 1 << 16


class TwoTowerBatch(NamedTuple):
    """One rank's pairs of a step, before their table rows are looked up.

    Attributes:
        users: The user features of the rank's training pairs.
        items: The item features of the rank's slice of the flattened `sample.ids`.
        replayed_users: The user features of the pairs replayed from previous increments. None
            unless `train.replay` is set.
        sample: The negatives of the step.
        weights: [training pairs + replayed pairs] float32 sample weights.
        has_id: [items] bool. False where `model.item_dropout` drops the item's id embedding.
        global_size: The number of pairs in the step, over all ranks.
    """

    users: InputBatch
    items: InputBatch
    replayed_users: InputBatch | None
    sample: NegativeSample[torch.Tensor]
    weights: torch.Tensor
    has_id: torch.Tensor
    global_size: int

    def get_features(self) -> list[InputBatch]:
        """Return the feature batches in lookup order."""
        if self.replayed_users is None:
            return [self.users, self.items]
        return [self.users, self.items, self.replayed_users]


class TwoTowerLoader:
    """Samples and reads steps of the training split `arrays`. Every rank must create one."""

    def __init__(
        self, config: Any, schema: Schema, towers: Towers, tables: ShardedTables, arrays: Arrays
    ) -> None:
        self._world = tables.world
        self._stream = tables.side_stream
        self._sample_weights = arrays["weight"] if schema.weight else None
        row_items = arrays[schema.active_keys[ITEMS].array]
        self._sampler = PairSampler(config, towers.entities, row_items, self._world)

        # The users of training rows have those rows' features. Items and replayed users are drawn
        # by id, so their features come from `Entities`, which lacks the L2 penalty's id counts.
        id_counts = {table.array: arrays[table.array] for table in schema.tables.values()}
        user_spec = towers.input_specs[USERS]
        item_arrays = towers.entities[ITEMS].arrays | id_counts
        self._user_reader = user_spec.create_reader(tables, arrays, config)
        self._item_reader = towers.input_specs[ITEMS].create_reader(tables, item_arrays, config)
        self._replay_reader = None
        if config.train.replay:
            user_arrays = towers.entities[USERS].arrays | id_counts
            self._replay_reader = user_spec.create_reader(tables, user_arrays, config)

    def load_steps(self, steps: StepIndices) -> list[DeviceBatch[TwoTowerBatch]]:
        """Load this rank's partition of `steps`, which have the row indices of all ranks."""
        sampled = [self._sampler.sample_step(step.number, rows) for step, rows in steps]

        item_ids = [self._world.get_local_slice(pairs.sample.ids.ravel()) for pairs in sampled]
        users = _read_steps(self._user_reader, [pairs.rows for pairs in sampled])
        items = _read_steps(self._item_reader, item_ids)
        replayed: Sequence[InputBatch | None] = [None] * len(sampled)
        if self._replay_reader:
            replayed = _read_steps(self._replay_reader, [pairs.replayed_users for pairs in sampled])

        return list(map(self._upload_step, sampled, users, items, replayed))

    def _upload_step(
        self,
        pairs: SampledPairs,
        users: InputBatch,
        items: InputBatch,
        replayed_users: InputBatch | None,
    ) -> DeviceBatch[TwoTowerBatch]:
        row_count = len(pairs.rows)
        weights = np.ones(row_count + len(pairs.replayed_users), np.float32)
        if self._sample_weights is not None:
            weights[:row_count] = self._sample_weights[pairs.rows]
            weights[row_count:] = self._sample_weights[:_WEIGHT_SAMPLE_SIZE].mean()

        device_weights, has_id = self._stream.upload([weights, pairs.has_id])
        batch = TwoTowerBatch(
            users=users,
            items=items,
            replayed_users=replayed_users,
            sample=pairs.sample.to_device(self._stream),
            weights=device_weights,
            has_id=has_id,
            global_size=pairs.global_size,
        )
        bags = get_bags_by_group(batch.get_features())
        return DeviceBatch(bags, batch, scale=pairs.global_size, weight=float(weights.sum()))


def _read_steps(reader: InputReader, rows_by_step: list[np.ndarray]) -> list[InputBatch]:
    return list(reader(np.concatenate(rows_by_step), [len(rows) for rows in rows_by_step]))
