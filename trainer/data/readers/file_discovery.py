"""Discovery of the input files that a run has not trained on, grouped into increments."""

import fcntl
import logging
import os
import re
import signal
import time
from collections.abc import Hashable, Sequence, Set
from itertools import pairwise
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from ....sharding.checkpoint.tensor_file import compute_crc32
from ....sharding.errors import UserError
from ....sharding.io.s3_path import S3Path, get_parent_directories, resolve_path
from .files import parse_hive_partitions

log = logging.getLogger(__name__)

# A file counts as complete only after it has been unmodified for this long.
SETTLE_SECONDS = 2

_TEMPORARY_SUFFIX = r"(?i)\.(tmp|temp|part|partial|filepart|inprogress|crdownload|_copying_)$"
_COMPRESSION_SUFFIX = r"\.(gz|bz2|xz|zst)$"
_SPARK_PART_NAME = r"part-\d+-(?P<job_id>[\da-f]{8}-[\da-f-]{27})"
_NETWORK_FILESYSTEMS = ("nfs", "cifs", "smb")


class FileFingerprint(BaseModel):
    """The path, size, modification time and checksum of a file when it was trained on."""

    path: str
    bytes: int
    modified_ns: int
    crc32: int = 0

    @classmethod
    def from_path(cls, path: Path) -> Self:
        """Read the file's metadata. `crc32` stays 0, since it requires reading the contents."""
        status = path.stat()
        return cls(path=str(path), bytes=status.st_size, modified_ns=status.st_mtime_ns)

    @property
    def resolved_path(self) -> Path:
        """The local or object storage path that `path` refers to."""
        return resolve_path(Path(self.path))

    def matches_file(self, file: Path) -> bool:
        """Return whether `file` has the recorded contents.

        The checksum is computed only if the path or the modification time differs.
        """
        current = FileFingerprint.from_path(file)
        if current.bytes != self.bytes:
            return False
        if current.path == self.path and current.modified_ns == self.modified_ns:
            return True
        return compute_crc32(file) == self.crc32


def find_untrained_files(
    files: Sequence[Path], increments: Sequence[Sequence[FileFingerprint]]
) -> list[Path]:
    """Select the files that no increment has trained on.

    A trained file that has since been moved, touched or compressed is not new.

    Args:
        files: The current input files.
        increments: The fingerprints of each previous increment's files. Those of moved or
            touched files are updated in place.

    Raises:
        UserError: If the contents of a trained file have changed.
    """
    trained = {
        fingerprint.path: fingerprint for increment in increments for fingerprint in increment
    }
    current_paths = {str(file) for file in files}
    missing_by_name: dict[Hashable, list[FileFingerprint]] = {}
    for previous in trained.values():
        if previous.path not in current_paths:
            missing_by_name.setdefault(_get_partitioned_name(previous.resolved_path), []).append(
                previous
            )

    untrained_files = []
    for file in files:
        fingerprint = trained.get(str(file))
        if fingerprint is None:
            candidates = missing_by_name.get(_get_partitioned_name(file), [])
            fingerprint = next((moved for moved in candidates if moved.matches_file(file)), None)
        elif not fingerprint.matches_file(file):
            raise _build_changed_file_error(file, fingerprint, increments)

        if fingerprint is not None:
            fingerprint.path = str(file)
            fingerprint.modified_ns = file.stat().st_mtime_ns
        elif not _is_compressed_copy(file, trained.keys()):
            untrained_files.append(file)
    return untrained_files


def group_into_increments(files: Sequence[Path], patterns: Sequence[Path]) -> list[list[Path]]:
    """Group `files` into increments, waiting up to `SETTLE_SECONDS` for recent files to settle.

    Each subdirectory of a pattern's root directory is one increment. A file directly in a root
    is one increment too, except that the part files of one Spark job stay together.

    Args:
        files: The files to group.
        patterns: The files, directories or globs that `files` were expanded from.

    Returns:
        The increments in natural order of their paths. The list stops before the first increment
        that is still being written.
    """
    roots = {_find_root_directory(pattern) for pattern in patterns}
    increments: dict[Hashable, list[Path]] = {}
    for file in sorted(files, key=get_natural_sort_key):
        increments.setdefault(_get_increment_key(file, roots), []).append(file)

    fingerprints = {file: FileFingerprint.from_path(file) for file in files}
    _wait_until_settled(list(fingerprints.values()))

    parents = {file.parent.parent for file in files if file.parent not in roots}
    uncommitted = {
        directory for parent in parents for directory in _find_uncommitted_directories(parent)
    }

    complete_increments = []
    for increment in increments.values():
        incomplete = [file for file in increment if _is_being_written(file, fingerprints[file])]
        directory = increment[0].parent
        if incomplete or directory in uncommitted or (directory / "_temporary").exists():
            blocking_path = incomplete[0] if incomplete else directory
            log.info("%s is still being written, so it and all after it wait", blocking_path)
            break
        complete_increments.append(increment)
    return complete_increments


