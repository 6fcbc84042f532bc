"""Opening the base of a delta, which `export --since` names."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path

from ...sharding.checkpoint.reader import Checkpoint
from ...sharding.comm.communicator import Communicator
from ...sharding.errors import UserError, suggest_alternative
from ..export.delta import DeltaBase
from ..export.matrix import KeyedMatrix
from ..export.reader import open_export, read_export_identity
from ..models.registry import select_vectors
from ..runs.run_directory import RunDirectory
from ..serving.description import DESCRIPTION_FILE
from ..serving.stored import StoredModel


@contextmanager
def open_delta_base(run_dir: Path, since: Path, communicator: Communicator) -> Iterator[DeltaBase]:
    """`since` is an export, a delta, another run, or the number of an increment of `run_dir`."""
    if since.is_file():
        yield DeltaBase(read_export_identity(since), since, lambda _: open_export(since))
        return
    if (since / DESCRIPTION_FILE).exists():
        stored = StoredModel.from_directory(since)
        yield DeltaBase(stored.description.identity, since, partial(_get_table, stored))
        return

    opened: AbstractContextManager[Checkpoint]
    if str(since).isdecimal():
        opened = RunDirectory(run_dir).open_increment_checkpoint(int(str(since)), communicator)
    elif since.exists():
        opened = RunDirectory(since).open_verified_checkpoint(communicator)
    else:
        raise UserError(f"--since: {since} does not exist.")
    with opened as checkpoint:
        yield DeltaBase(checkpoint.manifest.identity, None, partial(select_vectors, checkpoint))


def _get_table(stored: StoredModel, table: str | None) -> KeyedMatrix:
    if table not in stored.tables:
        raise UserError(
            f"--since has no table {table!r}. {suggest_alternative(str(table), stored.tables)}"
        )
    return stored.tables[table]
