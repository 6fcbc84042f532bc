"""Finding a model by its `model.kind`, and opening a run's model and vectors.

The module named like the kind has a `Config` class and defines one `ModelDefinition` subclass.
"""

import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from ...sharding.checkpoint.reader import Checkpoint
from ...sharding.comm.communicator import SINGLE_PROCESS, Communicator
from ...sharding.errors import UserError, suggest_alternative
from ..config.base import Config
from ..config.loader import build_config, read_settings
from ..config.trees import Tree
from ..export.matrix import KeyedMatrix
from ..export.vectors import CheckpointVectors
from ..runs.run_directory import RunDirectory
from ..runs.state import RunState
from ..tasks.model import ModelDefinition

# What `--set` may override in a stored run: how new files are read, and where the model runs.
_INFERENCE_KEYS = [
    "data.format",
    "data.delimiter",
    "data.quotes",
    "data.columns",
    "data.encoding",
    "data.decimal",
    "data.max_bad_rows",
    "train.device",
    "train.threads",
    "train.precision",
    "model.exclude_seen",
]
# The stored values of these settings describe the machine that trained the run.
_MACHINE_OVERRIDES = ["train.device=auto", "train.threads=", "train.gpu_memory_gb="]


def get_config_class(kind: str) -> type[Config]:
    return importlib.import_module(f".{kind}", __package__).Config


def _find_definition_class(kind: str) -> type[ModelDefinition]:
    module = importlib.import_module(f".{kind}", __package__)
    (definition,) = (
        value
        for value in vars(module).values()
        if isinstance(value, type)
        and issubclass(value, ModelDefinition)
        and value.__module__ == module.__name__
    )
    return definition


def build_model(
    settings: Tree, overrides: Sequence[str] = (), *, is_stored: bool = True
) -> ModelDefinition:
    """Build a model from nested settings; see `build_config` for the arguments."""
    config = build_config(settings, overrides, get_config_class, is_stored)
    return _find_definition_class(config.model.kind)(config)


def load_model(source: str, overrides: Sequence[str] = ()) -> ModelDefinition:
    """`source` is a YAML file or a shipped config's name; an override is `key=value`."""
    return build_model(read_settings(source), overrides, is_stored=False)


def load_stored_model(run_dir: Path, overrides: Sequence[str] = ()) -> ModelDefinition:
    """Load a run's model for inference on this machine."""
    for override in overrides:
        key = override.partition("=")[0]
        if key not in _INFERENCE_KEYS:
            raise UserError(
                f"--set cannot change {key}. {suggest_alternative(key, _INFERENCE_KEYS)}"
            )
    settings = RunDirectory(run_dir).read_state().config | {"run_dir": run_dir.absolute()}
    return build_model(settings, [*_MACHINE_OVERRIDES, *overrides])


@contextmanager
def open_vectors(
    run_dir: Path,
    table: str | None,
    communicator: Communicator = SINGLE_PROCESS,
    *,
    is_lazy: bool = False,
) -> Iterator[CheckpointVectors]:
    """Open vectors in the run's best checkpoint.

    Args:
        run_dir: The run's directory.
        table: A table to read as it is stored. None selects the run's only table, or else the
            vectors that its model is trained to produce.
        communicator: The ranks that share the verification of checksums.
        is_lazy: Whether each file of rows is verified only when it is first read.
    """

    def verify(checkpoint: Checkpoint) -> None:
        select_vectors(checkpoint, table).verify_checksums(communicator, lazily=is_lazy)

    with RunDirectory(run_dir).open_best_checkpoint(verify) as checkpoint:
        yield select_vectors(checkpoint, table)


@contextmanager
def open_tables(
    run_dir: Path, table: str | None, communicator: Communicator = SINGLE_PROCESS
) -> Iterator[dict[str, KeyedMatrix]]:
    """Open the named table, or else the model's own vectors, or else all its tables."""
    with RunDirectory(run_dir).open_verified_checkpoint(communicator) as checkpoint:
        if table or _open_model_vectors(checkpoint):
            vectors = select_vectors(checkpoint, table)
            yield {vectors.table: vectors}
        else:
            yield {name: CheckpointVectors(checkpoint, name) for name in checkpoint.manifest.tables}


def select_vectors(checkpoint: Checkpoint, table: str | None) -> CheckpointVectors:
    """Select vectors in `checkpoint`; see `open_vectors` for the meaning of `table`."""
    tables = list(checkpoint.manifest.tables)
    if table is not None and table not in tables:
        raise UserError(f"This run has no table {table!r}. {suggest_alternative(table, tables)}")
    if table or len(tables) == 1:
        return CheckpointVectors(checkpoint, table or tables[0])
    vectors = _open_model_vectors(checkpoint)
    if vectors is None:
        raise UserError(f"This run has several tables. Name one with --table: {', '.join(tables)}.")
    return vectors


def _open_model_vectors(checkpoint: Checkpoint) -> CheckpointVectors | None:
    return build_model(RunState.from_checkpoint(checkpoint).config).open_vectors(checkpoint)
