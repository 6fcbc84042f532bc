"""Writing, preallocating, memory-mapping and checksumming safetensors files.

Such a file consists of the header's length as a little-endian uint64, a JSON header, and the data.
"""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file
from zlib_ng import zlib_ng

from ..io.files import preallocate_file

_LENGTH_PREFIX_BYTES = 8
_HEADER_ALIGNMENT_BYTES = 8
_CHECKSUM_BUFFER_BYTES = 1 << 19

# Maps the dtype names of safetensors to those of NumPy.
_DTYPES = {
    "BOOL": "?",
    "I8": "<i1",
    "I16": "<i2",
    "I32": "<i4",
    "I64": "<i8",
    "U8": "<u1",
    "U16": "<u2",
    "U32": "<u4",
    "U64": "<u8",
    "F16": "<f2",
    "F32": "<f4",
    "F64": "<f8",
    "C64": "<c8",
}


class TensorLocation(NamedTuple):
    offset: int  # In bytes from the start of the file.
    dtype: np.dtype
    shape: list[int]


def write_tensors(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    """Write a safetensors file whose permissions follow the umask. Raise `OSError` on failure."""
    # safetensors writes through a private temporary file, so the mode has to be restored.
    path.touch()
    mode = path.stat().st_mode

    contiguous_tensors = {
        name: np.require(tensor, requirements="C") for name, tensor in tensors.items()
    }
    try:
        save_file(contiguous_tensors, path)
    except SafetensorError as error:
        raise OSError(f"{path}: {error}") from error
    path.chmod(mode)


def preallocate_tensors(
    path: Path, specs: Mapping[str, tuple[np.dtype, int | list[int]]]
) -> dict[str, int]:
    """Create a zero-filled file with the layout of `write_tensors`, for ranks to fill in parallel.

    Args:
        path: The file to create.
        specs: Each tensor's dtype, and its shape or, if it is 1-D, its length.

    Returns:
        Each tensor's offset in bytes from the start of the file.
    """

    def get_sort_key(name: str) -> tuple[int, str]:
        dtype, _ = specs[name]
        return -dtype.itemsize, name  # Wide dtypes go first, which keeps every tensor aligned.

    entries = {}
    data_bytes = 0
    for name in sorted(specs, key=get_sort_key):
        dtype, size = specs[name]
        shape = size if isinstance(size, list) else [size]
        tensor_bytes = dtype.itemsize * math.prod(shape)
        entries[name] = {
            "dtype": _get_dtype_name(dtype),
            "shape": shape,
            "data_offsets": [data_bytes, data_bytes + tensor_bytes],
        }
        data_bytes += tensor_bytes

    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % _HEADER_ALIGNMENT_BYTES)
    path.write_bytes(len(header).to_bytes(_LENGTH_PREFIX_BYTES, "little") + header)
    preallocate_file(path, _LENGTH_PREFIX_BYTES + len(header) + data_bytes)
    return {name: location.offset for name, location in read_tensor_locations(path).items()}


def read_tensor_locations(path: Path) -> dict[str, TensorLocation]:
    """Parse the header of a safetensors file."""
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(_LENGTH_PREFIX_BYTES), "little")
        entries = json.loads(file.read(header_bytes))

    data_offset = _LENGTH_PREFIX_BYTES + header_bytes
    return {
        name: TensorLocation(
            offset=data_offset + entry["data_offsets"][0],
            dtype=np.dtype(_DTYPES[entry["dtype"]]),
            shape=entry["shape"],
        )
        for name, entry in entries.items()
        if name != "__metadata__"
    }


def map_tensors(path: Path) -> dict[str, np.ndarray]:
    """Memory-map a file's tensors copy-on-write. The safetensors library would copy them."""
    data = np.memmap(path, mode="c").view(np.ndarray)
    return {
        name: np.frombuffer(data, dtype, count=math.prod(shape), offset=offset).reshape(shape)
        for name, (offset, dtype, shape) in read_tensor_locations(path).items()
    }


def compute_crc32(path: Path) -> int:
    """Return the CRC-32 of a file's contents."""
    checksum = 0
    buffer = memoryview(bytearray(_CHECKSUM_BUFFER_BYTES))
    with path.open("rb", buffering=0) as file:
        while byte_count := file.readinto(buffer):
            checksum = zlib_ng.crc32(buffer[:byte_count], checksum)
    return checksum


def _get_dtype_name(dtype: np.dtype) -> str:
    return next(name for name, code in _DTYPES.items() if dtype == code)
