"""A copy of a run's checkpoints in object storage.

Object storage has no atomic rename. Instead, a checkpoint's manifest is uploaded last and deleted
first, and the checkpoint counts as committed while its manifest exists.
"""

import logging
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from ..comm.communicator import Communicator
from ..comm.shared_files import refresh_directory_cache
from ..io.files import commit_path, fsync_path
from ..io.s3_path import S3Path
from .directory import CheckpointDirectory
from .manifest import MANIFEST_CHECKSUM_FILE, MANIFEST_FILE, DamagedCheckpointError, Manifest
from .reader import Checkpoint

log = logging.getLogger(__name__)

_TRANSFER_THREAD_COUNT = 4
_DOWNLOAD_BUFFER_BYTES = 16 << 20


class Mirror:
    """The checkpoints under the S3 prefix `<root>/checkpoints`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._remote_directory = CheckpointDirectory(root / "checkpoints")

    def list_steps(self) -> list[int]:
        """Return the steps of the committed checkpoints, newest first."""
        return [
            step
            for step in self._remote_directory.list_steps()
            if (self._get_remote_path(step) / MANIFEST_FILE).exists()
        ]

    def read_manifest(self, step: int) -> Manifest:
        return Manifest.from_directory(self._get_remote_path(step))

    def download_checkpoint(
        self, step: int, local_directory: CheckpointDirectory, communicator: Communicator
    ) -> bool:
        """Download the checkpoint of `step` into `local_directory`. Every rank must call this.

        Returns:
            Whether the checkpoint was intact. A damaged one is logged and discarded.
        """
        remote_path = self._get_remote_path(step)
        temporary_path = communicator.run_on_rank_zero(
            lambda: local_directory.generate_temporary_path(step)
        )
        communicator.run_on_rank_zero(lambda: temporary_path.mkdir(parents=True))
        refresh_directory_cache(temporary_path)

        remote_files = communicator.run_on_rank_zero(lambda: list(remote_path.iterdir()))
        download_file = partial(_download_file, target_directory=temporary_path)
        communicator.map_distributed(download_file, remote_files, _TRANSFER_THREAD_COUNT)

        try:
            Checkpoint(temporary_path).verify_files(communicator=communicator)
        except DamagedCheckpointError as error:
            log.warning("In %s, %s %s.", remote_path, error.file.name, error.reason)
            communicator.barrier()
            communicator.run_on_rank_zero(lambda: shutil.rmtree(temporary_path, ignore_errors=True))
            return False
        communicator.run_on_rank_zero(
            lambda: commit_path(temporary_path, local_directory.get_step_path(step))
        )
        return True

    def upload_checkpoints(
        self, local_directory: CheckpointDirectory, communicator: Communicator
    ) -> str | None:
        """Upload the checkpoints that the mirror lacks, and delete the expired ones.

        Every rank must call this.

        Returns:
            The message of the first I/O error, which is the same on every rank, or None.
        """
        runner = _TaskRunner(communicator)
        # A single task runs on rank 0, so only that rank's dictionary is filled.
        files_by_step: dict[int, list[str]] = {}
        runner.run_tasks([partial(self._plan_uploads, local_directory, files_by_step)])
        files_by_step = communicator.all_gather_objects(files_by_step)[0]

        for step, file_names in files_by_step.items():
            runner.run_tasks([partial(self._delete_checkpoint, step)])
            upload_file = partial(self._upload_file, local_directory, step)
            for stage in [file_names, [MANIFEST_CHECKSUM_FILE], [MANIFEST_FILE]]:
                runner.run_tasks([partial(upload_file, name) for name in stage])

        if files_by_step:
            runner.run_tasks([partial(self._delete_expired_checkpoints, local_directory)])
        return runner.first_error

    def _plan_uploads(
        self, local_directory: CheckpointDirectory, files_by_step: dict[int, list[str]]
    ) -> None:
        """Add to `files_by_step` each local checkpoint of which the mirror has no exact copy."""
        remote_steps = self.list_steps()
        for step in local_directory.list_steps():
            # A checkpoint with a damaged manifest must not overwrite its intact copy.
            with suppress(DamagedCheckpointError):
                local_manifest = Manifest.from_directory(local_directory.get_step_path(step))
                if step not in remote_steps or not self._has_manifest(local_manifest):
                    files_by_step[step] = list(local_manifest.files)

    def _has_manifest(self, manifest: Manifest) -> bool:
        with suppress(DamagedCheckpointError):
            return self.read_manifest(manifest.step) == manifest
        return False

    def _upload_file(self, local_directory: CheckpointDirectory, step: int, name: str) -> None:
        (self._get_remote_path(step) / name).upload_file(local_directory.get_step_path(step) / name)

    def _delete_expired_checkpoints(self, local_directory: CheckpointDirectory) -> None:
        local_steps = local_directory.list_steps()
        for step in self._remote_directory.list_steps():
            if step not in local_steps and step < local_steps[0]:
                self._delete_checkpoint(step)

    def _delete_checkpoint(self, step: int) -> None:
        remote_path = self._get_remote_path(step)
        (remote_path / MANIFEST_FILE).delete_recursively()
        remote_path.delete_recursively()

    def _get_remote_path(self, step: int) -> S3Path:
        return S3Path(self._remote_directory.get_step_path(step))


class _TaskRunner:
    """Distributes I/O tasks over ranks. After an `OSError` on any rank, later tasks are skipped."""

    def __init__(self, communicator: Communicator) -> None:
        self._communicator = communicator
        self._error_messages: list[str] = []

    @property
    def first_error(self) -> str | None:
        return self._error_messages[0] if self._error_messages else None

    def run_tasks(self, tasks: Sequence[Callable[[], None]]) -> None:
        """Run each task on one rank, then share any errors. Every rank must call this."""
        self._communicator.map_distributed(self._run_task, tasks, _TRANSFER_THREAD_COUNT)
        messages_by_rank = self._communicator.all_gather_objects(self._error_messages)
        self._error_messages = [messages[0] for messages in messages_by_rank if messages]

    def _run_task(self, task: Callable[[], None]) -> None:
        if self._error_messages:
            return
        try:
            task()
        except OSError as error:
            self._error_messages.append(str(error))


def _download_file(source: Path, target_directory: Path) -> None:
    target = target_directory / source.name
    with source.open("rb") as remote_file, target.open("wb") as local_file:
        shutil.copyfileobj(remote_file, local_file, _DOWNLOAD_BUFFER_BYTES)
    fsync_path(target)
