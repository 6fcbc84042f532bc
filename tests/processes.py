"""Starting a training job in the background, and inspecting its processes through /proc."""

import ipaddress
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

from shardvec.trainer.runs.run_directory import RunDirectory
from tests.support import wait_until

# The value of the `st` column of /proc/net/tcp for a listening socket.
_TCP_LISTEN_STATE = "0A"


@contextmanager
def start_process(command, **options):
    """Yield a `Popen` whose stderr is a text pipe, and kill its process group on exit."""
    arguments = [str(argument) for argument in command]
    options |= {"stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(arguments, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def get_newest_step(checkpoints):
    """Return the newest step of a `CheckpointDirectory` or a `Mirror`, or -1 if it is empty."""
    return max(checkpoints.list_steps(), default=-1)


def wait_for_new_checkpoint(run_dir):
    checkpoints = RunDirectory(run_dir).checkpoints
    previous_step = get_newest_step(checkpoints)
    wait_until(lambda: get_newest_step(checkpoints) > previous_step)


def get_rank_pids(job):
    """Return {rank: process id} for the children of `job`, a `Popen` that runs torchrun."""
    pids_by_rank = {}
    for process_directory in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # The process may exit during the scan.
            if _read_parent_pid(process_directory) != job.pid:
                continue
            for variable in (process_directory / "environ").read_bytes().split(b"\0"):
                name, _, value = variable.partition(b"=")
                if name == b"RANK":
                    pids_by_rank[int(value)] = int(process_directory.name)
    return pids_by_rank


def list_listening_addresses(pids):
    """Return the IP address of each TCP socket on which one of the processes listens."""
    open_files = set()
    for pid in pids:
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):  # The descriptor may be closed during the scan.
                open_files.add(str(descriptor.readlink()))

    addresses = []
    for table_path in Path("/proc/net").glob("tcp*"):
        for line in table_path.read_text().splitlines()[1:]:
            columns = line.split()
            local_endpoint = columns[1]
            state = columns[3]
            inode = columns[9]
            if state == _TCP_LISTEN_STATE and f"socket:[{inode}]" in open_files:
                addresses.append(_parse_ip_address(local_endpoint))
    return addresses


def _read_parent_pid(process_directory):
    # The format is "pid (name) state ppid ...", and the name may contain spaces and parentheses.
    fields_after_name = (process_directory / "stat").read_text().rpartition(")")[2].split()
    return int(fields_after_name[1])


def _parse_ip_address(endpoint):
    """Parse ADDRESS:PORT, where ADDRESS is hexadecimal 32-bit words in host byte order."""
    digits = endpoint.partition(":")[0]
    words = [int(digits[start : start + 8], 16) for start in range(0, len(digits), 8)]
    return ipaddress.ip_address(b"".join(word.to_bytes(4, sys.byteorder) for word in words))
