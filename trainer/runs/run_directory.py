"""The files in a run's directory."""

import json
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from ...sharding.checkpoint.directory import CheckpointDirectory
from ...sharding.checkpoint.manifest import DamagedCheckpointError
from ...sharding.checkpoint.reader import Checkpoint
from ...sharding.comm.communicator import SINGLE_PROCESS, Communicator
from ...sharding.errors import UserError, suggest_alternative
from ...sharding.io.files import acquire_file_lock, write_text_atomically
from ...sharding.io.s3_path import resolve_url
from ..data.readers.files import RUN_LOCK_FILENAME, get_file_identity, list_matching_files
from .state import Increment, RunState

log = logging.getLogger(__name__)

# A job that was just killed may hold the lock for a moment longer.
_LOCK_TIMEOUT_SECONDS = 3
_LOCK_POLL_SECONDS = 0.1


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.metrics = path / "metrics.jsonl"
        self.summary = path / "summary.json"
        self.stop_request = path / "STOP"
        self.prepared = path / "prepared"
        self.logs = path / "logs"
        self.tensorboard = self.logs / "tensorboard"
        self.checkpoints = CheckpointDirectory(path / "checkpoints")
        self._lock = path / RUN_LOCK_FILENAME

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Create the directory, and lock it against other jobs."""
        if self.path.is_file():
            raise UserError(
                f"run_dir: {self.path} is a file. Name a directory, which need not exist."
            )
        for path in [self.config, self.metrics, self.summary]:
            if path.exists() and not self._lock.exists() and not self.checkpoints.list_steps():
                raise UserError(f"A run would overwrite {path}. Choose another run_dir.")
        self.logs.mkdir(parents=True, exist_ok=True)

        deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
        with ExitStack() as exit_stack:
            while True:
                try:
                    exit_stack.enter_context(acquire_file_lock(self._lock, wait=False))
                    break
                except BlockingIOError:
                    if time.monotonic() > deadline:
                        raise UserError(
                            f"Another job is training in {self.path}. Wait for it, stop it by "
                            f"creating {self.stop_request}, or choose another run_dir."
                        ) from None
                    time.sleep(_LOCK_POLL_SECONDS)
            yield

    def truncate_after(self, step: int, config_yaml: str) -> None:
        """Drop what was recorded after the checkpoint at `step`, and write the config."""
        self.checkpoints.remove_partial_checkpoints()
        self.checkpoints.mark_damaged_after(step)
        self.summary.unlink(missing_ok=True)
        if not self.config.exists() or _is_generated_config(self.config.read_bytes()):
            write_text_atomically(self.config, config_yaml)
        else:
            log.info("%s has been edited, and stays as it is", self.config)
        self.filter_metrics(lambda record: record["step"] <= step)

    def is_output_file(self, path: Path) -> bool:
        """Whether training writes this file."""
        path = path.resolve()
        files = [self.config, self.metrics, self.summary, self._lock, *self.logs.glob("rank-*.log")]
        if any(file.resolve() == path for file in files):
            return True
        directories = [self.checkpoints.path, self.prepared]
        return any(directory.resolve() in path.parents for directory in directories)

    def check_output(self, output: Path, *inputs: Path) -> None:
        """Refuse to overwrite one of `inputs`, a file of the run, or a file it was made from."""
        output = resolve_url(output)
        if not output.is_file():
            return
        config = self.read_state().config
        if _is_matched_by_any(output, inputs):
            raise UserError(f"{output} is the input. Name another file to write.")
        if _is_matched_by_any(output, _list_input_patterns(config)):
            raise UserError(f"{output} is part of the run's data. Name another file to write.")

        mirror = config["checkpoint"].get("mirror")
        is_in_mirror = mirror and resolve_url(Path(mirror, "checkpoints")) in output.parents
        if self.is_output_file(output) or is_in_mirror:
            raise UserError(f"{output} is part of the run. Name another file to write.")

    def append_metrics(self, record: dict[str, Any]) -> None:
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")

    def read_metrics(self) -> list[dict[str, Any]]:
        if not self.metrics.exists():
            return []
        records = []
        for line in self.metrics.read_bytes().splitlines():
            with suppress(ValueError):  # a crash can truncate the last line
                records.append(json.loads(line))
        return records

    def filter_metrics(self, should_retain: Callable[[dict[str, Any]], bool]) -> None:
        lines = [
            json.dumps(record) + "\n" for record in self.read_metrics() if should_retain(record)
        ]
        write_text_atomically(self.metrics, "".join(lines))

    def write_summary(self, state: RunState, row_requests: list[int]) -> dict[str, Any]:
        """Summarize a finished run. `row_requests` counts the lookups that each rank served."""
        position = state.position
        loss_sum, loss_weight = position.epoch_loss
        loss_metrics = {"loss": loss_sum / loss_weight} if loss_weight else {}
        summary = position.model_dump(include={"step", "examples", "train_seconds", "best_step"})
        summary["metrics"] = loss_metrics | position.best_metrics
        summary["row_requests_by_rank"] = row_requests

        increments = state.increments
        if increments:
            summary["examples"] = sum(increment.trained_examples for increment in increments)
            summary["train_seconds"] = sum(increment.train_seconds for increment in increments)
            summary["increments"] = [_summarize_increment(increment) for increment in increments]
        write_text_atomically(self.summary, json.dumps(summary, indent=1) + "\n")
        return summary

    def update_summary_metrics(self, metrics: dict[str, float]) -> None:
        summary = json.loads(self.summary.read_bytes())
        updated = summary["metrics"] | metrics
        if updated != summary["metrics"]:
            write_text_atomically(
                self.summary, json.dumps(summary | {"metrics": updated}, indent=1) + "\n"
            )

    @contextmanager
    def open_best_checkpoint(
        self, verify: Callable[[Checkpoint], None], *, best: bool = True
    ) -> Iterator[Checkpoint]:
        """Open the best checkpoint on the validation data, or else the latest intact one.

        Args:
            verify: Raises DamagedCheckpointError for a checkpoint that is to be skipped.
            best: If False, the latest intact checkpoint is opened even if another is better.
        """
        if not self.checkpoints.list_steps():
            raise UserError(self._explain_missing_checkpoint())
        with self.checkpoints.open_first_intact(self._iterate_steps(best), verify) as checkpoint:
            yield checkpoint

    def open_verified_checkpoint(
        self, communicator: Communicator
    ) -> AbstractContextManager[Checkpoint]:
        """Open the best checkpoint, after the ranks have verified all its files."""
        return self.open_best_checkpoint(
            lambda checkpoint: checkpoint.verify_files(communicator=communicator)
        )

    def read_state(self) -> RunState:
        """Read the best checkpoint's record of the run, without verifying its tensors."""
        with self.open_best_checkpoint(lambda _: None) as checkpoint:
            return RunState.from_checkpoint(checkpoint)

    @contextmanager
    def open_increment_checkpoint(
        self, number: int, communicator: Communicator = SINGLE_PROCESS
    ) -> Iterator[Checkpoint]:
        """Open and verify the checkpoint that an increment produced. Numbers start at 1."""
        with self.open_best_checkpoint(lambda _: None, best=False) as latest:
            increments = RunState.from_checkpoint(latest).increments
            steps = self.checkpoints.list_steps()
        steps_by_number = {
            index: increment.result_step
            for index, increment in enumerate(increments, 1)
            if increment.result_step in steps
        }
        step = steps_by_number.get(number)
        if not step:
            message = f"{self.path} has no checkpoint of increment {number}."
            if steps_by_number:
                available = ", ".join(map(str, steps_by_number))
                message += f" It has {available}; see checkpoint.keep_increments."
            raise UserError(message)

        def verify(checkpoint: Checkpoint) -> None:
            checkpoint.verify_files(communicator=communicator)

        with self.checkpoints.open_first_intact([step], verify) as checkpoint:
            yield checkpoint

    def _explain_missing_checkpoint(self) -> str:
        if self._lock.exists():
            return f"{self.path} has no checkpoint yet. Train it, or wait for its first."
        parent = self.path if self.path.is_dir() else self.path.parent
        runs = [str(lock.parent) for lock in parent.glob(f"*/{self._lock.name}")]
        hint = (
            suggest_alternative(str(self.path), runs)
            if runs
            else "Name the run_dir of a training run."
        )
        return f"{self.path} is not a run directory. {hint}"

    def _iterate_steps(self, best_first: bool) -> Iterator[int]:
        """Yield the checkpoints' steps in order of preference."""
        steps = self.checkpoints.list_steps()
        best_step = self._read_best_step(steps) if best_first else None
        if best_step is not None:
            steps = [best_step, *(step for step in steps if step != best_step)]
        yield from steps
        # A training job may have replaced them all in the meantime.
        yield from (step for step in self.checkpoints.list_steps() if step not in steps)

    def _read_best_step(self, steps: list[int]) -> int | None:
        """Ask the latest readable manifest. Without validation, its own step is the best."""
        for step in steps:
            with suppress(DamagedCheckpointError):
                position = RunState.from_checkpoint(
                    Checkpoint(self.checkpoints.get_step_path(step))
                ).position
                return position.best_step or step
        return None


