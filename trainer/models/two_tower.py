"""A two-tower retrieval model: an item's score is the cosine of its vector and the user's."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import nn

from ...sharding.checkpoint.reader import Checkpoint
from ...sharding.comm.communicator import SINGLE_PROCESS, Communicator
from ...sharding.errors import UserError
from ..arrays import iterate_id_blocks
from ..config.base import Names
from ..config.dense import DenseConfig, EpochDefaults
from ..config.retrieval import TwoTowerOptions, TwoTowerTraining
from ..config.tabular import ColumnRoles, TabularData
from ..data.prepared import DataSummary, PreparationContext
from ..data.readers.base import normalize_column_name
from ..export.array_formats import write_npy
from ..export.matrix import KeyedMatrix
from ..modules.input_spec import InputSpec
from ..modules.inputs import Inputs
from ..modules.sampled_softmax import (
    NegativeSample,
    compute_sampled_softmax_loss,
    to_autocast_dtype,
)
from ..modules.tower import build_tower, create_tower_input_spec, normalize_vectors
from ..runs.state import RunState
from ..serving.description import POPULARITY_FILE
from ..serving.writer import write_catalog, write_users
from ..tasks.capabilities import HasTowers
from ..tasks.dense.model import DenseDefinition
from ..tasks.dense.serving import ServingSpec
from ..tasks.dense.sharded import ModelContext
from ..tasks.model import JoinRanks
from ..tasks.retrieval.entities import ENTITY_FILES, ITEMS, USERS, Entities
from ..tasks.retrieval.preparation import mask_user_ids, write_entities
from ..tasks.retrieval.two_tower import ShardedTwoTowerModel, compute_popularity_weight

_MAX_REPLAY = 8  # earlier pairs for each new one


class Interactions(TabularData):
    user: str = Field(
        description=(
            "This column holds the user, or a text query if it is also listed in `data.text`."
        )
    )
    item: str = Field(
        description=(
            "This column holds the item, or a text document if it is also listed in `data.text`."
        )
    )
    user_features: Names = Field([], description="The user tower also reads these columns.")
    item_features: Names = Field([], description="The item tower also reads these columns.")
    weight: str | None = Field(None, description="This column holds each row's weight in the loss.")

    @model_validator(mode="after")
    def _check_tower_columns(self) -> Self:
        tower_columns = self.get_tower_columns()
        user_columns = {normalize_column_name(column) for column in tower_columns[USERS]}
        item_columns = {normalize_column_name(column) for column in tower_columns[ITEMS]}
        if user_columns & item_columns:
            raise ValueError(f"{min(user_columns & item_columns)} cannot be in both towers")

        configured = [*self.text, *self.features, *(self.categorical or []), *(self.numeric or [])]
        unassigned = (
            {normalize_column_name(column) for column in configured} - user_columns - item_columns
        )
        if unassigned:
            raise ValueError(f"list {min(unassigned)} in user_features or item_features")
        return self

    def get_tower_columns(self) -> dict[str, list[str]]:
        return {USERS: [self.user, *self.user_features], ITEMS: [self.item, *self.item_features]}

    def get_column_roles(self) -> ColumnRoles:
        features = [column for columns in self.get_tower_columns().values() for column in columns]
        keys = {USERS: self.user, ITEMS: self.item}
        return ColumnRoles(weight=self.weight, keys=keys, texts=self.text, features=features)

    def get_unused_prediction_columns(self, tower: str | None = None) -> list[str]:
        return self.get_tower_columns()[USERS if tower == "item" else ITEMS]


class Config(DenseConfig):
    EPOCHS = EpochDefaults(without_validation=16, with_validation=40, patience=3)

    data: Interactions
    model: TwoTowerOptions
    train: TwoTowerTraining


class _UnitVectors(nn.Sequential):
    def forward(self, inputs: Inputs) -> torch.Tensor:
        return normalize_vectors(self[0](inputs))


class TwoTowerDefinition(DenseDefinition, HasTowers):
    config: Config

    def build_dense_layers(self, data: DataSummary, directory: Path) -> nn.Module:
        """Build the user tower and the item tower, in that order."""
        input_specs = self._get_input_specs(data).values()
        return nn.ModuleList(build_tower(self.config.model, inputs) for inputs in input_specs)

    def compute_loss(
        self, users: torch.Tensor, items: torch.Tensor, sample: NegativeSample[torch.Tensor]
    ) -> Any:
        """Return each pair's sampled softmax loss over cosines, plus that of each prefix length.

        Args:
            users: [pairs, dim] outputs of the user tower.
            items: [candidates, dim] outputs of the item tower, for positives and negatives.
            sample: Which candidate is each pair's positive, and the sampling corrections.
        """
        options = self.config.model

        def compute_softmax_loss(users: torch.Tensor, items: torch.Tensor) -> torch.Tensor:
            queries = normalize_vectors(users, 1 / options.temperature)
            candidates = to_autocast_dtype(normalize_vectors(items))
            positives = candidates.index_select(0, sample.positive_indices)
            return compute_sampled_softmax_loss(
                queries, positives, candidates, sample, options.negative_weight
            )

        prefix_loss = sum(
            compute_softmax_loss(users[:, :length], items[:, :length])
            for length in options.prefixes
        )
        return compute_softmax_loss(users, items) + options.prefix_weight * prefix_loss

    def list_input_specs(self, data: DataSummary) -> list[InputSpec]:
        return list(self._get_input_specs(data).values())

    def build_sharded_model(self, context: ModelContext) -> ShardedTwoTowerModel:
        input_specs = self._get_input_specs(context.data)
        return ShardedTwoTowerModel(context, self.config.model, input_specs, self.compute_loss)

    def prepare_data(self, context: PreparationContext) -> DataSummary:
        data = super().prepare_data(context)
        schemas = {side: inputs.schema for side, inputs in self._get_input_specs(data).items()}
        write_entities(context, data, schemas)
        # Runs of the first format masked no users, and must resume on the same rows.
        if self.config.data.user_features and data.features.hides_some_users:
            mask_user_ids(context, data.features, self.config.data.user)
        return data

    def get_base_batch_size(self, example_count: int) -> int:
        """With only ids as inputs, rows learn as much from few steps as from many."""
        data = self.config.data
        options = self.config.model
        has_only_ids = not (data.text or data.user_features or data.item_features or options.hidden)
        steps_per_epoch = 32 if has_only_ids else 128
        max_size = 8192 if options.encoder == "mean" else 1024
        size = min(example_count // steps_per_epoch, max_size)
        return int(size / (1 + self.config.train.replay))

    def get_warm_start_defaults(self, data: DataSummary) -> dict[str, Any]:
        """Replay earlier pairs, because new pairs alone would undo what those have taught."""
        if USERS not in data.changes or data.changes[USERS].unknown == 1:
            return {}
        replay = round(min(data.source_example_count / data.examples["train"], _MAX_REPLAY), 2)
        epochs = round(self.config.train.epochs / (1 + replay) ** 0.5)
        return {"train.replay": replay, "train.epochs": epochs}

    def get_search_space(self) -> dict[str, Any]:
        return super().get_search_space() | {
            "model.temperature": (0.05, 0.3),
            "model.negative_weight": (1.0, 1.4),
        }

    def count_products_per_example(self, layers: nn.Module) -> int:
        """The softmax counts four times, because it casts only vectors and no weights to bf16."""
        softmax_products = self.config.model.group * self.config.model.dim
        return super().count_products_per_example(layers) + 4 * softmax_products

    def get_examples_per_loss(self) -> float | None:
        train = self.config.train
        return train.batch_size * (1 + train.replay) if train.batch_size else None

    @contextmanager
    def open_tower_vectors(
        self, tower: str, join: JoinRanks
    ) -> Iterator[tuple[KeyedMatrix, Communicator]]:
        side = USERS if tower == "user" else ITEMS
        with (
            self.load_best_model(join) as model,
            cast(ShardedTwoTowerModel, model).open_entity_vectors(side) as vectors,
        ):
            yield vectors, model.world

    def build_serving_spec(
        self, checkpoint: Checkpoint, layers: nn.Module, join: JoinRanks
    ) -> ServingSpec:
        """Serving runs the user tower, and searches the item tower's precomputed outputs."""
        data = RunState.from_checkpoint(checkpoint).data
        options = self.config.model
        items = Entities(ITEMS, data, checkpoint.path)
        max_popularity = items.compute_max_popularity(SINGLE_PROCESS)

        def write_extra_files(directory: Path, communicator: Communicator) -> None:
            with self.open_tower_vectors("item", join) as (vectors, _):
                if vectors.identity != checkpoint.manifest.identity:
                    raise UserError("Training has just saved a newer checkpoint. Export again.")
                write_catalog(checkpoint, ITEMS, vectors, directory, communicator)

            popularity_blocks = (
                {"": items.get_scaled_popularity(ids, max_popularity)}
                for ids in iterate_id_blocks(len(items), 1, communicator)
            )
            paths = {"": directory / POPULARITY_FILE}
            write_npy(communicator, paths, {"": np.empty(0, "f4")}, len(items), popularity_blocks)
            write_users(checkpoint, USERS, ENTITY_FILES[USERS], directory, communicator)

        metadata = {
            "results": "items",
            "excludes_seen": options.exclude_seen,
            "popularity_weight": compute_popularity_weight(data.features, options, max_popularity),
        }
        user_tower = _UnitVectors(cast(nn.ModuleList, layers)[0])
        inputs = self._get_input_specs(data)[USERS]
        return ServingSpec(user_tower, inputs, metadata, write_extra_files)

    def _get_input_specs(self, data: DataSummary) -> dict[str, InputSpec]:
        """Each tower reads all features but the other tower's."""
        columns = self.config.data.get_tower_columns()
        return {
            USERS: create_tower_input_spec(
                self.config.model, data.features.without_columns(columns[ITEMS])
            ),
            ITEMS: create_tower_input_spec(
                self.config.model, data.features.without_columns(columns[USERS])
            ),
        }
