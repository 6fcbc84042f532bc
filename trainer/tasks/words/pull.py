"""Pulling a step's rows from their owners, and pushing their deltas back.

A rank trains the rows of its own shard in place, unless they are contended.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, chain, pairwise
from typing import NamedTuple, Self

import torch

from ....sharding.comm.exchange import Requests, Route
from ....sharding.comm.world import World
from ....sharding.errors import UserError
from ....sharding.planner import StorageSpec, TableSpec
from ....sharding.tables.sharded import ShardedTables
from ...kernels.cpu.simd import FLOAT32_BYTES
from .damping import Damping
from .row_transfer import RowTransfer

# On CPUs, rows are exchanged in rounds, so that one is packed while the previous one is in transit.
_ROUND_BYTES = 16 << 20
_MAX_ROUNDS = 64
_MAX_SLOT = 2**31 - 1
_GAP_UNIT = 8  # values


class GpuRows(NamedTuple):
    """Two matrices with consecutive slots: the `rows` argument of `kernels.gpu.rows`."""

    matrix: torch.Tensor  # the first matrix
    split: int  # the first slot of the second matrix
    gap: int  # from the end of `matrix[:split]` to the second matrix, in units of _GAP_UNIT

    @classmethod
    def from_matrix(cls, matrix: torch.Tensor) -> Self:
        """Describe a single matrix, whose row indices are the slots."""
        return cls(matrix, _MAX_SLOT, 0)


def span_matrices(first: torch.Tensor, split: int, second: torch.Tensor) -> GpuRows:
    """Number the rows of `first[:split]` and of `second` consecutively. Both are float32."""
    distance = (second.data_ptr() - first.data_ptr()) // FLOAT32_BYTES
    return GpuRows(first, split, (distance - split * first.shape[1]) // _GAP_UNIT)


def create_word_tables(
    world: World, specs: Sequence[TableSpec], storage: StorageSpec, seed: int
) -> ShardedTables:
    """Create tables that subtract pushed deltas unscaled, and whose addresses fit in an int32."""
    tables = ShardedTables(world, specs, storage, seed)
    if tables.address_count > _MAX_SLOT:
        raise UserError(
            f"The tables of a word model must have under 2**31 rows in total; "
            f"got {tables.address_count:,}."
        )
    tables.set_learning_rate(1.0)
    return tables


def choose_round_count(tables: ShardedTables, rows_per_step: float) -> int:
    """Return the rounds per exchange. `rows_per_step` is per rank, and must be equal on all."""
    if tables.world.uses_gpu_code:
        return 1
    round_count = math.ceil(rows_per_step * tables.plan.storage.output_row_bytes / _ROUND_BYTES)
    return min(max(round_count, 1), _MAX_ROUNDS)


class PulledRows:
    """The rows of one step. Call `fetch_rows`, train them, and then call `push_deltas`.

    The constructor only assigns slots and does not communicate, so any thread can run it ahead of
    the step.

    Args:
        transfer: The row operations of the device.
        addresses: The rows that the step accesses.
        is_contended: For each address, whether to train a copy even if this rank owns the row.
        round_count: The number of rounds in each exchange.

    Attributes:
        slots: int32. For each address, its index into `rows` followed by the local shard.
        rows: float32 [pulled rows, width]. The copies to train, set by `fetch_rows`.
    """

    def __init__(
        self,
        transfer: RowTransfer,
        addresses: torch.Tensor,
        is_contended: torch.Tensor | None,
        round_count: int,
    ) -> None:
        self._transfer = transfer
        tables = transfer.tables
        world = tables.world
        shard_size = tables.plan.sharded_rows_per_rank

        # A single rank exchanges only in tests and benchmarks, and then pulls every row.
        if world.size > 1 and not tables.placement.cache_fraction:
            shard_start = world.rank * shard_size
            is_in_place = (addresses >= shard_start) & (addresses < shard_start + shard_size)
            if is_contended is not None:
                is_in_place = is_in_place & ~is_contended
            # `Requests` treats the addresses after the last shard as local, and does not send them.
            addresses = addresses + is_in_place * (world.size * shard_size - shard_start)

        self._requests = Requests(
            world, addresses, shard_size, round_count, addresses % round_count
        )
        self.slots = self._requests.compute_slots(concatenated=True).int()
        self._row_count = len(self._requests)

    def fetch_rows(self) -> None:
        """Exchange the requests and the rows. This is a collective operation."""
        transfer = self._transfer
        self._routes = self._requests.send()
        bounds = accumulate((sum(route.request_counts) for route in self._routes), initial=0)
        self._round_slices = [slice(start, stop) for start, stop in pairwise(bounds)]
        self._buffer = transfer.acquire_buffer(self._row_count)
        self.rows = self._buffer[: self._row_count]
        self._initial_rows: list[torch.Tensor] = []  # by round, in the dtype of the exchange

        exchanges = (
            route.start_sending_rows(transfer.gather_rows(route.local_rows))
            for route in self._routes
        )
        for rows, received in zip(self._round_slices, _pipeline_exchanges(exchanges), strict=True):
            self._initial_rows.append(received)
            transfer.copy_to_float32(received, self.rows[rows])

    def push_deltas(self, damping: Damping | None) -> None:
        """Apply the changes of `rows` to their owners' shards. This is a collective operation."""

        def compute_deltas(initial_rows: torch.Tensor, rows: slice) -> torch.Tensor:
            if damping is None:
                return initial_rows.sub_(self.rows[rows])
            self._transfer.compute_damped_deltas(
                initial_rows, self.rows[rows], damping.select_rows(rows)
            )
            return initial_rows

        deltas = map(compute_deltas, self._initial_rows, self._round_slices)
        exchanges = map(Route.start_sending_updates, self._routes, deltas)
        for route, received in zip(self._routes, _pipeline_exchanges(exchanges), strict=True):
            self._transfer.subtract_deltas(route.local_rows, received)
        self._transfer.release_buffer(self._buffer)

    def list_plan_tensors(self) -> list[torch.Tensor]:
        """Return the tensors that the constructor allocated, which other streams will use."""
        return [self.slots, *self._requests.get_tensors()]

    def get_gpu_rows(self) -> GpuRows:
        return span_matrices(self._buffer, len(self.rows), self._transfer.tables.local_weight)

    def reorder_by_row(self, values: torch.Tensor) -> torch.Tensor:
        """Convert one value per address to one per pulled row.

        The result has one extra entry, which absorbs the values of the rows trained in place.
        """
        indices = self.slots.long().clamp_(max=self._row_count)
        return values.new_zeros(self._row_count + 1).scatter_(0, indices, values)

    def read_rows(self, slots: torch.Tensor) -> torch.Tensor:
        """Return [*slots.shape, width]: copies of the current values of these rows."""
        tables = self._transfer.tables
        row_count = len(self.rows)
        pulled = self._buffer[slots.clamp(max=max(row_count - 1, 0))]
        if tables.placement.cache_fraction:
            return pulled
        is_pulled = (slots < row_count)[..., None]
        return pulled.where(is_pulled, tables.local_weight[(slots - row_count).clamp_min(0)])


def _pipeline_exchanges(exchanges: Iterator[Callable[[], torch.Tensor]]) -> Iterator[torch.Tensor]:
    """Yield the result of each exchange, but wait for it only after the next one has started.

    Advancing `exchanges` starts an exchange, and returns the function that waits for its result.
    """
    for wait_for_result, _ in pairwise(chain(exchanges, [None])):
        assert wait_for_result
        yield wait_for_result()
