"""The life cycle of one rank, alone or under torchrun. A failed job prints one error message."""

import ctypes
import gc
import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import TYPE_CHECKING, NoReturn

from ..sharding.errors import UserError
from ..trainer.monitoring import logs
from .outcome import report_error

if TYPE_CHECKING:
    from ..sharding.comm.communicator import Communicator
    from ..sharding.comm.rendezvous import Rendezvous
    from ..sharding.comm.world import World
    from ..trainer.config.base import TrainConfig

# The exit status of a run that stopped on request and can be resumed (EX_TEMPFAIL).
STOPPED = 75

# Parameters of prctl(2) and mallopt(3).
_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

_MMAP_THRESHOLD_BYTES = 32 << 20
_TRIM_THRESHOLD_BYTES = 512 << 20
_GC_THRESHOLD_OBJECTS = 200_000


def is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


@cache
def get_rendezvous() -> "Rendezvous":
    """Return this process's rendezvous. The first call imports torch and creates it."""
    from ..sharding.comm.rendezvous import Rendezvous

    return Rendezvous.from_environment()


def join_world(settings: "TrainConfig", device: str | None = None) -> "World":
    """Connect to the other ranks, and start the watchdog that ends this rank if the job fails.

    Args:
        settings: The source of the device and of the timeout for collectives.
        device: A device to use instead of `settings.device`.
    """
    from ..sharding.comm.watchdog import start_watchdog
    from ..sharding.comm.world import World

    rendezvous = get_rendezvous()
    world = World.from_rendezvous(rendezvous, device or settings.device, settings.timeout_seconds)
    start_watchdog(world, rendezvous, partial(_report_failure_and_exit, rendezvous))
    return world


def create_communicator(load_settings: Callable[[], "TrainConfig"]) -> "Communicator":
    """Return a communicator for work that needs no device.

    A single process neither calls `load_settings` nor imports torch.
    """
    from ..sharding.comm.communicator import SINGLE_PROCESS

    if is_under_torchrun() and get_rendezvous().size > 1:
        return join_world(load_settings(), "cpu")
    return SINGLE_PROCESS


@contextmanager
def run_as_rank() -> Iterator[bool]:
    """Run the block as one rank of a job, and yield whether this is rank 0.

    If the block raises an exception, one rank reports it, and the ranks exit with status 1.
    """
    rank = 0
    if is_under_torchrun():
        # If torchrun is killed, an orphaned rank must not keep the run directory locked.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        rank = get_rendezvous().rank
    logs.configure_logging(quiet=rank > 0)

    try:
        yield rank == 0
    except Exception as error:
        if not is_under_torchrun() and isinstance(error, UserError | OSError):
            # This needs no rendezvous, whose creation would import torch.
            report_error(str(error))
            exit_immediately(1)
        # torchrun sends SIGTERM when the first rank exits, which could cut the report short.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _report_failure_and_exit(get_rendezvous(), error)


def exit_immediately(status: int) -> NoReturn:
    """Flush the output, and exit without the interpreter's shutdown.

    That shutdown is slow, and joins threads that may be blocked on ranks that have exited.
    """
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def tune_process() -> None:
    """Configure the allocators, OpenMP and the garbage collector for training.

    Call this before importing torch, which reads its environment variables only once.
    """
    # Huge pages avoid most of the TLB misses of random row accesses.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")

    # By default, OpenMP's threads spin 100 times as long, which starves a busy machine.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")

    # Let malloc reuse a step's temporaries, which the kernel would otherwise map and zero anew.
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
    libc.mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_BYTES)

    # With other start methods, Numba's lock starts a resource tracker, which reports it as leaked.
    multiprocessing.set_start_method("fork", force=True)

    # Importing torch and TorchRec creates a million objects, none of which are garbage.
    gc.set_threshold(_GC_THRESHOLD_OBJECTS)


def _report_failure_and_exit(rendezvous: "Rendezvous", error: Exception) -> NoReturn:
    """Exit with status 1. Only the first rank to fail reports its error."""
    message = _format_failure(rendezvous, error)
    if rendezvous.claim_failure():
        report_error(message)
    exit_immediately(1)


def _format_failure(rendezvous: "Rendezvous", error: Exception) -> str:
    """Return a short message if the cause of `error` is known, and its traceback otherwise."""
    from ..sharding.comm.rendezvous import is_collective_failure

    if isinstance(error, UserError | OSError):
        return str(error)

    if is_collective_failure(error):
        diagnosis = rendezvous.diagnose_collective_failure()
        if diagnosis:
            return f"{diagnosis} The same command resumes from the last checkpoint."

    notes = " ".join(getattr(error, "__notes__", []))
    if notes:
        first_line = str(error).partition("\n")[0]
        return f"Rank {rendezvous.rank} failed: {type(error).__name__}: {first_line} {notes}"
    return "".join(traceback.format_exception(error))
