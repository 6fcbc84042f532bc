"""Starting a command's ranks on this host, through torchrun."""

import logging
import os
import signal
import sys
from collections.abc import Sequence

from ..sharding.errors import UserError
from .worker import is_under_torchrun, run_as_rank

# How long the ranks have to save after Ctrl-C or SIGTERM. torchrun's default is 30 seconds.
_SHUTDOWN_TIMEOUT_SECONDS = 3600
# By the shell's convention, a process that signal N ends has the exit status 128 + N.
_SIGNAL_STATUS_OFFSET = 128


def relaunch_command(rank_count: int) -> int:
    """Run this process's command line on `rank_count` ranks, and return the exit status."""
    if is_under_torchrun():
        with run_as_rank():  # so that only one rank reports the error
            raise UserError(
                f"torchrun has already started the ranks. Leave out --nproc={rank_count}."
            )

    # The ranks must not relaunch the command again. The last value of a repeated option wins.
    arguments = sys.argv[1:]
    end_of_options = arguments.index("--") if "--" in arguments else len(arguments)
    arguments.insert(end_of_options, "--nproc=1")
    return _launch_ranks(rank_count, arguments)


def _launch_ranks(rank_count: int, arguments: Sequence[str]) -> int:
    """Run `shardvec <arguments>` under torchrun, on loopback only, and return the exit status."""
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    from ..sharding.comm.rendezvous import LOOPBACK_ADDRESS, start_loopback_store

    # The ranks report their failures in one message, to which torchrun would add pages of logs.
    logging.getLogger("torch.distributed").setLevel(logging.CRITICAL)
    logging.disable(logging.ERROR)
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(_SHUTDOWN_TIMEOUT_SECONDS))

    store = start_loopback_store()
    options = [
        f"--nproc-per-node={rank_count}",
        f"--master-addr={LOOPBACK_ADDRESS}",
        f"--master-port={store.port}",
    ]
    try:
        torchrun.run(torchrun.parse_args([*options, "-m", "--", "shardvec", *arguments]))
    except SignalException as error:
        return _SIGNAL_STATUS_OFFSET + error.sigval
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        # A rank that a signal killed could not report it. SIGTERM is how torchrun ends the others.
        if failure.exitcode < 0 and failure.exitcode != -signal.SIGTERM:
            hint = " It may have run out of memory." if failure.exitcode == -signal.SIGKILL else ""
            raise UserError(f"Rank {rank} was ended by {failure.signal_name()}.{hint}") from None
        return 1
    return 0
