"""Timing and profiling steps as the training loop drives them, but without its checkpoints."""

import gc
import time
from collections import Counter
from collections.abc import Iterator
from itertools import islice

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks.harness import print_figures
from shardvec.sharding.comm.world import World
from shardvec.trainer.data.prepared import PreparedDataset
from shardvec.trainer.engine.loop import GPU_STEPS_PER_SYNC, schedule_steps
from shardvec.trainer.runs.state import TrainingProgress
from shardvec.trainer.tasks.model import ModelDefinition

_PROFILED_STEP_COUNT = 32
_LISTED_KERNEL_COUNT = 12
_KERNEL_NAME_LENGTH = 100


def measure_step_seconds(world: World, steps: Iterator[object], step_count: int) -> float:
    """Run `step_count` steps, and return their mean time."""
    world.wait_for_device()
    started = time.monotonic()
    for number, _ in enumerate(islice(steps, step_count), 1):
        if number % GPU_STEPS_PER_SYNC == 0:
            world.wait_for_device()
    world.wait_for_device()
    assert number == step_count
    return (time.monotonic() - started) / step_count


class RunningJob:
    def __init__(self, model: ModelDefinition, world: World, data: PreparedDataset) -> None:
        gc.collect()  # frees the previous job's tables
        self.world = world
        self.task = model.create_task(world, data)
        epoch_size = data.summary.examples["train"]
        steps = schedule_steps(self.task, epoch_size, model.config.train.epochs, TrainingProgress())
        self.steps = self.task.train(steps)

    def run_steps(self, step_count: int) -> float:
        """Return the mean time of the next `step_count` steps."""
        return measure_step_seconds(self.world, self.steps, step_count)

    def report_exchange(self, name: str, step_count: int) -> None:
        """Report the step of a single rank that sends its rows to itself."""
        rows_before = self.task.tables.count_served_rows()
        seconds = self.run_steps(step_count)
        row_count = (self.task.tables.count_served_rows() - rows_before) / step_count
        print_figures(f"{name}, exchange forced on", step_ms=1000 * seconds, rows=row_count)

    def report_kernels(self, name: str, step_seconds: float) -> None:
        """List the slowest kernels. `step_seconds` was measured without the profiler."""
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            self.run_steps(_PROFILED_STEP_COUNT)
        microseconds = Counter[str]()
        for event in profiler.events():
            if event.device_type == DeviceType.CUDA:
                microseconds[event.name] += event.device_time / _PROFILED_STEP_COUNT
        kernel_seconds = microseconds.total() / 1e6
        print_figures(
            name, kernel_ms=1000 * kernel_seconds, busy_fraction=kernel_seconds / step_seconds
        )
        for kernel, duration in microseconds.most_common(_LISTED_KERNEL_COUNT):
            print(f"  {duration:7.1f} us  {kernel[:_KERNEL_NAME_LENGTH]}")
