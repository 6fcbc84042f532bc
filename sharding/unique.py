"""Deduplication of integer tensors, in memory proportional to their length, not their range."""

import numpy as np
import torch
from numba import njit, uint64

# A lookup table beats sorting while the value range is at most this multiple of the input length.
_MAX_LOOKUP_TABLE_RATIO = 4
_INT64_VALUE_BITS = 63


def find_unique(values: torch.Tensor, bound: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Compute `values.unique(return_inverse=True)` with the fastest algorithm for the input.

    Args:
        values: Integers in `[0, bound)`, of shape `[n]`, on any device.
        bound: An exclusive upper bound of `values`.

    Returns:
        The unique values in ascending order, and the index of each input value among them.
        Both are int64.
    """
    index_bits = len(values).bit_length()
    can_pack = bound.bit_length() + index_bits <= _INT64_VALUE_BITS
    if not values.is_cpu or len(values) == 0 or not can_pack:
        if bound <= 2**31:
            values = values.int()  # 32-bit keys halve the passes of a radix sort.
        unique_values, inverse = values.unique(return_inverse=True)
        return unique_values.long(), inverse

    if bound <= _MAX_LOOKUP_TABLE_RATIO * len(values):
        unique_array, inverse_array = _find_unique_by_lookup_table(values.numpy(), bound)
    else:
        unique_array, inverse_array = _find_unique_by_sorting(values.numpy(), index_bits)
    return torch.from_numpy(unique_array), torch.from_numpy(inverse_array)


def _find_unique_by_sorting(values: np.ndarray, index_bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Sort the values with each one's index packed into its `index_bits` low bits.

    NumPy's `sort` is several times faster than the `argsort` of either NumPy or torch.
    """
    values = values.astype(np.int64, copy=False)
    packed = values << index_bits | np.arange(len(values))
    packed.sort()

    sorted_values = packed >> index_bits
    is_first_occurrence = np.append(True, sorted_values[1:] != sorted_values[:-1])

    index_mask = (1 << index_bits) - 1
    inverse = np.empty(len(values), np.int64)
    inverse[packed & index_mask] = is_first_occurrence.cumsum() - 1
    return sorted_values[is_first_occurrence], inverse


@njit(nogil=True, cache=True)
def _find_unique_by_lookup_table(values: np.ndarray, bound: int) -> tuple[np.ndarray, np.ndarray]:
    # An entry first flags that its value occurs, and then holds the value's index in the result.
    # Unsigned subscripts let Numba omit its handling of negative indices.
    lookup_table = np.zeros(bound, np.uint32)
    for value in values:
        lookup_table[uint64(value)] = 1

    unique_values = np.flatnonzero(lookup_table)
    for unique_index, value in enumerate(unique_values):
        lookup_table[uint64(value)] = unique_index

    inverse = np.empty(len(values), np.int64)
    for index, value in enumerate(values):
        inverse[index] = lookup_table[uint64(value)]
    return unique_values, inverse
