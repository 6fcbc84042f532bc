"""Opening the source of a job's initial values: a run, a TorchRec checkpoint or vector files."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path

from ....sharding.checkpoint.mirror import Mirror
from ....sharding.checkpoint.reader import Checkpoint
from ....sharding.comm.communicator import Communicator
from ....sharding.comm.shared_files import enter_on_rank_zero
from ....sharding.errors import UserError
from ....sharding.io.files import create_scratch_directory
from ....sharding.io.s3_path import S3Path
from ...config.base import Config
from ...data.prepared import SourceState, StartMode
from ...runs.mirroring import restore_from_mirror
from ...runs.run_directory import RunDirectory
from ...runs.state import Increment, RunState
from .pretrained import convert_torchrec_checkpoint, convert_vector_files


@contextmanager
def open_warm_start_source(config: Config, communicator: Communicator) -> Iterator[SourceState]:
    """Open what `warm_start` names. Anything but a local run is copied to a scratch directory."""
    settings = config.warm_start
    assert settings
    source = settings.source
    if source is None:
        for path in settings.vectors.values():
            _require_path(path, "warm_start.vectors")
        with _create_scratch_directory(config, communicator) as directory:
            yield convert_vector_files(settings.vectors, None, directory, communicator)
        return

    _require_path(source, "warm_start.source")
    if source.is_file():
        files = {settings.table: source}
        with _create_scratch_directory(config, communicator) as directory:
            yield convert_vector_files(files, config.model.dim, directory, communicator)
    elif (source / ".metadata").exists():
        with _create_scratch_directory(config, communicator) as directory:
            yield convert_torchrec_checkpoint(source, settings.rename, directory, communicator)
    elif isinstance(source, S3Path):
        with _create_scratch_directory(config, communicator) as directory:
            if not restore_from_mirror(Mirror(source), RunDirectory(directory), communicator):
                raise UserError(f"warm_start.source: {source} holds no intact checkpoint.")
            with _open_run(directory, config.model.kind, communicator) as state:
                yield state
    else:
        with _open_run(source, config.model.kind, communicator) as state:
            yield state


@contextmanager
def open_increment_source(
    config: Config, previous: Increment, communicator: Communicator
) -> Iterator[SourceState]:
    """Open the checkpoint that the `previous` increment of the same run produced."""
    checkpoints = RunDirectory(config.run_dir).checkpoints
    verify = partial(verify_data_files, communicator)
    with checkpoints.open_first_intact([previous.result_step or 0], verify) as checkpoint:
        state = RunState.from_checkpoint(checkpoint)
        yield SourceState(state.data, checkpoint.path, StartMode.INCREMENT, state.chosen)


def verify_data_files(communicator: Communicator, checkpoint: Checkpoint) -> None:
    """Verify the checkpoint's vocabularies and attachments, but not its tensors."""
    checkpoint.verify_files(RunState.from_checkpoint(checkpoint).data.file_names, communicator)


@contextmanager
def _open_run(run_directory: Path, kind: str, communicator: Communicator) -> Iterator[SourceState]:
    """A run passes its derived defaults on only to a model of the same `kind`."""
    with RunDirectory(run_directory).open_best_checkpoint(
        partial(verify_data_files, communicator)
    ) as checkpoint:
        state = RunState.from_checkpoint(checkpoint)
        derived_defaults = state.chosen if state.config["model"]["kind"] == kind else {}
        yield SourceState(state.data, checkpoint.path, StartMode.WARM_START, derived_defaults)


def _require_path(path: Path, setting: str) -> None:
    if not path.exists():
        raise UserError(f"{setting}: {path} does not exist.")


def _create_scratch_directory(
    config: Config, communicator: Communicator
) -> AbstractContextManager[Path]:
    config.run_dir.mkdir(parents=True, exist_ok=True)
    return enter_on_rank_zero(communicator, create_scratch_directory(config.run_dir))
