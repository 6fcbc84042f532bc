"""Writing one checkpoint: every rank writes its rows, and then rank 0 commits them atomically."""

import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from zlib_ng import zlib_ng

from ..comm.communicator import Communicator
from ..comm.shared_files import copy_local_range, refresh_directory_cache
from ..errors import UserError
from ..io.files import fsync_path, preallocate_file
from ..tables.shard import Shard
from ..tables.sharded import ShardedTables
from .directory import CheckpointDirectory
from .manifest import ChunkRecord, FileRecord, Manifest, TableRecord
from .tensor_file import write_tensors

DENSE_FILE = "dense.safetensors"
# The limit on the table data in one file, which bounds the memory for writing or reading it.
MAX_FILE_BYTES = 64 << 20
_FLOAT32_BYTES = 4


@dataclass(frozen=True)
class CheckpointContents:
    """What a checkpoint stores besides the tables. It must be the same on every rank.

    Attributes:
        step: The training step, which names the checkpoint.
        run: The trainer's state, as JSON-serializable values for the manifest.
        dense: The tensors of the dense layers and their optimizer, by name.
        attachments: Files to copy into the checkpoint.
        protected_steps: Older checkpoints to retain regardless of their age.
    """

    step: int
    run: dict[str, Any]
    dense: Mapping[str, torch.Tensor] = field(default_factory=dict)
    attachments: tuple[Path, ...] = ()
    protected_steps: tuple[int, ...] = ()


@dataclass
class _RankReport:
    """What one rank has written, from which rank 0 builds the manifest.

    Attributes:
        files: The files that this rank wrote alone, by name.
        chunks: Each chunk of rows, with the name of its table.
        attachment_ranges: The CRC-32 and length of this rank's byte range of each attachment.
        error: The message of the error that stopped this rank, if any.
    """

    files: dict[str, FileRecord] = field(default_factory=dict)
    chunks: list[tuple[str, ChunkRecord]] = field(default_factory=list)
    attachment_ranges: dict[str, tuple[int, int]] = field(default_factory=dict)
    error: str | None = None


class CheckpointWriter:
    """Writes checkpoints synchronously, and deletes expired ones.

    Args:
        tables: The tables that the manifest describes.
        directory: Where the checkpoints are committed.
        keep: The number of most recent checkpoints to retain.
        communicator: The ranks that hold the tables' shards.
    """

    def __init__(
        self,
        tables: ShardedTables,
        directory: CheckpointDirectory,
        keep: int,
        communicator: Communicator,
    ) -> None:
        self._tables = tables
        self._directory = directory
        self._keep = keep
        self._communicator = communicator

    def write_checkpoint(self, shards: Mapping[str, Shard], contents: CheckpointContents) -> None:
        """Write this rank's `shards`, and commit the checkpoint. Every rank must call this.

        Raises:
            UserError: On every rank, if any rank has an I/O error or a non-finite value.
        """
        communicator = self._communicator
        temporary_path = communicator.run_on_rank_zero(
            lambda: self._create_temporary_directory(contents)
        )
        reports = communicator.all_gather_objects(
            self._write_local_files(temporary_path, shards, contents)
        )

        error = communicator.run_on_rank_zero(
            lambda: self._commit_or_discard(temporary_path, reports, contents)
        )
        if error:
            raise UserError(
                f"Could not save step {contents.step}: {error}. Earlier checkpoints are intact, "
                "and the same command resumes from the last one."
            )

    def _create_temporary_directory(self, contents: CheckpointContents) -> Path:
        temporary_path = self._directory.generate_temporary_path(contents.step)
        temporary_path.mkdir(parents=True)
        for source in contents.attachments:
            preallocate_file(temporary_path / source.name, source.stat().st_size)
        return temporary_path

    def _write_local_files(
        self, temporary_path: Path, shards: Mapping[str, Shard], contents: CheckpointContents
    ) -> _RankReport:
        """Write this rank's part. Errors are returned, so that the other ranks do not hang."""
        communicator = self._communicator
        report = _RankReport()
        file_names = []
        try:
            refresh_directory_cache(temporary_path)
            for file_index, rows_by_table in enumerate(_assign_rows_to_files(shards)):
                name = f"rank-{communicator.rank:05d}-{file_index:05d}.safetensors"
                _write_finite_tensors(temporary_path / name, _slice_shards(shards, rows_by_table))
                file_names.append(name)
                for table, rows in rows_by_table.items():
                    chunk = ChunkRecord(file=name, start=rows.start, stop=rows.stop)
                    report.chunks.append((table, chunk))

            if communicator.is_rank_zero:
                _write_finite_tensors(temporary_path / DENSE_FILE, contents.dense)
                file_names.append(DENSE_FILE)

            for source in contents.attachments:
                report.attachment_ranges[source.name] = copy_local_range(
                    communicator, source, temporary_path / source.name
                )

            for name in file_names:
                fsync_path(temporary_path / name)
                report.files[name] = FileRecord.from_file(temporary_path / name)
        except (OSError, FloatingPointError, UserError) as error:
            report.error = str(error)
        return report

    def _commit_or_discard(
        self, temporary_path: Path, reports: list[_RankReport], contents: CheckpointContents
    ) -> str | None:
        """Commit the checkpoint if every rank has succeeded. Return the first error, if any."""
        error_message = next((report.error for report in reports if report.error), None)
        if error_message is None:
            manifest = Manifest(
                step=contents.step,
                tables=self._build_table_records(reports),
                files=_build_file_records(reports),
                run=contents.run,
            )
            try:
                self._directory.commit_checkpoint(temporary_path, manifest)
                self._delete_expired_checkpoints(contents.protected_steps)
            except OSError as error:
                error_message = str(error)

        shutil.rmtree(temporary_path, ignore_errors=True)
        return error_message

    def _build_table_records(self, reports: list[_RankReport]) -> dict[str, TableRecord]:
        records = {
            name: TableRecord(
                layout=shard.layout,
                dim=shard.tensors["weight"].shape[1],
                optimizer=self._tables.optimizer,
                chunks=[],
            )
            for name, shard in self._tables.shards.items()
        }
        for report in reports:
            for table, chunk in report.chunks:
                records[table].chunks.append(chunk)
        return records

    def _delete_expired_checkpoints(self, protected_steps: tuple[int, ...]) -> None:
        old_steps = self._directory.list_steps()[self._keep :]
        expired_steps = [step for step in old_steps if step not in protected_steps]
        self._directory.delete_checkpoints(expired_steps)


