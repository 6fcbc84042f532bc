"""Running a `shardvec` command in a child process, on behalf of the Python API."""

import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from ..sharding.errors import UserError
from .outcome import OUTCOME_VARIABLE
from .worker import STOPPED

_POLL_INTERVAL_SECONDS = 0.2


def run_child_command(
    arguments: Sequence[str | PathLike[str]], on_poll: Callable[[], None] | None = None
) -> Any:
    """Run `shardvec <arguments>`, and return the result that it reports, or None.

    Args:
        arguments: The command's name, options and arguments.
        on_poll: Called on this thread several times a second, until the command has ended.

    Raises:
        UserError: If the command fails. It has the message that the command line would print.
    """
    with tempfile.TemporaryDirectory() as temporary_directory:
        outcome_path = Path(temporary_directory, "outcome.json")
        with subprocess.Popen(
            [sys.executable, "-m", "shardvec", *arguments],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | {OUTCOME_VARIABLE: str(outcome_path)},
        ) as process:
            _monitor_process(process, on_poll)
        outcome = json.loads(outcome_path.read_bytes()) if outcome_path.exists() else {}

    if process.returncode not in (0, STOPPED):
        raise UserError(outcome.get("error", f"shardvec ended with status {process.returncode}."))
    return outcome.get("result")


def _monitor_process(process: subprocess.Popen[bytes], on_poll: Callable[[], None] | None) -> None:
    """Forward the output of `process` and call `on_poll`, until the output ends."""
    forwarding_thread = threading.Thread(target=_forward_output, args=[process.stdout])
    forwarding_thread.start()
    try:
        while forwarding_thread.is_alive():
            forwarding_thread.join(_POLL_INTERVAL_SECONDS)
            if on_poll:
                on_poll()
    except BaseException:
        process.terminate()  # on SIGTERM, training saves a checkpoint from which it can resume
        forwarding_thread.join()
        raise


def _forward_output(lines: Iterable[bytes]) -> None:
    """Copy `lines` to `sys.stderr`. A notebook shows that, but not a child's file descriptors."""
    stream = sys.stderr
    for line in lines:
        stream.write(line.decode(errors="replace"))
