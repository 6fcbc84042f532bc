"""The training loop, which all models share."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing

from ...sharding.checkpoint.saver import CheckpointSaver
from ...sharding.checkpoint.writer import CheckpointContents
from ...sharding.errors import DivergedError
from ..config.base import Config
from ..monitoring.progress import ProgressReporter
from ..monitoring.traces import record_trace
from ..runs.mirroring import get_mirror
from ..runs.run_directory import RunDirectory
from ..runs.state import TrainingProgress
from ..tasks.task import Step, Task
from .step_sync import StepSync
from .stop import StopRequest

# A sync reads the loss, which blocks the host until the GPU's queue is empty.
GPU_STEPS_PER_SYNC = 64
# Takes the completed fraction of the run and its validation score. Returns whether to stop it.
Pruner = Callable[[float, float], bool]


def run_training_loop(
    config: Config,
    task: Task,
    epoch_size: int,
    position: TrainingProgress,
    get_contents: Callable[[], CheckpointContents],
    increment_number: int = 0,
    should_prune: Pruner | None = None,
) -> bool:
    """Train until the run is finished or is asked to stop. Both end with a checkpoint.

    Args:
        config: The resolved config.
        task: Performs the steps and the validations.
        epoch_size: The number of training examples, over all ranks.
        position: Where to start. It is advanced in place.
        get_contents: Returns what a checkpoint holds besides the tables.
        increment_number: For the log; 0 if the run is not incremental.
        should_prune: Called after each validation.

    Returns:
        Whether it was asked to stop.
    """
    world = task.tables.world
    run = RunDirectory(config.run_dir)
    epochs = config.train.epochs
    saving = config.checkpoint
    saver = CheckpointSaver(
        task.tables, run.checkpoints, saving.keep, saving.overlap, get_mirror(config)
    )
    started_at = time.monotonic() - position.train_seconds
    saved_at = time.monotonic()
    step_sync = StepSync(world)
    steps_per_sync = GPU_STEPS_PER_SYNC if world.uses_gpu_code else 1

    with (
        StopRequest(run.stop_request if world.is_rank_zero else None) as stop_request,
        ProgressReporter(
            run, position, epoch_size, epochs, increment_number, is_enabled=world.is_rank_zero
        ) as reporter,
        record_trace(config.train.trace_steps, run.logs / f"trace-{world.rank}.json") as trace_step,
        closing(task.train(schedule_steps(task, epoch_size, epochs, position))) as trained_steps,
    ):
        for step, loss in trained_steps:
            position.advance(step.examples)
            step_sync.add_loss(loss)
            trace_step()

            should_validate = task.should_validate_after(step)
            should_stop = position.step == config.train.stop_at_step
            must_sync = should_validate or should_stop or step.examples.stop == epoch_size
            if position.step % steps_per_sync and not must_sync:
                continue

            saver.raise_if_failed()
            is_save_due = time.monotonic() - saved_at >= saving.every_seconds
            synced = step_sync.synchronize(
                stop_request.poll(), is_save_due and saver.poll_readiness()
            )
            position.add_loss(*synced.loss)
            if not math.isfinite(synced.loss.total):
                saver.wait_for_save()
                raise DivergedError(
                    f"Training diverged: the loss at step {position.step} is not a number. "
                    f"Lower train.lr (now {config.train.lr}). No checkpoint was harmed."
                )

            validation = task.validate() if should_validate else None
            is_best = validation and position.record_validation(
                validation.metrics, task.selection_metric
            )
            if validation and should_prune:
                progress = position.examples / (epochs * epoch_size)
                should_stop |= should_prune(progress, validation.metrics[task.selection_metric])
            should_stop |= synced.should_stop
            is_last = should_stop or position.is_finished(config.train, epoch_size)

            position.train_seconds = time.monotonic() - started_at
            reporter.report_step(position, synced.loss, synced.seconds, validation, is_last)
            if is_last or is_best or synced.should_save:
                saver.save_checkpoint(get_contents(), wait=is_last)
                saved_at = time.monotonic()
            if is_last:
                return should_stop
            step_sync.restart_timer()
    return False


def schedule_steps(
    task: Task, epoch_size: int, epochs: int, start: TrainingProgress
) -> Iterator[Step]:
    """Yield the steps from `start` to the end of the last epoch."""
    step_number = start.step - start.first_step
    examples_done = start.examples
    total_examples = epochs * epoch_size
    while examples_done < total_examples:
        epoch, offset = divmod(examples_done, epoch_size)
        remaining = epoch_size - offset
        max_size = task.get_step_size(examples_done)
        # An epoch's last two steps split the remainder evenly, because a tiny batch is noisy.
        size = remaining if remaining <= max_size else min(max_size, (remaining + 1) // 2)
        progress = (examples_done + size / 2) / total_examples
        yield Step(step_number, epoch, range(offset, offset + size), progress)
        step_number += 1
        examples_done += size
