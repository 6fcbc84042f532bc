"""CUDA streams that prepare later steps while the main stream trains. CPUs run the work inline."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch

_MAX_QUEUED_STEPS = 2
_HIGH_PRIORITY = -1


def get_collective_streams(device: torch.device) -> list[torch.cuda.Stream]:
    """Return the streams that wait for collectives, and so stall if another rank does."""
    return [torch.cuda.default_stream(device), _get_side_stream(device)]


class SideStream:
    """The auxiliary streams of a device. The main stream is the one current at construction.

    The side stream runs exchanges. Loader threads have two more streams, so that their kernels
    are never queued behind an exchange, and their copies never behind a kernel.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._device_module = torch.get_device_module(device)
        self._main_stream = self._device_module.current_stream(device)
        self._side_stream = _get_side_stream(device)
        self._side_stream.wait_stream(self._main_stream)
        self._copy_stream = self._device_module.Stream(priority=_HIGH_PRIORITY)
        self._loader_stream = self._device_module.Stream(priority=_HIGH_PRIORITY)
        self._step_events: deque[torch.cuda.Event] = deque()

    @contextmanager
    def use_side_stream(self, *inputs_from_main: torch.Tensor) -> Iterator[None]:
        """Queue the block's work on the side stream.

        The side stream waits for the main stream only if `inputs_from_main` are given.
        """
        if inputs_from_main:
            _transfer_tensors(inputs_from_main, self._main_stream, self._side_stream)
        with self._use_stream(self._side_stream):
            yield

    @contextmanager
    def use_loader_stream(self) -> Iterator[list[torch.Tensor]]:
        """Run the block on the loader stream, and block the calling thread until it has finished.

        Yields:
            A list for the block's outputs, which the main and side streams may then use.
        """
        with self._run_and_wait(self._loader_stream) as outputs:
            yield outputs

    def limit_queued_steps(self) -> None:
        """Keep the host at most a few steps ahead of the GPU, since each queued step holds memory.

        Call it once per step.
        """
        if self._device.type != "cuda":
            return
        self._step_events.append(self._side_stream.record_event())
        if len(self._step_events) > _MAX_QUEUED_STEPS:
            self._step_events.popleft().synchronize()

    def transfer_to_main(self, *tensors: torch.Tensor) -> None:
        """Make the main stream wait for the side stream, which has produced `tensors`."""
        _transfer_tensors(tensors, self._side_stream, self._main_stream)

    def allocate_host_array(self, shape: int | tuple[int, ...], dtype: type) -> np.ndarray:
        """Allocate host memory for an upload. For a GPU it comes from torch's pinned pool."""
        if self._device.type == "cpu":
            return np.empty(shape, dtype)
        torch_dtype = getattr(torch, np.dtype(dtype).name)
        with torch.cuda.device(self._device):
            return torch.empty(shape, dtype=torch_dtype, pin_memory=True).numpy()

    def upload(self, arrays: Sequence[np.ndarray]) -> list[torch.Tensor]:
        """Copy `arrays` to the device. Only the calling thread waits for the copies."""
        tensors = [torch.from_numpy(np.require(array, requirements="W")) for array in arrays]
        with self._run_and_wait(self._copy_stream) as copies:
            copies += [tensor.to(self._device, non_blocking=True) for tensor in tensors]
        return copies

    @contextmanager
    def _run_and_wait(self, stream: torch.cuda.Stream) -> Iterator[list[torch.Tensor]]:
        outputs: list[torch.Tensor] = []
        with self._use_stream(stream):
            yield outputs
        if self._device.type == "cuda":
            stream.record_event(torch.cuda.Event(blocking=True)).synchronize()
        _record_stream(outputs, self._main_stream)
        _record_stream(outputs, self._side_stream)

    @contextmanager
    def _use_stream(self, stream: torch.cuda.Stream) -> Iterator[None]:
        # A new thread's current device is GPU 0, where leaving the block would create a context.
        self._device_module.set_device(self._device)
        with self._device_module.stream(stream):
            yield


@cache
def _get_side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.get_device_module(device).Stream(priority=_HIGH_PRIORITY)


def _transfer_tensors(
    tensors: Sequence[torch.Tensor], producer: torch.cuda.Stream, consumer: torch.cuda.Stream
) -> None:
    consumer.wait_stream(producer)
    _record_stream(tensors, consumer)


def _record_stream(tensors: Sequence[torch.Tensor], stream: torch.cuda.Stream) -> None:
    """Keep the allocator from reusing the memory of `tensors` while `stream` may still read it."""
    for tensor in tensors:
        if tensor.is_cuda:
            tensor.record_stream(stream)
