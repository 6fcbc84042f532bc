"""Hash functions whose results are the same on every machine and in every release."""

import numpy as np
from numba import njit, uint64

from .sampling import SPLITMIX_GAMMA, mix_bits

_FNV64_OFFSET_BASIS = np.uint64(0xCBF29CE484222325)
_FNV64_PRIME = np.uint64(0x100000001B3)


@njit(forceinline=True)
def hash_text(utf8: np.ndarray, start: int, stop: int) -> np.uint64:
    """Hash `utf8[start:stop]` with 64-bit FNV-1a, followed by the output function of SplitMix64."""
    state = _FNV64_OFFSET_BASIS
    for position in range(start, stop):
        state = (state ^ uint64(utf8[position])) * _FNV64_PRIME
    return mix_bits(state)


@njit(nogil=True, cache=True)
def hash_texts(bounds: np.ndarray, utf8: np.ndarray) -> np.ndarray:
    """Return the uint64 `hash_text` of each string `utf8[bounds[i] : bounds[i + 1]]`."""
    hashes = np.empty(len(bounds) - 1, np.uint64)
    for i in range(len(hashes)):
        hashes[i] = hash_text(utf8, bounds[i], bounds[i + 1])
    return hashes


@njit(nogil=True, cache=True)
def hash_numbers(numbers: np.ndarray) -> np.ndarray:
    """Return, for each integer n, output n of SplitMix64 with seed 0, as uint64."""
    hashes = np.empty(len(numbers), np.uint64)
    for i in range(len(numbers)):
        hashes[i] = mix_bits(uint64(numbers[i] + 1) * SPLITMIX_GAMMA)
    return hashes
