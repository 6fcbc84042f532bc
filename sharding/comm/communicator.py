"""Collective operations for long-running host work, such as data preparation and export.

This module does not import torch, so single-process commands can use it and still start quickly.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, repeat
from typing import Any, cast

import numpy as np

from ..errors import UserError


class Communicator:
    """A group of ranks that communicate. This base class is the group of a single process.

    `World` extends it to several processes by overriding `all_gather_objects` and `exchange_rows`,
    on which the other collectives are built. Every rank must call the same collectives in the same
    order. A collective waits for the slowest rank, however long its work takes.

    Attributes:
        rank: This process's index in the group.
        size: The number of ranks.
        local_size: The number of ranks on this host.
    """

    rank: int
    size: int
    local_size: int

    def __init__(self) -> None:
        self.rank = 0
        self.size = 1
        self.local_size = 1

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def all_gather_objects[T](self, value: T) -> list[T]:
        """Return every rank's `value`, in rank order. Values are pickled, so keep them small."""
        return [value]

    def exchange_rows(self, destinations: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
        """Send row i of each array to rank `destinations[i]`, in an all-to-all.

        Args:
            destinations: Ranks, of shape `[n]`.
            *arrays: Arrays of shape `[n, ...]`.

        Returns:
            For each array, the rows that this rank received, ordered by sending rank.
        """
        return list(arrays)

    def barrier(self) -> None:
        """Wait until every rank has reached this call."""
        self.all_gather_objects(None)

    def run_on_rank_zero[T](self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0 only, and return its result on every rank."""
        result = function() if self.is_rank_zero else None
        return cast(T, self.all_gather_objects(result)[0])

    def all_reduce_sum(self, values: Any) -> np.ndarray:
        """Return the elementwise sum over ranks of a number or a small array."""
        return np.sum(self.all_gather_objects(values), axis=0)

    def all_gather_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the concatenation of all ranks' `rows`, in rank order. Lengths may differ."""
        destinations = np.arange(self.size).repeat(len(rows))
        return self.exchange_rows(destinations, np.concatenate([rows] * self.size))[0]

    def get_local_range(self, indices: range) -> range:
        """Return this rank's contiguous partition of `indices`, without communicating."""
        return partition_range(indices, self.rank, self.size)

    def get_local_slice(self, values: np.ndarray) -> np.ndarray:
        """Return this rank's contiguous partition of an array that is the same on every rank."""
        local_range = self.get_local_range(range(len(values)))
        return values[local_range.start : local_range.stop]

    def map_distributed[T, Item](
        self, function: Callable[[Item], T], items: Sequence[Item], thread_count: int = 1
    ) -> list[T]:
        """Apply `function` to each item on exactly one rank, and return all results on every rank.

        A `UserError` or `OSError` on any rank is raised on all ranks, after all have stopped
        working, so that no rank cleans up files that another is still using.

        Args:
            function: Returns a small, picklable result.
            items: The same sequence on every rank. The results are in this order.
            thread_count: The number of threads on each rank.
        """
        # Items are assigned round-robin. Each round starts one rank later than the previous one,
        # because large and small items often alternate.
        assigned_ranks = [(index + index // self.size) % self.size for index in range(len(items))]
        local_items = [
            item for item, rank in zip(items, assigned_ranks, strict=True) if rank == self.rank
        ]

        local_results: list[T] = []
        local_error = None
        try:
            local_results = _map_on_threads(function, local_items, thread_count)
        except (UserError, OSError) as error:
            local_error = error

        results_by_rank, errors = zip(
            *self.all_gather_objects((local_results, local_error)), strict=True
        )
        for rank_error in errors:
            if rank_error is not None:
                raise rank_error
        return [
            results_by_rank[rank][index // self.size] for index, rank in enumerate(assigned_ranks)
        ]

    def iterate_synchronized[T](self, items: Iterable[T], padding: T) -> Iterator[T]:
        """Yield this rank's `items`, then `padding` until every rank has run out of items.

        All ranks thus iterate equally often, and the loop body may call collectives. No item may
        be None.
        """
        for item in chain(items, repeat(None)):
            if all(self.all_gather_objects(item is None)):
                return
            yield padding if item is None else item


SINGLE_PROCESS = Communicator()


def partition_range(indices: range, partition_index: int, partition_count: int) -> range:
    """Return one of `partition_count` contiguous, nearly equal, possibly empty partitions."""
    start = len(indices) * partition_index // partition_count
    stop = len(indices) * (partition_index + 1) // partition_count
    return indices[start:stop]


def _map_on_threads[T, Item](
    function: Callable[[Item], T], items: Sequence[Item], thread_count: int
) -> list[T]:
    if thread_count == 1:
        return [function(item) for item in items]
    with ThreadPoolExecutor(thread_count) as executor:
        return list(executor.map(function, items))
