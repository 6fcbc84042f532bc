"""A causal model of the next word or item, trained by sampled softmax (as in SASRec)."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import nn

from ...sharding.checkpoint.reader import Checkpoint
from ...sharding.comm.communicator import Communicator
from ...sharding.errors import NoRowsError, UserError
from ...sharding.planner import TableSpec
from ..arrays import Arrays, get_block_ranges, map_arrays
from ..config.dense import DenseConfig, EpochDefaults
from ..config.retrieval import RetrievalTraining, SequenceOptions
from ..config.tabular import ColumnRoles, Split, TabularData
from ..data.batches import History
from ..data.chunks import Packing, get_list_bounds, split_into_chunks
from ..data.parallel.parallel_array_writer import collect_segments, create_array_allocator
from ..data.prepared import DataSummary, PreparationContext, StartMode
from ..export.vectors import CheckpointVectors
from ..features.schema import Schema
from ..modules.encoder import SequenceEncoder
from ..modules.input_spec import InputSpec
from ..modules.inputs import Inputs
from ..modules.sampled_softmax import compute_sampled_softmax_loss
from ..runs.state import RunState
from ..serving.writer import write_catalog, write_users
from ..tasks.dense.model import DenseDefinition
from ..tasks.dense.serving import ServingSpec
from ..tasks.dense.sharded import ModelContext
from ..tasks.model import JoinRanks
from ..tasks.retrieval.entities import USERS
from ..tasks.retrieval.histories import HISTORIES_FILE, Histories, write_histories
from ..tasks.retrieval.sequence import CHUNK_BOUNDS, ShardedSequenceModel

OUTPUTS = "outputs"
_MAX_SMALL_DATA_CHUNKS = 200_000
_REPEAT_SAMPLE_CHUNKS = 2000


class Sequences(TabularData):
    DEFAULT_FORMAT: ClassVar[str] = "lines"

    column: str = Field(
        "text",
        description="This column holds the texts, or the lists of items with the latest last.",
    )
    user: str | None = Field(
        None,
        description=(
            "If the data is an [event log](retrieval.md#event-logs), this column holds the user. "
            "It requires `data.item`, and replaces `data.column`."
        ),
    )
    item: str | None = Field(
        None,
        description=(
            "If the data is an event log, this column holds the item. Each user's events are "
            "ordered by `data.time`, or otherwise by their order in the files."
        ),
    )

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        mappings = [feature.mapping for feature in self.features.values()]
        if self.text or self.categorical or self.numeric or mappings not in ([], ["vocabulary"]):
            raise ValueError(
                "a sequence model reads only one column of items, through a vocabulary"
            )
        if bool(self.user) != bool(self.item):
            raise ValueError("user and item go together")
        return self

    @property
    def row_split(self) -> Split | None:
        """An event log's random split selects users, and holds out their last events."""
        if self.user and self.split and self.split.by in ("last", "random"):
            return None
        return self.split

    def get_column_roles(self) -> ColumnRoles:
        if self.user and self.item:
            return ColumnRoles(keys={USERS: self.user}, features=[self.item], time=self.time)
        return ColumnRoles(texts=[self.column], features=[])

    def get_optional_prediction_columns(self) -> list[str]:
        return [column for column in (self.item, self.time) if column]


class Config(DenseConfig):
    EPOCHS = EpochDefaults(without_validation=5, with_validation=5, patience=3)

    data: Sequences
    model: SequenceOptions
    train: RetrievalTraining


class NextItem(nn.Module):
    def __init__(self, options: SequenceOptions) -> None:
        super().__init__()
        dim = options.dim
        output_dim = options.output_dim or dim
        # The order of construction determines the random initial values.
        head = nn.Identity() if output_dim == dim else nn.Linear(dim, output_dim)
        self.encoder = SequenceEncoder(options, is_causal=True)
        self.head = head

    def forward(self, items: torch.Tensor, packing: Packing, *candidates: Any) -> torch.Tensor:
        """Return the summed loss of predicting the successor of each of the packed `items`."""
        return compute_sampled_softmax_loss(
            self.head(self.encoder.encode_packed(items, packing)), *candidates
        ).sum()


class _LastState(nn.Module):
    """Maps each history to the [output_dim] query vector for its next item."""

    def __init__(self, model: NextItem) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Inputs) -> torch.Tensor:
        states = self.model.encoder(inputs.history, inputs.history_mask)
        last_positions = (inputs.history_mask.sum(1) - 1).clamp_min(0)
        indices = last_positions[:, None, None].expand(-1, 1, states.shape[2])
        return self.model.head(states.gather(1, indices)[:, 0])


