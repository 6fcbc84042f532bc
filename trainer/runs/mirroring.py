"""Synchronizing a run directory with its mirror in object storage."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from ...sharding.checkpoint.manifest import DamagedCheckpointError, Manifest
from ...sharding.checkpoint.mirror import Mirror
from ...sharding.comm.communicator import Communicator
from ...sharding.errors import UserError
from ..config.base import Config
from .run_directory import RunDirectory
from .state import RunState

log = logging.getLogger(__name__)


def get_mirror(config: Config) -> Mirror | None:
    return Mirror(config.checkpoint.mirror) if config.checkpoint.mirror else None


def synchronize_mirror(mirror: Mirror, run: RunDirectory, communicator: Communicator) -> None:
    """Copy checkpoints in both directions before training, so that a bad mirror fails early."""
    communicator.run_on_rank_zero(lambda: _check_same_run(mirror, run))
    mirrored_steps = communicator.run_on_rank_zero(mirror.list_steps)
    if not restore_from_mirror(mirror, run, communicator) and mirrored_steps:
        raise UserError(f"{mirror.root} holds no intact checkpoint. Choose another mirror.")
    error = mirror.upload_checkpoints(run.checkpoints, communicator)
    if error:
        raise UserError(f"checkpoint.mirror: {error}")


def restore_from_mirror(mirror: Mirror, run: RunDirectory, communicator: Communicator) -> bool:
    """Fetch the latest intact checkpoint and those that it retains, unless `run` has a later one.

    Returns:
        Whether the run directory has any checkpoint afterwards.
    """
    mirrored_steps, local_steps = communicator.run_on_rank_zero(
        lambda: (mirror.list_steps(), run.checkpoints.list_steps())
    )
    for step in mirrored_steps:
        if step <= max(local_steps, default=-1):
            continue
        log.info("Fetching step %d from %s", step, mirror.root)
        # The older ones come first, so that an interrupted restore is repeated by the next job.
        for retained in communicator.run_on_rank_zero(partial(_read_retained_steps, mirror, step)):
            is_needed = (
                retained != step and retained in mirrored_steps and retained not in local_steps
            )
            if is_needed and mirror.download_checkpoint(retained, run.checkpoints, communicator):
                local_steps.append(retained)
        if step in local_steps or mirror.download_checkpoint(step, run.checkpoints, communicator):
            return True
    return bool(local_steps)


def _read_retained_steps(mirror: Mirror, step: int) -> tuple[int, ...]:
    with suppress(DamagedCheckpointError):
        return RunState.model_validate(mirror.read_manifest(step).run).retained_steps
    return ()


def _check_same_run(mirror: Mirror, run: RunDirectory) -> None:
    def read_local_manifest(step: int) -> Manifest:
        return Manifest.from_directory(run.checkpoints.get_step_path(step))

    local_identity = _read_run_identity(read_local_manifest, run.checkpoints.list_steps())
    mirrored_identity = _read_run_identity(mirror.read_manifest, mirror.list_steps())
    if local_identity and mirrored_identity and local_identity != mirrored_identity:
        raise UserError(f"{mirror.root} is the mirror of another run. Choose another.")


def _read_run_identity(
    read_manifest: Callable[[int], Manifest], steps: list[int]
) -> tuple[str, str] | None:
    """Return the run's id and the digest of its first data, from the first readable manifest."""
    for step in steps:
        with suppress(DamagedCheckpointError):
            state = RunState.model_validate(read_manifest(step).run)
            if state.increments:
                return state.position.run_id, state.increments[0].digest
            return state.position.run_id, state.data.digests["train"]
    return None
