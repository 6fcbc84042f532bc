"""Recording of a PyTorch profiler trace over a few training steps."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import profiler

_SKIPPED_STEPS = 4  # the first steps compile kernels and allocate memory


@contextmanager
def record_trace(step_count: int, path: Path) -> Iterator[Callable[[], None]]:
    """Profile `step_count` steps, and write a trace that Perfetto and Chrome can open to `path`.

    Yields:
        A function to call after each step. If `step_count` is 0, it does nothing.
    """
    if not step_count:
        yield lambda: None
        return

    def export_trace(profile: profiler.profile) -> None:
        profile.export_chrome_trace(str(path))

    schedule = profiler.schedule(wait=_SKIPPED_STEPS, warmup=1, active=step_count, repeat=1)
    with profiler.profile(schedule=schedule, on_trace_ready=export_trace) as profile:
        yield profile.step
