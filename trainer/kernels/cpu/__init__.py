"""CPU kernels, compiled with Numba.

Indices in inner loops are cast to unsigned types (`np.uintp`, `uint64`), which removes Numba's
check for negative indices. Numba does not check bounds, so callers must size every buffer.
"""
