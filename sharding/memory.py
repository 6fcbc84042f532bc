"""The host memory available to a rank. The kernel kills a job that exceeds it, with no message."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_BYTES_PER_KIBIBYTE = 1024


def get_available_host_bytes(local_rank_count: int) -> int:
    """Return the number of bytes that this rank can still allocate.

    The host's memory, or the job's cgroup limit if that is lower, is divided equally among the
    `local_rank_count` ranks on the host. This rank's resident anonymous memory is subtracted.
    """
    limit_bytes = _read_proc_bytes(Path("/proc/meminfo"), "MemTotal")
    for limit_file in _iterate_cgroup_limit_files():
        with suppress(OSError, ValueError):  # The file does not exist, or contains "max".
            limit_bytes = min(limit_bytes, int(limit_file.read_text()))

    used_bytes = _read_proc_bytes(Path("/proc/self/status"), "RssAnon")
    return limit_bytes // local_rank_count - used_bytes


def _iterate_cgroup_limit_files() -> Iterator[Path]:
    """Yield the memory limit files of this process's cgroup and of its ancestors.

    Slurm and container runtimes may set their limit at any of these levels.
    """
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, cgroup_name = line.split(":", 2)
        if controllers == "":  # cgroup v2
            file_name = "memory.max"
        elif controllers == "memory":  # cgroup v1
            file_name = "memory.limit_in_bytes"
        else:
            continue

        cgroup = Path(cgroup_name.removeprefix("/"))
        for directory in [cgroup, *cgroup.parents]:
            yield _CGROUP_ROOT / controllers / directory / file_name


def _read_proc_bytes(path: Path, field: str) -> int:
    """Read a `<field>: <number> kB` line of a /proc file. Return 0 if there is none."""
    match = re.search(rf"^{field}:\s*(\d+)", path.read_text(), re.MULTILINE)
    return int(match[1]) * _BYTES_PER_KIBIBYTE if match else 0
