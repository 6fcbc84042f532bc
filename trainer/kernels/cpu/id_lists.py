"""Gathering the ids of a batch from all columns at once, and converting them to row addresses.

A single call that releases the GIL and fills preallocated outputs keeps loader threads from
contending with each other, and with the thread that feeds a GPU.

Indices are cast to `uint64` so that Numba emits no check for negative values.
"""

from typing import Any

import numpy as np
from numba import carray, njit, types, uint64
from numba.extending import intrinsic

from ....sharding.layout import MAX_BUCKETS, Addressing, compute_addresses

# Describes one field. Arrays are raw memory addresses, 0 if absent; the caller keeps them alive.
COLUMN_DTYPE = np.dtype(
    [
        ("ids", "u8"),  # uint32
        ("ends", "u8"),  # int64, the end offset of each row's list
        ("weights", "u8"),  # float32, parallel to `ids`
        ("id_counts", "u8"),  # float32, indexed by id
        ("is_gathered", "?"),  # `ids` is indexed by example in the batch rather than by row
        ("is_trained", "?"),
        ("addressing", "u8", len(Addressing._fields)),
    ],
    align=True,
)
# The outputs of this many examples stay in the CPU cache while each column is processed in turn.
_BLOCK_SIZE = 256
_MAX_BUCKETS_U64 = np.uint64(MAX_BUCKETS)
_ONE_U64 = np.uint64(1)

_compute_address = njit(forceinline=True, error_model="numpy")(compute_addresses)


@intrinsic
def to_void_pointer(_typing_context: Any, address: Any) -> Any:
    """Convert an integer memory address to a void pointer, in compiled code."""

    def generate_code(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(types.voidptr))

    return types.voidptr(address), generate_code


@njit(forceinline=True)
def _get_list_bounds(ends_address: int, row: int) -> tuple[int, int]:
    """Return the start and stop offsets of a row's ids. Without list ends, a row has one id."""
    if not ends_address:
        return row, row + 1
    ends = carray(to_void_pointer(ends_address), 0, np.int64)
    start = ends[uint64(row - 1)] if row else 0
    return start, ends[uint64(row)]


@njit(nogil=True, cache=True)
def compute_offsets(columns: np.ndarray, rows: np.ndarray, offsets: np.ndarray) -> None:
    """Compute the bounds of each example's fields among all ids of the batch.

    Args:
        columns: A `COLUMN_DTYPE` record for each field.
        rows: The row index of each example.
        offsets: Output, [examples * fields + 1] int64.
    """
    column_count = len(columns)
    offsets[0] = 0
    for block_start in range(0, len(rows), _BLOCK_SIZE):
        block_stop = min(block_start + _BLOCK_SIZE, len(rows))

        for column_index in range(column_count):
            ends_address = columns[column_index].ends
            for example in range(block_start, block_stop):
                start, stop = _get_list_bounds(ends_address, rows[uint64(example)])
                offsets[uint64(example * column_count + column_index + 1)] = stop - start

        # A prefix sum converts the block's lengths to offsets.
        for cell in range(block_start * column_count, block_stop * column_count):
            offsets[uint64(cell + 1)] += offsets[uint64(cell)]


@njit(nogil=True, cache=True, error_model="numpy")
def gather_ids(
    columns: np.ndarray,
    rows: np.ndarray,
    offsets: np.ndarray,
    addresses: np.ndarray,
    weights: np.ndarray,
    inverse_counts: np.ndarray,
    is_trained: np.ndarray,
) -> None:
    """Fill in the per-id arrays of a batch. Outputs that are empty are skipped.

    Each pass over a block is a separate short loop, so that its cache misses overlap.

    Args:
        columns: A `COLUMN_DTYPE` record for each field.
        rows: The row index of each example.
        offsets: The result of `compute_offsets`, or empty if every field has one id.
        addresses: Output, [ids] int64 row addresses.
        weights: Output, [ids] float32. It is 1 for a column without weights.
        inverse_counts: Output, [ids] float32, 1 / max(training count, 1).
        is_trained: Output, [ids] bool.
    """
    column_count = len(columns)
    required_capacity = _BLOCK_SIZE
    # Scratch buffers for the ids of one column in one block.
    source_indices = np.empty(0, np.uint64)
    output_indices = np.empty(0, np.uint64)
    block_ids = np.empty(0, np.uint64)

    for block_start in range(0, len(rows), _BLOCK_SIZE):
        block_stop = min(block_start + _BLOCK_SIZE, len(rows))
        if len(offsets):
            required_capacity = (
                offsets[block_stop * column_count] - offsets[block_start * column_count]
            )
        if required_capacity > len(block_ids):
            source_indices = np.empty(2 * required_capacity, np.uint64)
            output_indices = np.empty(2 * required_capacity, np.uint64)
            block_ids = np.empty(2 * required_capacity, np.uint64)

        for column_index in range(column_count):
            column = columns[column_index]
            id_count = 0
            ends_address = column.ends
            is_gathered = column.is_gathered

            # Find where each id is stored, and where its results go.
            for example in range(block_start, block_stop):
                row = example if is_gathered else rows[uint64(example)]
                start, stop = _get_list_bounds(ends_address, row)
                cell = example * column_count + column_index
                output_start = offsets[uint64(cell)] if len(offsets) else cell
                for item in range(stop - start):
                    source_indices[uint64(id_count + item)] = start + item
                    output_indices[uint64(id_count + item)] = output_start + item
                id_count += stop - start

            stored_ids = carray(to_void_pointer(column.ids), 0, np.uint32)
            for i in range(id_count):
                block_ids[i] = stored_ids[source_indices[i]]

            buckets, stride, depth, shard_size, gap, first = column.addressing
            if buckets == MAX_BUCKETS and not gap:
                # With constant divisors, the compiler eliminates all three divisions.
                for i in range(id_count):
                    addresses[output_indices[i]] = _compute_address(
                        block_ids[i], _MAX_BUCKETS_U64, stride, depth, _ONE_U64, gap, first
                    )
            else:
                for i in range(id_count):
                    addresses[output_indices[i]] = _compute_address(
                        block_ids[i], buckets, stride, depth, shard_size, gap, first
                    )

            if len(weights):
                stored_weights = carray(to_void_pointer(column.weights), 0, np.float32)
                for i in range(id_count):
                    weight = stored_weights[source_indices[i]] if column.weights else np.float32(1)
                    weights[output_indices[i]] = weight
            if len(inverse_counts):
                id_counts = carray(to_void_pointer(column.id_counts), 0, np.float32)
                for i in range(id_count):
                    count = max(id_counts[block_ids[i]], np.float32(1))
                    inverse_counts[output_indices[i]] = np.float32(1) / count
            if len(is_trained):
                for i in range(id_count):
                    is_trained[output_indices[i]] = column.is_trained
