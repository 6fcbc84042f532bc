"""Atomic writes of an output file or directory by several ranks."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Self

import pyarrow as pa
import pyarrow.parquet as pq

from ...sharding.comm.communicator import SINGLE_PROCESS, Communicator
from ...sharding.comm.shared_files import append_in_rank_order, enter_on_rank_zero, get_scratch_root
from ...sharding.errors import UserError
from ...sharding.io.files import replace_file_atomically, write_atomically
from ...sharding.io.s3_path import resolve_url


class Output(NamedTuple):
    """An output path and the ranks that write to it.

    The methods that write are collective. They stage the data at a temporary path, and commit it
    to `path` only if they succeed, so a reader never sees a partial file.

    Attributes:
        path: The destination.
        communicator: The ranks that write together.
        scratch_directory: Where to stage the data if `path` is in object storage or is a stream.
    """

    path: Path
    communicator: Communicator = SINGLE_PROCESS
    scratch_directory: Path | None = None

    @classmethod
    def from_run(cls, path: Path, run_dir: Path, communicator: Communicator) -> Self:
        """Create an output that uses the scratch directory of the run in `run_dir`."""
        return cls(resolve_url(path), communicator, get_scratch_root(communicator, run_dir))

    def with_path(self, path: Path) -> Self:
        """Return an output for another path, with the same ranks and scratch directory."""
        return self._replace(path=path)

    def stage_file(self) -> AbstractContextManager[Path]:
        """Provide a temporary file, the same on all ranks, that replaces `path` on success."""
        return enter_on_rank_zero(
            self.communicator, replace_file_atomically(self.path, self.scratch_directory)
        )

    @contextmanager
    def stage_local_part(self) -> Iterator[Path]:
        """Provide a file for this rank's data. The ranks' files are concatenated in rank order."""
        with (
            self.stage_file() as temporary_path,
            append_in_rank_order(self.communicator, temporary_path) as local_path,
        ):
            yield local_path

    @contextmanager
    def _stage_directory(self) -> Iterator[Path]:
        with enter_on_rank_zero(
            self.communicator, write_atomically(self.path, self.scratch_directory)
        ) as directory:
            self.communicator.run_on_rank_zero(directory.mkdir)
            yield directory

    @contextmanager
    def stage_new_directory(self) -> Iterator[Path]:
        """Provide an empty directory, the same on all ranks, that becomes `path` on success.

        Raises:
            UserError: If `path` is a file or a non-empty directory, whose files would be mixed
                with those of the export.
        """
        if self.path.exists() and (not self.path.is_dir() or any(self.path.iterdir())):
            raise UserError(f"{self.path} exists. This export needs a new or empty directory.")
        with self._stage_directory() as directory:
            yield directory

    def write_parquet(
        self, schema: pa.Schema, batches: Iterable[pa.RecordBatch], **options: Any
    ) -> None:
        """Write every rank's batches as Parquet, in rank order.

        If `path` is an empty directory, each rank writes one file into it. Otherwise rank 0 has
        to rewrite the ranks' files as one, because Parquet files cannot be concatenated.

        Args:
            schema: The schema of the batches.
            batches: This rank's rows.
            **options: Passed to `pyarrow.parquet.ParquetWriter`.
        """
        communicator = self.communicator
        part_names = [f"part-{rank:05d}.parquet" for rank in range(communicator.size)]
        if communicator.run_on_rank_zero(self._is_empty_directory):
            with self._stage_directory() as directory:
                part_path = directory / part_names[communicator.rank]
                _write_parquet_file(part_path, schema, batches, options)
            return

        with self.stage_file() as temporary_path:
            if communicator.size == 1:
                _write_parquet_file(temporary_path, schema, batches, options)
                return

            part_paths = [temporary_path.with_name(f".{name}") for name in part_names]
            _write_parquet_file(part_paths[communicator.rank], schema, batches, options)
            communicator.barrier()
            if communicator.is_rank_zero:
                all_batches = _read_parquet_batches(part_paths)
                _write_parquet_file(temporary_path, schema, all_batches, options)

    def _is_empty_directory(self) -> bool:
        """Return whether `path` is a directory, and raise a `UserError` if that is not empty."""
        if self.path.is_dir() and any(self.path.iterdir()):
            raise UserError(
                f"{self.path} is not a regular file. Name a file, or an empty directory."
            )
        return self.path.is_dir()


def _write_parquet_file(
    path: Path, schema: pa.Schema, batches: Iterable[pa.RecordBatch], options: dict[str, Any]
) -> None:
    with pq.ParquetWriter(path, schema, **options) as writer:
        for batch in batches:
            writer.write_batch(batch)


def _read_parquet_batches(paths: list[Path]) -> Iterator[pa.RecordBatch]:
    for path in paths:
        yield from pq.ParquetFile(path).iter_batches()
