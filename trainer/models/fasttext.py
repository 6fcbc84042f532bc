"""fastText (Bojanowski et al., 2017): a word is the mean of its own row and its n-grams' rows."""

from typing import Literal

import numpy as np
import pyarrow as pa
from pydantic import Field

from ..config.words import Subwords, WindowConfig, WindowMode, WindowOptions
from ..data.prepared import DataSummary
from ..export.vectors import SubwordVectors
from ..features.subwords import compute_subword_ids
from ..tasks.words.model import WindowComposition, WindowDefinition


class Options(WindowOptions):
    architecture: Literal["skipgram", "cbow"] = Field(
        "skipgram",
        description=(
            "With `skipgram`, each word of a window predicts the center word. With `cbow`, their "
            "mean does."
        ),
    )
    subwords: Subwords = Subwords()


class Config(WindowConfig):
    model: Options


class SubwordComposition(WindowComposition):
    def __init__(self, options: Options) -> None:
        super().__init__(options.loss, SubwordVectors.AUXILIARY_TABLES, signature=options.subwords)
        self._subwords = options.subwords

    def compute_rows(self, keys: pa.Array, vectors: np.ndarray) -> np.ndarray:
        """The n-grams' rows are zero, so a word's row must be the sum that the mean divides."""
        ngram_offsets = compute_subword_ids(keys, self._subwords)[0]
        row_counts = np.diff(ngram_offsets) + 1
        return vectors * row_counts.astype(np.float32)[:, None]


class FastTextDefinition(WindowDefinition):
    VECTORS = SubwordVectors
    config: Config

    def get_window_mode(self) -> WindowMode:
        return WindowMode.CBOW if self.config.model.architecture == "cbow" else WindowMode.SKIP_GRAM

    def get_subwords(self) -> Subwords:
        return self.config.model.subwords

    def get_vector_composition(self) -> SubwordComposition:
        return SubwordComposition(self.config.model)

    def get_table_signature(self, table: str, data: DataSummary) -> object:
        if table == "ngrams":
            return self.get_subwords()
        return super().get_table_signature(table, data)
