"""Utilities for NumPy and Arrow arrays, in memory and memory-mapped."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import pyarrow as pa

from ..sharding.comm.communicator import SINGLE_PROCESS, Communicator

Arrays = Mapping[str, np.ndarray]  # prepared rows, as arrays by name

# The sizes of the blocks in which arrays of any length are processed.
BLOCK_VALUES = 1 << 22
_BLOCK_BYTES = 64 << 20

_FLOAT32_BYTES = 4
_KEY_BYTES = 64  # an allowance for the key that accompanies each vector
_MIN_NORM = 1e-30


def map_array(path: Path, dtype: np.typing.DTypeLike) -> np.ndarray:
    """Memory-map a headerless file, which may be empty, as a read-only 1-D array."""
    if not path.stat().st_size:
        return np.empty(0, dtype)
    return np.memmap(path, dtype, mode="r").view(np.ndarray)


def map_arrays(directory: Path) -> dict[str, np.ndarray]:
    """Memory-map every file `NAME.DTYPE` in `directory`, and return the arrays by name."""
    return {
        path.stem: map_array(path, path.suffix.removeprefix(".")) for path in directory.iterdir()
    }


def create_scratch_array(path: Path, dtype: type, length: int) -> np.ndarray:
    """Create a writable, zero-filled 1-D array that is backed by the file `path`."""
    # Allocating now turns a full disk into an OSError, rather than a SIGBUS on a later write.
    # The extra element is there because an empty file cannot be mapped.
    with path.open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, np.dtype(dtype).itemsize * (length + 1))
    return np.memmap(path, dtype, mode="r+").view(np.ndarray)[:length]


def get_string_buffers(strings: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return `(offsets, data)`, such that string i is `data[offsets[i] : offsets[i + 1]]`.

    `offsets` is int64 and starts at 0. `data` is a uint8 view of the UTF-8 bytes.
    """
    strings = strings.cast(pa.large_binary())
    _, offset_buffer, data_buffer = strings.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64)[strings.offset :][: len(strings) + 1]
    data = np.frombuffer(data_buffer or b"", np.uint8)
    return offsets - offsets[0], data[offsets[0] : offsets[-1]]


def to_vector_column(vectors: np.ndarray) -> pa.Array:
    """Convert a matrix of shape [n, dim] to an Arrow array of n fixed-size lists."""
    return pa.FixedSizeListArray.from_arrays(vectors.reshape(-1), vectors.shape[1])


def l2_normalize(vectors: np.ndarray) -> np.ndarray:
    """Scale `vectors` to unit L2 norm along the last axis. Zero vectors stay zero."""
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=_MIN_NORM)


def expand_ranges(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Return the concatenation of `arange(start, stop)` for all pairs of `starts` and `stops`."""
    lengths = stops - starts
    return np.repeat(stops - lengths.cumsum(), lengths) + np.arange(lengths.sum())


def find_sorted_indices(sorted_values: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return the index of each of `values` in `sorted_values`, or -1 where it is absent."""
    if not len(sorted_values):
        return np.full(len(values), -1)
    indices = sorted_values.searchsorted(values).clip(max=len(sorted_values) - 1)
    return np.where(sorted_values[indices] == values, indices, -1)


def iterate_id_blocks(
    id_count: int, dim: int, communicator: Communicator = SINGLE_PROCESS
) -> Iterator[np.ndarray]:
    """Yield this rank's subrange of `range(id_count)` as arrays of consecutive ids.

    A block's float32 vectors of length `dim` and their keys take about `_BLOCK_BYTES`.
    """
    local_ids = communicator.get_local_range(range(id_count))
    ids_per_block = _BLOCK_BYTES // (_FLOAT32_BYTES * dim + _KEY_BYTES)
    return (
        np.arange(start, min(start + ids_per_block, local_ids.stop))
        for start in local_ids[::ids_per_block]
    )


def get_block_ranges(length: int) -> list[range]:
    """Divide `range(length)` into consecutive ranges of at most `BLOCK_VALUES` indices."""
    return [
        range(start, min(start + BLOCK_VALUES, length)) for start in range(0, length, BLOCK_VALUES)
    ]


def iterate_array_blocks(values: np.ndarray, block_size: int | None = None) -> Iterator[np.ndarray]:
    """Yield consecutive slices of `block_size` rows, or of `BLOCK_VALUES` rows by default."""
    block_size = block_size or BLOCK_VALUES
    return (values[start : start + block_size] for start in range(0, len(values), block_size))
