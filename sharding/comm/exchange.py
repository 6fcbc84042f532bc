"""Routing row requests to the ranks that own the rows, and the rows back to the requesters."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from ..unique import find_unique
from .clock import measure_time
from .communicator import partition_range
from .world import World

Group = dist.ProcessGroup | None
# Waits for a collective and returns its result. On a GPU only the current stream waits.
PendingTensor = Callable[[], torch.Tensor]


class Route(NamedTuple):
    """The split sizes of one round's all-to-all, and the rows that this rank reads for it."""

    request_counts: list[int]  # the number of rows that this rank requests from each rank
    serve_counts: list[int]  # the number of rows that each rank requests from this rank
    local_rows: torch.Tensor  # indices into this rank's shard, by requester
    group: Group = None

    def send_rows(self, rows: torch.Tensor) -> torch.Tensor:
        """Send a vector for each served request, and receive the requested. Differentiable."""
        return _AllToAll.apply(rows, self.serve_counts, self.request_counts, self.group)

    def start_sending_rows(self, rows: torch.Tensor) -> PendingTensor:
        """Start `send_rows` asynchronously, without gradients."""
        return start_all_to_all(rows, self.serve_counts, self.request_counts, self.group)

    def start_sending_updates(self, updates: torch.Tensor) -> PendingTensor:
        """Start sending an update per request, to receive one per entry of `local_rows`."""
        return start_all_to_all(updates, self.request_counts, self.serve_counts, self.group)


class Requests:
    """The deduplicated addresses of several rounds, each of which is one exchange of rows.

    Construction needs no collective, so a loader thread can do it ahead of time. The distinct
    addresses are sorted into *segments*, one for each pair of owner and round, in that order.
    """

    def __init__(
        self,
        world: World,
        addresses: torch.Tensor,
        rows_per_rank: int,
        round_count: int,
        round_indices: torch.Tensor,
    ) -> None:
        """
        Args:
            world: The ranks that own the rows.
            addresses: [n] int64, possibly repeated. Those from `rows_per_rank * world.size` on
                denote rows that this rank has locally, and are not requested.
            rows_per_rank: The number of consecutive addresses that each rank owns.
            round_count: The number of rounds.
            round_indices: [n] int64: the round in which each address is needed.
        """
        self._world = world
        self._round_count = round_count
        self._round_indices = round_indices
        self._local_offsets = addresses - rows_per_rank * world.size  # negative if requested
        self._rows_per_rank = rows_per_rank = max(rows_per_rank, 1)

        # A sort key is segment * rows_per_rank + row. All local rows share one last key.
        segment_count = world.size * round_count
        local_key = segment_count * rows_per_rank
        keys = addresses
        if round_count > 1:
            owners = addresses // rows_per_rank
            keys = round_indices.add(owners, alpha=round_count - 1)
            keys.mul_(rows_per_rank).add_(addresses)
        keys = keys.where(self._local_offsets < 0, local_key)
        keys, self._inverse = find_unique(keys, local_key + 1)

        self._segments = keys // rows_per_rank
        self._rows = keys.sub(self._segments, alpha=rows_per_rank)
        segment_indices = torch.arange(segment_count + 1, device=keys.device)
        self._segment_starts = torch.searchsorted(self._segments, segment_indices).cpu().numpy()
        self._request_counts = np.diff(self._segment_starts).reshape(world.size, round_count)

    def __len__(self) -> int:
        """The number of rows that this rank receives in all rounds."""
        return int(self._request_counts.sum())

    def get_tensors(self) -> list[torch.Tensor]:
        """Return the device tensors that this object holds."""
        return [value for value in vars(self).values() if isinstance(value, torch.Tensor)]

    def send(self, get_capacity: Callable[[int], int] | None = None) -> list[Route]:
        """Send the requests to their owners. A collective, which does not wait for the GPU.

        Args:
            get_capacity: If given, every segment is padded to one length. It maps the length of
                the longest segment on any rank to that length.

        Returns:
            The route of each round.
        """
        rows = self._rows[: len(self)]
        longest_segment = self._request_counts.max()
        with measure_time("exchange"):
            headers = self._world.all_to_all_rows(
                np.insert(self._request_counts, 0, longest_segment, axis=1)
            )
        serve_counts = headers[:, 1:]
        if get_capacity:
            capacity = get_capacity(int(headers[:, 0].max()))
            rows = self._pad_segments(rows, capacity)
            self._request_counts = serve_counts = np.full_like(self._request_counts, capacity)

        group = self._world.group
        send_sizes = self._request_counts.sum(1).tolist()
        receive_sizes = serve_counts.sum(1).tolist()
        local_rows = start_all_to_all(rows, send_sizes, receive_sizes, group)()
        if self._round_count > 1:
            local_rows = self._sort_by_round(local_rows, serve_counts)
        rounds = zip(
            self._request_counts.T.tolist(),
            serve_counts.T.tolist(),
            local_rows.split(serve_counts.sum(0).tolist()),
            strict=True,
        )
        return [Route(*fields, group) for fields in rounds]

    def compute_slots(self, *, concatenated: bool = False) -> torch.Tensor:
        """Return each address's index among the rows that its round receives.

        The indices of local rows follow those of the received rows. Padding changes the indices,
        so a padded `send` must come first.

        Args:
            joined: Index the concatenation of all rounds' rows instead.
        """
        round_sizes = self._request_counts.sum(0)
        segment_offsets = self._request_counts.cumsum(0) - self._request_counts
        first_local_slots: int | torch.Tensor
        if concatenated:
            segment_offsets += round_sizes.cumsum() - round_sizes
            first_local_slots = len(self)
        else:
            first_local_slots = self._upload(round_sizes)[self._round_indices]
        slots = self._enumerate_segments(segment_offsets.ravel())[self._inverse]
        return slots.where(self._local_offsets < 0, self._local_offsets + first_local_slots)

    def _pad_segments(self, rows: torch.Tensor, capacity: int) -> torch.Tensor:
        """Fill each segment up with valid rows, which no slot reads and so get zero gradients."""
        segment_count = self._request_counts.size
        indices = self._enumerate_segments(np.arange(segment_count) * capacity)[: len(rows)]
        padded = torch.arange(segment_count * capacity, device=rows.device) % self._rows_per_rank
        return padded.index_copy_(0, indices, rows)

    def _sort_by_round(self, local_rows: torch.Tensor, serve_counts: np.ndarray) -> torch.Tensor:
        """Reorder rows from (requester, round) order to (round, requester) order."""
        segment_indices = torch.arange(serve_counts.size, device=local_rows.device)
        segment_rounds = (segment_indices % self._round_count).short()
        row_rounds = segment_rounds.repeat_interleave(
            self._upload(serve_counts.flatten()), output_size=len(local_rows)
        )
        return local_rows[row_rounds.argsort(stable=True)]

    def _enumerate_segments(self, segment_offsets: np.ndarray) -> torch.Tensor:
        """Number the distinct addresses consecutively within each segment, from its offset."""
        segment_shifts = np.append(segment_offsets, 0) - self._segment_starts
        shifts = self._upload(segment_shifts)[self._segments]
        return shifts.add_(torch.arange(len(shifts), device=shifts.device))

    def _upload(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self._rows.device, non_blocking=True)


