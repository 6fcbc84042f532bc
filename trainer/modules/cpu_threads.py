"""Thread count coordination between Numba's parallel kernels and torch."""

import numba
import torch


def sync_numba_threads() -> None:
    """Set Numba's thread count to torch's, up to Numba's maximum."""
    thread_count = torch.get_num_threads()
    numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))
    # Both libraries use one OpenMP pool, whose size Numba resets when it initializes.
    torch.set_num_threads(thread_count)
