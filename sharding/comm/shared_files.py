"""Parallel I/O on a shared file system: each rank writes or checksums a part of a file.

Unless its docstring says otherwise, a function that takes a communicator is a collective
operation, which every rank must call.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from zlib_ng import zlib_ng

from ..errors import UserError
from ..io.files import create_scratch_directory, fsync_path, preallocate_file, write_at_offset
from .communicator import Communicator

_CHECKSUM_BLOCK_BYTES = 1 << 20
_COPY_BLOCK_BYTES = 16 << 20
# Files are split into segments of this size, so that several ranks can checksum one file.
_SEGMENT_BYTES = 64 << 20


class _FileSegment(NamedTuple):
    file_index: int
    byte_range: range


def refresh_directory_cache(directory: Path) -> None:
    """Make a directory that another host has just created visible on this host.

    An NFS client caches failed lookups. Opening each ancestor makes it revalidate that cache.
    """
    for parent in reversed(directory.parents):
        with suppress(OSError):
            os.close(os.open(parent, os.O_RDONLY))
    if not directory.is_dir():
        raise UserError(
            f"{os.uname().nodename} cannot see {directory}, which the first host has created. All "
            "hosts need the run and its outputs at the same path, on a shared file system."
        )


@contextmanager
def enter_on_rank_zero(
    communicator: Communicator, manager: AbstractContextManager[Path]
) -> Iterator[Path]:
    """Enter `manager` on rank 0 only, and yield its path on every rank.

    Rank 0 exits `manager` after all ranks have finished the block, and all ranks wait for that.
    """
    with ExitStack() as exit_stack:
        path = communicator.run_on_rank_zero(lambda: exit_stack.enter_context(manager))
        refresh_directory_cache(path.parent)
        yield path
        communicator.barrier()
    communicator.barrier()


def get_scratch_root(communicator: Communicator, run_dir: Path) -> Path | None:
    """Return a parent for scratch directories that all ranks can access, without communicating.

    That is `run_dir` for several hosts, and None (the system's temporary directory) for one.
    """
    return None if communicator.local_size == communicator.size else run_dir


@contextmanager
def append_in_rank_order(communicator: Communicator, path: Path) -> Iterator[Path]:
    """Yield a file for this rank to append to, then concatenate all ranks' output onto `path`.

    The output is in rank order. Rank 0 appends to `path` directly.
    """
    if communicator.size == 1:
        yield path
        return

    with ExitStack() as exit_stack:
        if communicator.is_rank_zero:
            local_path = path
        else:
            local_path = exit_stack.enter_context(create_scratch_directory(path.parent)) / path.name
        local_path.touch()
        yield local_path

        sizes = communicator.all_gather_objects(local_path.stat().st_size)
        communicator.run_on_rank_zero(lambda: preallocate_file(path, sum(sizes)))
        if not communicator.is_rank_zero:
            offset = sum(sizes[: communicator.rank])
            _copy_range(local_path, range(sizes[communicator.rank]), path, offset)
    communicator.barrier()


def copy_local_range(communicator: Communicator, source: Path, target: Path) -> tuple[int, int]:
    """Copy this rank's byte range of `source` into the preallocated `target`. Not a collective.

    Returns:
        The CRC-32 of the range, and its length in bytes.
    """
    byte_range = communicator.get_local_range(range(source.stat().st_size))
    checksum = _copy_range(source, byte_range, target, byte_range.start)
    return checksum, len(byte_range)


def copy_file(communicator: Communicator, source: Path, target: Path) -> None:
    """Copy `source` to `target`, with each rank copying an equal byte range."""
    communicator.run_on_rank_zero(lambda: preallocate_file(target, source.stat().st_size))
    copy_local_range(communicator, source, target)
    communicator.barrier()


def compute_file_checksums(communicator: Communicator, paths: Sequence[Path]) -> list[int]:
    """Return the CRC-32 of each file, with the reading divided among the ranks."""
    sizes = communicator.run_on_rank_zero(lambda: [path.stat().st_size for path in paths])
    segments = [
        _FileSegment(file_index, range(start, min(start + _SEGMENT_BYTES, size)))
        for file_index, size in enumerate(sizes)
        for start in range(0, size, _SEGMENT_BYTES)
    ]

    def checksum_segment(segment: _FileSegment) -> int:
        checksum = 0
        path = paths[segment.file_index]
        for _, block in _read_blocks(path, segment.byte_range, _CHECKSUM_BLOCK_BYTES):
            checksum = zlib_ng.crc32(block, checksum)
        return checksum

    segment_checksums = communicator.map_distributed(checksum_segment, segments)
    file_checksums = [0] * len(paths)
    for (file_index, byte_range), checksum in zip(segments, segment_checksums, strict=True):
        file_checksums[file_index] = zlib_ng.crc32_combine(
            file_checksums[file_index], checksum, len(byte_range)
        )
    return file_checksums


def _copy_range(source: Path, byte_range: range, target: Path, target_offset: int) -> int:
    """Durably copy `byte_range` of `source` to `target_offset` in `target`. Return its CRC-32."""
    checksum = 0
    for block_offset, block in _read_blocks(source, byte_range, _COPY_BLOCK_BYTES):
        checksum = zlib_ng.crc32(block, checksum)
        write_at_offset(target, target_offset + block_offset, block)
    fsync_path(target)
    return checksum


def _read_blocks(path: Path, byte_range: range, block_bytes: int) -> Iterator[tuple[int, bytes]]:
    """Yield `byte_range` of a file in blocks, each with its offset from the start of the range."""
    with path.open("rb") as file:
        file.seek(byte_range.start)
        for offset in range(0, len(byte_range), block_bytes):
            yield offset, file.read(min(block_bytes, len(byte_range) - offset))
