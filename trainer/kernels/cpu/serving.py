"""Kernels for a serving request: one call looks up all its keys, and one pools all its rows.

The record types below hold arrays as memory addresses, so that one array of records describes any
number of tables. Whoever fills in a record must keep its arrays alive.
"""

from typing import Any

import numpy as np
from numba import carray, int64, njit, uint64

from .hashing import hash_text
from .id_lists import to_void_pointer

KEY_INDEX = np.dtype(
    [
        ("count", "i8"),
        ("hashes", "i8"),  # address of int64[count], in ascending order
        ("ids", "i8"),  # address of int64[count]: the id that has each hash
        ("bounds", "i8"),  # address of int64[ids + 1]: the keys' offsets in `utf8`
        ("utf8", "i8"),  # address of the keys' bytes
    ]
)
KEY_TABLE = np.dtype(
    [
        ("size", "i8"),
        ("is_hashed", "i8"),
        ("base_keys", KEY_INDEX),
        ("patch_keys", KEY_INDEX),  # the keys that deltas have assigned; it indexes `patched_ids`
        ("patched_ids", "i8"),  # address of int64[patched_count], in ascending order
        ("patched_count", "i8"),
    ]
)
ROW_TABLE = np.dtype(
    [
        ("dim", "i8"),
        ("base_rows", "i8"),  # address of float32[rows, dim]
        ("patch_rows", "i8"),  # address of float32[patched_count, dim]: the rows from deltas
        ("patched_ids", "i8"),  # address of int64[patched_count], in ascending order
        ("patched_count", "i8"),
    ]
)
NOT_FOUND = -1

_INTERPOLATION_STEPS = 4


@njit(forceinline=True)
def _find_sorted_index(address: int, count: int, value: int) -> int:
    """Return the index of `value` in a sorted int64 array, or NOT_FOUND."""
    values = carray(to_void_pointer(address), count, np.int64)
    index = int(np.searchsorted(values, value)) if count else 0
    return index if index < count and values[index] == value else NOT_FOUND


@njit(forceinline=True)
def _find_in_index(key_index: Any, key_hash: int, key: np.ndarray) -> int:
    """Return the id of the UTF-8 bytes `key` in a KEY_INDEX record, or NOT_FOUND."""
    if not key_index.count:
        return NOT_FOUND
    hashes = carray(to_void_pointer(key_index.hashes), key_index.count, np.int64)

    # Interpolation search. Hashes are uniform, so each step leaves about the square root of the
    # distance before it.
    position = 0
    for _ in range(_INTERPOLATION_STEPS):
        position += int((float(key_hash) - float(hashes[position])) * key_index.count / 2.0**64)
        position = min(max(position, 0), key_index.count - 1)
    while position and hashes[position] >= key_hash:
        position -= 1

    ids = carray(to_void_pointer(key_index.ids), 0, np.int64)
    bounds = carray(to_void_pointer(key_index.bounds), 0, np.int64)
    utf8 = carray(to_void_pointer(key_index.utf8), 0, np.uint8)
    while position < key_index.count and hashes[position] <= key_hash:
        if hashes[position] == key_hash:
            candidate = ids[position]
            start = bounds[candidate]
            matching_bytes = 0
            if bounds[candidate + 1] - start == len(key):
                for offset in range(len(key)):
                    matching_bytes += utf8[start + offset] == key[offset]
            if matching_bytes == len(key):
                return candidate
        position += 1
    return NOT_FOUND


@njit(forceinline=True)
def _find_in_vocabulary(table: Any, key_hash: int, key: np.ndarray) -> int:
    """Return the id of `key` in a KEY_TABLE record, or NOT_FOUND. The patch overrides the base."""
    patch_index = _find_in_index(table.patch_keys, key_hash, key)
    if patch_index != NOT_FOUND:
        return carray(to_void_pointer(table.patched_ids), 0, np.int64)[patch_index]

    base_id = _find_in_index(table.base_keys, key_hash, key)
    if _find_sorted_index(table.patched_ids, table.patched_count, base_id) != NOT_FOUND:
        return NOT_FOUND  # a delta has removed the key, or given its id to another
    return base_id


@njit(nogil=True, cache=True)
def find_ids(
    tables: np.ndarray, table_indices: np.ndarray, utf8: np.ndarray, ids: np.ndarray
) -> int:
    """Look up keys in vocabularies and hashed tables.

    Args:
        tables: KEY_TABLE records.
        table_indices: The table of each key, repeated cyclically.
        utf8: The keys' bytes. Each key ends with a NUL, and an empty key is a missing value.
        ids: The output, int64, one for each key. An unknown key gets NOT_FOUND.

    Returns:
        The number of unknown keys.
    """
    start = 0
    unknown_count = 0
    for cell in range(len(ids)):
        table = tables[table_indices[cell % len(table_indices)]]
        stop = start
        while utf8[stop]:
            stop += 1
        key_hash = hash_text(utf8, start, stop)

        if stop == start:
            ids[cell] = table.size + 1
        elif table.is_hashed:
            ids[cell] = int64(key_hash % uint64(table.size))
        else:
            ids[cell] = _find_in_vocabulary(table, int64(key_hash), utf8[start:stop])

        if ids[cell] == NOT_FOUND:
            unknown_count += 1
        start = stop + 1
    return unknown_count


@njit(nogil=True, cache=True, fastmath=True)
def pool_rows(
    tables: np.ndarray,
    fields: np.ndarray,
    ids: np.ndarray,
    ends: np.ndarray,
    weights: np.ndarray,
    is_mean: bool,
    output: np.ndarray,
) -> None:
    """Sum or average the rows of each example's fields.

    Args:
        tables: ROW_TABLE records.
        fields: int64, [fields, 2]: each field's table, and its first column in `output`.
        ids: int64, ordered by example and then by field.
        ends: The end in `ids` of each example's field. If it is empty, each has one id.
        weights: float32, one for each id, or empty.
        is_mean: Whether to divide each sum by its number of ids.
        output: float32, [examples, columns]. Only the columns of `fields` are written.
    """
    for example in range(len(output)):
        for field in range(len(fields)):
            table = tables[fields[field, 0]]
            first_column = fields[field, 1]
            pooled = output[example, first_column : first_column + table.dim]
            pooled[:] = 0

            cell = example * len(fields) + field
            if len(ends):
                start = ends[cell - 1] if cell else 0
                stop = ends[cell]
            else:
                start = cell
                stop = cell + 1

            for index in range(start, stop):
                patch_index = _find_sorted_index(table.patched_ids, table.patched_count, ids[index])
                is_patched = patch_index != NOT_FOUND
                address = table.patch_rows if is_patched else table.base_rows
                values = carray(to_void_pointer(address), 0, np.float32)
                offset = (patch_index if is_patched else ids[index]) * table.dim
                weight = weights[index] if len(weights) else np.float32(1)
                for d in range(len(pooled)):
                    pooled[d] += weight * values[uint64(offset + d)]

            if is_mean and stop > start:
                pooled /= np.float32(stop - start)
