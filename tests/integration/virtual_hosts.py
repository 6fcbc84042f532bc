"""Two virtual hosts, made of Linux namespaces whose networks reach only each other.

Two veth pairs connect them:

    interface   host 0               host 1
    e0          10.0.0.1  node1      10.0.0.2  node2
    e1          10.1.0.1  node1-ib   10.1.0.2  node2-ib
"""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.processes import start_process
from tests.support import ROOT, run_command, wait_until

HOST_NAMES = ["node1", "node2"]
_INTERFACES = ["e0", "e1"]
_NAMESPACE_OPTIONS = ["--net", "--uts", "--mount"]


def are_namespaces_available():
    if not all(shutil.which(program) for program in ["ip", "unshare", "nsenter"]):
        return False
    return subprocess.run(["unshare", "--net", "true"]).returncode == 0


class VirtualHost:
    """The namespaces of the idle process `pid`."""

    def __init__(self, index, pid):
        self.index = index
        self.pid = pid
        self.name = HOST_NAMES[index]

    def wrap_command(self, *command):
        """Return a command that runs `command` on this host, in the repository's root."""
        return ["nsenter", f"--target={self.pid}", *_NAMESPACE_OPTIONS, f"--wd={ROOT}", *command]

    def run_command(self, *command):
        run_command(self.wrap_command(*command))

    def set_link_state(self, state):
        """Set both links to the other host "up" or "down"."""
        for interface in _INTERFACES:
            self.run_command("ip", "link", "set", interface, state)


@contextmanager
def create_virtual_hosts(directory, *, hostname_is_loopback):
    """Yield two connected `VirtualHost`s.

    Args:
        directory: Receives each host's /etc/hosts.
        hostname_is_loopback: Whether a host resolves its name to 127.0.1.1, as Debian does.
    """
    with _create_host(0) as first_host, _create_host(1) as second_host:
        for interface in _INTERFACES:
            peer = ["peer", "name", interface, "netns", second_host.pid]
            first_host.run_command("ip", "link", "add", interface, "type", "veth", *peer)

        hosts = [first_host, second_host]
        for host in hosts:
            hosts_file = directory / f"{host.name}.hosts"
            hosts_file.write_text(_generate_hosts_file(host, hostname_is_loopback))
            _configure_network(host, hosts_file)
        yield hosts


@contextmanager
def start_torchrun_on_hosts(hosts, rendezvous_options, arguments, rank_counts=(1, 1)):
    """Yield one `Popen` for each host, with stdout and stderr as pipes.

    Args:
        hosts: The result of `create_virtual_hosts`.
        rendezvous_options: Options of torchrun, in which `{host_index}` is substituted.
        arguments: The program that each rank runs, and its arguments.
        rank_counts: The number of ranks on each host.
    """
    # Without these variables, the job has to find the right interface itself.
    environment = {name: value for name, value in os.environ.items() if "SOCKET_IFNAME" not in name}
    with ExitStack() as exit_stack:
        jobs = []
        for host, rank_count in zip(hosts, rank_counts, strict=True):
            options = [option.format(host_index=host.index) for option in rendezvous_options]
            options += [f"--nnodes={len(hosts)}", f"--nproc-per-node={rank_count}"]
            command = host.wrap_command(
                sys.executable, "-m", "torch.distributed.run", *options, *arguments
            )
            job = start_process(command, stdout=subprocess.PIPE, env=environment)
            jobs.append(exit_stack.enter_context(job))
        yield jobs


@contextmanager
def _create_host(index):
    with start_process(["unshare", *_NAMESPACE_OPTIONS, "sleep", "infinity"]) as process:
        # The namespaces exist once unshare has executed sleep. Before that, commands for the
        # virtual host would reconfigure the real one.
        process_directory = Path(f"/proc/{process.pid}")
        wait_until(lambda: (process_directory / "comm").read_text() == "sleep\n")
        assert not (process_directory / "ns/net").samefile("/proc/self/ns/net")
        yield VirtualHost(index, process.pid)


def _format_address(interface_index, host_index):
    return f"10.{interface_index}.0.{host_index + 1}"


def _generate_hosts_file(host, hostname_is_loopback):
    lines = ["127.0.0.1 localhost"]
    for host_index, name in enumerate(HOST_NAMES):
        if hostname_is_loopback and name == host.name:
            lines.append(f"127.0.1.1 {name}")
        else:
            lines.append(f"{_format_address(0, host_index)} {name}")
        lines.append(f"{_format_address(1, host_index)} {name}-ib")
    return "\n".join(lines) + "\n"


def _configure_network(host, hosts_file):
    host.run_command("mount", "--bind", hosts_file, "/etc/hosts")
    host.run_command("hostname", host.name)
    for interface_index, interface in enumerate(_INTERFACES):
        address = _format_address(interface_index, host.index)
        host.run_command("ip", "addr", "add", f"{address}/24", "dev", interface)
    host.run_command("ip", "link", "set", "lo", "up")
    host.set_link_state("up")
