"""Maps between a table's keys and its ids.

In a map of `size` ids, the id `size` stands for an unknown key and `size + 1` for a missing value.
"""

import threading
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...sharding.checkpoint.tensor_file import map_tensors
from ..arrays import expand_ranges, find_sorted_indices, get_string_buffers
from .key_files import read_keys

_MAX_SCANS = 8  # lookups that scan a whole vocabulary before it builds its hash index
_DECIMAL_ID = r"^(0|[1-9]\d{0,17})$"  # at most 18 digits, which fit in int64


def hash_keys(keys: pa.Array) -> np.ndarray:
    """Return each key's uint64 hash, which is the same on every machine and in every release."""
    from ..kernels.cpu.hashing import hash_texts

    bounds, utf8 = get_string_buffers(keys)
    return hash_texts(bounds, utf8)


def get_index_path(keys_path: Path) -> Path:
    """Return the path at which a large vocabulary stores its hash index."""
    return keys_path.with_name(f"index-of-{keys_path.name}")


class IdMap:
    """The identity map, in which each key is its id in decimal, and the base of all others."""

    def __init__(self, size: int) -> None:
        self.size = size

    def lookup_ids(self, keys: pa.Array) -> np.ndarray:
        """Map normalized feature values to ids. An unknown value gets `size`."""
        is_number = pc.match_substring_regex(keys, _DECIMAL_ID)
        ids = pc.if_else(is_number, keys, str(self.size)).cast(pa.int64()).to_numpy()
        return ids.clip(max=self.size)

    def lookup_keys(self, ids: np.ndarray) -> pa.Array:
        """Return the key under which exports list each id."""
        return pa.array(ids).cast(pa.string())

    def lookup_listed_ids(self, keys: pa.Array) -> np.ndarray:
        """The inverse of `lookup_keys`. It differs from `lookup_ids` in hashed tables."""
        return self.lookup_ids(keys)

    def is_vacant(self, ids: np.ndarray) -> np.ndarray:
        """Return a mask of the ids whose keys have been evicted, and which are free for reuse."""
        return np.zeros(len(ids), bool)


class BucketIdMap(IdMap):
    """Ids that many values share. They are listed as `bucket:7`, which is not a feature value."""

    PREFIX = "bucket:"

    def lookup_keys(self, ids: np.ndarray) -> pa.Array:
        return pc.binary_join_element_wise(self.PREFIX, super().lookup_keys(ids), "")

    def lookup_ids(self, keys: pa.Array) -> np.ndarray:
        return self.lookup_listed_ids(keys)

    def lookup_listed_ids(self, keys: pa.Array) -> np.ndarray:
        suffixes = pc.utf8_slice_codeunits(keys, len(self.PREFIX))
        return super().lookup_ids(pc.if_else(pc.starts_with(keys, self.PREFIX), suffixes, ""))


class HashedIdMap(BucketIdMap):
    """The hashing trick: a value's id is its hash modulo `size`."""

    PREFIX = "hash:"

    def lookup_ids(self, keys: pa.Array) -> np.ndarray:
        return (hash_keys(keys) % np.uint64(self.size)).view(np.int64)


