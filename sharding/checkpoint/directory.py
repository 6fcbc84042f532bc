"""The directory of a run's checkpoints: naming, committing, opening and deleting them."""

import logging
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ..errors import UserError
from ..io.files import acquire_file_lock, commit_path
from .manifest import MANIFEST_FILE, DamagedCheckpointError, Manifest
from .reader import Checkpoint

log = logging.getLogger(__name__)

_COMMITTED_NAME_PATTERN = re.compile(r"step-(\d{9,})")


class CheckpointDirectory:
    """A directory with one subdirectory per checkpoint.

    A checkpoint is written to `step-<number>.<random>.partial`, and committed by renaming it to
    `step-<number>`. After that it is immutable. Readers hold a shared lock on its manifest, which
    prevents its deletion.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    def list_steps(self) -> list[int]:
        """Return the steps of the committed checkpoints, newest first."""
        matches = [
            _COMMITTED_NAME_PATTERN.fullmatch(path.name) for path in self.path.glob("step-*")
        ]
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    def get_step_path(self, step: int) -> Path:
        """Return the path that the checkpoint of `step` has once it is committed."""
        return self.path / f"step-{step:09d}"

    def generate_temporary_path(self, step: int) -> Path:
        """Return a unique path for an uncommitted checkpoint of `step`, without creating it."""
        return self._generate_unique_path(step, "partial")

    def commit_checkpoint(self, temporary_path: Path, manifest: Manifest) -> None:
        """Add `manifest` to the flushed files in `temporary_path`, and commit them atomically."""
        manifest.write_files(temporary_path)
        commit_path(temporary_path, self.get_step_path(manifest.step))

    def commit_linked_copy(self, checkpoint: Checkpoint, manifest: Manifest) -> None:
        """Commit the files of `checkpoint` under a new manifest, by hard-linking them."""
        temporary_path = self.generate_temporary_path(manifest.step)
        temporary_path.mkdir()
        for name in manifest.files:
            (temporary_path / name).hardlink_to(checkpoint.path / name)
        self.commit_checkpoint(temporary_path, manifest)

    def delete_checkpoints(self, steps: Iterable[int]) -> None:
        """Delete the checkpoints of `steps`, except those that a reader has locked."""
        for step in steps:
            path = self.get_step_path(step)
            # Rename first, so that a partly deleted checkpoint never appears to be committed.
            temporary_path = self.generate_temporary_path(step)
            with suppress(BlockingIOError), acquire_file_lock(path / MANIFEST_FILE, wait=False):
                path.rename(temporary_path)
            shutil.rmtree(temporary_path, ignore_errors=True)

    def remove_partial_checkpoints(self) -> None:
        """Delete what interrupted saves and deletions have left. No save may be in progress."""
        for temporary_path in self.path.glob("step-*.partial"):
            shutil.rmtree(temporary_path, ignore_errors=True)

    def mark_damaged_after(self, step: int) -> None:
        """Rename the checkpoints after `step` to `*.damaged`.

        A run that resumes from `step` has skipped them as damaged, and will reuse their names.
        """
        for committed_step in self.list_steps():
            if committed_step > step:
                damaged_path = self._generate_unique_path(committed_step, "damaged")
                self.get_step_path(committed_step).rename(damaged_path)

    @contextmanager
    def open_first_intact(
        self, steps: Iterable[int], verify: Callable[[Checkpoint], None]
    ) -> Iterator[Checkpoint]:
        """Yield the first checkpoint that passes `verify`, locked against deletion.

        Args:
            steps: The steps to try, in order of preference.
            verify: Raises `DamagedCheckpointError` to reject a checkpoint.

        Raises:
            UserError: No checkpoint is intact. The message lists the damaged files.
        """
        error_messages = []
        for step in steps:
            path = self.get_step_path(step)
            with ExitStack() as exit_stack:
                with suppress(FileNotFoundError):  # `Checkpoint` reports a missing manifest.
                    exit_stack.enter_context(acquire_file_lock(path / MANIFEST_FILE, shared=True))
                try:
                    checkpoint = Checkpoint(path)
                    verify(checkpoint)
                except DamagedCheckpointError as error:
                    error_messages.append(str(error))
                    continue

                for message in error_messages:
                    log.warning("%s Using %s instead.", message, path.name)
                yield checkpoint
                return
        raise UserError("\n".join([f"{self.path} holds no intact checkpoint.", *error_messages]))

    def _generate_unique_path(self, step: int, suffix: str) -> Path:
        return self.get_step_path(step).with_suffix(f".{uuid.uuid4().hex[:8]}.{suffix}")
