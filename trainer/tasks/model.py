"""The interface between a kind of model and the engine. Importing it does not import torch."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from ...sharding.checkpoint.reader import Checkpoint
from ...sharding.comm.communicator import SINGLE_PROCESS, Communicator
from ..config.base import Config, TrainConfig
from ..config.resolution import resolve_config
from ..data.prepare.cache import load_or_prepare_dataset
from ..data.prepared import DataSummary, PreparationContext, PreparedDataset, SourceState
from ..data.readers.files import find_files
from ..export.vectors import CheckpointVectors
from ..runs.run_directory import RunDirectory
from .performance import Workload
from .vector_composition import VectorComposition

if TYPE_CHECKING:
    from ...sharding.comm.world import World
    from .task import Task

# Joins the process group. It is deferred because it imports torch, which not every command needs.
JoinRanks = Callable[[TrainConfig], "World"]


@dataclass(frozen=True)
class InferenceOptions:
    """The options of `evaluate` and `predict`."""

    count: int | None = None  # how many items or classes to list for each row
    vectors: bool = False  # whether to write each row's vector instead
    tower: str | None = None  # "user" or "item": the tower that computes those vectors
    keep: tuple[str, ...] = ()  # columns to copy from the input to the output
    most_frequent: int = 300_000  # how many words to evaluate among, as in gensim
    encoding: str = "utf-8"  # of the file of analogies or ratings


class ModelDefinition(ABC):
    """Defines one kind of model for one config: its data, its defaults and its training task.

    The engine runs the commands. What only some models can do is declared by also inheriting
    from the classes in `capabilities.py`.
    """

    def __init__(self, config: Config) -> None:
        self.config = config

    # Data

    def find_input_files(self) -> dict[str, list[Path]]:
        """Return the raw files of each split, without the run's own output files."""
        run = RunDirectory(self.config.run_dir)
        patterns = self.config.data.train
        files = find_files(patterns, "data.train")
        is_inside_run = run.path in patterns or any(
            run.path.resolve() in pattern.resolve().parents for pattern in patterns
        )
        if is_inside_run:
            files = [file for file in files if not run.is_output_file(file)] or files
        return {"train": files}

    def load_or_prepare_data(
        self,
        source: SourceState | None = None,
        communicator: Communicator = SINGLE_PROCESS,
        files: dict[str, list[Path]] | None = None,
    ) -> PreparedDataset:
        """Return the prepared data from the cache, after preparing it if necessary.

        Args:
            source: Earlier data whose schema and ids the new data must keep.
            communicator: The ranks that share the work.
            files: The raw files of each split; by default, those that the config names.
        """
        cache = self.config.data.cache or RunDirectory(self.config.run_dir).prepared
        thread_count = self.config.train.get_threads_per_rank(communicator.local_size)
        files = files or communicator.run_on_rank_zero(self.find_input_files)
        context = PreparationContext(files, cache, thread_count, source, communicator)
        return load_or_prepare_dataset(context, self.get_preparation_settings(), self.prepare_data)

    @abstractmethod
    def prepare_data(self, context: PreparationContext) -> DataSummary:
        """Write the vocabularies and each split's arrays into the context's directory."""

    def get_preparation_settings(self) -> dict[str, Any]:
        """Return the settings that the prepared data depends on, for its cache key."""
        return self.config.data.model_dump(mode="json", exclude=self.config.data.NOT_PREPARED)

    # Derived defaults, by dotted key

    def with_defaults(self, derived_defaults: Mapping[str, Any]) -> Self:
        """Return a copy whose config has these defaults; see `resolve_config`."""
        model = copy.copy(self)
        model.config = resolve_config(self.config, derived_defaults)
        return model

    def get_data_defaults(self, data: DataSummary) -> dict[str, Any]:
        """Return the defaults that suit `data` in a run without a source."""
        return {}

    def get_warm_start_defaults(self, data: DataSummary) -> dict[str, Any]:
        """Return the defaults that suit `data` in a warm start or a later increment."""
        return {}

    def get_task_defaults(self, data: PreparedDataset, world: "World") -> dict[str, Any]:
        """Return the defaults that `create_task` would assume, so that checkpoints record them."""
        return {}

    # Training

    def check_tables_fit(self, world: "World") -> None:
        """Raise a UserError if the settings alone show that the tables exceed the memory."""
        return

    @abstractmethod
    def estimate_workload(self, data: PreparedDataset, rank_count: int) -> Workload:
        """Estimate what one step requires of each of `rank_count` GPUs."""

    @abstractmethod
    def create_task(self, world: "World", data: PreparedDataset) -> "Task":
        """Allocate this rank's tables and layers, and return what trains them."""

    # What the tables mean, for exports and warm starts

    def open_vectors(self, checkpoint: Checkpoint) -> CheckpointVectors | None:
        """Open the vectors that the model is trained to produce, if it has any."""
        return None

    def get_vector_composition(self) -> VectorComposition:
        return VectorComposition()

    def get_table_signature(self, table: str, data: DataSummary) -> object:
        """Describe the rows of a table without keys. A warm start needs this to match."""
        schema = data.features
        if table not in schema.tables:
            return None
        bucket_edges = [number.edges for number in schema.numbers if number.column == table]
        return schema.tables[table].model_dump(), bucket_edges

    def get_examples_per_loss(self) -> float | None:
        """Return how many examples a step's loss is the mean of, if the batch size is resolved."""
        return self.config.train.batch_size