class Vocabulary(IdMap):
    """Explicit keys in id order. A duplicate key has its first id. A vacant id has an empty key."""

    def __init__(self, keys: Path | pa.Array, index_path: Path | None = None) -> None:
        """Open a vocabulary.

        Args:
            keys: The keys, or a file from `write_keys`, which is memory-mapped.
            index_path: A stored hash index. The one at `get_index_path(keys)` takes precedence.
        """
        if isinstance(keys, Path):
            self._keys = read_keys(keys)
            if get_index_path(keys).exists():
                index_path = get_index_path(keys)
        else:
            self._keys = keys.cast(pa.large_string()).fill_null("")
        super().__init__(len(self._keys))

        self._bounds = np.frombuffer(self._keys.buffers()[1], np.int64)[self._keys.offset :]
        self._index = map_tensors(index_path) if index_path else None
        self._index_lock = threading.Lock()
        self._lookup_count = 0

    def lookup_ids(self, keys: pa.Array) -> np.ndarray:
        keys = keys.cast(pa.large_string())
        self._lookup_count += 1
        if self._index is None and self._lookup_count <= _MAX_SCANS:
            return self._scan_keys(keys)
        return self._search_index(keys)

    def lookup_keys(self, ids: np.ndarray) -> pa.Array:
        """Return each id's key, or null if it has none."""
        has_no_key = (ids >= self.size) | self.is_vacant(ids)
        return self._keys.take(pa.array(ids, mask=has_no_key))

    def is_vacant(self, ids: np.ndarray) -> np.ndarray:
        ids = ids.astype(np.int64, copy=False)
        is_empty = self._bounds.take(ids, mode="clip") == self._bounds.take(ids + 1, mode="clip")
        return is_empty & (ids < self.size)

    def get_buffers(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the keys' int64 offsets, and the UTF-8 bytes that those refer to."""
        return self._bounds, np.frombuffer(self._keys.buffers()[2] or b"", np.uint8)

    def get_index(self) -> dict[str, np.ndarray]:
        """Return the keys' `hashes`, sorted as int64, and their `ids`. Built on first use."""
        with self._index_lock:
            if self._index is None:
                hashes = hash_keys(self._keys).view(np.int64)
                ids = hashes.argsort()
                ids = ids[~self.is_vacant(ids)]
                self._index = {"ids": ids, "hashes": hashes[ids]}
        return self._index

    def _scan_keys(self, keys: pa.Array) -> np.ndarray:
        nonempty_keys = keys.filter(pc.not_equal(keys, ""))
        matching_ids = np.flatnonzero(pc.is_in(self._keys, nonempty_keys))
        indices = pc.index_in(keys, self._keys.take(matching_ids)).fill_null(len(matching_ids))
        return np.append(matching_ids, self.size)[indices]

    def _search_index(self, keys: pa.Array) -> np.ndarray:
        hashes = hash_keys(keys).view(np.int64)
        index = self.get_index()
        starts = index["hashes"].searchsorted(hashes, "left")
        stops = index["hashes"].searchsorted(hashes, "right")

        # Hashes can collide, so each key is compared with every entry that has its hash.
        key_indices = np.repeat(np.arange(len(keys)), stops - starts)
        candidate_ids = index["ids"][expand_ranges(starts, stops)]
        is_equal = pc.equal(self._keys.take(candidate_ids), keys.take(key_indices))
        is_equal = np.asarray(is_equal.fill_null(False))

        ids = np.full(len(keys), self.size)
        np.minimum.at(ids, key_indices[is_equal], candidate_ids[is_equal])
        return ids


class PatchedVocabulary(IdMap):
    """A base vocabulary in which deltas have added, replaced or removed some keys."""

    def __init__(
        self, size: int, base: Vocabulary, patched_ids: np.ndarray, patch_keys: pa.Array
    ) -> None:
        """`patched_ids` are in ascending order, and have the `patch_keys` in place of `base`'s."""
        super().__init__(size)
        self.base = base
        self.patched_ids = patched_ids
        self.patch = Vocabulary(patch_keys)
        self.patch.get_index()  # so that no request has to build it

    def lookup_ids(self, keys: pa.Array) -> np.ndarray:
        base_ids = self.base.lookup_ids(keys)
        is_current = (base_ids < self.base.size) & (
            find_sorted_indices(self.patched_ids, base_ids) < 0
        )
        ids = np.where(is_current, base_ids, self.size)

        patch_indices = self.patch.lookup_ids(keys)
        is_patched = patch_indices < self.patch.size
        ids[is_patched] = self.patched_ids[patch_indices[is_patched]]
        return ids.clip(max=self.size)

    def lookup_keys(self, ids: np.ndarray) -> pa.Array:
        patch_indices = find_sorted_indices(self.patched_ids, ids)
        is_patched = patch_indices >= 0
        patch_keys = self.patch.lookup_keys(patch_indices[is_patched])
        return pc.replace_with_mask(self.base.lookup_keys(ids), is_patched, patch_keys)
