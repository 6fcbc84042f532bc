"""Translation of slots to row addresses.

A *slot* is a row index into the concatenation of three float32 matrices of the same width. The
matrices are separate allocations, and are never copied into one.
"""

import numpy as np
from numba import intp

from .simd import FLOAT32_BYTES, force_inline, get_row_pointer

# In slot order: a thread's private rows, the rows pulled for this step, and the local shard.
Matrices = tuple[np.ndarray, np.ndarray, np.ndarray]
# The address of slot 0 and the bytes per row. Then, for the pulled rows and for the shard: the
# first slot, and the gap in bytes between the end of the preceding matrix and that slot's row.
SlotLayout = tuple[int, int, int, int, int, int]

_SIGN_SHIFT = 63


@force_inline
def compute_slot_layout(matrices: Matrices) -> SlotLayout:
    private, pulled, shard = matrices
    row_bytes = shard.shape[1] * FLOAT32_BYTES
    pulled_start = len(private)
    shard_start = len(private) + len(pulled)

    # The address that slot 0 would have if each matrix extended back to it.
    private_base = get_row_pointer(private, 0)
    pulled_base = get_row_pointer(pulled, 0) - pulled_start * row_bytes
    shard_base = get_row_pointer(shard, 0) - shard_start * row_bytes

    pulled_gap = pulled_base - private_base
    shard_gap = shard_base - pulled_base
    return private_base, row_bytes, pulled_start, pulled_gap, shard_start, shard_gap


@force_inline
def get_slot_pointer(layout: SlotLayout, slot: int) -> int:
    base, row_bytes, pulled_start, pulled_gap, shard_start, shard_gap = layout
    index = intp(slot)
    # A branch would be unpredictable. The shift gives all ones if index >= start, and else zero.
    pulled_offset = pulled_gap & ((pulled_start - 1 - index) >> _SIGN_SHIFT)
    shard_offset = shard_gap & ((shard_start - 1 - index) >> _SIGN_SHIFT)
    return base + (pulled_offset + shard_offset) + index * row_bytes