class SequenceDefinition(DenseDefinition):
    config: Config

    def build_dense_layers(self, data: DataSummary, directory: Path) -> nn.Module:
        return NextItem(self.config.model)

    def build_sharded_model(self, context: ModelContext) -> ShardedSequenceModel:
        return ShardedSequenceModel(context, self.config.model)

    def get_table_specs(self, schema: Schema) -> list[TableSpec]:
        options = self.config.model
        base_spec = super().get_table_specs(schema)[0]
        inputs = replace(base_spec, is_normal=True, dim=options.dim, is_grouped_by_dim=False)
        if options.tied:
            return [inputs]
        return [inputs, replace(inputs, name=OUTPUTS, dim=options.output_dim or options.dim)]

    def get_data_defaults(self, data: DataSummary) -> dict[str, Any]:
        """Small data rewards many epochs, if dropout keeps them from overfitting."""
        is_small = data.examples["train"] <= _MAX_SMALL_DATA_CHUNKS
        if is_small and not self.config.is_set_by_user("train.epochs"):
            return {"model.dropout": 0.35, "train.epochs": 15}
        return {}

    def get_search_space(self) -> dict[str, Any]:
        return super().get_search_space() | {
            "model.dropout": [0.1, 0.3, 0.5],
            "model.layers": [1, 2],
        }

    def get_base_batch_size(self, example_count: int) -> int:
        return min(example_count // 128, 128)

    def get_preparation_settings(self) -> dict[str, Any]:
        model_settings = self.config.model.model_dump(include={"length", "tied"})
        return super().get_preparation_settings() | model_settings

    def prepare_data(self, context: PreparationContext) -> DataSummary:
        """An example is a chunk of a list: up to `length` inputs, and the item after the last."""
        data = super().prepare_data(context)
        options = self.config.model
        settings = self.config.data
        train_directory = context.directory / "train"
        if settings.user:
            histories = self._write_histories(context, data)
            item_ids = histories.arrays["seen"]
            get_bounds = histories.get_training_bounds
            list_count = len(histories.arrays["trained"])
        else:
            lists = data.features.ids[0].get_arrays(map_arrays(train_directory))
            item_ids = lists.ids
            get_bounds = partial(get_list_bounds, lists)
            list_count = data.examples["train"]

        def cut_into_chunks(rows: range) -> Arrays:
            starts, stops = get_bounds(rows)
            _, *bounds = split_into_chunks(starts, np.maximum(stops - 1, starts), options.length)
            return {CHUNK_BOUNDS: np.stack(bounds, axis=1).ravel()}

        collect_segments(
            context,
            get_block_ranges(list_count),
            cut_into_chunks,
            create_array_allocator(train_directory),
        )
        chunks = map_arrays(train_directory)[CHUNK_BOUNDS].reshape(-1, 2)
        if not len(chunks):
            column = settings.item or settings.column
            raise NoRowsError(f"No list has two items or more in {column!r}.")
        data.examples["train"] = len(chunks)

        table = data.features.ids[0].table
        if context.mode in (StartMode.NEW_RUN, StartMode.WARM_START):
            key_count = data.features.tables[table].size
            data.features.repeats = _estimate_repeat_fraction(item_ids, chunks, key_count)
        if not options.tied:
            data.key_files[OUTPUTS] = data.key_files[table]
        return data

    def build_serving_spec(
        self, checkpoint: Checkpoint, layers: nn.Module, join: JoinRanks
    ) -> ServingSpec:
        """A request is a list of items, even if the model was trained on an event log."""
        data = RunState.from_checkpoint(checkpoint).data
        options = self.config.model
        feature = data.features.ids[0].model_copy(update={"is_list": True})
        schema = data.features.model_copy(update={"ids": [feature], "time": None})
        history = History(feature.name, options.length, is_in_order=True)

        def write_extra_files(directory: Path, communicator: Communicator) -> None:
            items = CheckpointVectors(checkpoint, feature.table if options.tied else OUTPUTS)
            write_catalog(checkpoint, feature.table, items, directory, communicator)
            if self.config.data.user:
                write_users(checkpoint, USERS, HISTORIES_FILE, directory, communicator)

        metadata = {
            "results": "next items",
            "excludes_seen": options.should_exclude_seen(data.features.repeats),
        }
        inputs = InputSpec(schema, options.dim, history)
        return ServingSpec(_LastState(cast(NextItem, layers)), inputs, metadata, write_extra_files)

    def _write_histories(self, context: PreparationContext, data: DataSummary) -> Histories:
        """Group an event log's rows into one list for each user."""
        settings = self.config.data
        if not data.features.ids[0].is_single:
            raise UserError(f"data.item has lists. Name it as data.column={settings.item} instead.")
        split = None if settings.row_split else settings.split
        length = self.config.model.length
        write_histories(context, data, split, length, includes_validation=not settings.valid)
        return Histories(context.directory)


def _estimate_repeat_fraction(item_ids: np.ndarray, chunks: np.ndarray, key_count: int) -> float:
    """Return the fraction of known items that occur earlier in their chunk, from a sample.

    `chunks` is [n, 2]: the indices in `item_ids` of each chunk's first input and last target.
    """
    item_count = 0
    distinct_count = 0
    for start, last in chunks[:: len(chunks) // _REPEAT_SAMPLE_CHUNKS + 1]:
        ids = item_ids[start : last + 1]
        known_ids = ids[ids < key_count]
        item_count += len(known_ids)
        distinct_count += len(set(known_ids.tolist()))
    return 1 - distinct_count / max(item_count, 1)
