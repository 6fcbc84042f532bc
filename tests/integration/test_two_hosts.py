"""A job on two hosts gives the results of one host, and reports a network partition."""

import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests import stage_program
from tests.integration.virtual_hosts import (
    are_namespaces_available,
    create_virtual_hosts,
    start_torchrun_on_hosts,
)
from tests.processes import wait_for_new_checkpoint
from tests.support import (
    ROOT,
    assert_same_state,
    create_torchrun_command,
    read_stored_state,
    read_summary,
    run_command,
)

pytestmark = pytest.mark.skipif(not are_namespaces_available(), reason="needs root and iproute2")

DYNAMIC_RENDEZVOUS = [
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=node1:20001",
    "--rdzv-conf=read_timeout=10",
]
# As under Slurm, whose NodeAddr may be on a different interface than the host name's address.
STATIC_RENDEZVOUS = ["--node-rank={host_index}", "--master-addr=node1-ib", "--master-port=20001"]
COLLECTIVE_TIMEOUT_SECONDS = 15
MAX_SHUTDOWN_SECONDS = 40


@dataclass(frozen=True)
class TaskOutputs:
    directory: Path
    stdout: str


@pytest.fixture(scope="module")
def word_pairs_path(tmp_path_factory):
    """A similarity benchmark. Even lines pair words of one topic, and have the higher score."""
    path = tmp_path_factory.mktemp("pairs") / "pairs.txt"
    lines = [f"t{topic}_é0 t{topic + topic % 2}_é1 {9 - topic % 2}\n" for topic in range(20)]
    path.write_text("".join(lines))
    return path


@pytest.fixture(scope="module")
def create_program_arguments(sgns_overrides, click_overrides, click_log, word_pairs_path):
    """A function that gives torchrun's arguments for running every stage in a directory."""
    models = [("sgns", sgns_overrides, word_pairs_path), ("dcnv2", click_overrides, click_log)]

    def create_arguments(directory):
        tasks = {}
        for kind, overrides, evaluation_path in models:
            run_dir = directory / kind
            job = [kind, *overrides, "train.epochs=1", "train.batch_size=999", f"run_dir={run_dir}"]
            tasks[f"prepare-{kind}"] = [stage_program.prepare_data, *job]
            tasks[f"start-{kind}"] = [stage_program.train_model, *job, "train.stop_at_step=5"]
            tasks[f"resume-{kind}"] = [stage_program.train_model, *job]
            tasks[f"evaluate-{kind}"] = [stage_program.evaluate_model, run_dir, evaluation_path]

        scores_path = directory / "scores.csv"
        tasks["predict"] = [
            stage_program.write_predictions,
            directory / "dcnv2",
            click_log,
            scores_path,
        ]
        tasks["export"] = [
            stage_program.export_table,
            directory / "sgns",
            directory / "vectors.txt",
        ]
        return ["-m", stage_program.__name__, stage_program.encode_tasks(tasks)]

    return create_arguments


@pytest.fixture(scope="module")
def one_host(create_program_arguments, tmp_path_factory) -> TaskOutputs:
    directory = tmp_path_factory.mktemp("one_host")
    command = create_torchrun_command(2, *create_program_arguments(directory))
    return TaskOutputs(directory, run_command(command, cwd=ROOT).stdout)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((DYNAMIC_RENDEZVOUS, True), id="loopback_hostname"),
        pytest.param((STATIC_RENDEZVOUS, False), id="second_interface"),
    ],
)
def two_hosts(request, create_program_arguments, tmp_path_factory) -> TaskOutputs:
    rendezvous_options, hostname_is_loopback = request.param
    directory = tmp_path_factory.mktemp("two_hosts")
    arguments = create_program_arguments(directory)
    with (
        create_virtual_hosts(directory, hostname_is_loopback=hostname_is_loopback) as hosts,
        start_torchrun_on_hosts(hosts, rendezvous_options, arguments) as jobs,
    ):
        outputs = [job.communicate(timeout=120) for job in jobs]

    assert [job.returncode for job in jobs] == [0, 0], [stderr for _, stderr in outputs]
    return TaskOutputs(directory, "".join(stdout for stdout, _ in outputs))


def test_summaries_and_metrics_equal_those_of_one_host(two_hosts, one_host):
    assert two_hosts.stdout == one_host.stdout


@pytest.mark.parametrize("kind", ["sgns", "dcnv2"])
def test_checkpoint_equals_that_of_one_host(two_hosts, one_host, kind):
    expected_state = read_stored_state(one_host.directory / kind)

    assert_same_state(read_stored_state(two_hosts.directory / kind), expected_state)


@pytest.mark.parametrize("file_name", ["scores.csv", "vectors.txt"])
def test_output_file_equals_that_of_one_host(two_hosts, one_host, file_name):
    expected_bytes = (one_host.directory / file_name).read_bytes()

    assert (two_hosts.directory / file_name).read_bytes() == expected_bytes


@dataclass(frozen=True)
class PartitionedRun:
    run_dir: Path
    seconds_until_exit: float
    stderr_by_host: list[str]
    rerun_stderr_by_host: list[str]


def collect_stderr(jobs):
    return [job.communicate(timeout=100)[1] for job in jobs]


@pytest.fixture(scope="module")
def partitioned_run(click_overrides, tmp_path_factory) -> PartitionedRun:
    """A job with two ranks on node1 and one on node2 loses its network, and is then rerun."""
    directory = tmp_path_factory.mktemp("partition")
    run_dir = directory / "run"
    overrides = [
        *click_overrides,
        f"run_dir={run_dir}",
        "train.epochs=1",
        "train.batch_size=48",
        f"train.timeout_seconds={COLLECTIVE_TIMEOUT_SECONDS}",
        "checkpoint.every_seconds=0",
    ]
    arguments = ["-m", "shardvec", "train", "dcnv2", *overrides]
    rank_counts = (2, 1)

    with create_virtual_hosts(directory, hostname_is_loopback=True) as hosts:
        with start_torchrun_on_hosts(hosts, STATIC_RENDEZVOUS, arguments, rank_counts) as jobs:
            wait_for_new_checkpoint(run_dir)
            hosts[1].set_link_state("down")
            partition_time = time.monotonic()
            stderr_by_host = collect_stderr(jobs)
        seconds_until_exit = time.monotonic() - partition_time

        hosts[1].set_link_state("up")
        with start_torchrun_on_hosts(hosts, STATIC_RENDEZVOUS, arguments, rank_counts) as jobs:
            rerun_stderr_by_host = collect_stderr(jobs)
    return PartitionedRun(run_dir, seconds_until_exit, stderr_by_host, rerun_stderr_by_host)


def test_both_hosts_exit_soon_after_a_network_partition(partitioned_run):
    assert partitioned_run.seconds_until_exit < COLLECTIVE_TIMEOUT_SECONDS + MAX_SHUTDOWN_SECONDS


def test_each_host_reports_the_network_partition(partitioned_run):
    first_stderr, second_stderr = partitioned_run.stderr_by_host

    assert "error: Rank 2 died or stopped responding, or the network is cut." in first_stderr
    assert "error: node2 has lost node1-ib" in second_stderr


def test_same_command_finishes_after_a_network_partition(partitioned_run):
    assert "Resuming from" in partitioned_run.rerun_stderr_by_host[0]
    assert read_summary(partitioned_run.run_dir)["examples"] == 12_000
