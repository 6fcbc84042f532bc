"""A model's embedding tables, sharded row-wise over the ranks.

The tables are slices of one physical TorchRec table, so a step needs one exchange and one fused
update however many there are. A row's index in the physical table is its *address*. Unlike ids
and rows, addresses depend on the number of ranks and are never stored.
"""

import logging
import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

import torch

from ..comm.exchange import Requests, Route, SummedGradient
from ..comm.streams import SideStream
from ..comm.world import World
from ..compat import version_check
from ..layout import Indices, compute_addresses
from ..memory import get_available_host_bytes
from ..planner import Placement, StorageSpec, TableShardingPlan, TableSpec
from .bags import Bags, concatenate_bags, regularize_rows
from .capacity import Capacity
from .pooling import pool_rows
from .read_only import ReadOnlyTable
from .shard import Shard, initialize_shard

if TYPE_CHECKING:
    from .fused import FusedTable

log = logging.getLogger(__name__)


class RoutedAddresses(NamedTuple):
    """A step's addresses, after their owners have received the requests."""

    route: Route
    slots: torch.Tensor  # [id_count]: each address's index among the received rows


class RoutedBags(NamedTuple):
    """A step's bags, after the owners of their rows have received them to sum."""

    route: Route  # its counts are of bags
    bags: Bags  # all ranks' bags, with only the ids that this rank owns, as rows of its shard


StepRoute = RoutedAddresses | RoutedBags
# A collective that sends several steps' requests to the owners, and returns each step's route.
# If its argument is true, it pads the routes to shapes that rarely change, as CUDA graphs need.
Router = Callable[[bool], Sequence[StepRoute]]


def choose_placement(world: World, plan: TableShardingPlan) -> Placement:
    """Place the shards for the rank with the least free memory, so that all ranks agree."""
    free_bytes = world.all_gather_objects(
        (get_available_host_bytes(world.local_size), world.get_free_gpu_bytes())
    )
    host_bytes, gpu_bytes = zip(*free_bytes, strict=True)
    return plan.compute_placement(min(host_bytes), None if None in gpu_bytes else min(gpu_bytes))


