"""The process groups of a distributed job, and the collectives that the trainer needs."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache
from typing import Any, Self, cast

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..errors import UserError
from . import batch_norm
from .communicator import Communicator
from .devices import choose_device
from .interfaces import choose_interface
from .rendezvous import Rendezvous

# In effect no timeout: the watchdog detects dead ranks.
_LONG_TIMEOUT = timedelta(days=7)
# Added to NCCL's timeout. Otherwise PyTorch's watchdog would abort the waiting ranks before
# `watchdog.py` has identified the rank that hangs.
_NCCL_GRACE_PERIOD = timedelta(minutes=1)
_NCCL_WARMUP_VALUES_PER_RANK = 1 << 18


@dataclass(frozen=True)
class World(Communicator):
    """A communicator over torch.distributed, together with this rank's device.

    Embedding rows and gradients use the default process group. Control messages and host arrays
    use two Gloo process groups: one with `timeout`, for training steps, and one with a practically
    unlimited timeout, for the collectives of `Communicator`.

    Attributes:
        device: The device that this rank trains on.
        timeout: How long a collective in a training step waits for other ranks.
        uses_exchange: Whether rows go through the all-to-all exchange. True for several ranks; set
            it on a single rank to test or benchmark the exchange.
        uses_gpu_code: Whether tasks run their GPU code. Set it on CPUs to test that code in
            Triton's interpreter.
        group: The process group for embedding rows, if it is not the default group.
    """

    rank: int
    size: int
    local_size: int
    device: torch.device
    timeout: timedelta
    uses_exchange: bool
    uses_gpu_code: bool
    _control_group: dist.ProcessGroup
    _long_timeout_group: dist.ProcessGroup
    group: dist.ProcessGroup | None = None

    @classmethod
    def from_process_group(cls, group: dist.ProcessGroup | None, device: torch.device) -> Self:
        """Wrap a process group that the user's program has created. None is the default group."""
        if not dist.is_initialized():
            raise UserError("Call torch.distributed.init_process_group first, as under torchrun.")

        ranks = dist.get_process_group_ranks(group or cast(dist.ProcessGroup, dist.group.WORLD))
        gloo_group: Any = dist.new_group(
            ranks, timeout=_LONG_TIMEOUT, backend="gloo", use_local_synchronization=True
        )
        world = cls(
            rank=dist.get_rank(group),
            size=len(ranks),
            local_size=len(ranks),  # Corrected below, with a collective of this instance.
            device=device,
            timeout=_LONG_TIMEOUT,
            uses_exchange=len(ranks) > 1,
            uses_gpu_code=device.type == "cuda",
            _control_group=gloo_group,
            _long_timeout_group=gloo_group,
            group=group,
        )
        hostname = os.uname().nodename
        return replace(world, local_size=world.all_gather_objects(hostname).count(hostname))

    @classmethod
    def from_rendezvous(
        cls, rendezvous: Rendezvous, device_name: str, timeout_seconds: float
    ) -> Self:
        """Choose this rank's device and initialize the job's process groups.

        Args:
            rendezvous: This rank's position in the job.
            device_name: The value of `train.device`: "auto", "cpu" or "cuda".
            timeout_seconds: The value of `train.timeout_seconds`.
        """
        device = choose_device(device_name, rendezvous)
        choose_interface(rendezvous)
        is_gpu = device.type == "cuda"
        timeout = timedelta(seconds=timeout_seconds)

        dist.init_process_group(
            "nccl" if is_gpu else "gloo",
            store=dist.PrefixStore("groups", rendezvous.store),
            rank=rendezvous.rank,
            world_size=rendezvous.size,
            timeout=timeout + _NCCL_GRACE_PERIOD if is_gpu else timeout,
        )
        if is_gpu and rendezvous.size > 1:
            _warm_up_nccl(device, rendezvous.size)

        return cls(
            rank=rendezvous.rank,
            size=rendezvous.size,
            local_size=rendezvous.local_size,
            device=device,
            timeout=timeout,
            uses_exchange=rendezvous.size > 1,
            uses_gpu_code=is_gpu,
            _control_group=_create_gloo_group(timeout),
            _long_timeout_group=_create_gloo_group(_LONG_TIMEOUT),
        )

    @property
    def has_gpu(self) -> bool:
        return self.device.type == "cuda"

    def get_free_gpu_bytes(self) -> int | None:
        """Release PyTorch's cached GPU memory and return the free bytes, or None on a CPU."""
        if not self.has_gpu:
            return None
        torch.cuda.empty_cache()
        free_bytes, _ = torch.cuda.mem_get_info(self.device)
        return free_bytes

    def wait_for_device(self) -> None:
        if self.has_gpu:
            torch.cuda.synchronize(self.device)

    def copy_for_background_thread(self) -> Self:
        """Return a copy whose `Communicator` collectives use a separate process group.

        All ranks must call a group's collectives in the same order, so threads cannot share one.
        """
        return replace(self, _long_timeout_group=_get_background_group())

    def all_reduce_scalars(self, values: Sequence[float]) -> list[float]:
        """Sum `values` over ranks in float64. Unlike `all_reduce_sum`, this applies `timeout`."""
        totals = torch.tensor(values, dtype=torch.float64)
        if self.size > 1:
            dist.all_reduce(totals, group=self._control_group)
        return totals.tolist()

    def all_to_all_rows(self, rows: np.ndarray) -> np.ndarray:
        """Send row i of `rows`, of shape `[size, ...]`, to rank i. Return a row from each rank."""
        send_buffer = torch.from_numpy(np.ascontiguousarray(rows))
        receive_buffer = torch.tensor(rows)
        if self.size > 1:
            dist.all_to_all_single(receive_buffer, send_buffer, group=self._control_group)
        return receive_buffer.numpy()

    def all_gather_objects[T](self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self._long_timeout_group)
        return values

    def exchange_rows(self, destinations: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
        if self.size == 1:
            return list(arrays)

        # NumPy's stable sort is a radix sort for 16-bit keys.
        order = destinations.astype(np.uint16).argsort(stable=True)
        send_counts = np.bincount(destinations, minlength=self.size)
        one_per_rank = np.ones(self.size, int)
        receive_counts = self._send_rows(send_counts, one_per_rank, one_per_rank)
        return [self._send_rows(array[order], send_counts, receive_counts) for array in arrays]

    def all_reduce_in_place(self, values: np.ndarray) -> np.ndarray:
        """Sum a large array over ranks in place, and return it."""
        if self.size > 1:
            dist.all_reduce(torch.from_numpy(values), group=self._long_timeout_group)
        return values

    def wrap_data_parallel(self, module: nn.Module) -> nn.Module:
        """Wrap `module` so that its gradients are summed over ranks, like those of the tables."""
        batch_norm.synchronize_batch_norm(module)
        if not self.uses_exchange or not list(module.parameters()):
            return module

        # `find_unused_parameters` also stops DDP from rebuilding its gradient buckets after the
        # first step, which would make a resumed run round differently.
        ddp_module = DistributedDataParallel(
            module, gradient_as_bucket_view=True, find_unused_parameters=True
        )
        ddp_module.register_comm_hook(None, _sum_gradient_bucket)
        return ddp_module

    def sum_gradients(self, module: nn.Module) -> None:
        """Sum the gradients of `module` over ranks in one all-reduce, after the backward pass.

        This is the alternative to `wrap_data_parallel` for a module that is not wrapped in DDP.
        """
        gradients = [
            parameter.grad for parameter in module.parameters() if parameter.grad is not None
        ]
        if not self.uses_exchange or not gradients:
            return

        flat_gradients = torch.cat([gradient.flatten() for gradient in gradients])
        dist.all_reduce(flat_gradients)
        chunks = flat_gradients.split([gradient.numel() for gradient in gradients])
        sums = [chunk.view_as(gradient) for chunk, gradient in zip(chunks, gradients, strict=True)]
        torch._foreach_copy_(gradients, sums)

    def _send_rows(
        self, rows: np.ndarray, send_counts: np.ndarray, receive_counts: np.ndarray
    ) -> np.ndarray:
        """Run an all-to-all on `rows`, which are sorted by destination. Counts are rows per rank.

        The rows are sent as bytes, so they can have any dtype.
        """
        row_shape = rows.shape[1:]
        row_bytes = rows.itemsize * math.prod(row_shape)
        received_rows = np.empty((receive_counts.sum(), *row_shape), rows.dtype)
        dist.all_to_all_single(
            _view_as_bytes(received_rows),
            _view_as_bytes(rows),
            output_split_sizes=(receive_counts * row_bytes).tolist(),
            input_split_sizes=(send_counts * row_bytes).tolist(),
            group=self._long_timeout_group,
        )
        return received_rows


def _view_as_bytes(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array.ravel().view(np.uint8))


def _sum_gradient_bucket(_: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """A DDP communication hook that sums gradients. The default hook averages them."""
    work = dist.all_reduce(bucket.buffer(), async_op=True)
    return work.get_future().then(lambda future: future.value()[0])


def _create_gloo_group(timeout: timedelta) -> dist.ProcessGroup:
    return cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=timeout))


@cache
def _get_background_group() -> dist.ProcessGroup:
    return _create_gloo_group(_LONG_TIMEOUT)


def _warm_up_nccl(device: torch.device, rank_count: int) -> None:
    """Run NCCL's first collectives, which allocate gigabytes, before GPU memory is planned."""
    values = torch.zeros(rank_count * _NCCL_WARMUP_VALUES_PER_RANK, device=device)
    dist.all_to_all_single(torch.empty_like(values), values)
    dist.all_reduce(values)
    torch.cuda.synchronize(device)
