"""The increments of a run: those that it has begun, and those that wait."""

import logging
from functools import partial
from pathlib import Path

from ....sharding.checkpoint.manifest import MANIFEST_FILE
from ....sharding.checkpoint.reader import Checkpoint
from ....sharding.comm.communicator import Communicator
from ....sharding.comm.shared_files import compute_file_checksums
from ....sharding.errors import UserError
from ....sharding.io.s3_path import resolve_path
from ...config.base import Config
from ...config.trees import merge_trees
from ...data.prepared import DataSummary, SourceState, StartMode
from ...data.readers.file_discovery import (
    FileFingerprint,
    find_untrained_files,
    get_natural_sort_key,
    group_into_increments,
)
from ...data.readers.files import list_matching_files
from ...models.registry import build_model
from ...runs.state import Increment, RunState
from ...tasks.model import ModelDefinition
from .resume import get_resumed_defaults

log = logging.getLogger(__name__)


class IncrementQueue:
    """Tracks which of the files in `data.train` an incremental run has trained on.

    Attributes:
        begun: The finished increments, perhaps followed by an unfinished one.
        waiting: The files of each increment that has arrived since, in training order.
    """

    def __init__(
        self, model: ModelDefinition, latest: Checkpoint | None, communicator: Communicator
    ) -> None:
        self._model = model
        self._communicator = communicator

        begun = []
        if latest:
            saved = RunState.from_checkpoint(latest)
            get_resumed_defaults(model.config, saved)  # raises if a fixed setting has changed
            begun = saved.increments or [self._convert_to_first_increment(latest, saved)]
        # `begun` is broadcast too, because the search updates the fingerprints of moved files.
        self.begun, self.waiting = communicator.run_on_rank_zero(
            partial(self._find_new_files, begun)
        )

    @property
    def is_last_finished(self) -> bool:
        return bool(self.begun and self.begun[-1].result_step)

    def get_unfinished_files(self) -> list[Path]:
        """Return the files of the last increment, which is to be resumed."""
        files = [fingerprint.resolved_path for fingerprint in self.begun[-1].files]
        missing = self._communicator.run_on_rank_zero(
            lambda: [file for file in files if not file.exists()]
        )
        if missing:
            raise UserError(
                f"Increment {len(self.begun)} is not finished, and its {missing[0]} is gone. Put "
                "it back, or give that increment up with `shardvec rollback`."
            )
        return files

    def compute_fingerprints(self, files: list[Path]) -> list[FileFingerprint]:
        """Return each file's size, modification time and checksum. All ranks share the reading."""
        fingerprints = self._communicator.run_on_rank_zero(
            lambda: [FileFingerprint.from_path(file) for file in files]
        )
        file_checksums = compute_file_checksums(self._communicator, files)
        for fingerprint, checksum in zip(fingerprints, file_checksums, strict=True):
            fingerprint.crc32 = checksum
        return fingerprints

    def begin(self, fingerprints: list[FileFingerprint], data: DataSummary) -> None:
        """Record an increment. The `fingerprints` were taken before `data` was prepared."""
        changed = self._communicator.run_on_rank_zero(
            lambda: [item for item in fingerprints if not item.matches_file(item.resolved_path)]
        )
        if changed:
            raise UserError(
                f"{changed[0].path} changed while it was read. Try again once it is whole."
            )

        trained_order = [
            get_natural_sort_key(item.files[0].resolved_path) for item in self.begun if item.files
        ]
        is_late = get_natural_sort_key(fingerprints[0].resolved_path) < max(
            trained_order, default=[]
        )
        increment = _create_increment(fingerprints, data)
        self.begun.append(increment)
        remark = ", which came late" if is_late else ""
        log.info("Increment %d: %s%s", len(self.begun), increment.name, remark)

    def _find_new_files(self, begun: list[Increment]) -> tuple[list[Increment], list[list[Path]]]:
        trained = [increment.files for increment in begun]
        files = find_untrained_files(self._model.find_input_files()["train"], trained)
        return begun, group_into_increments(files, self._model.config.data.train)

    def _convert_to_first_increment(self, latest: Checkpoint, saved: RunState) -> Increment:
        """Describe a run that was trained without `data.incremental` as a finished increment."""
        run_dir = self._model.config.run_dir
        saved_config = build_model(saved.config).config
        if not saved.position.is_finished(saved_config.train, saved.data.examples["train"]):
            raise UserError(f"{run_dir} is not finished. Finish it without data.incremental first.")

        has_matches, candidates = self._communicator.run_on_rank_zero(
            partial(self._list_candidate_files, latest, saved, saved_config)
        )
        matching = (files for files in candidates if self._is_training_data(files, latest, saved))
        trained_files = next(matching, [])
        if not trained_files and has_matches:
            raise UserError(
                f"It is not clear which files {run_dir} has trained on. Choose a new run_dir, with "
                f"warm_start.source={run_dir} and only the new files in data.train."
            )

        increment = _create_increment(self.compute_fingerprints(trained_files), saved.data)
        increment.finish(saved.position)
        return increment

    def _list_candidate_files(
        self, latest: Checkpoint, saved: RunState, saved_config: Config
    ) -> tuple[bool, list[list[Path]]]:
        """List the sets of files that the run may have trained on, the most likely first.

        The recorded files come first. The other sets are for files that have moved, and for
        checkpoints without `input_files`.

        Returns:
            Whether the saved `data.train` still matches any file, and the non-empty sets.
        """
        recorded = [fingerprint.resolved_path for fingerprint in saved.input_files.get("train", [])]
        if not all(file.exists() for file in recorded):
            recorded = []

        matches = [
            file
            for pattern in saved_config.data.train
            for file in list_matching_files(resolve_path(pattern))
            if file.stat().st_size
        ]
        saved_at_ns = (latest.path / MANIFEST_FILE).stat().st_mtime_ns
        unmodified_matches = [file for file in matches if file.stat().st_mtime_ns <= saved_at_ns]
        current = group_into_increments(
            self._model.find_input_files()["train"], self._model.config.data.train
        )

        candidates = [recorded, unmodified_matches, matches, *current[:1]]
        return bool(matches), [files for files in candidates if files]

    def _is_training_data(self, files: list[Path], latest: Checkpoint, saved: RunState) -> bool:
        """Whether preparing `files` with the saved settings gives the saved digest."""
        config = self._model.config
        locations = {"run_dir": config.run_dir, "data": {"train": config.data.train}}
        model = build_model(merge_trees(saved.config, locations))
        source = SourceState(saved.data, latest.path, StartMode.RESUME)
        try:
            input_files = self._communicator.run_on_rank_zero(model.find_input_files) | {
                "train": files
            }
            data = model.load_or_prepare_data(source, self._communicator, input_files)
        except UserError:
            return False
        return data.summary.digests["train"] == saved.data.digests["train"]


def _create_increment(fingerprints: list[FileFingerprint], data: DataSummary) -> Increment:
    return Increment(
        files=fingerprints,
        digest=data.digests["train"],
        examples=data.examples["train"],
        changes=data.changes,
    )
