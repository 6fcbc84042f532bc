"""A run's vectors, read on demand from a checkpoint without loading its tables into memory."""

from collections.abc import Iterator
from functools import cached_property
from typing import ClassVar

import numpy as np
import pyarrow as pa

from ...sharding.checkpoint.reader import Checkpoint
from ...sharding.comm.communicator import SINGLE_PROCESS, Communicator
from ..config.words import Subwords
from ..features.feature_set import FeatureSet
from ..features.id_maps import IdMap
from ..features.phrases import TokenizedTexts
from ..features.subwords import compute_subword_ids
from ..runs.state import RunState
from .matrix import KeyedMatrix, split_into_words


class CheckpointVectors(KeyedMatrix):
    """The rows of one table of a checkpoint. Subclasses combine them with rows of other tables.

    Attributes:
        AUXILIARY_TABLES: The other tables that a vector is computed from.
        record: The table's entry in the checkpoint's manifest.
        state: The config and data summary of the run.
    """

    AUXILIARY_TABLES: ClassVar[list[str]] = []

    def __init__(self, checkpoint: Checkpoint, table: str) -> None:
        self.checkpoint = checkpoint
        self.table = table
        self.state = RunState.from_checkpoint(checkpoint)
        self.record = checkpoint.manifest.tables[table]
        self.dim = self.record.dim
        self.identity = checkpoint.manifest.identity

    def verify_checksums(
        self, communicator: Communicator = SINGLE_PROCESS, *, lazily: bool = False
    ) -> None:
        """Verify the checksums of only the files that these vectors are read from.

        Args:
            communicator: The ranks that divide the files among them.
            lazily: Whether to defer the check of each table file until it is first read.
        """
        table_files: set[str] = set()
        for table in [self.table, *self.AUXILIARY_TABLES]:
            record = self.checkpoint.manifest.tables[table]
            table_files.update(chunk.file for chunk in record.chunks)

        feature_files = self.state.data.file_names
        if lazily:
            self.checkpoint.verify_files_lazily(table_files)
            self.checkpoint.verify_files(feature_files, communicator)
        else:
            self.checkpoint.verify_files(feature_files | table_files, communicator)

    @cached_property
    def _features(self) -> FeatureSet:
        return self.state.data.open_feature_set(self.checkpoint.path)

    @cached_property
    def id_map(self) -> IdMap:
        """The mapping between keys and ids. A table without one has its ids as keys."""
        return self._features.id_maps.get(self.table) or IdMap(self.record.layout.size)

    def __len__(self) -> int:
        return self.id_map.size

    def get_keys(self, ids: np.ndarray) -> pa.Array:
        return self.id_map.lookup_keys(ids)

    def is_vacant(self, ids: np.ndarray) -> np.ndarray:
        return self.id_map.is_vacant(ids)

    def lookup_exact_keys(self, keys: pa.Array) -> np.ndarray:
        return self.id_map.lookup_listed_ids(keys)

    def find_id(self, key: str) -> int | None:
        if self.table in self._features.id_maps:
            return self._features.find_id(self.table, key)
        return super().find_id(key)

    def tokenize_query(self, text: str) -> list[str]:
        normalizer = self._features.get_normalizer(self.table)
        if not normalizer.tokenizer or self.find_id(text) is not None:
            return [text]

        texts = pa.array([text])
        keys, key_indices, _ = normalizer.tokenize_texts(texts, self.checkpoint.path)
        if len(key_indices) == 0:
            return normalizer.normalize_texts(texts).to_pylist()
        return keys.take(key_indices).to_pylist()

    def tokenize_texts(self, texts: pa.Array) -> TokenizedTexts:
        return split_into_words(
            texts, self._features.get_normalizer(self.table), self.checkpoint.path
        )

    def read_vectors(self, ids: np.ndarray) -> np.ndarray:
        return self.checkpoint.read_rows(self.table, ids)

    def scan_vectors(
        self, communicator: Communicator = SINGLE_PROCESS
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield (ids, vectors) blocks in storage order, which reads the files sequentially."""
        layout = self.record.layout
        local_rows = communicator.get_local_range(range(layout.row_count))
        for first_row, rows in self.checkpoint.iterate_chunks(self.table, "weight", local_rows):
            ids = layout.compute_ids(np.arange(first_row, first_row + len(rows)))
            yield np.where(self.is_vacant(ids), len(self), ids), rows


class _CombinedVectors(CheckpointVectors):
    """Vectors that are computed from several tables, and so cannot be scanned in storage order."""

    def scan_vectors(
        self, communicator: Communicator = SINGLE_PROCESS
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return KeyedMatrix.scan_vectors(self, communicator)


class GloveVectors(_CombinedVectors):
    """GloVe vectors: the sum of a word's row and its context row, without the bias column."""

    AUXILIARY_TABLES: ClassVar[list[str]] = ["contexts"]

    def __init__(self, checkpoint: Checkpoint, table: str) -> None:
        super().__init__(checkpoint, table)
        self.dim -= 1  # The last column is the bias.

    def read_vectors(self, ids: np.ndarray) -> np.ndarray:
        word_rows = self.checkpoint.read_rows("words", ids)
        context_rows = self.checkpoint.read_rows("contexts", ids)
        return word_rows[:, :-1] + context_rows[:, :-1]


class SubwordVectors(_CombinedVectors):
    """fastText vectors: the mean of a word's row and the rows of its character n-grams.

    The vector of an out-of-vocabulary word is the mean of its n-gram rows alone.
    """

    AUXILIARY_TABLES: ClassVar[list[str]] = ["ngrams"]
    BIN_FORMAT = "fasttext"

    def read_vectors(self, ids: np.ndarray) -> np.ndarray:
        ngram_sums, ngram_counts = self._sum_ngram_rows(self.get_keys(ids).fill_null(""))
        return (ngram_sums + super().read_vectors(ids)) / (ngram_counts + 1)

    def infer_unknown_vectors(self, keys: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        if len(keys) == 0:
            return super().infer_unknown_vectors(keys)  # Avoids a pass over the n-gram table.
        ngram_sums, ngram_counts = self._sum_ngram_rows(keys)
        return ngram_sums / ngram_counts.clip(min=1), ngram_counts[:, 0] > 0

    def _sum_ngram_rows(self, words: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        """Sum each word's n-gram rows, in one pass over the n-gram table.

        Returns:
            The sums, of shape [len(words), dim], and the n-gram counts, of shape [len(words), 1].
            Both are float32.
        """
        # Imported here because Numba is slow to load.
        from ..kernels.cpu.ngrams import add_listed_rows

        subwords = Subwords(**self.state.config["model"]["subwords"])
        offsets, ids = compute_subword_ids(words, subwords)
        layout = self.checkpoint.manifest.tables["ngrams"].layout
        row_indices = layout.compute_row_indices(ids.astype(np.int64))

        sums = np.zeros((len(words), self.dim), np.float32)
        for first_row, rows in self.checkpoint.iterate_chunks("ngrams", "weight"):
            add_listed_rows(offsets, row_indices - first_row, rows, sums)
        return sums, np.diff(offsets).astype(np.float32)[:, None]
