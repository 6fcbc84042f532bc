"""The `KeyedMatrix` interface, and its implementations that need no checkpoint."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...sharding.comm.communicator import SINGLE_PROCESS, Communicator
from ...sharding.errors import UserError, suggest_alternative
from ..arrays import iterate_id_blocks, map_array
from ..features.id_maps import Vocabulary
from ..features.key_normalization import KeyNormalizer
from ..features.phrases import TokenizedTexts
from ..features.values import is_list

# Only the first (most frequent) keys are searched for a "Did you mean" suggestion.
_MAX_SUGGESTION_KEYS = 50_000


def split_into_words(texts: pa.Array, normalizer: KeyNormalizer, directory: Path) -> TokenizedTexts:
    """Convert texts, or lists of words, to normalized keys.

    Args:
        texts: Strings, which are tokenized, or lists of words, which are only normalized.
        normalizer: The normalization and tokenizer of the table.
        directory: Where the tokenizer's files are stored.

    Returns:
        The keys, each word's index into the keys, and each word's index into `texts`.
    """
    if not is_list(texts):
        return normalizer.tokenize_texts(texts.cast(pa.string()).fill_null(""), directory)

    keys, key_indices = normalizer.encode_keys(texts.flatten())
    has_key = key_indices < len(keys)
    text_indices = pc.list_parent_indices(texts).to_numpy()
    return keys, key_indices[has_key], text_indices[has_key]


class KeyedMatrix(ABC):
    """A matrix of vectors whose rows are addressed by integer id or by string key.

    An id is vacant if it has a row but no key, for example because its key has expired.

    Attributes:
        dim: The number of values in a vector.
        identity: The identity of the checkpoint that the vectors come from, or "" if unknown.
        BIN_FORMAT: The export format that the suffix `.bin` selects for these vectors.
    """

    dim: int
    identity = ""
    BIN_FORMAT = "word2vec-bin"

    @abstractmethod
    def __len__(self) -> int:
        """Return the number of ids, including vacant ones."""

    @abstractmethod
    def get_keys(self, ids: np.ndarray) -> pa.Array:
        """Return the key of each id, or null for a vacant id."""

    @abstractmethod
    def read_vectors(self, ids: np.ndarray) -> np.ndarray:
        """Return the vectors of `ids` as a float32 array of shape [len(ids), dim]."""

    def is_vacant(self, ids: np.ndarray) -> np.ndarray:
        """Return a boolean mask of the ids that have no key."""
        return np.asarray(self.get_keys(ids).is_null())

    def filter_occupied_ids(self, ids: np.ndarray) -> np.ndarray:
        """Return `ids` without the vacant ones."""
        return ids[~self.is_vacant(ids)]

    def find_id(self, key: str) -> int | None:
        """Return the id of `key`, or else of its normalized form ("7" for "7.0"), or else None."""
        exact_key = pa.array([key])
        normalized_key = KeyNormalizer.from_settings().renormalize_keys(exact_key)
        candidate_ids = self._vocabulary.lookup_ids(pa.concat_arrays([exact_key, normalized_key]))
        for candidate_id in candidate_ids.tolist():
            if candidate_id < len(self):
                return candidate_id
        return None

    def lookup_exact_keys(self, keys: pa.Array) -> np.ndarray:
        """Return the id of each key, without normalizing it. An unknown key gets `len(self)`."""
        return self._vocabulary.lookup_ids(keys)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.get_keys(np.arange(len(self))))

    def tokenize_query(self, text: str) -> list[str]:
        """Return the keys whose vectors are averaged to embed the query `text`."""
        return [text]

    def tokenize_texts(self, texts: pa.Array) -> TokenizedTexts:
        """Convert texts, or lists of words, to keys. See `split_into_words` for the result."""
        return split_into_words(texts, KeyNormalizer.from_settings("whitespace"), Path())

    def infer_unknown_vectors(self, keys: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        """Compute vectors for out-of-vocabulary keys, which only subword models can do.

        Returns:
            The vectors, of shape [len(keys), dim], and a boolean mask of the valid ones.
        """
        return np.zeros((len(keys), self.dim), np.float32), np.zeros(len(keys), bool)

    def embed_query(self, text: str) -> tuple[np.ndarray, list[int]]:
        """Embed a key or a text as the mean of its words' vectors.

        Returns:
            The vector, of shape [dim], and the ids of the words that are in the vocabulary.

        Raises:
            UserError: If none of the words has a vector.
        """
        words = self.tokenize_query(text)
        known_ids = []
        unknown_words = []
        for word in words:
            word_id = self.find_id(word)
            if word_id is None:
                unknown_words.append(word)
            else:
                known_ids.append(word_id)

        inferred, is_inferred = self.infer_unknown_vectors(pa.array(unknown_words, pa.string()))
        if not known_ids and not is_inferred.any():
            raise UserError(self._describe_unknown_key(words[0]))

        known = self.read_vectors(np.array(known_ids, int))
        return np.concatenate([known, inferred[is_inferred]]).mean(0), known_ids

    def _describe_unknown_key(self, key: str) -> str:
        frequent_ids = np.arange(min(len(self), _MAX_SUGGESTION_KEYS))
        frequent_keys = self.get_keys(frequent_ids).drop_null().to_pylist()
        hint = suggest_alternative(key, frequent_keys, list_choices=False)
        return f"{key!r} is not among the keys. {hint}".strip()

    def embed_sentences(self, texts: pa.Array) -> np.ndarray:
        """Embed each text, or list of words, as the mean of its words' vectors.

        Returns:
            A float32 array of shape [len(texts), dim]. A row is zero if none of its words has a
            vector.
        """
        keys, key_indices, text_indices = self.tokenize_texts(texts)
        key_vectors, key_has_vector = self._embed_keys(keys)

        word_has_vector = key_has_vector[key_indices]
        key_indices = key_indices[word_has_vector]
        word_counts = np.bincount(text_indices[word_has_vector], minlength=len(texts))
        offsets = [0, *word_counts.cumsum().tolist()]

        sums = np.zeros((len(texts), self.dim), np.float32)
        for text_index, (start, stop) in enumerate(pairwise(offsets)):
            key_vectors.take(key_indices[start:stop], axis=0).sum(0, out=sums[text_index])
        return sums / word_counts.clip(min=1).astype(np.float32)[:, None]

    def _embed_keys(self, keys: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        """Return the stored or inferred vector of each key, and a mask of the valid vectors."""
        ids = self.lookup_exact_keys(keys)
        is_known = ids < len(self)
        is_unknown = ~is_known

        vectors = np.zeros((len(keys), self.dim), np.float32)
        vectors[is_known] = self.read_vectors(ids[is_known])

        has_vector = is_known.copy()
        unknown_keys = keys.filter(is_unknown)
        vectors[is_unknown], has_vector[is_unknown] = self.infer_unknown_vectors(unknown_keys)
        return vectors, has_vector

    def iterate_blocks(
        self, communicator: Communicator = SINGLE_PROCESS
    ) -> Iterator[tuple[pa.Array, np.ndarray]]:
        """Yield (keys, vectors) blocks for this rank's partition of the ids, in id order."""
        for ids in iterate_id_blocks(len(self), self.dim, communicator):
            yield self.get_keys(ids), self.read_vectors(ids)

    def scan_vectors(
        self, communicator: Communicator = SINGLE_PROCESS
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield (ids, vectors) blocks for this rank's partition, in the order fastest to read.

        The caller must ignore ids of `len(self)` or more, which mark rows that have no key.
        """
        for ids in iterate_id_blocks(len(self), self.dim, communicator):
            occupied_ids = self.filter_occupied_ids(ids)
            yield occupied_ids, self.read_vectors(occupied_ids)

    def sample_ids(self, count: int) -> np.ndarray:
        """Return up to `count` distinct random ids, sorted. The seed is fixed."""
        generator = np.random.default_rng(0)
        return np.sort(generator.choice(len(self), min(count, len(self)), replace=False))


class InMemoryMatrix(KeyedMatrix):
    """Vectors in a NumPy array of shape [len(keys), dim], which may be memory-mapped."""

    def __init__(self, keys: pa.Array, rows: np.ndarray) -> None:
        self._keys = keys
        self._rows = rows
        self.dim = rows.shape[1]

    def __len__(self) -> int:
        return len(self._rows)

    def get_keys(self, ids: np.ndarray) -> pa.Array:
        return self._keys.take(ids)

    def read_vectors(self, ids: np.ndarray) -> np.ndarray:
        return self._rows[ids].astype(np.float32, copy=False)


class FileBackedMatrix(KeyedMatrix):
    """Vectors in a file of raw float32 values, in id order, which is mapped for each read."""

    def __init__(self, vocabulary: Vocabulary, path: Path, dim: int, identity: str) -> None:
        self._keys = vocabulary
        self._path = path
        self.dim = dim
        self.identity = identity

    def __len__(self) -> int:
        return self._keys.size

    def get_keys(self, ids: np.ndarray) -> pa.Array:
        return self._keys.lookup_keys(ids)

    def read_vectors(self, ids: np.ndarray) -> np.ndarray:
        return map_array(self._path, np.float32).reshape(-1, self.dim)[ids]
