"""Running `shardvec` commands in processes that are forked after the slow imports.

A new interpreter takes 5 s to import torch and TorchRec, and does so again for every rank. These
commands still have their own process, exit status, stdout and stderr. Tests of start-up itself,
such as which modules a command imports, use `tests.support.run_shardvec` instead.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

_PRELOADED_MODULES = [
    "shardvec.launch.cli",
    "shardvec.trainer.engine.training",
    "shardvec.trainer.models.registry",
    "shardvec.sharding.tables.sharded",
    "torch._dynamo",
    "torch.distributed.run",
]
_TIMEOUT_SECONDS = 240


def run_forked_shardvec(*arguments, status=0, torchrun_rank_count=None):
    """Run `shardvec <arguments>`, assert its exit status, and return a `CompletedProcess`.

    Args:
        arguments: The command's name, options and arguments.
        status: The expected exit status.
        torchrun_rank_count: If given, torchrun starts the command on this many ranks.
    """
    arguments = [str(argument) for argument in arguments]
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED_MODULES)

    with tempfile.TemporaryDirectory() as output_directory:
        stdout_path = Path(output_directory, "stdout")
        stderr_path = Path(output_directory, "stderr")
        process = context.Process(
            target=_run_in_child,
            args=(arguments, torchrun_rank_count, dict(os.environ), stdout_path, stderr_path),
        )
        process.start()
        try:
            process.join(_TIMEOUT_SECONDS)
        finally:
            process.kill()  # has no effect if it has exited
            process.join()
        result = subprocess.CompletedProcess(
            arguments, process.exitcode, stdout_path.read_text(), stderr_path.read_text()
        )

    assert result.returncode == status, result.stderr
    return result


def _run_in_child(arguments, torchrun_rank_count, environment, stdout_path, stderr_path):
    # The child has the test's working directory, but the fork server's environment and streams.
    os.environ.clear()
    os.environ.update(environment)
    _redirect_stream(sys.stdout, stdout_path)
    _redirect_stream(sys.stderr, stderr_path)

    script = find_spec("shardvec.__main__").origin
    if torchrun_rank_count:
        _run_under_torchrun(script, arguments, torchrun_rank_count)
    else:
        sys.argv = [script, *arguments]
        runpy.run_path(script, run_name="__main__")


def _redirect_stream(stream, path):
    with path.open("a") as file:
        os.dup2(file.fileno(), stream.fileno())


def _run_under_torchrun(script, arguments, rank_count):
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    options = [
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={rank_count}",
        "--start-method=fork",
        "--run-path",
    ]
    try:
        # Without the "--", torchrun would parse --nproc as an abbreviation of its own option.
        torchrun.run(torchrun.parse_args([*options, "--", script, *arguments]))
    except ChildFailedError:
        sys.exit(1)
