"""After a stop, a kill or a failed write, the same command resumes and gives the same result."""

import os
import random
import resource
import shutil
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from shardvec.sharding.checkpoint.directory import CheckpointDirectory
from shardvec.sharding.checkpoint.reader import Checkpoint
from shardvec.sharding.errors import UserError
from shardvec.trainer.models.registry import open_vectors
from shardvec.trainer.runs.run_directory import RunDirectory
from tests.integration import slow_save_program
from tests.processes import (
    get_newest_step,
    get_rank_pids,
    list_listening_addresses,
    start_process,
    wait_for_new_checkpoint,
)
from tests.support import (
    ROOT,
    SHARDVEC,
    assert_same_state,
    create_torchrun_command,
    read_stored_state,
    read_summary,
    run_command,
    run_shardvec,
    wait_until,
)

EXIT_INTERRUPTED = 128 + signal.SIGINT
COLLECTIVE_TIMEOUT_SECONDS = 15
CONCURRENT_READ_COUNT = 5
MAX_KILL_DELAY_SECONDS = 0.2
MAX_FILE_BYTES = 100_000


def create_train_arguments(run_dir, overrides):
    return ["train", "dcnv2", *overrides, f"run_dir={run_dir}"]


@pytest.fixture(scope="module")
def overrides(click_overrides):
    """Overrides for hundreds of steps, with a save nearly always in progress."""
    return [*click_overrides, "train.epochs=3", "train.batch_size=48", "checkpoint.every_seconds=0"]


