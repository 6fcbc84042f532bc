"""The sharded two-tower model: its training step, and its entry points for inference."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import nn

from ....sharding.comm.exchange import all_gather
from ....sharding.comm.shared_files import (
    append_in_rank_order,
    enter_on_rank_zero,
    get_scratch_root,
)
from ....sharding.io.files import create_scratch_directory
from ....sharding.tables.shard import Shard
from ....sharding.tables.sharded import StepRoute
from ...arrays import Arrays, to_vector_column
from ...config.retrieval import TwoTowerOptions
from ...export.matrix import FileBackedMatrix, KeyedMatrix
from ...features.schema import Schema
from ...modules.input_spec import InputSpec
from ...modules.inputs import Inputs
from ...modules.lookup import look_up_inputs
from ...modules.sampled_softmax import NegativeSample
from ..dense.sharded import DeviceBatch, ModelContext, ShardedModel, StepIndices, to_finite_array
from ..model import InferenceOptions
from ..task import ValidationResult
from .entities import ITEMS, USERS
from .graph_start import initialize_from_graph
from .towers import TowerEncoder, Towers
from .two_tower_batches import TwoTowerBatch, TwoTowerLoader
from .two_tower_search import TwoTowerSearch

# Takes this rank's [pairs, dim] user vectors, the [sample.ids.size, dim] vectors of all sampled
# items, and the sample. Returns the [pairs] losses.
type PairLoss = Callable[[torch.Tensor, torch.Tensor, NegativeSample[torch.Tensor]], torch.Tensor]


def compute_popularity_weight(
    schema: Schema, options: TwoTowerOptions, max_popularity: int
) -> float:
    """Return the weight of an item's scaled popularity in its score, for a new user with features.

    The weight makes the log-popularity count as a logit. It is 0 if the user column holds lists,
    such as the words of a query.
    """
    if any(feature.is_list for feature in schema.ids if feature.column == schema.keys[USERS]):
        return 0.0
    return float(options.temperature * np.log1p(max_popularity))


class TwoTowerArguments(NamedTuple):
    """The arguments of the loss: a `TwoTowerBatch` whose features have been looked up."""

    users: Inputs
    items: Inputs
    replayed_users: Inputs | None
    sample: NegativeSample[torch.Tensor]
    weights: torch.Tensor
    has_id: torch.Tensor
    global_size: int


class ShardedTwoTowerModel(ShardedModel[TwoTowerBatch]):
    """Each rank encodes its users and a partition of the sampled items, and gathers the others."""

    selection_metric = "ndcg@20"
    LOADS_GLOBAL_BATCH = True  # every rank's positives are negatives for the others
    dense: nn.ModuleList
    config: Any

    def __init__(
        self,
        context: ModelContext,
        options: TwoTowerOptions,
        input_specs: dict[str, InputSpec],
        pair_loss: PairLoss,
    ) -> None:
        """`input_specs` has the keys `USERS` and `ITEMS`, in the order of `context.layers`."""
        super().__init__(context)
        self._options = options
        self._pair_loss = pair_loss
        self._towers = Towers(context, options, input_specs, self.dense)

    def initialize_from_data(self) -> None:
        """Apply `model.graph_start`, if both users and items have suitable id tables."""
        if not self._options.graph_start:
            return
        user_shard = self._find_id_shard(USERS)
        item_shard = self._find_id_shard(ITEMS)
        if user_shard and item_shard:
            users = self._towers.entities[USERS]
            items = self._towers.entities[ITEMS]
            initialize_from_graph(
                users, items, user_shard, item_shard, self.config.seed, self.world
            )

    def create_loader(
        self, arrays: Arrays
    ) -> Callable[[StepIndices], list[DeviceBatch[TwoTowerBatch]]]:
        loader = TwoTowerLoader(self.config, self.schema, self._towers, self.tables, arrays)
        return loader.load_steps

    def prepare_arguments(
        self, routes: Sequence[StepRoute] | None, batch: TwoTowerBatch
    ) -> TwoTowerArguments:
        l2 = self.config.train.l2 / batch.global_size
        users, items, *replayed = look_up_inputs(self.tables, batch.get_features(), routes, l2)
        return TwoTowerArguments(
            users=users,
            items=items,
            replayed_users=replayed[0] if replayed else None,
            sample=batch.sample,
            weights=batch.weights,
            has_id=batch.has_id,
            global_size=batch.global_size,
        )

    def compute_loss(self, *arguments: Any) -> torch.Tensor:
        step = TwoTowerArguments(*arguments)
        user_tower = self._towers.networks[USERS]
        item_tower = self._towers.networks[ITEMS]

        user_vectors = user_tower(step.users).float()
        if step.replayed_users is not None:
            user_vectors = torch.cat([user_vectors, user_tower(step.replayed_users).float()])
        local_item_vectors = item_tower(self._towers.drop_item_ids(step.items, step.has_id))
        item_vectors = all_gather(self.world, local_item_vectors.float(), step.sample.ids.size)

        losses = self._pair_loss(user_vectors, item_vectors, step.sample)
        return (losses * step.weights).sum() / step.global_size

    def evaluate(self, arrays: Arrays, row_count: int) -> ValidationResult:
        return self._create_search().evaluate(arrays, row_count)

    def validate(self, arrays: Arrays, row_count: int) -> ValidationResult:
        """Evaluate on a sample of the users, if searching for all of them would be too slow."""
        entities = self._towers.entities
        max_user_count = min(row_count, len(entities[USERS]))
        user_fraction = self.config.train.get_validation_query_fraction(
            max_user_count, len(entities[ITEMS])
        )
        return self._create_search().evaluate(arrays, row_count, user_fraction)

    def evaluate_training(self, arrays: Arrays, row_count: int) -> ValidationResult:
        return self.validate(arrays, row_count)

    def predict(
        self, arrays: Arrays, row_count: int, request: InferenceOptions
    ) -> Iterator[pa.RecordBatch]:
        if request.tower == "item":
            for _, vectors in self._create_encoder().encode_partition(ITEMS, arrays, row_count):
                yield pa.record_batch({"vector": to_vector_column(to_finite_array(vectors))})
        elif request.vectors:
            yield from self._create_search().predict_user_vectors(arrays, row_count)
        else:
            yield from self._create_search().predict_items(arrays, row_count, request.count)

    @contextmanager
    def open_entity_vectors(self, side: str) -> Iterator[KeyedMatrix]:
        """Provide the vectors of all users or items, in a scratch file that all ranks write."""
        world = self.world
        with enter_on_rank_zero(
            world, create_scratch_directory(get_scratch_root(world, self.config.run_dir))
        ) as directory:
            path = directory / "vectors"
            with append_in_rank_order(world, path) as local_path, local_path.open("ab") as file:
                for _, vectors in self._create_encoder().encode_entities(side):
                    file.write(to_finite_array(vectors).data)
            vocabulary = self._towers.entities[side].vocabulary
            yield FileBackedMatrix(vocabulary, path, self._options.dim, self.identity)

    def _find_id_shard(self, side: str) -> Shard | None:
        """Return this rank's shard of the table that embeds the ids of `side`, if there is one.

        The table must have a vocabulary and the towers' width, and no other feature may use it.
        """
        table_uses = Counter(feature.table for feature in self.schema.ids)
        for feature in reversed(self.schema.ids):
            table = self.schema.tables[feature.table]
            if (
                feature.column == self.schema.keys[side]
                and feature.is_single
                and table_uses[feature.table] == 1
                and table.mapping == "vocabulary"
                and table.dim in (None, self._options.dim)
            ):
                return self.tables.shards[feature.table]
        return None

    def _create_encoder(self) -> TowerEncoder:
        # It refers to this model. Storing it would form a cycle that delays freeing the tables.
        return TowerEncoder(self, self._towers)

    def _create_search(self) -> TwoTowerSearch:
        max_popularity = self._towers.entities[ITEMS].compute_max_popularity(self.world)
        weight = compute_popularity_weight(self.schema, self._options, max_popularity)
        return TwoTowerSearch(self._create_encoder(), max_popularity, weight)
