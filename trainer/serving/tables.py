"""A serving export's embedding tables: memory-mapped files, overlaid with the rows of deltas."""

from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..arrays import find_sorted_indices
from ..export.matrix import KeyedMatrix
from ..features.id_maps import IdMap, PatchedVocabulary, Vocabulary
from ..features.schema import Table
from .description import get_changes_path, get_table_path, get_vocabulary_paths


class ServedTable(KeyedMatrix):
    """An immutable table.

    Attributes:
        vocabulary: None if the table has no stored keys.
        base_rows: The rows of the full export, float32, [rows, dim].
        patched_ids: The ids whose rows deltas have replaced or added, in ascending order.
        patch_rows: The current rows of those ids.
    """

    def __init__(
        self,
        size: int,
        vocabulary: PatchedVocabulary | None,
        base_rows: np.ndarray,
        patched_ids: np.ndarray,
        patch_rows: np.ndarray,
    ) -> None:
        self._size = size
        self._id_map = vocabulary or IdMap(size)
        self.dim = base_rows.shape[1]
        self.vocabulary = vocabulary
        self.base_rows = base_rows
        self.patched_ids = patched_ids
        self.patch_rows = patch_rows

    @classmethod
    def from_export(cls, directory: Path, table_index: int, table: Table) -> Self:
        rows = np.load(get_table_path(directory, table_index), mmap_mode="r").view(np.ndarray)
        no_ids = np.empty(0, np.int64)

        vocabulary = None
        if table.mapping == "vocabulary":
            keys_path, index_path = get_vocabulary_paths(directory, table_index)
            base = Vocabulary(keys_path, index_path)
            vocabulary = PatchedVocabulary(table.size, base, no_ids, pa.array([], pa.string()))
        return cls(table.size, vocabulary, rows, no_ids, rows[:0].copy())

    def with_delta(self, directory: Path, table_index: int, table: Table) -> Self:
        """Return the table after the delta in `directory`. The two share their base rows."""
        changes = pq.read_table(get_changes_path(directory, table_index))
        ids = changes["id"].combine_chunks()
        keys = changes["key"].combine_chunks()
        vectors = changes["vector"].combine_chunks()

        row_ids = ids.filter(vectors.is_valid()).to_numpy()
        rows = vectors.flatten().to_numpy().reshape(-1, self.dim)
        patched_ids, source_indices = _merge_ids(row_ids, self.patched_ids)
        patch_rows = np.concatenate([rows, self.patch_rows])[source_indices]

        vocabulary = self.vocabulary
        if vocabulary:
            key_ids = ids.filter(keys.is_valid()).to_numpy()
            vocabulary = _patch_vocabulary(vocabulary, table.size, key_ids, keys.drop_null())
        return type(self)(table.size, vocabulary, self.base_rows, patched_ids, patch_rows)

    def __len__(self) -> int:
        return self._size

    def get_keys(self, ids: np.ndarray) -> pa.Array:
        return self._id_map.lookup_keys(ids)

    def lookup_exact_keys(self, keys: pa.Array) -> np.ndarray:
        return self._id_map.lookup_listed_ids(keys)

    def read_vectors(self, ids: np.ndarray) -> np.ndarray:
        rows = self.base_rows.take(ids, axis=0, mode="clip")
        if len(self.patched_ids):
            patch_indices = find_sorted_indices(self.patched_ids, ids)
            is_patched = patch_indices >= 0
            rows[is_patched] = self.patch_rows[patch_indices[is_patched]]
        return rows


def _patch_vocabulary(
    vocabulary: PatchedVocabulary, size: int, ids: np.ndarray, keys: pa.Array
) -> PatchedVocabulary:
    """Return a vocabulary of `size` ids in which `ids` have `keys`."""
    patched_ids, source_indices = _merge_ids(ids, vocabulary.patched_ids)
    previous_keys = vocabulary.patch.lookup_keys(np.arange(vocabulary.patch.size))
    all_keys = pa.concat_arrays([keys.cast(previous_keys.type), previous_keys])
    return PatchedVocabulary(size, vocabulary.base, patched_ids, all_keys.take(source_indices))


def _merge_ids(new_ids: np.ndarray, previous_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted union, and each id's first index in the two arrays concatenated."""
    return np.unique(np.append(new_ids, previous_ids), return_index=True)
