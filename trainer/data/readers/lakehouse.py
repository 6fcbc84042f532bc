"""Lakehouse tables, whose directories hold obsolete data files beside the current ones.

A transaction log says which files are current. Delta Lake's log is replayed here; Hudi and Iceberg
tables are rejected.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow.parquet as pq

from ....sharding.errors import UserError
from ....sharding.io.s3_path import get_parent_directories, open_arrow_file

_DELTA_LOG = "_delta_log"
_VERSION_DIGITS = 20  # the name of each log file starts with its zero-padded version


def exclude_obsolete_files(files: list[Path]) -> list[Path]:
    """Return `files` without those that are in a Delta table but not in its latest version.

    Raises:
        UserError: If a file is in a table whose current rows cannot be determined.
    """
    delta_tables = []
    for directory in {parent for file in files for parent in get_parent_directories(file)}:
        with suppress(PermissionError):  # a user may have access to only one prefix of a bucket
            if (directory / ".hoodie").is_dir() or any(directory.glob("metadata/*.metadata.json")):
                raise _build_unsupported_error(directory, "is a Hudi or Iceberg table")
            if (directory / _DELTA_LOG).is_dir():
                delta_tables.append(directory)

    for table in delta_tables:
        current_files = _list_delta_files(table)
        files = [file for file in files if file in current_files or table not in file.parents]
    return files


def _list_delta_files(table: Path) -> set[Path]:
    """Replay the table's log, and return the data files of its latest version."""
    has_deletion_vector: dict[Path, bool] = {}  # has an entry for every current file
    for action in _read_delta_actions(table):
        if added := action.get("add"):
            has_deletion_vector[table / unquote(added["path"])] = bool(added.get("deletionVector"))
        elif removed := action.get("remove"):
            has_deletion_vector.pop(table / unquote(removed["path"]), None)
        if action.get("sidecar") or _has_column_mapping(action):
            raise _build_unsupported_error(
                table, "is a Delta table with column mapping or sidecar files"
            )

    if any(has_deletion_vector.values()):
        raise _build_unsupported_error(table, "is a Delta table with deletion vectors")
    for file in has_deletion_vector:
        if not file.exists():
            raise UserError(f"The Delta table {table} lists {file}, which does not exist.")
    return set(has_deletion_vector)


def _has_column_mapping(action: dict[str, Any]) -> bool:
    metadata = action.get("metaData") or {}
    configuration = dict(metadata.get("configuration") or {})  # a checkpoint stores it as pairs
    return configuration.get("delta.columnMapping.mode", "none") != "none"


def _read_delta_actions(table: Path) -> Iterator[dict[str, Any]]:
    """Yield the log's actions in order, with the removals of each commit before its additions.

    Replay starts at version 0, or at the latest checkpoint if that commit has been cleaned up.
    """
    log_name = rf"\d{{{_VERSION_DIGITS}}}\."
    paths = sorted(path for path in (table / _DELTA_LOG).iterdir() if re.match(log_name, path.name))
    commits = {_get_version(path): path for path in paths if re.fullmatch(r"\d+\.json", path.name)}
    checkpoints = [
        path for path in paths if ".checkpoint." in path.name and path.suffix == ".parquet"
    ]

    checkpoint_version = -1
    if checkpoints and 0 not in commits:
        checkpoint_version = _get_version(checkpoints[-1])
    for path in checkpoints:
        if _get_version(path) == checkpoint_version:  # a checkpoint may consist of several files
            for action in pq.read_table(open_arrow_file(path)).to_pylist():
                yield action | {"remove": None}  # its removals are only tombstones

    latest_version = max(commits, default=checkpoint_version)
    for version in range(checkpoint_version + 1, latest_version + 1):
        if version not in commits:
            raise _build_unsupported_error(
                table, f"is a Delta table whose log lacks version {version}"
            )
        lines = commits[version].read_bytes().splitlines()
        actions = [json.loads(line) for line in lines if line.strip()]
        yield from sorted(actions, key=lambda action: "remove" not in action)


def _get_version(log_path: Path) -> int:
    return int(log_path.name[:_VERSION_DIGITS])


def _build_unsupported_error(table: Path, reason: str) -> UserError:
    return UserError(
        f"{table} {reason}, so its files may hold replaced rows. Export it to plain Parquet."
    )
