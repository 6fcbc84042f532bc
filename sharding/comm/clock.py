"""Timers for the time that a rank spends waiting for data and exchanging rows."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Literal

import torch

Activity = Literal["data", "exchange"]

_MILLISECONDS_PER_SECOND = 1000

# The timers are global, because autograd calls the collectives and cannot pass a timer to them.
_elapsed_seconds = {"data": 0.0, "exchange": 0.0}
_gpu_intervals: list[tuple[Activity, torch.cuda.Event, torch.cuda.Event]] = []


@contextmanager
def measure_time(activity: Activity, *, on_gpu: bool = False) -> Iterator[None]:
    """Add the duration of the block to the timer of `activity`.

    Args:
        activity: The timer to add to.
        on_gpu: Whether to measure the current CUDA stream, which runs asynchronously, rather than
            the host.
    """
    if not on_gpu:
        start_time = time.monotonic()
        yield
        _elapsed_seconds[activity] += time.monotonic() - start_time
    elif torch.cuda.is_current_stream_capturing():
        yield  # Events that are captured in a CUDA graph cannot be timed.
    else:
        start_event = _record_timing_event()
        yield
        _gpu_intervals.append((activity, start_event, _record_timing_event()))


def measure_data_wait[T](items: Iterable[T]) -> Iterator[T]:
    """Yield `items` unchanged, and add the wait for each one to the "data" timer."""
    start_time = time.monotonic()
    for item in items:
        _elapsed_seconds["data"] += time.monotonic() - start_time
        yield item
        start_time = time.monotonic()


def pop_elapsed_seconds() -> tuple[float, float]:
    """Return the seconds on the "data" and "exchange" timers, and reset both.

    On a GPU, the caller must synchronize the device first.
    """
    for activity, start_event, stop_event in _gpu_intervals:
        milliseconds = start_event.elapsed_time(stop_event)
        _elapsed_seconds[activity] += milliseconds / _MILLISECONDS_PER_SECOND
    _gpu_intervals.clear()

    data_seconds = _elapsed_seconds["data"]
    exchange_seconds = _elapsed_seconds["exchange"]
    _elapsed_seconds.update(data=0, exchange=0)
    return data_seconds, exchange_seconds


def _record_timing_event() -> torch.cuda.Event:
    return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))
