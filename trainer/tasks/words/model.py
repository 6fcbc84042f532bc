"""The base definitions of word models. Reading their runs needs neither torch nor Numba."""

from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from ....sharding.checkpoint.reader import Checkpoint
from ...config.resolution import resolve_config
from ...config.tabular import TOKENIZERS
from ...config.words import Subwords, WindowConfig, WindowMode, WordConfig
from ...data.prepare.text import prepare_text, read_first_words
from ...data.prepared import DataSummary, PreparationContext, PreparedDataset
from ...data.readers.files import find_files
from ...export.vectors import CheckpointVectors
from ...features.key_files import read_counts
from ..capabilities import HasWordVectors
from ..model import ModelDefinition
from ..performance import Workload
from ..vector_composition import VectorComposition

if TYPE_CHECKING:
    from ....sharding.comm.world import World
    from ..task import Task
    from .spec import WindowSpec

_MIN_WARM_START_RATE_FRACTION = 0.05
_INITIAL_NEGATIVE_LOGIT = -2.0


class WordDefinition(ModelDefinition, HasWordVectors):
    """Learns a vector for each word of a text."""

    VECTORS = CheckpointVectors  # the class that reads those vectors from a checkpoint
    config: WordConfig

    def find_input_files(self) -> dict[str, list[Path]]:
        files = super().find_input_files()
        tokenizer = self.config.data.tokenizer
        if tokenizer not in ["auto", *TOKENIZERS]:
            files["tokenizer"] = find_files([Path(tokenizer)], "data.tokenizer")
        return files

    def prepare_data(self, context: PreparationContext) -> DataSummary:
        return prepare_text(self.config.data, context)

    def read_first_words(self, file: Path, data: PreparedDataset) -> tuple[pa.Array, np.ndarray]:
        return read_first_words(self.config.data, file, data)

    def get_warm_start_defaults(self, data: DataSummary) -> dict[str, Any]:
        """A little text at the full learning rate would undo what much more text has taught."""
        example_count = data.examples["train"]
        new_fraction = example_count / (example_count + data.source_example_count)
        rate = self.config.train.lr * max(new_fraction, _MIN_WARM_START_RATE_FRACTION)
        return {"train.lr": round(rate, 6)}

    def open_vectors(self, checkpoint: Checkpoint) -> CheckpointVectors:
        return self.VECTORS(checkpoint, "words")

    def get_table_signature(self, table: str, data: DataSummary) -> object:
        """A table without keys, such as a Huffman tree's nodes, belongs to one training text."""
        return data.digests["train"]


class WindowDefinition(WordDefinition):
    """Predicts each word of the subsampled text from the window of words around it."""

    config: WindowConfig

    @abstractmethod
    def get_window_mode(self) -> WindowMode:
        """Return the variant of the kernels that implements this model."""

    def get_subwords(self) -> Subwords | None:
        """With subwords, a word's vector is the mean of its own row and its n-grams' rows."""
        return None

    def get_vector_composition(self) -> VectorComposition:
        return WindowComposition(self.config.model.loss)

    def get_task_defaults(self, data: PreparedDataset, world: "World") -> dict[str, Any]:
        from ...data.windows import Corpus

        config = self.config
        defaults = self._get_subsampling_default(data)
        if config.train.batch_size is None:
            corpus = Corpus(data, config.data.sample, config.model.window, config.seed)
            defaults["train.batch_size"] = corpus.get_default_batch_size(world.size)
        return defaults

    def build_window_spec(self, data: PreparedDataset, rank_count: int) -> "WindowSpec":
        from .spec import WindowSpec

        config = resolve_config(self.config, self._get_subsampling_default(data))
        return WindowSpec(config, self.get_window_mode(), self.get_subwords(), data, rank_count)

    def estimate_workload(self, data: PreparedDataset, rank_count: int) -> Workload:
        return self.build_window_spec(data, rank_count).estimate_workload()

    def create_task(self, world: "World", data: PreparedDataset) -> "Task":
        from .task import WindowTask

        return WindowTask(self.build_window_spec(data, world.size), world)

    def _get_subsampling_default(self, data: PreparedDataset) -> dict[str, Any]:
        """Raise the threshold to 1 / key count, or all keys of a small vocabulary are frequent."""
        if "data.sample" in self.config.derived_defaults:
            return {}
        key_count = len(read_counts(data.get_key_file("words")))
        return {"data.sample": max(self.config.data.sample, float(f"{1 / key_count:.2g}"))}


class WindowComposition(VectorComposition):
    """Initializes the `contexts` table of negative sampling beside pretrained word vectors."""

    def __init__(
        self, loss: str, auxiliary_tables: Sequence[str] = (), signature: object = None
    ) -> None:
        super().__init__(auxiliary_tables, signature)
        self._loss = loss

    def get_initial_output_rows(self, sample: np.ndarray) -> dict[str, np.ndarray]:
        """Return a context row that scores the mean word as a negative, which it mostly is.

        From zeros, all words would be pushed in one direction, and common n-grams furthest.
        """
        if self._loss != "ns":
            return {}
        mean = sample.mean(0)
        mean_squared_norm = np.square(sample).sum(1).mean()
        # The lower bounds keep the row small if the vectors are centered.
        squared_norm = max(mean @ mean, mean_squared_norm / 10, 1e-6)
        return {"contexts": mean * (_INITIAL_NEGATIVE_LOGIT / squared_norm)}
