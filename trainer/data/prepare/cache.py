"""The cache of prepared data, keyed by a fingerprint of the raw files and the settings."""

import ctypes
import hashlib
import json
import logging
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from ....sharding.comm.shared_files import compute_file_checksums, refresh_directory_cache
from ....sharding.errors import UserError
from ....sharding.io.files import acquire_file_lock, commit_path, fsync_path
from ...features.id_maps import get_index_path
from ...features.key_files import get_id_statistics_path, get_pending_counts_path
from ..prepared import (
    SCRATCH_DIRECTORY,
    SUMMARY_FILE,
    DataSummary,
    PreparationContext,
    PreparedDataset,
)
from .staging import STAGING_DIRECTORY

log = logging.getLogger(__name__)

_CACHE_VERSION = 5  # increase it whenever the output of preparation changes
_SIZES_FILE = "sizes.json"
# An entry is named by the hash of its inputs, followed by the hash of its source if it has one.
_ENTRY_NAME_PATTERN = r"[0-9a-f]{16}(-[0-9a-f]{16})?(\.partial)?"

PrepareFunction = Callable[[PreparationContext], DataSummary]


def load_or_prepare_dataset(
    context: PreparationContext, settings: dict[str, Any], prepare: PrepareFunction
) -> PreparedDataset:
    """Return the cache entry for these inputs, and build it first if it is missing or incomplete.

    This is a collective call. Of several concurrent jobs, one builds the entry and the others wait.

    Args:
        context: Its `directory` is the root of the cache.
        settings: The JSON-serializable settings that affect the prepared data.
        prepare: Writes the data into the directory of the context that it receives.
    """
    communicator = context.communicator
    directory = _locate_entry(context, settings)

    with ExitStack() as exit_stack:
        temporary_directory = communicator.run_on_rank_zero(
            lambda: exit_stack.enter_context(_create_entry_atomically(directory))
        )
        if temporary_directory is not None:
            refresh_directory_cache(temporary_directory)
            _build_entry(replace(context, directory=temporary_directory), prepare)

    communicator.barrier()
    refresh_directory_cache(directory)
    return PreparedDataset(directory)


def remove_other_cache_entries(data: PreparedDataset) -> None:
    """Delete all cache entries except `data`. No other job may be using the cache."""
    for path in data.directory.parent.iterdir():
        if path != data.directory and re.fullmatch(_ENTRY_NAME_PATTERN, path.name):
            shutil.rmtree(path, ignore_errors=True)
            path.with_suffix(".lock").unlink(missing_ok=True)


def _locate_entry(context: PreparationContext, settings: dict[str, Any]) -> Path:
    """Return the directory of the cache entry, which may not exist yet."""
    communicator = context.communicator
    input_hash = communicator.run_on_rank_zero(lambda: _hash_inputs(context, settings))
    if context.source is None:
        return context.directory / input_hash

    resumed_entry = communicator.run_on_rank_zero(lambda: _find_resumed_entry(context, input_hash))
    if resumed_entry is not None:
        return resumed_entry
    return context.directory / f"{input_hash}-{_hash_source(context)}"


def _find_resumed_entry(context: PreparationContext, input_hash: str) -> Path | None:
    """Find the entry that a resumed run was trained on, whether or not that had a source."""
    assert context.source
    if not context.is_resumed:
        return None

    for directory in context.directory.glob(f"{input_hash}*"):
        is_committed = _is_complete(directory) and not directory.suffix
        if is_committed and PreparedDataset(directory).summary == context.source.summary:
            return directory
    return None


@contextmanager
def _create_entry_atomically(directory: Path) -> Iterator[Path | None]:
    """Lock an entry and yield a temporary directory, which becomes `directory` on success.

    Yields None if the entry is already complete.
    """
    with ExitStack() as exit_stack:
        if not _is_complete(directory):
            directory.parent.mkdir(parents=True, exist_ok=True)
            exit_stack.enter_context(acquire_file_lock(directory.with_suffix(".lock")))
        # Another job may have completed the entry while this one waited for the lock.
        if _is_complete(directory):
            yield None
            return

        temporary_directory = _create_temporary_directory(directory)
        try:
            yield temporary_directory
        except (UserError, OSError):
            # The staged parts are useless: the same input would fail again, or the disk is full.
            shutil.rmtree(temporary_directory, ignore_errors=True)
            raise
        commit_path(temporary_directory, directory)


