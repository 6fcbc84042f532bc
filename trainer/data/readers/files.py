"""Expansion of the files, directories and globs in a setting into a list of input files."""

import glob
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from urllib.parse import unquote

from ....sharding.errors import UserError, suggest_alternative
from ....sharding.io.s3_path import S3Path, get_parent_directories, resolve_url
from .lakehouse import exclude_obsolete_files

# A subdirectory that contains this file is a run directory, and is never read as input.
RUN_LOCK_FILENAME = "run.lock"

# Hadoop and Spark also skip such names: .DS_Store, .crc files, _SUCCESS, _temporary.
_HIDDEN_PREFIXES = (".", "_")
_NULL_PARTITION_VALUES = ("__HIVE_DEFAULT_PARTITION__", "NULL")
_MAX_SUGGESTION_CANDIDATES = 10_000


def find_files(patterns: Iterable[Path], setting: str) -> list[Path]:
    """Expand `patterns` into distinct, nonempty files.

    Args:
        patterns: Files, directories or globs, local or in object storage.
        setting: The name of the setting that holds `patterns`, for error messages.

    Returns:
        The files of each pattern in turn, sorted by name. A file that is reached more than once,
        for example through a link, is listed only the first time.

    Raises:
        UserError: If a pattern matches no file, or if all files are empty.
    """
    files = []
    for pattern in map(resolve_url, patterns):
        if pattern.is_file():
            files.append(pattern)
            continue
        matches = exclude_obsolete_files(list_matching_files(pattern))
        if not matches:
            raise _build_no_match_error(pattern, setting)
        files += matches

    distinct_files: dict[tuple[int, int], Path] = {}
    for file in files:
        if file.stat().st_size:
            distinct_files.setdefault(get_file_identity(file), file)
    if not distinct_files:
        raise UserError(f"{setting}: {files[0]} is empty.")
    return list(distinct_files.values())


def list_matching_files(pattern: Path) -> list[Path]:
    """List the regular files that `pattern` matches, or that matching directories contain."""
    matches = [pattern] if pattern.exists() else _expand_glob(pattern)
    return [file for match in matches for file in _list_files(match)]


def get_file_identity(file: Path) -> tuple[int, int]:
    """Return the device and inode numbers, which all names and links of a file have in common."""
    status = file.stat()
    return status.st_dev, status.st_ino


def parse_hive_partitions(file: Path) -> dict[str, str | None]:
    """Return the Hive partition columns of `file`, outermost first.

    They are the `name=value` directories that directly enclose it. For example,
    `log/day=1/country=de/part-0` gives `{"day": "1", "country": "de"}`. A null value is None.
    """
    pairs = []
    for directory in file.parents:
        name, separator, value = directory.name.partition("=")
        if not name or not separator:
            break
        pairs.append((unquote(name), unquote(value)))
    return {
        name: None if value in _NULL_PARTITION_VALUES else value for name, value in reversed(pairs)
    }


def _build_no_match_error(pattern: Path, setting: str) -> UserError:
    if pattern.exists() or _expand_glob(pattern):
        reason = "holds no regular file"
        sibling_names = []
    else:
        reason = "does not exist"
        siblings = islice(pattern.parent.glob("*"), _MAX_SUGGESTION_CANDIDATES)
        sibling_names = [path.name for path in siblings]
    hint = (
        suggest_alternative(pattern.name, sibling_names, list_choices=False)
        or "Name a file, directory or glob."
    )
    return UserError(f"{setting}: {pattern} {reason}. {hint}")


def _expand_glob(pattern: Path) -> list[Path]:
    # The prefix that exists is taken literally, even if it contains brackets.
    root = next((parent for parent in get_parent_directories(pattern) if parent.exists()), None)
    if root is None:
        return []
    root_depth = len(root.parts)
    relative_pattern = "/".join(pattern.parts[root_depth:])
    if isinstance(root, S3Path):
        matches = sorted(root.glob(relative_pattern))
    else:
        names = glob.glob(relative_pattern, root_dir=root, recursive=True)  # noqa: PTH207
        matches = sorted(root / name for name in names)

    # A hidden name matches only if a component of the pattern starts with the same character.
    explicit_prefixes = {component[0] for component in relative_pattern.split("/")}
    hidden_prefixes = set(_HIDDEN_PREFIXES) - explicit_prefixes

    def is_hidden(path: Path) -> bool:
        return any(component[0] in hidden_prefixes for component in path.parts[root_depth:])

    return [path for path in matches if not is_hidden(path)]


def _list_files(path: Path) -> list[Path]:
    """List the regular files at or below `path`, skipping hidden entries and run directories."""
    if not path.is_dir():
        return [path] if path.is_file() else []
    files = []
    for entry in sorted(path.iterdir()):
        if entry.name.startswith(_HIDDEN_PREFIXES):
            continue
        if entry.is_file() or not (entry / RUN_LOCK_FILENAME).exists():
            files += _list_files(entry)
    return files
