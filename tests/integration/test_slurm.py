"""`shardvec submit` on a real Slurm cluster."""

import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from shardvec.trainer.runs.run_directory import RunDirectory
from tests.integration.slurm_cluster import PARTITION, is_slurm_available, start_slurm_cluster
from tests.support import (
    assert_same_state,
    read_stored_state,
    run_command,
    run_shardvec,
    wait_until,
)

# Has characters that are special to the shell, to #SBATCH lines and to Slurm's file name patterns.
SPECIAL_NAME = 'it\'s a "run" $(touch injected) #1 %j'
PYTHON_DIRECTORY = Path(sys.executable).parent


@dataclass(frozen=True)
class CompletedJob:
    job_id: str
    run_dir: Path
    description: str  # The output of `scontrol show job`.
    logs: str  # Of all the run's jobs.


@pytest.fixture(scope="module")
def cluster():
    if not is_slurm_available():
        pytest.skip("needs root, slurm-wlm and munge")
    with start_slurm_cluster() as cluster:
        yield cluster


def submit_job(cluster, run_dir, *arguments, cwd=None):
    """Submit a DCNv2 job, and return its id."""
    process = run_shardvec(
        "submit", "dcnv2", f"run_dir={run_dir}", *arguments, env=cluster.environment, cwd=cwd
    )
    return process.stdout.strip()


def wait_for_completion(cluster, job_id, run_dir) -> CompletedJob:
    cluster.wait_for_empty_queue()
    description = cluster.describe_job(job_id)
    logs = "".join(path.read_text() for path in sorted(run_dir.glob("logs/slurm-*")))
    assert "JobState=COMPLETED" in description, description + logs
    return CompletedJob(job_id, run_dir, description, logs)


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("requeued")


@pytest.fixture(scope="module")
def long_job_overrides(click_overrides, click_log, working_directory):
    data_path = shutil.copy(click_log, working_directory / f"{SPECIAL_NAME}.csv")
    return [
        *click_overrides,
        f"data.train={data_path}",
        "train.epochs=4",
        "train.batch_size=48",
        "train.threads=1",
    ]


@pytest.fixture(scope="module")
def requeued_job(cluster, long_job_overrides, working_directory) -> CompletedJob:
    """A two-node job that reached its time limit once during training."""
    run_dir = working_directory / SPECIAL_NAME
    options = [
        "--nodes=2",
        "--time=10",
        "--save-seconds=5",
        f"--partition={PARTITION}",
        "--sbatch=--comment=two words",
    ]
    job_id = submit_job(cluster, run_dir, *long_job_overrides, *options, cwd=working_directory)
    wait_until(RunDirectory(run_dir).read_metrics)
    cluster.signal_time_limit(job_id)
    return wait_for_completion(cluster, job_id, run_dir)


def test_job_saves_at_its_time_limit_and_resumes_after_one_requeue(requeued_job):
    assert "Restarts=1" in requeued_job.description
    assert requeued_job.logs.count("Stopped and saved") == 1
    assert requeued_job.logs.count("Resuming from") == 1


def test_requeued_job_prepares_its_data_once(requeued_job):
    assert requeued_job.logs.count("Preparing") == 1


def test_requeued_job_equals_an_uninterrupted_local_job(requeued_job, long_job_overrides, tmp_path):
    run_shardvec("train", "dcnv2", *long_job_overrides, f"run_dir={tmp_path}", "--nproc=2")

    assert_same_state(read_stored_state(requeued_job.run_dir), read_stored_state(tmp_path))


def test_sbatch_option_with_a_space_reaches_slurm(requeued_job):
    assert "Comment=two words" in requeued_job.description


@pytest.mark.usefixtures("requeued_job")
def test_shell_syntax_in_a_path_is_not_executed(working_directory):
    assert not list(working_directory.rglob("injected"))


@pytest.fixture(scope="module")
def separately_prepared_job(cluster, click_overrides, tmp_path_factory) -> CompletedJob:
    """A job with `--prepare-first`, whose `--container` is a command that only sets PATH."""
    run_dir = tmp_path_factory.mktemp("prepare_first")
    container = shlex.join(["env", f"PATH={PYTHON_DIRECTORY}"])
    options = ["--prepare-first", f"--container={container}", "--srun=--label"]
    job_id = submit_job(cluster, run_dir, *click_overrides, *options)
    return wait_for_completion(cluster, job_id, run_dir)


def test_prepare_first_prepares_in_a_separate_job(separately_prepared_job):
    job = separately_prepared_job
    training_log = (job.run_dir / f"logs/slurm-{job.job_id}.log").read_text()

    # The prefix is the task number, which `srun --label` adds.
    assert job.logs.count("0: Preparing") == 1
    assert "Preparing" not in training_log


def test_job_finishes_inside_a_container_command(separately_prepared_job):
    assert (separately_prepared_job.run_dir / "summary.json").exists()


def test_job_that_does_not_stop_in_time_is_requeued(cluster, click_overrides, tmp_path):
    # The first attempt sleeps, as a long preparation does, which ignores requests to stop.
    run_dir = tmp_path / "run"
    marker_path = tmp_path / "started"
    script = 'test -e "$0" || { touch "$0"; sleep 600; }; exec "$@"'
    container = ["env", f"PATH={PYTHON_DIRECTORY}:/bin", "sh", "-c", script, str(marker_path)]
    options = [f"--container={shlex.join(container)}", "--save-seconds=2"]
    job_id = submit_job(cluster, run_dir, *click_overrides, *options)
    wait_until(marker_path.exists)

    cluster.signal_time_limit(job_id)

    assert "Restarts=1" in wait_for_completion(cluster, job_id, run_dir).description
    assert (run_dir / "summary.json").exists()


def test_user_written_script_is_not_overwritten(cluster, click_overrides, tmp_path):
    script_path = tmp_path / "train.sbatch"
    script_path.write_text("user's script")

    process = run_shardvec(
        "submit", "dlrm", *click_overrides, f"run_dir={tmp_path}", env=cluster.environment, status=1
    )

    assert "would overwrite" in process.stderr
    assert script_path.read_text() == "user's script"


def test_dry_run_prints_valid_bash(click_overrides, tmp_path):
    options = ["--gpus=4", "--nodes=3", "--account=lab", "--time=1-00", "--dry-run"]

    process = run_shardvec("submit", "dlrm", *click_overrides, f"run_dir={tmp_path}", *options)

    run_command(["bash", "-n"], input=process.stdout)
