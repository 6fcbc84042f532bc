"""Vocabulary files: keys in id order, in Arrow's string layout so that they can be mapped."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa

from ...sharding.checkpoint.tensor_file import map_tensors, write_tensors
from ..arrays import get_string_buffers, map_array

KEY_TENSORS = {"counts": np.int64, "offsets": np.int64, "utf8": np.uint8}


def get_id_statistics_path(keys_path: Path) -> Path:
    """Return the path at which a grown vocabulary records each id's use over all increments."""
    return keys_path.with_name(f"ledger-of-{keys_path.name}")


def get_pending_counts_path(keys_path: Path) -> Path:
    """Return the path at which a vocabulary counts, by hash, the keys still too rare for it."""
    return keys_path.with_name(f"pending-of-{keys_path.name}")


def write_keys(path: Path, batches: Iterable[pa.RecordBatch]) -> int:
    """Write a vocabulary file through temporary files, so that it need not fit in memory.

    Args:
        path: The safetensors file to write.
        batches: The columns `key` and `count`, in id order.

    Returns:
        The number of keys.
    """
    key_count = 0
    with tempfile.TemporaryDirectory(dir=path.parent) as temporary_directory:
        paths = {name: Path(temporary_directory, name) for name in KEY_TENSORS}
        with (
            paths["utf8"].open("wb") as utf8_file,
            paths["offsets"].open("wb") as offsets_file,
            paths["counts"].open("wb") as counts_file,
        ):
            offsets_file.write(np.int64(0).tobytes())
            for batch in batches:
                bounds, utf8 = get_string_buffers(batch["key"])
                offsets_file.write(bounds[1:] + utf8_file.tell())
                utf8_file.write(utf8.data)
                counts_file.write(batch["count"].cast(pa.int64()).to_numpy())
                key_count += len(batch)

        # The maps must not outlive this statement: NFS cannot remove a directory of mapped files.
        write_tensors(
            path, {name: map_array(paths[name], dtype) for name, dtype in KEY_TENSORS.items()}
        )
    return key_count


def read_keys(path: Path) -> pa.LargeStringArray:
    """Memory-map the keys of a vocabulary file."""
    tensors = map_tensors(path)
    offsets = pa.py_buffer(tensors["offsets"])
    utf8 = pa.py_buffer(tensors["utf8"])
    return pa.LargeStringArray.from_buffers(len(tensors["counts"]), offsets, utf8)


def read_counts(path: Path) -> np.ndarray:
    """Return how often each key occurs in the current training data."""
    return map_tensors(path)["counts"]


def read_total_counts(path: Path) -> np.ndarray:
    """Return how often each key occurs in all data that the run and its sources trained on."""
    statistics_path = get_id_statistics_path(path)
    if statistics_path.exists():
        return map_tensors(statistics_path)["totals"]
    return read_counts(path)
