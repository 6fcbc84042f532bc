"""The all-reduce with which ranks agree, every few steps, on the loss and on what to do next."""

import time
from typing import NamedTuple

import numpy as np

from ...sharding.comm import clock
from ...sharding.comm.world import World
from ..tasks.task import LossSum

_PHASE_COUNT = 3  # data loading, row exchange, compute


class SyncResult(NamedTuple):
    """The same on every rank. It covers the steps since the previous sync."""

    loss: LossSum
    seconds: np.ndarray  # [ranks, 3]: spent on data loading, row exchange and compute
    should_stop: bool  # any rank was asked to stop
    should_save: bool  # every rank is ready to save


class StepSync:
    def __init__(self, world: World) -> None:
        self._world = world
        self._loss = LossSum(0, 0)
        self.restart_timer()

    def restart_timer(self) -> None:
        """Exclude the time since the last sync, such as a validation's, from the next one."""
        self._world.wait_for_device()
        clock.pop_elapsed_seconds()
        self._started_at = time.monotonic()

    def add_loss(self, loss: LossSum) -> None:
        self._loss = self._loss.merge_with(loss)

    def synchronize(self, is_stop_requested: bool, is_ready_to_save: bool) -> SyncResult:
        """Clocks and signals differ between ranks, so both decisions are votes."""
        world = self._world
        world.wait_for_device()
        data_seconds, exchange_seconds = clock.pop_elapsed_seconds()
        elapsed = time.monotonic() - self._started_at
        compute_seconds = max(elapsed - data_seconds - exchange_seconds, 0)
        seconds = np.zeros((world.size, _PHASE_COUNT))
        seconds[world.rank] = data_seconds, exchange_seconds, compute_seconds

        loss = [float(self._loss.total), float(self._loss.weight)]
        self._loss = LossSum(0, 0)
        sums = world.all_reduce_scalars([*loss, is_stop_requested, is_ready_to_save, *seconds.flat])
        total, weight, stop_votes, save_votes, *all_seconds = sums
        return SyncResult(
            loss=LossSum(total, weight),
            seconds=np.reshape(all_seconds, (-1, _PHASE_COUNT)),
            should_stop=stop_votes > 0,
            should_save=save_votes == world.size,
        )