def _create_temporary_directory(directory: Path) -> Path:
    """Remove all remains of an entry except the parts that an interrupted job has staged."""
    temporary_directory = directory.with_suffix(".partial")
    staging_directory = temporary_directory / SCRATCH_DIRECTORY / STAGING_DIRECTORY
    staging_backup = directory.with_suffix(".staged")

    with suppress(FileNotFoundError):
        staging_directory.rename(staging_backup)
        log.info("Resuming an interrupted preparation")
    shutil.rmtree(directory, ignore_errors=True)
    shutil.rmtree(temporary_directory, ignore_errors=True)

    staging_directory.mkdir(parents=True)
    with suppress(FileNotFoundError):
        staging_backup.rename(staging_directory)
    return temporary_directory


def _is_complete(directory: Path) -> bool:
    """Return whether all files of an entry have their recorded sizes.

    The kernels do not check bounds, so a truncated array would crash the process.
    """
    try:
        recorded_sizes = json.loads((directory / _SIZES_FILE).read_bytes())
        return recorded_sizes == _get_file_sizes(directory)
    except (OSError, ValueError):
        return False


def _get_file_sizes(directory: Path) -> dict[str, int]:
    """Return the sizes in bytes by relative path, except those of hidden files."""
    return {
        str(path.relative_to(directory)): path.stat().st_size
        for path in directory.rglob("[!.]*")
        if path.is_file() and path.name != _SIZES_FILE
    }


def _build_entry(context: PreparationContext, prepare: PrepareFunction) -> None:
    log.info("Preparing %d file(s)", sum(len(paths) for paths in context.files.values()))
    start_time = time.monotonic()
    communicator = context.communicator
    directory = context.directory

    summary = prepare(context)
    communicator.barrier()

    _complete_summary(context, summary)
    if communicator.is_rank_zero:
        shutil.rmtree(context.scratch_directory)
        (directory / SUMMARY_FILE).write_text(summary.model_dump_json(indent=1), encoding="utf-8")
        file_sizes = _get_file_sizes(directory)
        (directory / _SIZES_FILE).write_text(json.dumps(file_sizes), encoding="utf-8")
    communicator.barrier()

    # Every rank syncs every file, because each host has written parts of it.
    for path in directory.rglob("*"):
        fsync_path(path)
    communicator.barrier()

    # Return the allocators' free memory to the operating system, since training needs it.
    pa.default_memory_pool().release_unused()
    ctypes.CDLL(None).malloc_trim(0)
    log.info("Prepared in %.1f s", time.monotonic() - start_time)


def _complete_summary(context: PreparationContext, summary: DataSummary) -> None:
    """Set the fields of `summary` that are computed in the same way for every model."""
    key_files = sorted({context.directory / name for name in summary.key_files.values()})
    summary.indexes = [
        path.name
        for key_file in key_files
        for path in (
            get_index_path(key_file),
            get_id_statistics_path(key_file),
            get_pending_counts_path(key_file),
        )
        if path.exists()
    ]

    summary.increment = context.increment
    if context.source:
        source_summary = context.source.summary
        summary.source_example_count = source_summary.source_example_count
        if context.is_resumed:
            summary.changes = source_summary.changes
        else:
            summary.source_example_count += source_summary.examples["train"]

    for split in summary.examples:
        array_files = sorted((context.directory / split).iterdir())
        summary.digests[split] = _hash_contents(context, key_files + array_files)


def _hash_contents(context: PreparationContext, paths: list[Path]) -> str:
    file_checksums = zip(paths, compute_file_checksums(context.communicator, paths), strict=True)
    return _hash_json([(path.name, path.stat().st_size, crc) for path, crc in file_checksums])


def _hash_inputs(context: PreparationContext, settings: dict[str, Any]) -> str:
    """Hash `settings` and the path, size and modification time of each raw file."""
    fingerprints = {
        split: [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
        for split, paths in context.files.items()
    }
    return _hash_json([_CACHE_VERSION, settings, fingerprints])


def _hash_source(context: PreparationContext) -> str:
    """Hash everything about the source run that affects the prepared data."""
    source = context.source
    assert source
    file_names = sorted(source.summary.file_names)
    file_checksums = compute_file_checksums(
        context.communicator, [source.directory / name for name in file_names]
    )
    schema = source.summary.features.model_dump()
    return _hash_json([schema, file_names, file_checksums, context.is_resumed, context.increment])


def _hash_json(value: Any) -> str:
    """Return 16 hexadecimal digits."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
