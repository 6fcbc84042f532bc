"""Looking up a request's keys in any number of id maps with one kernel call."""

from collections.abc import Iterable, Mapping

import numpy as np

from ..kernels.cpu.serving import KEY_TABLE, find_ids
from .id_maps import HashedIdMap, IdMap, PatchedVocabulary, Vocabulary


class KeyLookup:
    """Gives the same ids as `IdMap.lookup_ids`, for vocabularies and hashed tables."""

    def __init__(self, id_maps: Mapping[str, IdMap]) -> None:
        self._table_indices = {name: index for index, name in enumerate(id_maps)}
        self._referenced_arrays: list[np.ndarray] = []  # those whose addresses are in `_tables`
        self._tables = np.zeros(len(id_maps), KEY_TABLE)

        for record, id_map in zip(self._tables, id_maps.values(), strict=True):
            record["size"] = id_map.size
            if isinstance(id_map, HashedIdMap):
                record["is_hashed"] = True
            elif isinstance(id_map, PatchedVocabulary):
                record["base_keys"] = self._describe_index(id_map.base)
                record["patch_keys"] = self._describe_index(id_map.patch)
                record["patched_ids"] = self._retain_array(id_map.patched_ids)
                record["patched_count"] = len(id_map.patched_ids)
            else:
                assert isinstance(id_map, Vocabulary)
                record["base_keys"] = self._describe_index(id_map)

    def get_table_indices(self, names: Iterable[str]) -> np.ndarray:
        return np.array([self._table_indices[name] for name in names], np.int64)

    def find_ids(
        self, table_indices: np.ndarray, joined_keys: bytes, key_count: int
    ) -> tuple[np.ndarray, int]:
        """Look up keys exactly as they are written.

        Args:
            table_indices: The table of each key, repeated cyclically.
            joined_keys: From `join_keys`. An empty key is a missing value.
            key_count: The number of keys.

        Returns:
            The ids, with -1 for unknown keys, and the number of unknown keys.
        """
        ids = np.empty(key_count, np.int64)
        utf8 = np.frombuffer(joined_keys, np.uint8)
        return ids, find_ids(self._tables, table_indices, utf8, ids)

    def _describe_index(self, vocabulary: Vocabulary) -> tuple[int, ...]:
        """Return the fields of a KEY_INDEX record."""
        index = vocabulary.get_index()
        bounds, utf8 = vocabulary.get_buffers()
        arrays = index["hashes"], index["ids"], bounds, utf8
        addresses = [self._retain_array(array) for array in arrays]
        return len(index["ids"]), *addresses

    def _retain_array(self, array: np.ndarray) -> int:
        """Keep `array` alive, and return its address."""
        assert array.flags.c_contiguous
        self._referenced_arrays.append(array)
        return array.ctypes.data


def join_keys(keys: list[str]) -> bytes:
    """Encode the keys, each followed by a NUL. Empty if there are none, or one contains a NUL."""
    text = "\0".join(keys) + "\0"
    if text.count("\0") != len(keys):
        return b""
    return text.encode(errors="surrogatepass")
