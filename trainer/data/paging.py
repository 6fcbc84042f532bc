"""Page cache hints (`madvise`) for memory-mapped arrays that do not fit in memory.

Without hints, the kernel reads ahead around every accessed row, and evicts pages before they are
used. Throughout, `ranges` is an array of shape [n, 2] whose rows are (start, stop) indices.
"""

import ctypes
import mmap
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from ...sharding.comm.communicator import Communicator
from ...sharding.memory import get_available_host_bytes
from .shuffling import ShardedShuffleOrder

_MADV_COLD = 20  # from Linux's mman-common.h
_MAX_ADVICE_BYTES = 128 << 10  # the kernel may ignore the rest of a longer request

# Both are fractions of a window.
_PREFETCH_LEAD = 0.5  # how long before its start a window is read
_EVICTION_LAG = 0.1  # how long after its end a window is released

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

# Maps ranges of examples to each array that stores them, with the ranges of its elements.
ExtentFinder = Callable[[np.ndarray], Iterator[tuple[np.ndarray, np.ndarray]]]


def is_too_large_for_memory(arrays: Iterable[np.ndarray], communicator: Communicator) -> bool:
    """Return whether `arrays` together exceed half of the host's available memory."""
    total_bytes = sum(array.nbytes for array in arrays)
    available_bytes = get_available_host_bytes(communicator.local_size) * communicator.local_size
    return total_bytes > available_bytes / 2


def prefetch_pages(array: np.ndarray, ranges: np.ndarray) -> None:
    """Start reading `ranges` of a memory-mapped array, and disable read-ahead for the array."""
    _madvise(_align_to_page(array.ctypes.data), array.nbytes, mmap.MADV_RANDOM)
    _advise_ranges(array, ranges, mmap.MADV_WILLNEED)


class PagePrefetcher:
    """Keeps the blocks of a rank's current shuffle window in memory, and prefetches the next.

    `ShardedShuffleOrder` defines blocks and windows.
    """

    def __init__(self, find_extents: ExtentFinder, communicator: Communicator) -> None:
        self._find_extents = find_extents
        self._communicator = communicator
        self._resident_ranges: dict[tuple[int, int], np.ndarray] = {}  # by (epoch, window)

    def update_resident_pages(
        self, order: ShardedShuffleOrder, epoch: int, example_index: int
    ) -> None:
        """Release and prefetch pages for the step that starts at `example_index` of `epoch`."""
        progress = order.get_window_progress(example_index)

        oldest_needed = epoch, int(progress - _EVICTION_LAG)
        for key in [key for key in self._resident_ranges if key < oldest_needed]:
            for array, ranges in self._find_extents(self._resident_ranges.pop(key)):
                _advise_ranges(array, ranges, _MADV_COLD)

        window_stop = min(int(progress + _PREFETCH_LEAD) + 1, order.window_count)
        for window in range(int(progress), window_stop):
            if (epoch, window) in self._resident_ranges:
                continue
            example_ranges = order.get_window_ranges(window, self._communicator)
            self._resident_ranges[epoch, window] = example_ranges
            for array, ranges in self._find_extents(example_ranges):
                prefetch_pages(array, ranges)


def _advise_ranges(array: np.ndarray, ranges: np.ndarray, advice: int) -> None:
    address_ranges = array.ctypes.data + ranges * array.itemsize
    for start, stop in address_ranges.tolist():
        for address in range(_align_to_page(start), stop, _MAX_ADVICE_BYTES):
            _madvise(address, min(stop - address, _MAX_ADVICE_BYTES), advice)


def _align_to_page(address: int) -> int:
    return address - address % mmap.PAGESIZE
