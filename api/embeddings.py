"""`Embeddings`: lookups and similarity queries on trained vectors."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import cached_property
from itertools import batched
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa

from shardvec.sharding.errors import UserError
from shardvec.trainer.export import neighbors
from shardvec.trainer.export.matrix import KeyedMatrix
from shardvec.trainer.export.reader import open_export
from shardvec.trainer.features.values import format_as_text, normalize_column_type, to_arrow_array
from shardvec.trainer.models.registry import open_vectors

if TYPE_CHECKING:
    from gensim.models import KeyedVectors
    from torch import nn

_SENTENCE_BATCH_SIZE = 1 << 14
_UNKNOWN_ID = -1


def _format_key(key: object) -> str:
    """Convert a key to the string form in which vocabularies store it."""
    return str(format_as_text(key) or key)


class _KeyIndex(dict[str, int]):
    """Maps keys to row indices. Lookups also accept values that the table normalizes or hashes."""

    def __init__(self, matrix: KeyedMatrix, keys: list[str]) -> None:
        super().__init__((key, row) for row, key in enumerate(keys) if key is not None)
        self._matrix = matrix

    def __missing__(self, key: object) -> int:
        row = self.get(key)
        if row is None:
            raise KeyError(key)
        return row

    def __contains__(self, key: object) -> bool:
        return self.get(key) is not None

    def get(self, key: object, default: Any = None) -> Any:
        text = _format_key(key)
        row = super().get(text)
        if row is None:
            row = self._matrix.find_id(text)
        return default if row is None else row


class Embeddings:
    """The vectors of a run, of one of its tables, or of an exported file.

    Runs and npy files are read on demand, and other formats are loaded whole. Training does not
    delete a checkpoint that is open, so call `close`, or use a `with` statement.

    Args:
        path: A run directory, or an exported file.
        table: The name of one of the run's tables. By default, the model's main vectors.

    Attributes:
        dim: The number of values in each vector.
    """

    def __init__(self, path: str | PathLike[str], table: str | None = None) -> None:
        self._exit_stack = ExitStack()
        self._matrix: KeyedMatrix
        if Path(path).is_dir():
            vectors = open_vectors(Path(path), table, is_lazy=True)
            self._matrix = self._exit_stack.enter_context(vectors)
        elif table:
            raise UserError(f"table={table!r} requires a run directory, and {path} is not one.")
        else:
            self._matrix = open_export(Path(path))
        self.dim: int = self._matrix.dim

    @cached_property
    def keys(self) -> list[str]:
        """The key of each row, in the row order of `to_numpy`. An expired key is None."""
        return self._matrix.get_keys(np.arange(len(self))).to_pylist()

    @cached_property
    def index(self) -> dict[str, int]:
        """The row index of each key. Lookups also accept values that map to a row by hashing."""
        return _KeyIndex(self._matrix, self.keys)

    def __len__(self) -> int:
        return len(self._matrix)

    def __contains__(self, key: object) -> bool:
        ids = self._find_ids([_format_key(key)])
        return bool(ids[0] >= 0)

    def __getitem__(self, keys: str | int | Iterable[str | int]) -> np.ndarray:
        """Return a vector of shape `[dim]` for one key, or a matrix `[n, dim]` for `n` keys.

        Text that is not a key is interpreted like a query of `neighbors`.
        """
        if not isinstance(keys, Iterable) or isinstance(keys, str):
            return self[[keys]][0]

        texts = [_format_key(key) for key in keys]
        ids = self._find_ids(texts)
        vectors = self._matrix.read_vectors(ids.clip(min=0))
        for index in np.flatnonzero(ids < 0):
            vectors[index] = self._matrix.embed_query(texts[index])[0]
        return vectors

    def sentences(self, texts: Iterable[str | Sequence[str]]) -> np.ndarray:
        """Embed each text as the mean of the vectors of its known words.

        Args:
            texts: Strings, or lists of words.

        Returns:
            A float32 matrix of shape `[len(texts), dim]`. A text without known words gives zeros.
        """
        if isinstance(texts, str):
            raise UserError("`texts` must be a list of texts; got one string. Put it in a list.")

        blocks = [np.empty((0, self.dim), np.float32)]
        for batch in batched(texts, _SENTENCE_BATCH_SIZE):
            column = normalize_column_type(to_arrow_array(batch))
            blocks.append(self._matrix.embed_sentences(column))
        return np.concatenate(blocks)

    def similarity(self, a: str | int, b: str | int) -> float:
        """Return the cosine similarity of two keys or texts."""
        return neighbors.compute_similarity(self._matrix, _format_key(a), _format_key(b))

    def neighbors(self, query: str | int | np.ndarray, count: int = 10) -> list[tuple[str, float]]:
        """Find the nearest neighbors of `query`.

        Args:
            query: A key, a text, or a vector of shape `[dim]`.
            count: The number of neighbors.

        Returns:
            Pairs of a key and its cosine similarity, most similar first.
        """
        if isinstance(query, np.ndarray):
            return neighbors.find_nearest_keys(self._matrix, query, [], count)
        return neighbors.find_neighbors(self._matrix, _format_key(query), count)

    def analogy(self, a: str, b: str, c: str, count: int = 10) -> list[tuple[str, float]]:
        """Return the `count` keys that best complete "`a` is to `b` as `c` is to ?".

        The result has the same form as that of `neighbors`.
        """
        return neighbors.solve_analogy(
            self._matrix, _format_key(a), _format_key(b), _format_key(c), count
        )

    def to_numpy(self) -> np.ndarray:
        """Copy all vectors into a float32 matrix of shape `[len(self), dim]`."""
        matrix = np.zeros((len(self), self.dim), np.float32)
        for ids, rows in self._matrix.scan_vectors():
            has_key = ids < len(self)
            matrix[ids[has_key]] = rows[has_key]
        return matrix

    def to_torch(self, *, freeze: bool = True) -> "nn.Embedding":
        """Copy all vectors into an `nn.Embedding`, which is trainable if `freeze` is False."""
        import torch

        return torch.nn.Embedding.from_pretrained(torch.from_numpy(self.to_numpy()), freeze=freeze)

    def to_gensim(self) -> "KeyedVectors":
        """Copy the keys and their vectors into Gensim's `KeyedVectors`, omitting expired keys."""
        from gensim.models import KeyedVectors

        vectors = KeyedVectors(self.dim)
        row_indices = list(self.index.values())
        vectors.add_vectors(list(self.index), self.to_numpy()[row_indices])
        return vectors

    def close(self) -> None:
        """Release the checkpoint, so that training may delete it."""
        self._exit_stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _find_ids(self, texts: list[str]) -> np.ndarray:
        """Return the int64 id of each text, or `_UNKNOWN_ID` if it maps to no row."""
        ids = np.array(self._matrix.lookup_exact_keys(pa.array(texts, pa.string())), np.int64)
        for index in np.flatnonzero(ids >= len(self)):
            row = self._matrix.find_id(texts[index])
            ids[index] = _UNKNOWN_ID if row is None else row
        return ids
