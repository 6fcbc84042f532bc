"""Atomic writes and locks, built only on what NFS and Lustre guarantee: fsync, rename and flock."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..errors import UserError
from .s3_path import S3Path, resolve_path

_SCRATCH_PREFIX = ".shardvec-"
_SCRATCH_SUFFIX = ".draft"
# A process locks this file in its scratch directory for as long as it uses the directory.
_SCRATCH_LOCK_FILE = ".owner"
# Created after the lock is acquired, so that a new directory is never mistaken for an orphan.
_SCRATCH_MARKER_FILE = ".owner.held"
_STDOUT_AND_STDERR_DESCRIPTORS = (1, 2)


def fsync_path(path: Path) -> None:
    """Flush a file's contents, or a directory's entries, to storage."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def commit_path(temporary_path: Path, path: Path) -> None:
    """Durably rename a complete file or directory to `path`.

    The files inside a directory must already be flushed with `fsync_path`.
    """
    fsync_path(temporary_path)
    temporary_path.replace(path)
    fsync_path(path.parent)


def preallocate_file(path: Path, size: int) -> None:
    """Create or resize a file to `size` bytes, for `write_at_offset` to fill."""
    with path.open("ab") as file:
        file.truncate(size)


def write_at_offset(path: Path, offset: int, data: Any) -> None:
    """Write the buffer `data` at byte `offset` of a file that other hosts may be writing too.

    The file is opened write-only, so an NFS client sends exactly these bytes, not whole pages.
    """
    with os.fdopen(os.open(path, os.O_WRONLY), "wb") as file:
        file.seek(offset)
        file.write(data)


@contextmanager
def write_atomically(path: Path, scratch_root: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path for a file or directory that becomes `path` if the block succeeds.

    Args:
        path: The destination: a local path or an S3 URL. A symbolic link is followed, and the
            owner and permissions of an existing destination are preserved.
        scratch_root: Where an S3 destination is staged; by default, the system's temporary
            directory. A local destination is staged in its parent directory.
    """
    target = resolve_path(path).resolve()
    if isinstance(target, S3Path):
        with create_scratch_directory(scratch_root) as scratch_directory:
            temporary_path = scratch_directory / path.name
            yield temporary_path
            _upload_tree(temporary_path, target)
        return

    if target.exists() and not os.access(target, os.W_OK):
        raise UserError(f"{path} is write-protected.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with create_scratch_directory(target.parent) as scratch_directory:
        temporary_path = scratch_directory / path.name
        yield temporary_path
        for entry in temporary_path.rglob("*"):
            fsync_path(entry)
        if target.exists():
            _copy_permissions(target, temporary_path)
        commit_path(temporary_path, target)


@contextmanager
def replace_file_atomically(path: Path, scratch_root: Path | None = None) -> Iterator[Path]:
    """Like `write_atomically`, for a destination that is a single file.

    A pipe, a device, or this process's stdout or stderr cannot be replaced by a rename. The
    complete temporary file is appended to such a destination instead.
    """
    if path.is_dir():
        raise UserError(f"{path} is not a regular file. Name a file to write.")
    if not path.exists() or (path.is_file() and not _is_stdout_or_stderr(path)):
        with write_atomically(path, scratch_root) as temporary_path:
            yield temporary_path
        return

    with create_scratch_directory(scratch_root) as scratch_directory:
        temporary_path = scratch_directory / path.name
        yield temporary_path
        with temporary_path.open("rb") as source, path.open("ab") as stream:
            shutil.copyfileobj(source, stream)


def write_text_atomically(path: Path, text: str) -> None:
    """Atomically create or replace `path` with `text`, encoded as UTF-8."""
    with replace_file_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


@contextmanager
def create_scratch_directory(parent: Path | None) -> Iterator[Path]:
    """Yield a hidden temporary directory in `parent`, or in the system's temporary directory.

    If the process is killed, the next call with the same `parent` removes the orphaned directory.
    """
    if parent is None:
        parent = Path(tempfile.gettempdir())
    _remove_orphaned_scratch_directories(parent)

    with tempfile.TemporaryDirectory(
        suffix=_SCRATCH_SUFFIX, prefix=_SCRATCH_PREFIX, dir=parent, ignore_cleanup_errors=True
    ) as directory_name:
        directory = Path(directory_name)
        with acquire_file_lock(directory / _SCRATCH_LOCK_FILE):
            (directory / _SCRATCH_MARKER_FILE).touch()
            yield directory


@contextmanager
def acquire_file_lock(path: Path, *, shared: bool = False, wait: bool = True) -> Iterator[None]:
    """Hold an advisory lock on `path`, which the kernel releases if the process dies.

    Args:
        path: The file to lock. An exclusive lock creates it if necessary.
        shared: Whether to acquire a shared (reader) lock rather than an exclusive one.
        wait: Whether to block until the lock is available, rather than raise `BlockingIOError`.
    """
    with path.open("rb" if shared else "ab") as file:
        operation = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        if not wait:
            operation |= fcntl.LOCK_NB
        fcntl.flock(file, operation)
        yield


def _upload_tree(source: Path, target: S3Path) -> None:
    """Upload a file or a directory. JSON files describe the other files, so they go last."""
    entries = [source, *source.rglob("*")]
    entries.sort(key=lambda entry: entry.suffix == ".json")
    for entry in entries:
        if entry.is_file():
            (target / entry.relative_to(source)).upload_file(entry)


def _copy_permissions(source: Path, target: Path) -> None:
    """Copy the permission bits and, if this process is allowed to, the owner and group."""
    with suppress(PermissionError):
        status = source.stat()
        os.chown(target, status.st_uid, status.st_gid)
    shutil.copymode(source, target)


def _remove_orphaned_scratch_directories(parent: Path) -> None:
    for marker in parent.glob(f"{_SCRATCH_PREFIX}*{_SCRATCH_SUFFIX}/{_SCRATCH_MARKER_FILE}"):
        directory = marker.parent
        with suppress(OSError):
            # This raises BlockingIOError while the process that created the directory is alive.
            with acquire_file_lock(directory / _SCRATCH_LOCK_FILE, wait=False):
                pass
            shutil.rmtree(directory)


def _is_stdout_or_stderr(path: Path) -> bool:
    with suppress(OSError):
        return any(
            os.path.samestat(path.stat(), os.fstat(descriptor))
            for descriptor in _STDOUT_AND_STDERR_DESCRIPTORS
        )
    return False