class ShardedTables:
    """This rank's shards of a set of tables, with their exchange and fused optimizer.

    Attributes:
        dim: The length of a looked-up row.
        width: `dim`, padded to the alignment that the kernels need.
        shards: This rank's rows of each table, by name, including those of `other_groups`.
        served_row_count: The number of rows that have been read from this rank's shard.
        other_groups: The model's tables in other physical tables, which do their own lookups.
            Saving, loading, reinitializing and the learning rate apply to them through this object.
    """

    def __init__(
        self, world: World, specs: Sequence[TableSpec], storage: StorageSpec, seed: int
    ) -> None:
        self.world = world
        self.plan = TableShardingPlan(specs, storage, world.size, world.uses_exchange)
        self.dim = storage.dim
        self.width = storage.padded_dim
        self.optimizer = storage.optimizer
        self.output_dtype = torch.bfloat16 if storage.output_precision == "bf16" else torch.float32
        self.served_row_count = 0
        self.other_groups: list[ShardedTables] = []
        self._specs = specs
        self._request_capacity = Capacity()

        self.placement = choose_placement(world, self.plan)
        if self.placement.cache_fraction:
            percentage = 100 * self.placement.cache_fraction
            log.info("The tables stay in host memory, and each GPU caches %.1f%%", percentage)

        self._padding_gain = 1.0
        self._narrow_specs: list[TableSpec] = []
        if self.optimizer == "rowwise_adagrad":
            # It averages squared gradients over the padding columns too. Multiplying the gradient
            # by this gain, and dividing the rate by it, cancels that exactly.
            self._padding_gain = math.sqrt(self.width / self.dim)
            self._narrow_specs = [spec for spec in specs if spec.dim and spec.dim < self.dim]

        self._table = self._allocate_table(storage)
        self.local_weight.zero_()
        self.shards = {spec.name: self._create_shard_view(spec) for spec in specs}
        if not storage.is_read_only:
            self._initialize_shards(seed)
        self._replica_rows = torch.arange(
            self.plan.sharded_rows_per_rank, self.plan.rows_per_rank, device=world.device
        )
        self.side_stream = SideStream(world.device)

    @property
    def address_count(self) -> int:
        return self.plan.sharded_rows_per_rank * self.world.size + len(self._replica_rows)

    @property
    def is_local(self) -> bool:
        """Whether addresses index `local_weight` directly."""
        return not self.world.uses_exchange and not self.placement.cache_fraction

    @property
    def local_weight(self) -> torch.Tensor:
        """This rank's shard of the physical table: [plan.rows_per_rank, width]."""
        return self._table.tensors["weight"]

    @property
    def groups(self) -> list["ShardedTables"]:
        return [self, *self.other_groups]

    def add_group(self, group: "ShardedTables") -> None:
        self.other_groups.append(group)
        self.shards |= group.shards

    def count_served_rows(self) -> int:
        """Return the sum of all groups' `served_row_count`."""
        return sum(group.served_row_count for group in self.groups)

    def reinitialize(self, seed: int) -> None:
        """Draw new initial values for every row, and clear the optimizer's state."""
        for tensor in self._table.tensors.values():
            tensor.zero_()
        self._initialize_shards(seed)
        for other in self.other_groups:
            other.reinitialize(seed)

    def get_group(self, name: str) -> "ShardedTables":
        """Return the group that holds table `name`."""
        return next((other for other in self.other_groups if name in other.shards), self)

    def compute_addresses(self, name: str, ids: Indices) -> Indices:
        """Map int64 `ids` of table `name` to addresses."""
        return compute_addresses(ids, *self.plan.get_addressing(name))

    def set_learning_rate(self, rate: float, step: int = 0) -> None:
        """`step` is the number of updates so far, for Adam's bias correction."""
        self._fused_table.set_learning_rate(rate / self._padding_gain, step)
        for other in self.other_groups:
            other.set_learning_rate(rate, step)

    def prepare_routing(self, bags_by_step: Sequence[Sequence[Bags]]) -> Router:
        """Do the part of routing several steps that needs no collective, on a loader thread.

        Args:
            bags_by_step: For each step, the `parts` that it will look up.
        """
        step_sizes = [sum(len(bags.addresses) for bags in parts) for parts in bags_by_step]
        with self.side_stream.use_loader_stream() as outputs:
            addresses = torch.cat([bags.addresses for parts in bags_by_step for bags in parts])
            step_ends = torch.tensor(list(accumulate(step_sizes))).to(addresses.device)
            indices = torch.arange(len(addresses), device=addresses.device)
            step_indices = torch.searchsorted(step_ends, indices, right=True)
            requests = self._create_requests(addresses, len(step_sizes), step_indices)
            outputs += requests.get_tensors()
        return partial(self._send_requests, requests, step_sizes)

    def lookup_bags(
        self, parts: Sequence[Bags], route: StepRoute | None = None, l2: float = 0
    ) -> torch.Tensor:
        """Sum the rows of each bag. Like `lookup`, it is a differentiable collective.

        Args:
            parts: The sets of bags, which are concatenated.
            route: This step's result of `prepare_routing`, if it was routed ahead.
            l2: As `regularize_rows` takes it.

        Returns:
            [bag_count, dim].
        """
        assert not isinstance(route, RoutedBags)
        bags = concatenate_bags(parts)
        if not bags.is_regularized:
            return self.lookup(route or bags.addresses, bags.offsets, bags.weights)
        rows = self.lookup_rows(bags, route, l2)
        return rows if bags.offsets is None else pool_rows(rows, None, bags.offsets, bags.weights)

    def lookup_rows(
        self, bags: Bags, route: StepRoute | None = None, l2: float = 0
    ) -> torch.Tensor:
        """Like `lookup_bags`, but return the [id_count, dim] rows without summing them."""
        assert not isinstance(route, RoutedBags)
        rows = self.lookup(route or bags.addresses)
        regularize_rows(rows, bags, l2)
        return rows

    def lookup(
        self,
        addresses: torch.Tensor | RoutedAddresses,
        offsets: torch.Tensor | None = None,
        weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Look up rows on whichever ranks own them. A differentiable collective.

        The backward pass sends the gradients to the owners, whose fused optimizer applies each
        row's sum.

        Args:
            addresses: [id_count] int64, possibly repeated, or the result of routing them.
            offsets: [bag_count + 1] bounds of the bags to sum.
            weights: [id_count] factors for the terms of the sums.

        Returns:
            [bag_count, dim], or [id_count, dim] without `offsets`.
        """
        if self.world.uses_exchange and not isinstance(addresses, RoutedAddresses):
            requests = self._create_requests(addresses, 1, torch.zeros_like(addresses))
            (addresses,) = self._send_requests(requests, [len(addresses)], is_padded=False)
        if isinstance(addresses, RoutedAddresses):
            rows = pool_rows(self._fetch_rows(addresses.route), addresses.slots, offsets, weights)
        else:
            rows = self.lookup_local(addresses, offsets, weights)
        return self._remove_padding_columns(rows)

    def lookup_local(
        self,
        local_rows: torch.Tensor,
        offsets: torch.Tensor | None = None,
        weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Like `lookup`, for rows of this rank's shard, and including their padding columns."""
        self.served_row_count += len(local_rows)
        if not len(local_rows):
            # The result must still be in the autograd graph, since backward is a collective.
            bag_count = 0 if offsets is None else len(offsets) - 1
            return self.local_weight.new_zeros(
                bag_count, self.width, dtype=self.output_dtype, requires_grad=True
            )
        if self._narrow_specs and torch.is_grad_enabled():
            distinct_rows, slots = local_rows.unique(return_inverse=True)
            rows = self._table.lookup(distinct_rows, None, None)
            rows.register_hook(partial(self._fill_unused_columns, distinct_rows))
            rows = pool_rows(rows, slots, offsets, weights)
        else:
            rows = self._table.lookup(local_rows, offsets, weights)
        if self._padding_gain != 1 and rows.requires_grad:
            rows.register_hook(lambda gradient: gradient * self._padding_gain)
        return rows

    def get_shards_to_save(self) -> dict[str, Shard]:
        """Return this rank's part of a checkpoint. Rank 0 saves the replicated tables."""
        if self.placement.cache_fraction:
            self._fused_table.flush_cache()
        omitted = [] if self.world.is_rank_zero else self.plan.replicated_tables
        shards = {name: self.shards[name] for name in self.plan.layouts if name not in omitted}
        for other in self.other_groups:
            shards |= other.get_shards_to_save()
        return shards

    @property
    def _fused_table(self) -> "FusedTable":
        assert not isinstance(self._table, ReadOnlyTable)
        return self._table

    def _allocate_table(self, storage: StorageSpec) -> "FusedTable | ReadOnlyTable":
        if storage.is_read_only and not self.world.has_gpu:
            return ReadOnlyTable(self.plan.rows_per_rank, storage)
        version_check.load_torchrec()
        from .fused import FusedTable

        return FusedTable(
            self.world, self.plan.rows_per_rank, storage, self.placement.cache_fraction
        )

    def _create_shard_view(self, spec: TableSpec) -> Shard:
        layout = self.plan.layouts[spec.name]
        local_slice = self.plan.slices[spec.name]
        shard_index = 0 if spec.name in self.plan.replicated_tables else self.world.rank
        rows = range(layout.row_count)[shard_index * len(local_slice) :][: len(local_slice)]
        used_rows = slice(local_slice.start, local_slice.start + len(rows))
        dim = spec.dim or self.dim
        tensors = {
            name: tensor[used_rows] if tensor.ndim == 1 else tensor[used_rows, :dim]
            for name, tensor in self._table.tensors.items()
        }
        return Shard(layout, rows, tensors)

    def _initialize_shards(self, seed: int) -> None:
        for spec in self._specs:
            initialize_shard(self.shards[spec.name], spec, seed)

    def _create_requests(
        self, addresses: torch.Tensor, step_count: int, step_indices: torch.Tensor
    ) -> Requests:
        rows_per_rank = self.plan.sharded_rows_per_rank
        return Requests(self.world, addresses, rows_per_rank, step_count, step_indices)

    def _send_requests(
        self, requests: Requests, step_sizes: list[int], is_padded: bool
    ) -> list[RoutedAddresses]:
        routes = requests.send(self._request_capacity.reserve if is_padded else None)
        slots = requests.compute_slots().split(step_sizes)
        return [RoutedAddresses(*fields) for fields in zip(routes, slots, strict=True)]

    def _remove_padding_columns(self, rows: torch.Tensor) -> torch.Tensor:
        return rows if self.width == self.dim else rows[:, : self.dim]

    def _fetch_rows(self, route: Route) -> torch.Tensor:
        """Return the requested rows, followed by all rows of the replicated tables."""
        if not self.plan.replicated_tables:
            return route.send_rows(self.lookup_local(route.local_rows))
        rows = self.lookup_local(torch.cat([route.local_rows, self._replica_rows]))
        served, replicas = rows.split([len(route.local_rows), len(self._replica_rows)])
        return torch.cat([route.send_rows(served), SummedGradient.apply(replicas)])

    def _fill_unused_columns(
        self, local_rows: torch.Tensor, gradient: torch.Tensor
    ) -> torch.Tensor:
        """Fill a narrow table's unused columns with the root mean square of its used columns.

        Row-wise Adagrad's mean square over all columns is then that of the used columns.
        """
        gradient = gradient.clone()
        for spec in self._narrow_specs:
            table_rows = self.plan.slices[spec.name]
            is_in_table = (local_rows >= table_rows.start) & (local_rows < table_rows.stop)
            root_mean_square = gradient[:, : spec.dim].square().mean(1, keepdim=True).sqrt()
            unused = gradient[:, spec.dim : self.dim]
            unused.copy_(root_mean_square.where(is_in_table[:, None], unused))
        return gradient