@pytest.fixture(scope="module")
def uninterrupted_state(overrides, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("uninterrupted")
    run_shardvec(*create_train_arguments(run_dir, overrides), "--nproc=2")
    return read_stored_state(run_dir)


@dataclass(frozen=True)
class InterruptedJob:
    exit_status: int
    stderr: str
    checkpoints: CheckpointDirectory  # A copy from the moment when the job had exited.


@dataclass(frozen=True)
class InterruptedRun:
    run_dir: Path
    jobs: dict[str, InterruptedJob]  # By the name of the interruption.


@pytest.fixture(scope="module")
def interrupted_run(overrides, tmp_path_factory) -> InterruptedRun:
    """A two-rank run that was interrupted once in each way, and then trained to completion."""
    run_dir = tmp_path_factory.mktemp("interrupted")
    command = [*SHARDVEC, *create_train_arguments(run_dir, overrides), "--nproc=2"]
    generator = random.Random(0)

    def kill_after_random_delay(pid):
        time.sleep(generator.uniform(0, MAX_KILL_DELAY_SECONDS))
        os.kill(pid, signal.SIGKILL)

    interruptions = {
        "sigint": lambda job: os.killpg(job.pid, signal.SIGINT),
        "sigterm_to_rank_1": lambda job: os.kill(get_rank_pids(job)[1], signal.SIGTERM),
        "stop_file": lambda job: (run_dir / "STOP").touch(),
        "sigkill_to_torchrun": lambda job: kill_after_random_delay(job.pid),
        "sigkill_to_rank_0": lambda job: kill_after_random_delay(get_rank_pids(job)[0]),
    }
    jobs = {}
    for name, interrupt_job in interruptions.items():
        with start_process(command) as job:
            wait_for_new_checkpoint(run_dir)
            interrupt_job(job)
            # The ranks inherit the pipe, so this returns only when all of them have exited.
            _, stderr = job.communicate(timeout=60)
        copy_path = tmp_path_factory.mktemp(name) / "checkpoints"
        shutil.copytree(RunDirectory(run_dir).checkpoints.path, copy_path)
        jobs[name] = InterruptedJob(job.returncode, stderr, CheckpointDirectory(copy_path))

    run_command(command)
    return InterruptedRun(run_dir, jobs)


@pytest.mark.parametrize(
    ("interruption", "expected_status"),
    [
        ("sigint", EXIT_INTERRUPTED),
        ("sigterm_to_rank_1", os.EX_TEMPFAIL),
        ("stop_file", os.EX_TEMPFAIL),
    ],
)
def test_stop_request_saves_and_reports_the_step(interrupted_run, interruption, expected_status):
    job = interrupted_run.jobs[interruption]
    saved_step = get_newest_step(job.checkpoints)

    assert job.stderr.endswith(f"saved at step {saved_step}. The same command resumes.\n")
    assert job.exit_status == expected_status


@pytest.mark.parametrize("interruption", ["sigkill_to_torchrun", "sigkill_to_rank_0"])
def test_kill_leaves_only_intact_checkpoints(interrupted_run, interruption):
    checkpoints = interrupted_run.jobs[interruption].checkpoints

    assert checkpoints.list_steps()
    for step in checkpoints.list_steps():
        Checkpoint(checkpoints.get_step_path(step)).verify_files()


@pytest.mark.parametrize("interruption", ["sigkill_to_torchrun", "sigkill_to_rank_0"])
def test_kill_prints_no_traceback(interrupted_run, interruption):
    assert "Traceback" not in interrupted_run.jobs[interruption].stderr


def test_error_names_the_killed_rank(interrupted_run):
    assert "Rank 0 " in interrupted_run.jobs["sigkill_to_rank_0"].stderr


def test_interruptions_do_not_change_the_result(interrupted_run, uninterrupted_state):
    assert_same_state(read_stored_state(interrupted_run.run_dir), uninterrupted_state)


def test_partial_checkpoints_of_killed_jobs_are_deleted(interrupted_run):
    checkpoints = RunDirectory(interrupted_run.run_dir).checkpoints

    assert len(list(checkpoints.path.iterdir())) == 2


def test_torchrun_restart_resumes_automatically(overrides, uninterrupted_state, tmp_path):
    arguments = create_train_arguments(tmp_path, overrides)
    command = create_torchrun_command(2, "--max-restarts=1", "-m", "shardvec", *arguments)

    with start_process(command) as job:
        wait_for_new_checkpoint(tmp_path)
        os.kill(get_rank_pids(job)[1], signal.SIGKILL)
        _, stderr = job.communicate(timeout=120)

    assert job.returncode == 0, stderr
    assert "Resuming from" in stderr
    assert_same_state(read_stored_state(tmp_path), uninterrupted_state)


@dataclass(frozen=True)
class ObservedJob:
    listening_addresses: list
    second_job_error: UserError
    item_block_shapes: list[tuple[int, int]]
    stderr: str


def read_item_block_during_save(run_dir):
    """Open the `item` table, wait until the job commits a newer checkpoint, and read a block."""
    with open_vectors(run_dir, "item") as vectors:
        wait_for_new_checkpoint(run_dir)
        _, rows = next(vectors.iterate_blocks())
        return rows


def suspend_rank_1_until_rank_0_exits(rank_pids):
    os.kill(rank_pids[1], signal.SIGSTOP)
    rank_0_directory = Path(f"/proc/{rank_pids[0]}")
    wait_until(lambda: not rank_0_directory.exists(), seconds=COLLECTIVE_TIMEOUT_SECONDS + 10)
    os.kill(rank_pids[1], signal.SIGCONT)


@pytest.fixture(scope="module")
def observed_job(train_model, overrides, tmp_path_factory) -> ObservedJob:
    """Observations of a running two-rank job, which ends because its rank 1 is suspended."""
    run_dir = tmp_path_factory.mktemp("observed")
    command = [
        *SHARDVEC,
        *create_train_arguments(run_dir, overrides),
        "train.epochs=999",
        f"train.timeout_seconds={COLLECTIVE_TIMEOUT_SECONDS}",
        "--nproc=2",
    ]
    with start_process(command) as job:
        wait_for_new_checkpoint(run_dir)
        rank_pids = get_rank_pids(job)
        addresses = list_listening_addresses([job.pid, *rank_pids.values()])
        with pytest.raises(UserError) as second_job_error:
            train_model("dcnv2", run_dir, *overrides)
        shapes = [read_item_block_during_save(run_dir).shape for _ in range(CONCURRENT_READ_COUNT)]

        suspend_rank_1_until_rank_0_exits(rank_pids)
        _, stderr = job.communicate(timeout=60)
    return ObservedJob(addresses, second_job_error.value, shapes, stderr)


def test_single_host_job_listens_only_on_loopback(observed_job):
    assert observed_job.listening_addresses
    assert all(address.is_loopback for address in observed_job.listening_addresses)


def test_second_job_in_the_same_run_directory_is_rejected(observed_job):
    assert "Another job is training" in str(observed_job.second_job_error)


def test_open_vectors_stay_readable_while_the_job_saves(observed_job):
    assert observed_job.item_block_shapes == [(30, 6)] * CONCURRENT_READ_COUNT


def test_unresponsive_rank_ends_the_job_with_one_error(observed_job):
    assert observed_job.stderr.count("error: ") == 1
    assert "Rank 1 died or stopped responding" in observed_job.stderr


@dataclass(frozen=True)
class FailedSave:
    run_dir: Path
    overrides: list[str]
    previous_state: dict
    stderr: str


def limit_file_size():
    resource.setrlimit(resource.RLIMIT_FSIZE, (MAX_FILE_BYTES, MAX_FILE_BYTES))


@pytest.fixture(scope="module")
def failed_save(train_model, click_overrides, tmp_path_factory) -> FailedSave:
    """A run that saved step 5, and whose next save failed part-way, as on a full disk."""
    run_dir = tmp_path_factory.mktemp("failed_save")
    # The dense tensors of this network exceed MAX_FILE_BYTES.
    overrides = [*click_overrides, "model.hidden=[2000]"]
    train_model("dcnv2", run_dir, *overrides, "train.stop_at_step=5")
    previous_state = read_stored_state(run_dir)

    arguments = create_train_arguments(run_dir, overrides)
    process = run_shardvec(*arguments, status=1, preexec_fn=limit_file_size)
    return FailedSave(run_dir, overrides, previous_state, process.stderr)


def test_failed_save_is_reported(failed_save):
    assert "Could not save step" in failed_save.stderr.splitlines()[-1]


def test_failed_save_leaves_only_the_previous_checkpoint(failed_save):
    checkpoint_names = [path.name for path in (failed_save.run_dir / "checkpoints").iterdir()]

    assert checkpoint_names == ["step-000000005"]
    assert_same_state(read_stored_state(failed_save.run_dir), failed_save.previous_state)


def test_failed_save_does_not_change_the_result(failed_save, train_model, tmp_path):
    uninterrupted_run = train_model("dcnv2", tmp_path / "uninterrupted", *failed_save.overrides)
    resumed_run = shutil.copytree(failed_save.run_dir, tmp_path / "resumed")

    train_model("dcnv2", resumed_run, *failed_save.overrides)

    assert_same_state(read_stored_state(resumed_run), read_stored_state(uninterrupted_run))


def test_save_may_exceed_the_collective_timeout(click_overrides, tmp_path):
    timeout_seconds = slow_save_program.DELAY_SECONDS - 4
    overrides = [*click_overrides, f"train.timeout_seconds={timeout_seconds}"]
    arguments = create_train_arguments(tmp_path, overrides)

    run_command(create_torchrun_command(2, "-m", slow_save_program.__name__, *arguments), cwd=ROOT)

    assert read_summary(tmp_path)["examples"] == 12_000
