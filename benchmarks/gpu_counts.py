"""The kernel launches, device synchronizations and sent bytes of a step that exchanges rows.

It needs no GPU: the GPU code runs on CPU tensors, with TRITON_INTERPRET=1. An operator counts as
one launch, though some start several kernels. Only the thread that feeds the GPU is counted, not
those that load and plan steps.
"""

import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import pyarrow.parquet as pq
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.interpreter import GridExecutor

from benchmarks.harness import print_figures
from benchmarks.zipf_data import build_identity_settings, create_zipf_log
from shardvec.sharding.comm.rendezvous import Rendezvous
from shardvec.sharding.comm.world import World
from shardvec.trainer.engine.loop import schedule_steps
from shardvec.trainer.models.registry import load_model
from shardvec.trainer.runs.state import TrainingProgress

# On a GPU, these tensor functions block the host until the device has finished its queue.
_SYNCHRONIZING_FUNCTIONS = {
    "item", "tolist", "cpu", "unique", "nonzero", "__int__", "__float__", "__bool__",
}  # fmt: skip
_WARMUP_STEP_COUNT = 64
_COUNTED_STEP_COUNT = 32
_EPOCHS = 99  # more than the steps need
_TIMEOUT_SECONDS = 60
_CLICK_ROW_COUNT = 1 << 19
_CLICK_TABLE_SIZE = 500_000
_CLICK_BATCH_SIZE = 8192


class OperationCounter:
    """The totals of `launches`, `waits` and `sent_mb`."""

    def __init__(self) -> None:
        self.totals = Counter[str]()
        self._wrapped_call_depth = 0

    def add_operations(self, name: str, count: int = 1) -> None:
        """Add to a total, unless a function from `wrap_function` is running."""
        if self._wrapped_call_depth == 0:
            self.totals[name] += count

    def wrap_function(self, function: Callable, launch_count: int) -> Callable:
        """Count each call of `function` as `launch_count` launches, whatever operators it runs."""

        def call_function(*args, **kwargs):
            self.add_operations("launches", launch_count)
            self._wrapped_call_depth += 1
            try:
                return function(*args, **kwargs)
            finally:
                self._wrapped_call_depth -= 1

        return call_function


class _LaunchCountingMode(TorchDispatchMode):
    """Counts the operators that would launch a kernel, and the bytes passed to collectives."""

    def __init__(self, counter: OperationCounter) -> None:
        super().__init__()
        self._counter = counter

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        has_no_kernel = func.is_view or "empty" in func.__name__ or func.namespace == "profiler"
        if not has_no_kernel:
            self._counter.add_operations("launches")
        if func.namespace == "c10d":
            sent_tensor = args[1] if "alltoall" in func.__name__ else args[0][0]
            self._counter.totals["sent_mb"] += sent_tensor.nbytes / 1e6  # in wrapped calls too
        return func(*args, **(kwargs or {}))


class _WaitCountingMode(TorchFunctionMode):
    """Counts the calls that would wait for the device."""

    def __init__(self, counter: OperationCounter) -> None:
        super().__init__()
        self._counter = counter

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "__name__", "") in _SYNCHRONIZING_FUNCTIONS:
            self._counter.add_operations("waits")
        return func(*args, **(kwargs or {}))


def report_step_counts(
    world: World, counter: OperationCounter, kind: str, settings: list[str]
) -> None:
    """Print the mean counts of a model's steps, after a warm-up."""
    model = load_model(kind, [*settings, f"train.epochs={_EPOCHS}"])
    data = model.load_or_prepare_data()
    task = model.create_task(world, data)
    epoch_size = data.summary.examples["train"]
    steps = task.train(schedule_steps(task, epoch_size, _EPOCHS, TrainingProgress()))
    list(islice(steps, _WARMUP_STEP_COUNT))
    counter.totals.clear()

    # A CUDA graph and a Triton kernel are each one launch, but many operators on a CPU.
    if graph := getattr(task, "step_graph", None):
        replay = counter.wrap_function(graph._captured.replay, launch_count=1)
        graph._captured = graph._captured._replace(replay=replay)
    run_triton_kernel = counter.wrap_function(GridExecutor.__call__, launch_count=1)
    with (
        patch.object(GridExecutor, "__call__", run_triton_kernel),
        _LaunchCountingMode(counter),
        _WaitCountingMode(counter),
    ):
        list(islice(steps, _COUNTED_STEP_COUNT))

    names = ["launches", "waits", "sent_mb"]
    print_figures(kind, **{name: counter.totals[name] / _COUNTED_STEP_COUNT for name in names})
    steps.close()


def create_word_input(directory: Path) -> list[str]:
    """Write a tiny corpus, and return the settings of an `sgns` job on it."""
    corpus = directory / "text"
    corpus.write_text("a b c d e f g h\n" * 64)
    return [
        f"data.train={corpus}",
        f"run_dir={directory}/words",
        "data.sample=0",
        "train.batch_size=32",
        "model.dim=8",
    ]


def create_click_input(directory: Path) -> list[str]:
    """Write a click log, and return the settings of a `dcnv2` job on it."""
    log = directory / "log.parquet"
    pq.write_table(create_zipf_log(_CLICK_ROW_COUNT, _CLICK_TABLE_SIZE), log)
    return [
        f"data.train={log}",
        f"run_dir={directory}/clicks",
        "data.label=label",
        "data.transform=log",
        *build_identity_settings(_CLICK_TABLE_SIZE),
        "model.dim=64",
        "model.hidden=[8]",
        "model.cross_rank=8",
        f"train.batch_size={_CLICK_BATCH_SIZE}",
    ]


def main() -> None:
    from shardvec.trainer.tasks.words.gpu import GpuTrainer

    world = World.from_rendezvous(Rendezvous.from_environment(), "cpu", _TIMEOUT_SECONDS)
    world = replace(world, uses_exchange=True, uses_gpu_code=True)
    counter = OperationCounter()
    # On a GPU, other threads plan the steps.
    plan_step = counter.wrap_function(GpuTrainer._plan_step, launch_count=0)

    with (
        patch.object(GpuTrainer, "_plan_step", plan_step),
        tempfile.TemporaryDirectory() as directory,
    ):
        report_step_counts(world, counter, "sgns", create_word_input(Path(directory)))
        report_step_counts(world, counter, "dcnv2", create_click_input(Path(directory)))


if __name__ == "__main__":
    main()
