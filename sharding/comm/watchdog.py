"""Detection of dead ranks and hung GPU collectives.

Host collectives wait for slow work without a practical timeout, so each rank sends heartbeats and
monitors those of the next rank. PyTorch's watchdog does not suffice: it cannot observe collectives
inside CUDA graphs, and it reports the waiting ranks rather than the one that hangs.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

import torch
import torch.distributed as dist

from .rendezvous import Rendezvous
from .streams import get_collective_streams
from .world import World

_PROBE_INTERVAL_SECONDS = 1
_MIN_TIMEOUT_SECONDS = 10
# An additional wait after a timeout, in case it was this process that was suspended.
_GRACE_SECONDS = 2 * _PROBE_INTERVAL_SECONDS


def start_watchdog(
    world: World, rendezvous: Rendezvous, on_timeout: Callable[[Exception], None]
) -> None:
    """Start daemon threads that monitor the next rank and this rank's GPU.

    Args:
        world: The ranks. A single rank is not monitored.
        rendezvous: Provides the store that carries the heartbeats.
        on_timeout: Called on a daemon thread if either is unresponsive for `world.timeout`.
    """
    if world.size == 1:
        return

    timeout_seconds = max(world.timeout.total_seconds(), _MIN_TIMEOUT_SECONDS)
    timeout_seconds += _PROBE_INTERVAL_SECONDS
    probes = [rendezvous.exchange_heartbeats()]
    if world.has_gpu:
        probes.append(_probe_gpu(world))

    # A probe can block forever, so a second thread enforces its timeout.
    for probe in probes:
        responded = threading.Event()
        threading.Thread(target=_run_probe, args=(probe, responded), daemon=True).start()
        threading.Thread(
            target=_enforce_timeout, args=(responded, timeout_seconds, on_timeout), daemon=True
        ).start()


def _run_probe(probe: Iterator[bool], responded: threading.Event) -> None:
    with suppress(dist.DistError):  # `_enforce_timeout` reports the missing responses.
        for is_alive in probe:
            if is_alive:
                responded.set()
            time.sleep(_PROBE_INTERVAL_SECONDS)


def _enforce_timeout(
    responded: threading.Event, timeout_seconds: float, on_timeout: Callable[[Exception], None]
) -> None:
    while responded.wait(timeout_seconds) or responded.wait(_GRACE_SECONDS):
        responded.clear()
    on_timeout(dist.DistBackendError("Waiting for another rank timed out."))


def _probe_gpu(world: World) -> Iterator[bool]:
    """Yield True each time the streams that run collectives have completed their queued work."""
    torch.cuda.set_device(world.device)
    while True:
        for stream in get_collective_streams(world.device):
            stream.record_event(torch.cuda.Event(blocking=True)).synchronize()
        yield True
