"""Display of training progress, and its recording in metrics.jsonl and TensorBoard."""

import logging
import time
from typing import Any, Self

import numpy as np
from rich import progress
from rich.console import Console

from ..runs.run_directory import RunDirectory
from ..runs.state import TrainingProgress
from ..tasks.task import LossSum, ValidationResult
from .logs import format_metrics
from .tensorboard import TensorBoardWriter

log = logging.getLogger(__name__)

_LOG_INTERVAL_SECONDS = 5
_MIN_RECORDS_PER_RUN = 50  # so that a short run has a loss curve too


class ProgressReporter:
    """A context manager that shows a progress bar on a terminal, and logs lines elsewhere.

    Args:
        run: The run whose metrics are recorded.
        initial_progress: The progress at which training starts or resumes.
        epoch_size: The number of examples per epoch.
        epoch_count: The total number of epochs.
        increment: The number of the current increment, or 0 if the run has no increments.
        is_enabled: Whether to report anything. It is true only on rank 0.
    """

    # The progress at the previous record, and the sums accumulated since then.
    _interval_start: TrainingProgress
    _interval_loss: LossSum
    _interval_seconds: np.ndarray

    def __init__(
        self,
        run: RunDirectory,
        initial_progress: TrainingProgress,
        epoch_size: int,
        epoch_count: int,
        increment: int,
        *,
        is_enabled: bool,
    ) -> None:
        self._run = run
        self._epoch_size = epoch_size
        self._epoch_count = epoch_count
        self._total_examples = epoch_count * epoch_size
        self._increment = increment
        self._next_log_time = time.monotonic() + _LOG_INTERVAL_SECONDS
        self._start_interval(initial_progress)

        self._tensorboard = None
        if is_enabled:
            self._tensorboard = TensorBoardWriter(run.tensorboard, run.read_metrics())
        self._bar = _create_progress_bar(is_enabled)
        self._bar_task = self._bar.add_task(
            "", total=self._total_examples, completed=initial_progress.examples
        )

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()
        if self._tensorboard:
            self._tensorboard.close()

    def report_step(
        self,
        position: TrainingProgress,
        loss: LossSum,
        seconds: np.ndarray,
        validation: ValidationResult | None,
        is_last_step: bool,
    ) -> None:
        """Update the bar, and write a log line and a metrics record if they are due.

        Args:
            position: The progress after the latest step.
            loss: The loss of all ranks since the previous call.
            seconds: The time since the previous call that each rank spent on loading data, on
                exchanging rows and on computing, of shape [ranks, 3].
            validation: The result of validating after the latest step, if any.
            is_last_step: Whether training stops after this step.
        """
        if not self._tensorboard:  # reporting is disabled
            return
        self._interval_loss = self._interval_loss.merge_with(loss)
        self._interval_seconds = self._interval_seconds + seconds

        epoch = position.examples / self._epoch_size
        example_count = position.examples - self._interval_start.examples
        # This is the slowest rank's time. It excludes validation and checkpointing.
        throughput = example_count / float(self._interval_seconds.sum(axis=1).max())
        metrics = {}
        if self._interval_loss.weight:
            metrics["loss"] = self._interval_loss.total / self._interval_loss.weight
        if validation:
            metrics |= validation.metrics

        line = (
            f"epoch {epoch:.2f}/{self._epoch_count}  {throughput:,.0f} examples/s  "
            f"{format_metrics(metrics)}"
        )
        self._bar.update(self._bar_task, completed=position.examples, description=line)

        is_milestone = validation is not None or is_last_step or epoch.is_integer()
        should_log = is_milestone or time.monotonic() >= self._next_log_time
        if should_log:
            # While the bar is shown, only validation results are also printed.
            level = logging.INFO if self._bar.disable or validation else logging.DEBUG
            log.log(level, line)
            self._next_log_time = time.monotonic() + _LOG_INTERVAL_SECONDS

        if should_log or example_count * _MIN_RECORDS_PER_RUN >= self._total_examples:
            record = self._build_record(position, epoch, throughput, metrics)
            if validation and validation.calibration:
                record["calibration_curve"] = validation.calibration
            self._run.append_metrics(record)
            self._tensorboard.add_record(record)
            self._start_interval(position)

    def _start_interval(self, position: TrainingProgress) -> None:
        """Reset the sums that the next record averages over."""
        self._interval_start = position.model_copy()
        self._interval_loss = LossSum(0, 0)
        self._interval_seconds = np.zeros((1, 3))  # broadcasts over the ranks

    def _build_record(
        self, position: TrainingProgress, epoch: float, throughput: float, metrics: dict[str, float]
    ) -> dict[str, Any]:
        record = position.model_dump(include={"step", "examples", "train_seconds"})
        if self._increment:
            record["increment"] = self._increment
        record["epoch"] = epoch
        record["examples_per_second"] = throughput
        return record | metrics | self._compute_step_times(position)

    def _compute_step_times(self, position: TrainingProgress) -> dict[str, float]:
        """Return the mean milliseconds per step of each phase, and the load imbalance.

        `skew` is the fraction by which the busiest rank's data and compute time exceeds the mean.
        """
        step_count = position.step - self._interval_start.step
        milliseconds = 1000 * self._interval_seconds / step_count
        data_ms, exchange_ms, compute_ms = milliseconds.mean(axis=0).tolist()
        max_busy_ms = (milliseconds[:, 0] + milliseconds[:, 2]).max()
        mean_busy_ms = max(data_ms + compute_ms, 1e-9)
        return {
            "data_ms": data_ms,
            "exchange_ms": exchange_ms,
            "compute_ms": compute_ms,
            "skew": float(max_busy_ms / mean_busy_ms - 1),
        }


def _create_progress_bar(is_enabled: bool) -> progress.Progress:
    console = Console(stderr=True)
    return progress.Progress(
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.description}"),
        console=console,
        transient=True,
        refresh_per_second=4,
        disable=not (is_enabled and console.is_terminal),
    )
