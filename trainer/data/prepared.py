"""Prepared data, which training memory-maps instead of parsing, and the context that writes it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from ...sharding.checkpoint.tensor_file import map_tensors
from ...sharding.comm.communicator import SINGLE_PROCESS, Communicator
from ...sharding.comm.shared_files import copy_file
from ..arrays import map_arrays
from ..features.feature_set import FeatureSet
from ..features.id_maps import Vocabulary
from ..features.key_files import get_id_statistics_path, read_counts, read_keys
from ..features.key_normalization import KeyNormalizer
from ..features.schema import Schema

SUMMARY_FILE = "prepared.json"
SCRATCH_DIRECTORY = "scratch"
_MAX_WORKERS = 8


class VocabularyChanges(BaseModel):
    """How one increment changed a vocabulary.

    Attributes:
        ids: The number of ids that have a key after the increment.
        admitted: The number of keys that the increment added.
        expired: The number of keys that the increment removed.
        unknown: The fraction of the increment's id values whose key was not in the vocabulary
            before it.
    """

    ids: int
    admitted: int
    expired: int
    unknown: float


class DataSummary(BaseModel):
    """A description of prepared data, sufficient to encode new data in the same way.

    Attributes:
        examples: The number of examples in each split.
        key_files: The name of each table's key file.
        features: The schema, with its fitted statistics.
        attachments: The names of other files that encoding needs, such as a tokenizer.
        indexes: The names of the vocabularies' auxiliary files: hash indexes, id statistics and
            pending key counts.
        increment: 1 for data without a source run, and otherwise the source's increment plus 1.
        source_example_count: The number of training examples in all previous increments.
        time: The latest time in this and all previous increments, in seconds since 1970.
        changes: The change to each table's vocabulary.
        digests: A hash of each split's prepared contents, independent of the raw files' paths.
    """

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    examples: dict[str, int]
    key_files: dict[str, str]
    features: Schema = Field(alias="details")
    attachments: list[str] = []
    indexes: list[str] = []
    increment: int = 1
    source_example_count: int = Field(0, alias="earlier_examples")
    time: float | None = None
    changes: dict[str, VocabularyChanges] = {}
    digests: dict[str, str] = {}

    @property
    def file_names(self) -> set[str]:
        """The names of all files that encoding new data needs."""
        return {*self.key_files.values(), *self.attachments, *self.indexes}

    def open_feature_set(self, directory: Path) -> FeatureSet:
        """Open the vocabularies in `directory`, which holds prepared data or a checkpoint."""
        # Tables that have the same key file share one `Vocabulary` object.
        by_file = {file: Vocabulary(directory / file) for file in self.key_files.values()}
        by_table = {table: by_file[file] for table, file in self.key_files.items()}
        return FeatureSet(self.features, directory, by_table)


class SourceVocabulary(NamedTuple):
    """One table's vocabulary in the source run.

    Attributes:
        vocabulary: The keys, normalized as the new run normalizes them.
        key_file: The source run's key file.
        may_have_duplicates: Whether several ids may have the same key.
    """

    vocabulary: Vocabulary
    key_file: Path
    may_have_duplicates: bool


class StartMode(Enum):
    """Where a training job's initial state comes from."""

    NEW_RUN = auto()
    RESUME = auto()  # the run's latest checkpoint, on the same training data
    WARM_START = auto()  # another run, a TorchRec checkpoint, or vector files
    INCREMENT = auto()  # the result of the same run's previous increment


