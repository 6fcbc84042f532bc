"""The GPU kernels, in Triton.

Compile-time arguments have the same meaning throughout: `WIDTH` is the length of a stored row,
`COLUMNS` is that rounded up to a power of two, and `TILE` is the number of rows processed at once.
"""
