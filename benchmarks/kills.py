"""Kill a job repeatedly at random times, and compare its result with an uninterrupted job's."""

import argparse
import os
import random
import signal
import tempfile
import time
from pathlib import Path

from benchmarks.harness import print_figures
from shardvec.launch.demo_data import write_synthetic_clicks
from shardvec.sharding.checkpoint.reader import Checkpoint
from shardvec.trainer.runs.run_directory import RunDirectory
from tests.processes import get_rank_pids, start_process, wait_for_new_checkpoint
from tests.support import SHARDVEC, assert_same_state, read_stored_state, run_command

_ROWS_PER_KILL = 2000
# Some kills come while the job starts, prepares its data or loads a checkpoint.
_EARLY_KILL_PROBABILITY = 0.2
_MAX_EARLY_DELAY_SECONDS = 4
_MAX_DELAY_AFTER_CHECKPOINT_SECONDS = 0.1
_EXIT_TIMEOUT_SECONDS = 60


def start_and_kill_job(command: list[str], run_dir: Path, generator: random.Random) -> None:
    """Send SIGKILL to torchrun or to one of the ranks, and wait for the job to exit."""
    with start_process(command) as job:
        if generator.random() < _EARLY_KILL_PROBABILITY:
            time.sleep(generator.uniform(0, _MAX_EARLY_DELAY_SECONDS))
        else:
            wait_for_new_checkpoint(run_dir)
            time.sleep(generator.uniform(0, _MAX_DELAY_AFTER_CHECKPOINT_SECONDS))
        pids = [job.pid, *get_rank_pids(job).values()]
        os.kill(generator.choice(pids), signal.SIGKILL)
        job.communicate(timeout=_EXIT_TIMEOUT_SECONDS)


def verify_checkpoints(run: RunDirectory) -> None:
    for step in run.checkpoints.list_steps():
        Checkpoint(run.checkpoints.get_step_path(step)).verify_files()


def benchmark_kills(kill_count: int, rank_count: int, directory: Path) -> None:
    log = directory / "log.csv"
    write_synthetic_clicks(log, row_count=_ROWS_PER_KILL * kill_count)
    settings = [f"data.train={log}", "data.label=click", "train.batch_size=50", "train.threads=1"]
    base_command = [*SHARDVEC, "train", "dcnv2", *settings, f"--nproc={rank_count}"]

    killed_run = RunDirectory(directory / "killed")
    command = [*base_command, f"run_dir={killed_run.path}", "checkpoint.every_seconds=0"]
    generator = random.Random(0)
    interrupted_save_count = 0
    for _ in range(kill_count):
        start_and_kill_job(command, killed_run.path, generator)
        if any(killed_run.checkpoints.path.glob("*.partial")):
            interrupted_save_count += 1
        verify_checkpoints(killed_run)
    run_command(command)

    reference_dir = directory / "uninterrupted"
    run_command([*base_command, f"run_dir={reference_dir}"])
    assert_same_state(read_stored_state(killed_run.path), read_stored_state(reference_dir))
    print_figures("bit-identical after", kills=kill_count, interrupted_saves=interrupted_save_count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--ranks", type=int, default=2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        benchmark_kills(options.kills, options.ranks, Path(directory))


if __name__ == "__main__":
    main()
