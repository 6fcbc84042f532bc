"""The device-specific row operations of an exchange: gathering rows, and applying their deltas.

A *delta* is a row before training minus the row after training. Its owner subtracts it.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch.autograd.graph import get_gradient_edge

from ....sharding.comm.communicator import partition_range
from ....sharding.tables.sharded import ShardedTables
from ...kernels.cpu import exchange
from .damping import DIRECTION_COUNT, Damping
from .tiling import round_up_columns

_NO_INDICES = np.empty(0, np.int64)
# A new CPU buffer is this fraction larger than requested, so that later steps can reuse it.
_BUFFER_HEADROOM = 1 / 8

# Block shapes of the GPU kernels.
_VALUES_PER_PROGRAM = 2048
_MIN_ROWS_PER_PROGRAM = 2
_DAMPING_BLOCK_ROWS = 64
_DAMPING_BLOCK_COLUMNS = 64


class RowTransfer(ABC):
    """Moves rows between a rank's shard, the exchange, and the buffer that a kernel trains."""

    def __init__(self, tables: ShardedTables) -> None:
        self.tables = tables

    @abstractmethod
    def gather_rows(self, local_rows: torch.Tensor) -> torch.Tensor:
        """Return copies of the shard's rows at `local_rows`, in the dtype of the exchange."""

    @abstractmethod
    def subtract_deltas(self, local_rows: torch.Tensor, deltas: torch.Tensor) -> None:
        """Subtract `deltas` from the shard's rows at `local_rows`, which may have duplicates."""

    @abstractmethod
    def compute_damped_deltas(
        self, before: torch.Tensor, after: torch.Tensor, damping: Damping
    ) -> None:
        """Overwrite `before` with the damped delta `before - after`."""

    def copy_to_float32(self, received: torch.Tensor, rows: torch.Tensor) -> None:
        """Copy `received`, in the dtype of the exchange, to the float32 `rows`."""
        rows.copy_(received)

    def acquire_buffer(self, row_count: int) -> torch.Tensor:
        """Return an uninitialized float32 matrix of at least `row_count` rows, and at least one."""
        return torch.empty(max(row_count, 1), self.tables.width, device=self.tables.world.device)

    def release_buffer(self, buffer: torch.Tensor) -> None:
        """Allow a result of `acquire_buffer` to be reused."""
        return

    def _allocate_send_buffer(self, row_count: int) -> torch.Tensor:
        tables = self.tables
        return torch.empty(
            row_count, tables.width, dtype=tables.output_dtype, device=tables.world.device
        )


class CpuRowTransfer(RowTransfer):
    """Runs the Numba kernels on a thread pool."""

    def __init__(self, tables: ShardedTables, thread_count: int) -> None:
        super().__init__(tables)
        self._shard = tables.local_weight.numpy()
        self._free_buffers: list[torch.Tensor] = []
        self._thread_count = thread_count
        self._pool = ThreadPoolExecutor(thread_count)

    def gather_rows(self, local_rows: torch.Tensor) -> torch.Tensor:
        self.tables.served_row_count += len(local_rows)
        rows = self._allocate_send_buffer(len(local_rows))
        indices = local_rows.numpy()
        target = _as_array(rows)

        def gather_chunk(chunk: slice) -> None:
            exchange.copy_rows(self._shard, indices[chunk], target[chunk])

        self._run_in_parallel(gather_chunk, len(rows))
        return rows

    def subtract_deltas(self, local_rows: torch.Tensor, deltas: torch.Tensor) -> None:
        indices = local_rows.numpy()
        delta_array = _as_array(deltas)

        def subtract_chunk(chunk: slice) -> None:
            exchange.subtract_rows(self._shard, indices, delta_array, chunk.start, chunk.stop)

        # Threads divide the shard rather than the deltas, so that no two of them write one row.
        self._run_in_parallel(subtract_chunk, len(self._shard))

    def compute_damped_deltas(
        self, before: torch.Tensor, after: torch.Tensor, damping: Damping
    ) -> None:
        before_array = _as_array(before)
        after_array = _as_array(after)
        frequencies = _as_array(damping.frequencies)
        table_indices = _as_array(damping.table_indices)
        directions, principal, residual = map(_as_array, damping.curvatures)

        def damp_chunk(chunk: slice) -> None:
            exchange.damp_rows(
                before_array[chunk],
                after_array[chunk],
                frequencies[chunk],
                table_indices[chunk],
                directions,
                principal,
                residual,
                damping.exposure,
                damping.replica_count,
            )

        self._run_in_parallel(damp_chunk, len(before))

    def copy_to_float32(self, received: torch.Tensor, rows: torch.Tensor) -> None:
        source = _as_array(received)
        target = rows.numpy()

        def copy_chunk(chunk: slice) -> None:
            exchange.copy_rows(source[chunk], _NO_INDICES, target[chunk])

        self._run_in_parallel(copy_chunk, len(rows))

    def acquire_buffer(self, row_count: int) -> torch.Tensor:
        """Reuse a released buffer if possible: page faults cost more than filling it does."""
        if self._free_buffers:
            released = self._free_buffers.pop()
            if len(released) >= row_count:
                return released
        return super().acquire_buffer(row_count + int(row_count * _BUFFER_HEADROOM))

    def release_buffer(self, buffer: torch.Tensor) -> None:
        self._free_buffers.append(buffer)

    def _run_in_parallel(self, process_chunk: Callable[[slice], None], row_count: int) -> None:
        """Call `process_chunk` on each thread's slice of `row_count` rows, and wait for all."""
        if self._thread_count == 1:
            process_chunk(slice(0, row_count))
            return
        threads = range(self._thread_count)
        ranges = [
            partition_range(range(row_count), thread, self._thread_count) for thread in threads
        ]
        list(self._pool.map(process_chunk, [slice(rows.start, rows.stop) for rows in ranges]))


