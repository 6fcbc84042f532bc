"""Reading a committed checkpoint with NumPy, without importing torch."""

import os
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import numpy as np

from ..comm.communicator import SINGLE_PROCESS, Communicator
from .manifest import DamagedCheckpointError, Manifest
from .tensor_file import TensorLocation, compute_crc32, map_tensors, read_tensor_locations


class Checkpoint:
    """The checkpoint in the directory `path`. Opening it reads and verifies only the manifest."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = Manifest.from_directory(path)
        self._files_to_verify_on_read: set[str] = set()
        self._tensor_locations: dict[str, dict[str, TensorLocation]] = {}
        self._chunk_stops = {
            name: np.array([chunk.stop for chunk in table.chunks])
            for name, table in self.manifest.tables.items()
        }

    def verify_files(
        self, files: Iterable[str] | None = None, communicator: Communicator = SINGLE_PROCESS
    ) -> None:
        """Check the size and checksum of files against the manifest.

        Args:
            files: The names of the files to check; by default, all.
            team: The ranks that divide the files among themselves. All must call this.

        Raises:
            DamagedCheckpointError: On every rank, for the first damaged file by name.
        """
        names = sorted(self.manifest.files if files is None else files)
        reasons = communicator.map_distributed(self._find_damage, names)
        for name, reason in zip(names, reasons, strict=True):
            if reason:
                raise DamagedCheckpointError(self.path / name, reason)
        self._files_to_verify_on_read.difference_update(names)

    def verify_files_lazily(self, files: Iterable[str]) -> None:
        """Check the sizes of `files` immediately, and each checksum when the file is first read.

        A single lookup then does not have to read a whole table.
        """
        self._files_to_verify_on_read = set(files)
        mismatched_files = [
            name for name in self._files_to_verify_on_read if self._find_size_mismatch(name)
        ]
        self.verify_files(mismatched_files)

    def iterate_chunks(
        self, table: str, tensor: str, rows: range | None = None
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Memory-map the chunks of a table, one at a time, in row order.

        Args:
            table: The table's name.
            tensor: "weight", or the name of an optimizer state tensor.
            rows: The row indices (not ids) to cover; by default, all.

        Yields:
            The index of a chunk's first row within the table, and its rows, clipped to `rows`.
        """
        record = self.manifest.tables[table]
        if rows is None:
            rows = range(record.layout.row_count)
        for chunk in record.chunks:
            start = max(chunk.start, rows.start)
            stop = min(chunk.stop, rows.stop)
            if start < stop:
                array = map_tensors(self._get_verified_path(chunk.file))[f"{table}/{tensor}"]
                yield start, array[start - chunk.start : stop - chunk.start]

    def read_rows(self, table: str, ids: np.ndarray, tensor: str = "weight") -> np.ndarray:
        """Read the rows of `ids`, with one system call for each run of consecutive rows.

        Args:
            table: The table's name.
            ids: Ids of shape `[n]`, in any order and possibly repeated.
            tensor: "weight", or the name of an optimizer state tensor.

        Returns:
            An array of shape `[n, ...]`, in the order of `ids`.
        """
        record = self.manifest.tables[table]
        key = f"{table}/{tensor}"
        rows, inverse = np.unique(
            record.layout.compute_row_indices(ids.astype(np.int64)), return_inverse=True
        )

        first_location = self._locate_tensor(record.chunks[0].file, key)
        unique_values = np.empty((len(rows), *first_location.shape[1:]), first_location.dtype)
        row_bytes = unique_values[:1].nbytes

        runs = _find_contiguous_runs(rows, self._chunk_stops[table])
        for chunk_index, chunk_runs in groupby(runs, key=itemgetter(0)):
            chunk = record.chunks[chunk_index]
            tensor_offset = self._locate_tensor(chunk.file, key).offset
            path = self._get_verified_path(chunk.file)
            with path.open("rb", buffering=0) as file:
                for _, first_row, start, stop in chunk_runs:
                    offset = tensor_offset + (first_row - chunk.start) * row_bytes
                    target = unique_values[start:stop]
                    if os.preadv(file.fileno(), [target.data], offset) < target.nbytes:
                        raise DamagedCheckpointError(path, "is truncated")
        return unique_values[inverse]

    def _locate_tensor(self, file_name: str, key: str) -> TensorLocation:
        path = self._get_verified_path(file_name)
        if file_name not in self._tensor_locations:
            self._tensor_locations[file_name] = read_tensor_locations(path)
        return self._tensor_locations[file_name][key]

    def _get_verified_path(self, file_name: str) -> Path:
        """Return the path of a file, after running its deferred verification, if it has one."""
        if file_name in self._files_to_verify_on_read:
            self.verify_files([file_name])
        return self.path / file_name

    def _find_damage(self, file_name: str) -> str | None:
        """Return the `reason` of a `DamagedCheckpointError`, or None if the file is intact."""
        size_mismatch = self._find_size_mismatch(file_name)
        if size_mismatch:
            return size_mismatch
        if compute_crc32(self.path / file_name) != self.manifest.files[file_name].crc32:
            return "fails its checksum"
        return None

    def _find_size_mismatch(self, file_name: str) -> str | None:
        """Like `_find_damage`, but without reading the file."""
        path = self.path / file_name
        expected_bytes = self.manifest.files[file_name].bytes
        if not path.exists():
            return "is missing"
        actual_bytes = path.stat().st_size
        if actual_bytes != expected_bytes:
            return f"has {actual_bytes:,} of {expected_bytes:,} bytes"
        return None


def _find_contiguous_runs(
    rows: np.ndarray, chunk_stops: np.ndarray
) -> Iterator[tuple[int, int, int, int]]:
    """Split sorted, unique row indices into runs of consecutive rows within one chunk.

    Returns:
        `(chunk_index, first_row, start, stop)` for each run `rows[start:stop]`.
    """
    chunk_indices = chunk_stops.searchsorted(rows, side="right")
    # Adding the chunk index makes a gap at each chunk boundary. Prepending -2 makes one at index 0.
    starts = np.flatnonzero(np.diff(rows + chunk_indices, prepend=-2) != 1)
    stops = np.append(starts, len(rows))[1:]
    return zip(
        chunk_indices[starts].tolist(),
        rows[starts].tolist(),
        starts.tolist(),
        stops.tolist(),
        strict=True,
    )