def _build_file_records(reports: list[_RankReport]) -> dict[str, FileRecord]:
    """Merge the ranks' file records, and combine the checksums of each attachment's ranges."""
    records: dict[str, FileRecord] = {}
    for report in reports:
        records.update(report.files)
    for report in reports:
        for name, (checksum, byte_count) in report.attachment_ranges.items():
            record = records.setdefault(name, FileRecord(bytes=0, crc32=0))
            record.crc32 = zlib_ng.crc32_combine(record.crc32, checksum, byte_count)
            record.bytes += byte_count
    return records


def _assign_rows_to_files(shards: Mapping[str, Shard]) -> Iterator[dict[str, range]]:
    """Assign this rank's rows to files of at most `MAX_FILE_BYTES`.

    A large table spans several files, and small tables share one.

    Yields:
        For each file, the range of rows that it stores of each table.
    """
    rows_by_table: dict[str, range] = {}
    free_bytes = MAX_FILE_BYTES
    for name, shard in shards.items():
        remaining_rows = shard.rows
        while remaining_rows:
            values_per_row = sum(tensor[0].numel() for tensor in shard.tensors.values())
            row_bytes = _FLOAT32_BYTES * values_per_row
            rows = remaining_rows[: free_bytes // row_bytes]
            if rows:
                rows_by_table[name] = rows
                remaining_rows = remaining_rows[len(rows) :]
                free_bytes -= len(rows) * row_bytes

            if remaining_rows:  # The file is full.
                yield rows_by_table
                rows_by_table = {}
                free_bytes = MAX_FILE_BYTES
    if rows_by_table:
        yield rows_by_table


def _slice_shards(
    shards: Mapping[str, Shard], rows_by_table: Mapping[str, range]
) -> dict[str, torch.Tensor]:
    """Return the float32 tensors of one file, keyed by `<table>/<tensor name>`."""
    tensors = {}
    for table, rows in rows_by_table.items():
        shard = shards[table]
        start = rows.start - shard.rows.start
        for tensor_name, tensor in shard.tensors.items():
            tensors[f"{table}/{tensor_name}"] = tensor[start : start + len(rows)].float()
    return tensors


def _write_finite_tensors(path: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    """Write `tensors`, or raise `FloatingPointError` if any has a non-finite value.

    The checkpoint of a diverged model must never displace a good one.
    """
    arrays = {}
    for name, tensor in tensors.items():
        array = _convert_to_numpy(tensor)
        if not _is_attention_mask(name, array) and not np.isfinite(array).all():
            raise FloatingPointError(f"training diverged and {name} is not finite; lower train.lr")
        arrays[name] = array
    write_tensors(path, arrays)


def _convert_to_numpy(tensor: torch.Tensor) -> np.ndarray:
    # NumPy has no bfloat16. Loading casts float32 back to the dtype of the module's tensor.
    if tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float64):
        tensor = tensor.float()
    return tensor.detach().cpu().numpy()


def _is_attention_mask(name: str, array: np.ndarray) -> bool:
    """Return whether a tensor is an additive mask of 0 and -inf, which is validly non-finite."""
    return name.startswith("model/") and bool(np.isin(array, [0, -np.inf]).all())
