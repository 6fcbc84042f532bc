"""The capability of scoring rows of tabular data. Importing it does not import torch."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from ....sharding.checkpoint.reader import Checkpoint
from ..model import JoinRanks

if TYPE_CHECKING:
    from .serving import ServingSpec
    from .sharded import ShardedModel


class ScoresRows(ABC):
    """A model that supports `evaluate` on labeled rows, `predict`, and a serving export."""

    @abstractmethod
    def load_best_model(self, join: JoinRanks) -> AbstractContextManager["ShardedModel"]:
        """Yield the run's best checkpoint, sharded over the ranks."""

    @abstractmethod
    def load_serving_spec(self, checkpoint: Checkpoint, join: JoinRanks) -> "ServingSpec":
        """Return what a serving export of `checkpoint` contains besides the tables."""
