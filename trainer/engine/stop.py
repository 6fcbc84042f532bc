"""Requests to stop training: SIGINT, SIGTERM, or a file in the run directory."""

import signal
import threading
import time
from pathlib import Path
from typing import Any, Self

_POLL_INTERVAL_SECONDS = 0.2  # the file may be on a network file system


class StopRequest:
    """Records a request without acting on it. The ranks then agree on a step at which to save."""

    def __init__(self, stop_file: Path | None) -> None:
        self._stop_file = stop_file
        self._is_requested = False
        self._next_poll_at = 0.0
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous_handlers[number] = signal.signal(number, self._handle_signal)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)

    def poll(self) -> bool:
        """Return whether a stop has been requested."""
        if self._stop_file and time.monotonic() >= self._next_poll_at:
            self._next_poll_at = time.monotonic() + _POLL_INTERVAL_SECONDS
            self._is_requested |= self._stop_file.exists()
        return self._is_requested

    def _handle_signal(self, *_: object) -> None:
        self._is_requested = True
