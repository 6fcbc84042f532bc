"""Tables whose bags are summed by the ranks that own their rows.

Each owner sums its rows of a bag, and returns one partial sum. A bag then costs one vector per
rank, however long it is. That is less than its distinct rows if bags are long and ranks are few.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from ..comm.clock import measure_time
from ..comm.exchange import Route, start_all_to_all
from ..comm.world import World
from ..planner import StorageSpec, TableSpec
from .bags import Bags, compute_offsets, concatenate_bags, regularize_rows
from .capacity import Capacity
from .pooling import pool_rows
from .sharded import RoutedBags, Router, ShardedTables, StepRoute

# Padding ids are spread over this many extra bags, since a GPU sums each bag sequentially.
_PADDING_BAG_COUNT = 1024


class _PartitionedBags(NamedTuple):
    """A step's bags, split into one partial bag per owner and sorted by owner."""

    lengths: torch.Tensor  # [ranks, bag_count] int32
    local_rows: torch.Tensor  # [id_count] int32 indices into the owners' shards
    weights: torch.Tensor | None  # this and the next two are as in `Bags`
    inverse_counts: torch.Tensor | None
    is_trained: torch.Tensor | None


class OwnerPooledTables(ShardedTables):
    """`lookup_bags` exchanges partial sums. `lookup` still exchanges distinct rows."""

    def __init__(
        self, world: World, specs: Sequence[TableSpec], storage: StorageSpec, seed: int
    ) -> None:
        super().__init__(world, specs, replace(storage, max_replicated_rows=0), seed)
        self._id_capacity = Capacity()

    def prepare_routing(self, bags_by_step: Sequence[Sequence[Bags]]) -> Router:
        with self.side_stream.use_loader_stream() as outputs:
            steps = [self._partition_bags(concatenate_bags(parts)) for parts in bags_by_step]
            id_counts = _count_ids(steps)
            outputs += [tensor for step in steps for tensor in step if tensor is not None]
        return partial(self._send_bags, steps, id_counts)

    def lookup_bags(
        self, parts: Sequence[Bags], route: StepRoute | None = None, l2: float = 0
    ) -> torch.Tensor:
        if route is None:
            steps = [self._partition_bags(concatenate_bags(parts))]
            (route,) = self._send_bags(steps, _count_ids(steps), is_padded=False)
        assert isinstance(route, RoutedBags)

        bags = route.bags
        if bags.is_regularized:
            rows = self._remove_padding_columns(self.lookup_local(bags.addresses))
            regularize_rows(rows, bags, l2)
            sums = pool_rows(rows, None, bags.offsets, bags.weights)
        else:
            sums = self.lookup_local(bags.addresses, bags.offsets, bags.weights)
            sums = self._remove_padding_columns(sums)
        served_bag_count = sum(route.route.serve_counts)
        if len(sums) > served_bag_count:
            sums = sums[:served_bag_count]

        partial_sums = route.route.send_rows(sums)
        return partial_sums.unflatten(0, (self.world.size, route.route.request_counts[0])).sum(
            0, dtype=partial_sums.dtype
        )

    def _partition_bags(self, bags: Bags) -> _PartitionedBags:
        rows_per_rank = self.plan.sharded_rows_per_rank
        owners = bags.addresses // rows_per_rank
        local_rows = bags.addresses.sub(owners, alpha=rows_per_rank).int()

        bag_lengths = bags.compute_lengths()
        bag_count = len(bag_lengths)
        bag_indices = torch.repeat_interleave(bag_lengths, output_size=len(owners))
        lengths = local_rows.new_zeros(self.world.size * bag_count)
        lengths.index_add_(
            0, bag_indices.add_(owners, alpha=bag_count), torch.ones_like(local_rows)
        )

        order = _sort_by_owner(owners)
        columns = bags.weights, bags.inverse_counts, bags.is_trained
        return _PartitionedBags(
            lengths.view(self.world.size, bag_count),
            local_rows.index_select(0, order),
            *(None if column is None else column.index_select(0, order) for column in columns),
        )

    def _send_bags(
        self, steps: list[_PartitionedBags], id_counts: np.ndarray, is_padded: bool
    ) -> list[RoutedBags]:
        """Send each step's partial bags to their owners. `id_counts` is [ranks, steps]."""
        bag_counts = np.broadcast_to([step.lengths.shape[1] for step in steps], id_counts.shape)
        with measure_time("exchange"):
            headers = self.world.all_to_all_rows(np.hstack([id_counts, bag_counts]))
        served_id_counts, served_bag_counts = np.hsplit(headers, 2)
        capacity = self._id_capacity.reserve(int(served_id_counts.sum(0).max())) if is_padded else 0

        routes = []
        for index, step in enumerate(steps):
            bag_splits = bag_counts[:, index].tolist(), served_bag_counts[:, index].tolist()
            id_splits = id_counts[:, index].tolist(), served_id_counts[:, index].tolist()
            bags = self._exchange_bags(step, bag_splits, id_splits)
            if is_padded:
                bags = self._pad_bags(bags, capacity)
            routes.append(RoutedBags(Route(*bag_splits, bags.addresses, self.world.group), bags))
        return routes

    def _exchange_bags(
        self,
        step: _PartitionedBags,
        bag_splits: tuple[list[int], list[int]],
        id_splits: tuple[list[int], list[int]],
    ) -> Bags:
        """Return all ranks' partial bags for this rank. Splits are (send sizes, receive sizes)."""

        def exchange_column(column: torch.Tensor | None) -> torch.Tensor | None:
            if column is None:
                return None
            return start_all_to_all(column, *id_splits, self.world.group)()

        lengths = start_all_to_all(step.lengths.flatten(), *bag_splits, self.world.group)()
        local_rows = start_all_to_all(step.local_rows, *id_splits, self.world.group)()
        return Bags(
            local_rows.long(),
            compute_offsets(lengths),
            exchange_column(step.weights),
            exchange_column(step.inverse_counts),
            exchange_column(step.is_trained),
        )

    def _pad_bags(self, bags: Bags, capacity: int) -> Bags:
        """Append bags of valid rows, whose sums are not sent and so get zero gradients."""
        assert bags.offsets is not None
        id_count = len(bags.addresses)
        padding_count = capacity - id_count
        device = bags.addresses.device
        padding_rows = torch.arange(padding_count, device=device) % self.plan.rows_per_rank
        bag_numbers = torch.arange(1, _PADDING_BAG_COUNT + 1, device=device)
        padding_ends = id_count + bag_numbers * padding_count // _PADDING_BAG_COUNT
        columns = bags.weights, bags.inverse_counts, bags.is_trained
        return Bags(
            torch.cat([bags.addresses, padding_rows]),
            torch.cat([bags.offsets, padding_ends]),
            *(
                None if column is None else functional.pad(column, [0, padding_count])
                for column in columns
            ),
        )


def _count_ids(steps: list[_PartitionedBags]) -> np.ndarray:
    """Return the number of ids for each owner in each step: [ranks, steps]."""
    return torch.stack([step.lengths.sum(1) for step in steps], dim=1).cpu().numpy()


def _sort_by_owner(owners: torch.Tensor) -> torch.Tensor:
    """Return the stable sort order. With 16-bit keys both libraries use a radix sort."""
    keys = owners.short()
    if keys.is_cpu:
        return torch.from_numpy(keys.numpy().argsort(stable=True))
    return keys.argsort(stable=True)
