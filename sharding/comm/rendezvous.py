"""Rank discovery through torchrun's key-value store, and agreement on the cause of a failure."""

import os
import re
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import torch.distributed as dist

LOOPBACK_ADDRESS = "127.0.0.1"

# How long the ranks whose collective failed wait for each other before naming the missing ranks.
_FAILURE_REPORT_TIMEOUT_SECONDS = 10
_FAILURE_REPORT_POLL_SECONDS = 0.1
_STORE_TIMEOUT_SECONDS = 5
_HANDSHAKE_POLL_SECONDS = 0.001

# Gloo raises RuntimeError for lost connections and timeouts, and not every message mentions Gloo.
_GLOO_FAILURE_PATTERN = re.compile(
    "gloo|pair closure|(closed|reset) by peer|Timed out waiting", re.IGNORECASE
)


@dataclass(frozen=True)
class Rendezvous:
    """A rank's position in the job, and the key-value store that all ranks share.

    Attributes:
        store: The store, with keys that are private to this attempt of the job.
        rank: This process's index among all ranks.
        size: The number of ranks.
        local_rank: This process's index among the ranks on its host.
        local_size: The number of ranks on this host.
    """

    store: dist.Store
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @classmethod
    def from_environment(cls) -> Self:
        """Connect to the ranks that torchrun started. Without torchrun, this is the only rank."""
        if not dist.is_torchelastic_launched():
            return cls(dist.HashStore())

        store, rank, size = next(dist.rendezvous("env://"))
        attempt_id = _agree_on_attempt_id(store, rank, size)
        return cls(
            store=dist.PrefixStore(attempt_id, store),
            rank=rank,
            size=size,
            local_rank=int(os.environ["LOCAL_RANK"]),
            local_size=int(os.environ["LOCAL_WORLD_SIZE"]),
        )

    def exchange_heartbeats(self) -> Iterator[bool]:
        """Send one heartbeat per iteration, and yield whether the next rank has sent a new one."""
        store = self.store.clone()
        next_rank = (self.rank + 1) % self.size
        previous_count = 0
        while True:
            store.add(f"beats/{self.rank}", 1)
            count = _read_heartbeat_count(store, next_rank)
            yield count > previous_count
            previous_count = count

    def claim_failure(self) -> bool:
        """Return True only on the first rank that fails, which is the one to report its error.

        If the store is unreachable, return True on the first rank of each host.
        """
        failure_count = _query_store(lambda: self.store.add("failures", 1), _STORE_TIMEOUT_SECONDS)
        if failure_count is None:
            return self.local_rank == 0
        return failure_count == 1

    def diagnose_collective_failure(self) -> str | None:
        """After a collective has failed, return a message that names the lost ranks, if any."""
        timeout_seconds = _FAILURE_REPORT_TIMEOUT_SECONDS + _STORE_TIMEOUT_SECONDS
        missing_ranks = _query_store(self._find_missing_ranks, timeout_seconds)
        if missing_ranks is None:
            hostname = socket.gethostname()
            master = os.environ.get("MASTER_ADDR", "the first host")
            return f"{hostname} has lost {master}: its job ended, or the network is cut."
        if not missing_ranks:
            return None

        rank_list = ", ".join(str(rank) for rank in missing_ranks)
        message = f"Rank {rank_list} died or stopped responding"
        if self.local_size < self.size:
            message += ", or the network is cut"
        return f"{message}."

    def _find_missing_ranks(self) -> list[int]:
        """Return the ranks that do not report the failed collective too.

        If some of them have also stopped sending heartbeats, return only those.
        """
        store = self.store
        deadline = time.monotonic() + _FAILURE_REPORT_TIMEOUT_SECONDS
        store.set(f"present/{self.rank}", "")
        missing_ranks = list(range(self.size))
        initial_counts = [_read_heartbeat_count(store, rank) for rank in missing_ranks]

        # Stop waiting once another rank has reported a cause, or only one candidate remains.
        while time.monotonic() < deadline and not store.check(["failures"]):
            missing_ranks = [rank for rank in missing_ranks if not store.check([f"present/{rank}"])]
            if len(missing_ranks) <= 1:
                break
            time.sleep(_FAILURE_REPORT_POLL_SECONDS)

        unresponsive_ranks = [
            rank
            for rank in missing_ranks
            if _read_heartbeat_count(store, rank) == initial_counts[rank]
        ]
        return unresponsive_ranks or missing_ranks


def is_collective_failure(error: BaseException) -> bool:
    """Return whether `error` reports a lost connection or a timeout in a collective operation."""
    if isinstance(error, dist.DistError):
        return True
    return isinstance(error, RuntimeError) and bool(_GLOO_FAILURE_PATTERN.search(str(error)))


def start_loopback_store() -> dist.TCPStore:
    """Start a store on a free loopback port, for torchrun to reuse.

    The store that torchrun would start itself listens on every interface.
    """
    listener = socket.create_server((LOOPBACK_ADDRESS, 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(
        LOOPBACK_ADDRESS,
        port,
        is_master=True,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )


def _read_heartbeat_count(store: dist.Store, rank: int) -> int:
    return store.add(f"beats/{rank}", 0)  # Unlike `get`, `add` does not block on a missing key.


def _query_store[T](query: Callable[[], T], timeout_seconds: float) -> T | None:
    """Return `query()`, or None if the store is unreachable.

    A store that has exited raises an error, but one behind a network partition never responds,
    so the query runs on a daemon thread.
    """
    results: list[T] = []

    def run_query() -> None:
        with suppress(dist.DistError):
            results.append(query())

    thread = threading.Thread(target=run_query, daemon=True)
    thread.start()
    thread.join(timeout_seconds)
    return results[0] if results else None


def _agree_on_attempt_id(store: dist.Store, rank: int, size: int) -> str:
    """Return an id that all ranks share and that is unique to this start of the job.

    torchrun's store survives a restart with the failed attempt's keys, and its restart count
    differs between hosts. So each rank requests the id from rank 0 under a random nonce, which
    cannot match a stale response. The id is rank 0's nonce.
    """
    nonce = uuid.uuid4().hex
    if rank > 0:
        store.set(f"asking/{rank}", nonce)
        attempt_id = store.get(f"answer/{nonce}").decode()
        store.set(f"{attempt_id}/joined/{rank}", "")
        return attempt_id

    for peer in range(1, size):
        # The request may be a stale one, so respond until the peer acknowledges.
        while not store.check([f"{nonce}/joined/{peer}"]):
            peer_nonce = store.get(f"asking/{peer}").decode()
            store.set(f"answer/{peer_nonce}", nonce)
            time.sleep(_HANDSHAKE_POLL_SECONDS)
    return nonce
