"""A real Slurm cluster of two nodes, both on this host's loopback interface."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support import run_command, wait_until

NODE_NAMES = ["left", "right"]
PARTITION = "test"


def is_slurm_available():
    """The daemons need root. They listen on the host name's address, which must be loopback."""
    if not all(shutil.which(program) for program in ["munged", "slurmctld", "slurmd"]):
        return False
    return os.geteuid() == 0 and socket.gethostbyname(socket.gethostname()).startswith("127.")


class SlurmCluster:
    """A client of the cluster. `environment` points Slurm's commands to its configuration."""

    def __init__(self, config_path):
        self.environment = os.environ | {"SLURM_CONF": str(config_path), "GLOO_SOCKET_IFNAME": "lo"}

    def signal_time_limit(self, job_id):
        """Send the signal that Slurm sends shortly before a job's time limit."""
        self._run_client("scancel", "--batch", "--signal=USR1", job_id)

    def describe_job(self, job_id):
        return self._run_client("scontrol", "show", "job", job_id)

    def wait_for_empty_queue(self):
        wait_until(lambda: not self._run_client("squeue", "--noheader"), seconds=240)

    def cancel_all_jobs(self):
        self._run_client("scancel", f"--partition={PARTITION}")
        self.wait_for_empty_queue()

    def are_all_nodes_idle(self):
        # The exit status is ignored, because sinfo fails until the controller is ready.
        command = ["sinfo", "--noheader", "--states=idle", "--format=%D"]
        process = subprocess.run(command, env=self.environment, capture_output=True, text=True)
        return process.stdout.strip() == str(len(NODE_NAMES))

    def _run_client(self, *command):
        return run_command(command, env=self.environment).stdout


@contextmanager
def start_slurm_cluster():
    """Yield a `SlurmCluster` whose nodes are idle. On exit, stop its jobs and daemons."""
    with ExitStack() as exit_stack:
        directory = Path(exit_stack.enter_context(tempfile.TemporaryDirectory()))
        directory.chmod(0o755)  # munged requires that every user can reach its socket.
        config_path = directory / "slurm.conf"
        config_path.write_text(_generate_config(directory))
        cluster = SlurmCluster(config_path)

        def start_daemon(*command):
            daemon = subprocess.Popen(
                command,
                env=cluster.environment,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
            exit_stack.enter_context(daemon)
            exit_stack.callback(daemon.terminate)

        run_command(["mungekey", f"--keyfile={directory}/key"])
        file_options = [f"--{name}-file={directory}/{name}" for name in ["key", "pid", "seed"]]
        start_daemon("munged", "--foreground", f"--socket={directory}/munge", *file_options)
        wait_until((directory / "munge").exists)

        start_daemon("slurmctld", "-D")
        for node_name in NODE_NAMES:
            start_daemon("slurmd", "-D", "-N", node_name)
        wait_until(cluster.are_all_nodes_idle)

        exit_stack.callback(cluster.cancel_all_jobs)
        yield cluster


def _find_free_ports(count):
    with ExitStack() as exit_stack:
        listeners = [
            exit_stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in listeners]


def _generate_config(directory):
    """Return the text of a slurm.conf that keeps all state under `directory`."""
    host_name = socket.gethostname()
    short_host_name = host_name.partition(".")[0]
    controller_port, *node_ports = _find_free_ports(1 + len(NODE_NAMES))
    settings = {
        "ClusterName": "test",
        "SlurmUser": "root",
        "SlurmctldHost": f"{short_host_name}({host_name})",
        "SlurmctldPort": controller_port,
        "CommunicationParameters": "NoInAddrAny,NoCtldInAddrAny",
        # A requeued job waits for `cred_expire` seconds.
        "AuthInfo": f"socket={directory}/munge,cred_expire=5",
        "StateSaveLocation": directory / "state",
        "SlurmdSpoolDir": directory / "%n",
        "SlurmctldPidFile": directory / "controller.pid",
        "SlurmdPidFile": directory / "%n.pid",
        "ProctrackType": "proctrack/linuxproc",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "SlurmdParameters": "config_overrides",
        "SchedulerParameters": "batch_sched_delay=0,sched_interval=1",
        "MailProg": "/bin/true",
    }

    lines = [f"{name}={value}" for name, value in settings.items()]
    address = f"NodeHostname={short_host_name} NodeAddr={host_name}"
    for node_name, port in zip(NODE_NAMES, node_ports, strict=True):
        lines.append(f"NodeName={node_name} {address} Port={port} CPUs=4")
    lines.append(f"PartitionName={PARTITION} Nodes=ALL Default=YES")
    return "\n".join(lines) + "\n"
