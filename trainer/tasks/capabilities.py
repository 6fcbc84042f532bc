"""Optional capabilities of a model definition. The engine tests for these, never for a kind.

`dense/capabilities.py` has one more, for models that score rows.
"""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from ...sharding.checkpoint.reader import Checkpoint
from ...sharding.comm.communicator import Communicator
from ..data.prepared import PreparedDataset
from ..export.matrix import KeyedMatrix
from ..export.vectors import CheckpointVectors
from .model import JoinRanks


class Tunable(ABC):
    """A model with validation scores, which `tune` can maximize."""

    @abstractmethod
    def get_search_space(self) -> dict[str, Any]:
        """Return by dotted key a list of choices, or a (low, high) range on a log scale."""


class HasWordVectors(ABC):
    """A model whose result is word vectors, which are evaluated without the model."""

    @abstractmethod
    def open_vectors(self, checkpoint: Checkpoint) -> CheckpointVectors: ...

    @abstractmethod
    def read_first_words(self, file: Path, data: PreparedDataset) -> tuple[pa.Array, np.ndarray]:
        """Tokenize the start of `file` like `data`. Returns distinct keys, and codes into them."""


class HasTowers(ABC):
    """A model that computes a vector for each known user and item."""

    @abstractmethod
    def open_tower_vectors(
        self, tower: str, join: JoinRanks
    ) -> AbstractContextManager[tuple[KeyedMatrix, Communicator]]:
        """Yield the outputs of the "user" or "item" tower, and the ranks that computed them."""


class HasUserCode(ABC):
    """A model that runs the user's Python code, of which checkpoints store a copy."""

    @abstractmethod
    def get_code_files(self) -> tuple[Path, ...]:
        """Return the files to store, as they were when the network was built."""

    @abstractmethod
    def restore_code(self, checkpoint: Checkpoint) -> None:
        """Fall back on the checkpoint's copy if the user's files no longer exist."""