class GpuRowTransfer(RowTransfer):
    """Runs the Triton kernels on the current stream, for a shard in GPU memory."""

    def __init__(self, tables: ShardedTables) -> None:
        from ...kernels.gpu import exchange as gpu_exchange

        super().__init__(tables)
        self._kernels = gpu_exchange
        self._width = tables.width
        self._column_count = round_up_columns(tables.width)
        self._block_rows = max(_VALUES_PER_PROGRAM // self._column_count, _MIN_ROWS_PER_PROGRAM)

    def gather_rows(self, local_rows: torch.Tensor) -> torch.Tensor:
        self.tables.served_row_count += len(local_rows)
        rows = self._allocate_send_buffer(len(local_rows))
        self._launch_kernel(self._kernels.copy_rows, local_rows, rows)
        return rows

    def subtract_deltas(self, local_rows: torch.Tensor, deltas: torch.Tensor) -> None:
        self._launch_kernel(self._kernels.subtract_rows, local_rows, deltas)

    def compute_damped_deltas(
        self, before: torch.Tensor, after: torch.Tensor, damping: Damping
    ) -> None:
        row_count = len(before)
        if not row_count:
            return
        grid = (math.ceil(row_count / _DAMPING_BLOCK_ROWS),)
        self._kernels.damp_rows[grid](
            before,
            after,
            damping.frequencies,
            damping.table_indices,
            damping.curvatures.directions,
            damping.curvatures.principal,
            damping.curvatures.residual,
            damping.exposure,
            float(damping.replica_count),
            row_count,
            self._width,
            min(self._column_count, _DAMPING_BLOCK_COLUMNS),
            _DAMPING_BLOCK_ROWS,
            DIRECTION_COUNT,
            num_stages=1,
        )

    def _launch_kernel(self, kernel: Any, local_rows: torch.Tensor, rows: torch.Tensor) -> None:
        """Launch a kernel that pairs each of `rows` with a row of the shard."""
        row_count = len(rows)
        if not row_count:
            return
        grid = (math.ceil(row_count / self._block_rows),)
        kernel[grid](
            self.tables.local_weight,
            local_rows,
            rows,
            row_count,
            self._width,
            self._column_count,
            self._block_rows,
        )


class CachedRowTransfer(GpuRowTransfer):
    """For a shard in host memory, which is accessible only through FBGEMM's GPU cache.

    Deltas are applied as the gradient of the most recent `gather_rows`.
    """

    def gather_rows(self, local_rows: torch.Tensor) -> torch.Tensor:
        rows = self.tables.lookup_local(local_rows)
        self._gradient_edge = get_gradient_edge(rows)
        return rows.detach()

    def subtract_deltas(self, local_rows: torch.Tensor, deltas: torch.Tensor) -> None:
        torch.autograd.backward([self._gradient_edge], [deltas])


def create_row_transfer(tables: ShardedTables, thread_count: int) -> RowTransfer:
    if not tables.world.uses_gpu_code:
        return CpuRowTransfer(tables, thread_count)
    if tables.placement.cache_fraction:
        return CachedRowTransfer(tables)
    return GpuRowTransfer(tables)


def _as_array(tensor: torch.Tensor) -> np.ndarray:
    """View a CPU tensor as an array. NumPy has no bfloat16, so that is viewed as uint16."""
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.uint16).numpy()
    return tensor.numpy()
