"""Deciding how a job starts, and preparing its data and config accordingly.

`train`, `prepare`, `plan` and `tune` all go through `StartPlanner`. It needs no device.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ....sharding.checkpoint.reader import Checkpoint
from ....sharding.comm.communicator import Communicator
from ....sharding.errors import NoRowsError
from ...data.prepared import PreparedDataset, SourceState, StartMode
from ...data.readers.file_discovery import FileFingerprint
from ...runs.run_directory import RunDirectory
from ...runs.state import Increment, RunState
from ...tasks.model import ModelDefinition
from .increments import IncrementQueue
from .resume import get_resumed_defaults
from .source import open_increment_source, open_warm_start_source, verify_data_files


@dataclass(frozen=True)
class StartPlan:
    """Everything that is decided before a job allocates its tables."""

    mode: StartMode
    model: ModelDefinition  # with the defaults that the data and the source determine
    data: PreparedDataset
    input_files: dict[
        str, list[FileFingerprint]
    ]  # by split: the files that `data` was prepared from
    source: SourceState | None  # where the initial values come from; None for a new run
    previous_state: RunState | None  # the latest state of the same run, if it has one
    increments: list[Increment]  # of an incremental run; the last is this job's


class StartPlanner:
    """Plans the jobs of one run: a single job, or one for each increment.

    Args:
        model: The model with the user's config.
        communicator: The ranks that prepare the data. All must make the same calls.
        verify: Checks the run's latest checkpoint. By default, only the files that describe the
            data are verified, which is enough if no tensors are loaded.
    """

    def __init__(
        self,
        model: ModelDefinition,
        communicator: Communicator,
        verify: Callable[[Checkpoint], None] | None = None,
    ) -> None:
        self._model = model
        self._communicator = communicator
        self._verify = verify or partial(verify_data_files, communicator)
        self._is_first_job = True
        # The run's latest state. The caller updates it after it has trained an increment.
        self.latest_state: RunState | None = None
        self.increments: IncrementQueue | None = None  # set by `plan_next_job`, if incremental

    @contextmanager
    def plan_next_job(self) -> Iterator[StartPlan | None]:
        """Yield the plan, or None if the run is incremental and no new rows have arrived.

        The plan's source is protected from deletion until the block ends.
        """
        with ExitStack() as exit_stack:
            latest = self._read_run(exit_stack) if self._is_first_job else None
            self._is_first_job = False

            mode = self._select_mode(latest)
            if mode is StartMode.RESUME:
                assert latest
                yield self._plan_resume(latest)
                return

            exit_stack.close()  # no other mode reads the latest checkpoint
            if self.increments and not self.increments.waiting:
                yield None
                return
            source = self._open_source(mode, exit_stack)
            if self.increments:
                yield self._plan_next_increment(self.increments, mode, source)
            else:
                yield self._plan_training(mode, source)

    def _read_run(self, exit_stack: ExitStack) -> Checkpoint | None:
        """Open the latest intact checkpoint, if there is one, and find the waiting increments."""
        config = self._model.config
        checkpoints = RunDirectory(config.run_dir).checkpoints
        steps = self._communicator.run_on_rank_zero(checkpoints.list_steps)
        latest = None
        if steps:
            latest = exit_stack.enter_context(checkpoints.open_first_intact(steps, self._verify))
            self.latest_state = RunState.from_checkpoint(latest)
        if config.data.incremental:
            self.increments = IncrementQueue(self._model, latest, self._communicator)
        return latest

    def _select_mode(self, latest: Checkpoint | None) -> StartMode:
        if self.increments and self.increments.is_last_finished:
            return StartMode.INCREMENT
        if latest:
            return StartMode.RESUME
        if self._model.config.warm_start:
            return StartMode.WARM_START
        return StartMode.NEW_RUN

    def _open_source(self, mode: StartMode, exit_stack: ExitStack) -> SourceState | None:
        config = self._model.config
        if mode is StartMode.WARM_START:
            return exit_stack.enter_context(open_warm_start_source(config, self._communicator))
        if mode is StartMode.INCREMENT:
            assert self.increments
            previous = self.increments.begun[-1]
            return exit_stack.enter_context(
                open_increment_source(config, previous, self._communicator)
            )
        return None

    def _plan_resume(self, checkpoint: Checkpoint) -> StartPlan:
        saved = RunState.from_checkpoint(checkpoint)
        train_files = self.increments.get_unfinished_files() if self.increments else None
        # The settings are checked before the preparation, which can take long.
        model = self._model.with_defaults(get_resumed_defaults(self._model.config, saved))
        source = SourceState(saved.data, checkpoint.path, StartMode.RESUME)
        data, input_files = self._prepare_data(model, source, train_files)
        return self._build_plan(StartMode.RESUME, model, data, input_files, source)

    def _plan_next_increment(
        self, increments: IncrementQueue, mode: StartMode, source: SourceState | None
    ) -> StartPlan | None:
        """Files without any rows are merged into the increment that follows them."""
        train_files: list[Path] = []
        while increments.waiting:
            train_files += increments.waiting.pop(0)
            fingerprints = increments.compute_fingerprints(train_files)
            try:
                plan = self._plan_training(mode, source, train_files)
            except NoRowsError:
                if not increments.begun and not increments.waiting:
                    raise
            else:
                increments.begin(fingerprints, plan.data.summary)
                return plan
        return None

    def _plan_training(
        self, mode: StartMode, source: SourceState | None, train_files: list[Path] | None = None
    ) -> StartPlan:
        """Prepare data that the run has not trained on, and derive the defaults that suit it."""
        model = self._model
        if source:
            model = model.with_defaults(_get_inherited_defaults(source))
        data, input_files = self._prepare_data(model, source, train_files)
        if source:
            model = model.with_defaults(model.get_warm_start_defaults(data.summary))
        else:
            model = model.with_defaults(model.get_data_defaults(data.summary))
        return self._build_plan(mode, model, data, input_files, source)

    def _prepare_data(
        self, model: ModelDefinition, source: SourceState | None, train_files: list[Path] | None
    ) -> tuple[PreparedDataset, dict[str, list[FileFingerprint]]]:
        """`train_files` restricts the training split to an increment's files."""
        files = self._communicator.run_on_rank_zero(model.find_input_files)
        if train_files:
            files["train"] = train_files
        input_files = self._communicator.run_on_rank_zero(partial(_stat_files, files))
        return model.load_or_prepare_data(source, self._communicator, files), input_files

    def _build_plan(
        self,
        mode: StartMode,
        model: ModelDefinition,
        data: PreparedDataset,
        input_files: dict[str, list[FileFingerprint]],
        source: SourceState | None,
    ) -> StartPlan:
        increments = self.increments.begun if self.increments else []
        return StartPlan(mode, model, data, input_files, source, self.latest_state, increments)


def _get_inherited_defaults(source: SourceState) -> dict[str, Any]:
    """Return the defaults that make the model's layers and keys match the source's."""
    defaults = {
        key: value for key, value in source.derived_defaults.items() if key.startswith("model.")
    }
    normalizer = source.summary.features.get_text_normalizer()
    if normalizer:
        folds_case = normalizer.casing != "kept"
        # Cased word vectors can initialize a model that folds case. A cased model with key
        # columns cannot, so its casing is inherited too.
        if folds_case or source.summary.features.keys:
            defaults["data.lowercase"] = folds_case
    return defaults


def _stat_files(files: dict[str, list[Path]]) -> dict[str, list[FileFingerprint]]:
    return {
        split: [FileFingerprint.from_path(path) for path in paths] for split, paths in files.items()
    }