def _list_input_patterns(config: dict[str, Any]) -> list[Path]:
    """Return the files, directories and globs that a stored config reads."""
    data = config["data"]
    warm_start = config.get("warm_start") or {}
    patterns = [
        *data["train"],
        *(data.get("valid") or []),
        data.get("tokenizer"),
        warm_start.get("source"),
        *warm_start.get("vectors", {}).values(),
        config["model"].get("module", "").rpartition(":")[0],
    ]
    return [Path(pattern) for pattern in patterns if pattern]


def _is_matched_by_any(file: Path, patterns: Iterable[Path]) -> bool:
    file_identity = get_file_identity(file)
    for pattern in map(resolve_url, patterns):
        if type(pattern) is not type(file):  # a local file must not cause a request to S3
            continue
        if any(get_file_identity(match) == file_identity for match in list_matching_files(pattern)):
            return True
    return False


def _summarize_increment(increment: Increment) -> dict[str, Any]:
    fields = increment.model_dump(include={"examples", "train_seconds", "metrics", "changes"})
    return {"files": [fingerprint.path for fingerprint in increment.files]} | fields


def _is_generated_config(text: bytes) -> bool:
    """Whether a config file is exactly as a run writes it, without edits such as comments."""
    try:
        settings = yaml.safe_load(text)
        is_complete = isinstance(settings, dict) and "warm_start" in settings and "seed" in settings
        if not is_complete:
            return False
        return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True).encode() == text
    except yaml.YAMLError:
        return False
