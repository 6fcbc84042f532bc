"""Running commands, measuring their time and memory, and printing the results."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

_MAX_ERROR_CHARACTERS = 3000


@dataclass(frozen=True)
class Measurement:
    seconds: float  # wall-clock time, including start-up
    peak_gb: float  # the peak resident memory of the largest process
    output: str  # standard output


def measure_command(
    *arguments: object, status: int = 0, python: str = sys.executable, timeout: float | None = None
) -> Measurement:
    """Run Python in a subprocess, and exit with its standard error if it fails.

    Args:
        arguments: The interpreter's arguments, which are converted to strings.
        status: The expected exit status.
        python: The interpreter.
        timeout: Seconds after which the process and its children are terminated. This is not a
            failure: the caller detects it by comparing `Measurement.seconds` with `timeout`.
    """
    command = [python, *map(str, arguments)]
    if timeout:
        command = ["timeout", str(timeout), *command]

    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        started = time.monotonic()
        process = subprocess.Popen(command, stdout=stdout, stderr=stderr)
        _, wait_status, usage = os.wait4(process.pid, 0)
        seconds = time.monotonic() - started

        stdout.seek(0)
        stderr.seek(0)
        actual_status = os.waitstatus_to_exitcode(wait_status)
        has_timed_out = timeout and seconds >= timeout
        if actual_status != status and not has_timed_out:
            sys.exit(
                f"{' '.join(command)} failed with exit status {actual_status}, expected {status}:\n"
                f"{stderr.read()[-_MAX_ERROR_CHARACTERS:]}"
            )
        peak_bytes = usage.ru_maxrss * 1024
        return Measurement(seconds, peak_bytes / 1e9, stdout.read())


def run_shardvec(*arguments: object, status: int = 0) -> Measurement:
    return measure_command("-m", "shardvec", *arguments, status=status)


def run_torchrun(ranks: int, *arguments: object) -> Measurement:
    """Run `ranks` processes on this host."""
    options = ["--nproc-per-node", ranks, "--master-addr", "127.0.0.1"]
    return measure_command("-m", "torch.distributed.run", *options, *arguments)


def evaluate_run(run_dir: Path, file: Path, *options: str) -> dict[str, float]:
    """Return the metrics that `shardvec evaluate` prints."""
    return json.loads(run_shardvec("evaluate", run_dir, file, *options).output)


def read_summary(run_dir: Path) -> dict:
    return json.loads((run_dir / "summary.json").read_bytes())


def read_throughput(run_dir: Path) -> float:
    """Return a finished run's examples per second of training."""
    summary = read_summary(run_dir)
    return summary["examples"] / summary["train_seconds"]


def print_figures(name: str, **figures: float) -> None:
    """Print one line, with each figure to four significant digits."""
    text = ", ".join(f"{key} {value:.4g}" for key, value in figures.items())
    print(f"{name}: {text}", flush=True)
