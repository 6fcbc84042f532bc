"""Asynchronous checkpointing: a background thread writes a snapshot while training continues."""

import logging
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

import torch

from ..errors import UserError
from ..memory import get_available_host_bytes
from ..tables.shard import Shard
from ..tables.sharded import ShardedTables
from .directory import CheckpointDirectory
from .mirror import Mirror
from .writer import MAX_FILE_BYTES, CheckpointContents, CheckpointWriter

log = logging.getLogger(__name__)

# The largest fraction of a rank's available host memory that a snapshot may occupy.
_MAX_SNAPSHOT_MEMORY_FRACTION = 0.7


class CheckpointSaver:
    """Saves the checkpoints of a training run, at most one at a time.

    Args:
        tables: The tables to save.
        directory: Where the checkpoints are committed.
        keep: The number of most recent checkpoints to retain.
        overlap: Whether to write in the background. This is disabled if a snapshot of the tables
            does not fit in host memory.
        mirror: Object storage to which each checkpoint is uploaded after its commit.
    """

    def __init__(
        self,
        tables: ShardedTables,
        directory: CheckpointDirectory,
        keep: int,
        overlap: bool,
        mirror: Mirror | None = None,
    ) -> None:
        self._tables = tables
        self._directory = directory
        self._mirror = mirror
        self._communicator = tables.world.copy_for_background_thread()
        self._writer = CheckpointWriter(tables, directory, keep, self._communicator)

        self._is_asynchronous = overlap and _has_memory_for_snapshot(tables)
        if overlap and not self._is_asynchronous:
            log.info("A copy of the tables would not fit in memory, so saving pauses training.")
        self._snapshot_buffers: Future[dict[str, Shard]] | None = None
        self._pending_save: Future[None] | None = None

    def poll_readiness(self) -> bool:
        """Return whether `save_checkpoint` could start without waiting for background work.

        The first call starts allocating the snapshot buffers. Poll this between training steps.
        A previous save counts as pending until `raise_if_failed` or `wait_for_save` collects it.
        """
        is_allocated = not self._is_asynchronous or self._request_snapshot_buffers().done()
        return is_allocated and self._pending_save is None

    def save_checkpoint(self, contents: CheckpointContents, *, wait: bool = False) -> None:
        """Save the tables and `contents`. Every rank must call this.

        An asynchronous save returns as soon as the snapshot is taken.

        Args:
            contents: The state to store with the tables.
            wait: Whether to save synchronously, as for the final checkpoint. A failed upload to
                the mirror is then an error rather than a warning.
        """
        self.wait_for_save()
        shards = self._tables.get_shards_to_save()
        if wait or not self._is_asynchronous:
            self._write_and_upload(shards, contents, is_final=wait)
            return

        shard_snapshots = self._snapshot_shards(shards)
        dense_snapshot = {
            name: tensor.detach().to("cpu", copy=True) for name, tensor in contents.dense.items()
        }
        contents_snapshot = replace(contents, dense=dense_snapshot)
        self._pending_save = _run_in_background(
            partial(self._write_and_upload, shard_snapshots, contents_snapshot, is_final=False)
        )

    def raise_if_failed(self) -> None:
        """Collect a background save that has finished, and raise its error. This never blocks."""
        if self._pending_save is not None and self._pending_save.done():
            self.wait_for_save()

    def wait_for_save(self) -> None:
        """Block until any background save has finished, and raise its error."""
        pending_save = self._pending_save
        self._pending_save = None
        if pending_save is not None:
            pending_save.result()

    def _request_snapshot_buffers(self) -> Future[dict[str, Shard]]:
        if self._snapshot_buffers is None:
            self._snapshot_buffers = _run_in_background(
                partial(_allocate_snapshot_buffers, self._tables.shards)
            )
        return self._snapshot_buffers

    def _snapshot_shards(self, shards: Mapping[str, Shard]) -> dict[str, Shard]:
        buffers = self._request_snapshot_buffers().result()
        for name, shard in shards.items():
            for tensor_name, tensor in shard.tensors.items():
                _copy_in_blocks(tensor, buffers[name].tensors[tensor_name])
        return {name: buffers[name] for name in shards}

    def _write_and_upload(
        self, shards: Mapping[str, Shard], contents: CheckpointContents, is_final: bool
    ) -> None:
        self._writer.write_checkpoint(shards, contents)
        if self._mirror is None:
            return

        upload_error = self._mirror.upload_checkpoints(self._directory, self._communicator)
        if upload_error:
            message = f"Step {contents.step} is saved, but not mirrored: {upload_error}"
            if is_final:
                raise UserError(f"{message} The same command tries again.")
            # An outage does not stop training, because the next save retries the upload.
            log.warning("%s", message)


def _has_memory_for_snapshot(tables: ShardedTables) -> bool:
    snapshot_bytes = sum(
        tensor.nbytes for shard in tables.shards.values() for tensor in shard.tensors.values()
    )
    return snapshot_bytes < _MAX_SNAPSHOT_MEMORY_FRACTION * get_available_host_bytes(
        tables.world.local_size
    )


def _run_in_background[T](function: Callable[[], T]) -> Future[T]:
    """Call `function` on a daemon thread.

    An executor's threads are joined at exit, so a failed job would hang waiting for dead ranks.
    """
    future: Future[T] = Future()

    def resolve_future() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=resolve_future, daemon=True).start()
    return future


def _allocate_snapshot_buffers(shards: Mapping[str, Shard]) -> dict[str, Shard]:
    """Allocate zero-filled host tensors shaped like those of `shards`.

    Filling them takes the page faults in advance, which makes the first snapshot several times
    faster.
    """
    buffers = {}
    for name, shard in shards.items():
        tensors = {
            tensor_name: torch.zeros(tensor.shape, dtype=tensor.dtype)
            for tensor_name, tensor in shard.tensors.items()
        }
        buffers[name] = replace(shard, tensors=tensors)
    return buffers


def _copy_in_blocks(source: torch.Tensor, target: torch.Tensor) -> None:
    """Copy in blocks, to bound the contiguous temporary copy that a GPU makes of padded rows."""
    rows_per_block = MAX_FILE_BYTES * len(source) // max(source.nbytes, 1) + 1
    source_blocks = source.split(rows_per_block)
    target_blocks = target.split(rows_per_block)
    for source_block, target_block in zip(source_blocks, target_blocks, strict=True):
        target_block.copy_(source_block)