def all_gather(world: World, local_values: torch.Tensor, row_count: int) -> torch.Tensor:
    """Concatenate the ranks' partitions of a matrix that has `row_count` rows. Differentiable."""
    if not world.uses_exchange:
        return local_values
    send_sizes = [len(local_values)] * world.size
    receive_sizes = [
        len(partition_range(range(row_count), rank, world.size)) for rank in range(world.size)
    ]
    copies = local_values.repeat(world.size, 1)
    return _AllToAll.apply(copies, send_sizes, receive_sizes, world.group)


class SummedGradient(torch.autograd.Function):
    """The identity on replicated rows. Its backward pass sums their gradient over all ranks."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor) -> Any:
        return rows.view_as(rows)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        total = gradients[0].to(torch.float32, copy=True)
        with measure_time("exchange", on_gpu=total.is_cuda):
            dist.all_reduce(total)
        return total


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        values: torch.Tensor,
        send_sizes: list[int],
        receive_sizes: list[int],
        group: Group,
    ) -> Any:
        ctx.reverse_arguments = receive_sizes, send_sizes, group
        return start_all_to_all(values, send_sizes, receive_sizes, group)()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        return start_all_to_all(gradients[0], *ctx.reverse_arguments)(), None, None, None


def start_all_to_all(
    values: torch.Tensor, send_sizes: list[int], receive_sizes: list[int], group: Group
) -> PendingTensor:
    """Start an all-to-all that splits the first dimension by `send_sizes` and `receive_sizes`."""
    values = values.contiguous()
    result = values.new_empty(sum(receive_sizes), *values.shape[1:])
    work = dist.all_to_all_single(result, values, receive_sizes, send_sizes, group, async_op=True)

    def wait_for_result() -> torch.Tensor:
        assert work
        with measure_time("exchange", on_gpu=values.is_cuda):
            work.wait()
        return result

    return wait_for_result