def get_natural_sort_key(file: Path) -> list[tuple[str, int]]:
    """Return a sort key that compares digits as numbers, so that day-2 precedes day-10."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"(\D*)(\d*)", str(file))]


def _build_changed_file_error(
    file: Path, fingerprint: FileFingerprint, increments: Sequence[Sequence[FileFingerprint]]
) -> UserError:
    increment_number = next(
        number for number, increment in enumerate(increments, 1) if fingerprint in increment
    )
    return UserError(
        f"{file} has changed since increment {increment_number} trained on it. Restore or remove "
        "it, with any new rows in a new file, or undo that increment with `shardvec rollback`."
    )


def _get_partitioned_name(file: Path) -> Hashable:
    """Return the file's name and Hive partition values, which moving a data set preserves."""
    return file.name, *parse_hive_partitions(file).items()


def _is_compressed_copy(file: Path, trained_paths: Set[str]) -> bool:
    uncompressed_path = re.sub(_COMPRESSION_SUFFIX, "", str(file))
    return uncompressed_path != str(file) and uncompressed_path in trained_paths


def _find_root_directory(pattern: Path) -> Path:
    """Return the longest prefix of `pattern` that is an existing directory."""
    return next(path for path in [pattern, *get_parent_directories(pattern)] if path.is_dir())


def _get_increment_key(file: Path, roots: Set[Path]) -> Hashable:
    """Return a value that is equal for all files of one increment."""
    if file.parent not in roots:
        return file.parent
    if spark_part := re.match(_SPARK_PART_NAME, file.name):
        return file.parent, spark_part["job_id"]
    return file


def _wait_until_settled(fingerprints: Sequence[FileFingerprint]) -> None:
    """Sleep until the latest modification is `SETTLE_SECONDS` old, and never longer than that."""
    latest_ns = max((fingerprint.modified_ns for fingerprint in fingerprints), default=0)
    remaining_seconds = latest_ns / 1e9 + SETTLE_SECONDS - time.time()
    time.sleep(min(max(remaining_seconds, 0), SETTLE_SECONDS))


def _find_uncommitted_directories(parent: Path) -> list[Path]:
    """Return the subdirectories that lack a _SUCCESS marker although their predecessor has one."""
    directories = sorted(
        (path for path in parent.iterdir() if path.is_dir()), key=get_natural_sort_key
    )
    committed = {directory for directory in directories if (directory / "_SUCCESS").exists()}
    return [
        directory
        for previous, directory in pairwise(directories)
        if previous in committed and directory not in committed
    ]


def _is_being_written(file: Path, fingerprint: FileFingerprint) -> bool:
    """Return whether `file` is temporary, has changed since `fingerprint`, or has a writer."""
    if re.search(_TEMPORARY_SUFFIX, file.name):
        return True
    return (
        not file.exists()
        or FileFingerprint.from_path(file) != fingerprint
        or _is_open_for_writing(file)
    )


def _is_open_for_writing(file: Path) -> bool:
    """Return whether a process on this host has `file` open for writing.

    Linux refuses a read lease on such a file. Only a file's owner can request a lease, so the
    result is False for the files of other users.
    """
    if isinstance(file, S3Path):
        return False
    with file.open("rb") as stream:
        try:
            # Breaking the lease sends SIGIO by default, which would terminate this process.
            fcntl.fcntl(stream, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(stream, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except OSError as error:
            # NFS refuses every lease with the same error.
            return isinstance(error, BlockingIOError) and not _is_on_network_filesystem(file)
    return False


def _is_on_network_filesystem(file: Path) -> bool:
    device_id = file.stat().st_dev
    device = f"{os.major(device_id)}:{os.minor(device_id)}"
    for mount in Path("/proc/self/mountinfo").read_text().splitlines():
        # See proc(5): the third field is the device, and the filesystem type follows "-".
        fields = mount.split()
        if fields[2] == device and fields[fields.index("-") + 1].startswith(_NETWORK_FILESYSTEMS):
            return True
    return False