@dataclass(frozen=True)
class SourceState:
    """The state that a job starts from. New data must be encoded consistently with it.

    Attributes:
        summary: The summary of the source's data.
        directory: The directory with the files that `summary` names.
        mode: How the job uses the source.
        derived_defaults: The settings that the source run derived from its data.
    """

    summary: DataSummary
    directory: Path
    mode: StartMode
    derived_defaults: Mapping[str, Any] = field(default_factory=dict)

    def open_vocabulary(self, table: str, normalizer: KeyNormalizer) -> SourceVocabulary | None:
        """Open the vocabulary of `table`, if any, with `normalizer` applied to its keys."""
        if table not in self.summary.key_files:
            return None

        key_file = self.directory / self.summary.key_files[table]
        is_resumed = self.mode is StartMode.RESUME
        if (
            is_resumed
            or self.summary.open_feature_set(self.directory).get_normalizer(table) == normalizer
        ):
            # A source without features is a vector file, which may list a key twice.
            is_vector_file = not self.summary.features.ids
            return SourceVocabulary(Vocabulary(key_file), key_file, is_vector_file)

        vocabulary = Vocabulary(normalizer.renormalize_keys(read_keys(key_file)))
        return SourceVocabulary(vocabulary, key_file, may_have_duplicates=True)

    def get_vocabulary_size(self, table: str) -> int:
        """Return the number of ids in the vocabulary of `table`, including vacant ids."""
        return len(read_counts(self.directory / self.summary.key_files[table]))

    def is_id_retained(self, key_file: Path, ids: np.ndarray) -> np.ndarray:
        """Return a mask of the source's `ids` that have the same key in the newer `key_file`."""
        admission_increments = map_tensors(get_id_statistics_path(key_file))["since"]
        return admission_increments[ids] <= self.summary.increment


@dataclass(frozen=True)
class PreparationContext:
    """The inputs and resources with which all ranks write one `PreparedDataset`.

    Attributes:
        files: The raw files of each split.
        directory: The output directory, which all ranks can access.
        thread_count: The number of threads of each rank.
        source: The state that the job starts from, or None for a new run.
        communicator: The ranks that share the work.
    """

    files: dict[str, list[Path]]
    directory: Path
    thread_count: int
    source: SourceState | None
    communicator: Communicator = SINGLE_PROCESS

    @property
    def mode(self) -> StartMode:
        return self.source.mode if self.source else StartMode.NEW_RUN

    @property
    def is_resumed(self) -> bool:
        return self.mode is StartMode.RESUME

    @property
    def increment(self) -> int:
        """The number of the increment that is being prepared, counted from 1."""
        if self.source is None:
            return 1
        if self.is_resumed:
            return self.source.summary.increment
        return self.source.summary.increment + 1

    @property
    def worker_count(self) -> int:
        """The number of tasks that a rank runs concurrently. It is capped to bound memory use."""
        return min(self.thread_count, _MAX_WORKERS)

    @property
    def scratch_directory(self) -> Path:
        """The directory for temporary files, which is removed when preparation ends."""
        return self.directory / SCRATCH_DIRECTORY

    def map_tasks[T, Task](self, function: Callable[[Task], T], tasks: Sequence[Task]) -> list[T]:
        """Distribute `tasks` over the workers of all ranks, and return the results in order.

        This is a collective call. Every rank receives all results, so they must be small.
        """
        return self.communicator.map_distributed(function, tasks, self.worker_count)

    def open_source_vocabulary(
        self, table: str, normalizer: KeyNormalizer
    ) -> SourceVocabulary | None:
        """Return None if there is no source, or if it has no vocabulary for `table`."""
        return self.source.open_vocabulary(table, normalizer) if self.source else None

    def copy_normalizer_files(self, normalizers: Iterable[KeyNormalizer]) -> list[str]:
        """Copy the tokenizer and phrase files of `normalizers` from the source, where missing.

        Returns:
            The sorted names of all files that `normalizers` need.
        """
        names = sorted({name for normalizer in normalizers for name in normalizer.required_files})
        for name in names:
            if self.source and not self.communicator.run_on_rank_zero(
                (self.directory / name).exists
            ):
                self.copy_source_file(name)
        return names

    def copy_source_file(self, name: str) -> None:
        """Copy the file `name` from the source's directory to the output directory."""
        assert self.source
        copy_file(self.communicator, self.source.directory / name, self.directory / name)


class PreparedDataset:
    """A directory with a summary, key files, and one subdirectory for each split.

    A split's subdirectory holds raw one-dimensional arrays, in files named `<name>.<dtype>`.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.summary = DataSummary.model_validate_json((directory / SUMMARY_FILE).read_bytes())

    def map_split_arrays(self, split: str) -> dict[str, np.ndarray]:
        """Memory-map the arrays of `split`, read-only."""
        return map_arrays(self.directory / split)

    def get_key_file(self, table: str) -> Path:
        return self.directory / self.summary.key_files[table]

    def list_checkpoint_files(self) -> tuple[Path, ...]:
        """Return the files that a checkpoint must contain in order to encode new data."""
        return tuple(self.directory / name for name in sorted(self.summary.file_names))
