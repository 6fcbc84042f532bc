"""The assignment of table rows to ranks, and its memory use. Planning needs no device.

A model's tables are concatenated into one physical table. Each rank's shard of it holds an equal
slice of every sharded table, followed by a full copy of every replicated (small) table.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from .errors import UserError
from .layout import Addressing, RowLayout

Optimizer = Literal["sgd", "adagrad", "rowwise_adagrad", "adam"]

MAX_DIM = 1024  # FBGEMM's limit.
MAX_ROWS_PER_RANK = 2**31 - 2  # Parts of FBGEMM index a shard with 32-bit integers.

_BYTES_PER_VALUE = {"fp32": 4, "fp16": 2, "bf16": 2}
_FLOAT32_BYTES = _BYTES_PER_VALUE["fp32"]
_BYTES_PER_GB = 1e9
_GPU_RESERVE_BYTES = 2e9  # For library workspaces, dense layers and fragmentation.
_CACHE_INDEX_BYTES = 4  # FBGEMM's index entry on the GPU for each row, cached or not.
_CACHE_TAG_BYTES = 16  # FBGEMM's record of a cached row's index and last access.
_MIN_CACHE_FRACTION = 0.001


@dataclass(frozen=True)
class TableSpec:
    """One logical embedding table.

    Attributes:
        name: The table's name, unique within the model.
        size: The number of ids.
        init_range: Initial values lie in `[-init_range, init_range]`.
        is_normal: Whether initial values are normal, truncated at two standard deviations, rather
            than uniform.
        dim: The embedding dimension, if it is less than `StorageSpec.dim`.
        is_grouped_by_dim: Whether the table shares a physical table only with tables of the same
            `dim`.
        group_count: If set, rows are ordered by id modulo this number, for models whose ranks each
            process a range of those remainders.
    """

    name: str
    size: int
    init_range: float
    is_normal: bool = False
    dim: int | None = None
    is_grouped_by_dim: bool = False
    group_count: int | None = None


@dataclass(frozen=True)
class StorageSpec:
    """The storage settings that all tables of a model have in common.

    Attributes:
        dim: The embedding dimension.
        optimizer: The fused optimizer, which determines the size of each row's state.
        alignment: Rows are zero-padded to a multiple of this many values. FBGEMM requires 4.
        weight_precision: The precision of the weights in memory.
        output_precision: The precision of looked-up rows and of their gradients.
        max_replicated_rows: Tables with at most this many rows are replicated on every rank.
        is_read_only: Whether the rows are loaded from a checkpoint and never trained.
        step_bytes: The GPU memory to reserve for the temporary tensors of a training step.
        gpu_bytes: An upper limit on the GPU memory of the tables.
    """

    dim: int
    optimizer: Optimizer
    alignment: int = 4
    weight_precision: Literal["fp32", "fp16"] = "fp32"
    output_precision: Literal["fp32", "bf16"] = "fp32"
    max_replicated_rows: int = 0
    is_read_only: bool = False
    step_bytes: float = 0
    gpu_bytes: float | None = None

    @property
    def padded_dim(self) -> int:
        """`dim`, rounded up to a multiple of `alignment`."""
        return math.ceil(self.dim / self.alignment) * self.alignment

    @property
    def weight_row_bytes(self) -> int:
        """The size of one row's weights in memory."""
        return self.padded_dim * _BYTES_PER_VALUE[self.weight_precision]

    @property
    def output_row_bytes(self) -> int:
        """The size of one looked-up row, or of its gradient."""
        return self.padded_dim * _BYTES_PER_VALUE[self.output_precision]

    def get_state_bytes(self, dim: int) -> int:
        """Return the size of the optimizer state for one row of `dim` values."""
        value_counts = {"sgd": 0, "rowwise_adagrad": 1, "adagrad": dim, "adam": 2 * dim}
        return _FLOAT32_BYTES * value_counts[self.optimizer]


@dataclass(frozen=True)
class Placement:
    """The memory that one rank's shard occupies.

    Attributes:
        host_bytes: The size in host memory.
        gpu_bytes: The size in GPU memory.
        cache_fraction: The fraction of the rows that the GPU caches, if the shard is in host memory
            behind a GPU cache.
    """

    host_bytes: float = 0
    gpu_bytes: float = 0
    cache_fraction: float | None = None


class TableShardingPlan:
    """Which tables are replicated, and where each table's rows lie in a rank's shard.

    Args:
        specs: The tables.
        storage: Their common storage settings.
        rank_count: The number of ranks.
        exchanges: Whether rows are exchanged between ranks. If not, no table is replicated.

    Attributes:
        layouts: Each table's mapping from ids to rows.
        storages: Each table's storage settings, with the `dim` of its physical table.
        replicated_tables: The names of the replicated tables.
        slices: Each table's range of rows within a shard, which is the same on every rank.
        rows_per_rank: The number of rows in a shard.
        sharded_rows_per_rank: The number of those that precede the replicated tables.
    """

    def __init__(
        self, specs: Sequence[TableSpec], storage: StorageSpec, rank_count: int, uses_exchange: bool
    ) -> None:
        self.storage = storage
        self.rank_count = rank_count
        self.layouts = {
            spec.name: RowLayout.from_size(spec.size, spec.group_count) for spec in specs
        }
        self.storages = {spec.name: _get_table_storage(spec, storage) for spec in specs}

        # Every row of a replica is updated in each step. Under Adam that would move rows that the
        # batch did not use, and in fp16 the replicas would round differently.
        can_replicate = (
            uses_exchange and storage.optimizer != "adam" and storage.weight_precision == "fp32"
        )
        row_limit = storage.max_replicated_rows if can_replicate else 0
        self.replicated_tables = [
            name for name, layout in self.layouts.items() if layout.row_count <= row_limit
        ]

        self.slices: dict[str, range] = {}
        self.rows_per_rank = 0
        for name, layout in self.layouts.items():
            if name not in self.replicated_tables:
                self._append_slice(name, math.ceil(layout.row_count / rank_count))
        self.sharded_rows_per_rank = self.rows_per_rank
        for name in self.replicated_tables:
            self._append_slice(name, self.layouts[name].row_count)

    @property
    def shard_bytes(self) -> int:
        """The size in memory of one rank's weights and optimizer state."""
        total_bytes = 0
        for name, storage in self.storages.items():
            row_bytes = storage.weight_row_bytes + storage.get_state_bytes(storage.padded_dim)
            total_bytes += len(self.slices[name]) * row_bytes
        return total_bytes

    @property
    def checkpoint_bytes(self) -> int:
        """The size of all tables in a checkpoint, which stores float32 and no padding columns."""
        total_bytes = 0
        for name, storage in self.storages.items():
            row_bytes = _FLOAT32_BYTES * storage.dim + storage.get_state_bytes(storage.dim)
            total_bytes += self.layouts[name].row_count * row_bytes
        return total_bytes

    def get_addressing(self, name: str) -> Addressing:
        """Return the parameters that map the ids of table `name` to addresses.

        Addresses enumerate the sharded rows of all ranks in rank order, then the replicated rows.
        """
        layout = self.layouts[name]
        local_slice = self.slices[name]
        permutation = Addressing(layout.buckets, layout.stride, layout.depth)
        if name in self.replicated_tables:
            other_ranks_row_count = self.sharded_rows_per_rank * (self.rank_count - 1)
            return permutation._replace(offset=local_slice.start + other_ranks_row_count)

        gap = self.sharded_rows_per_rank - len(local_slice) if self.rank_count > 1 else 0
        return permutation._replace(
            rows_per_rank=len(local_slice), gap=gap, offset=local_slice.start
        )

    def compute_placement(self, host_bytes: float, gpu_bytes: float | None) -> Placement:
        """Put a shard on the GPU if it fits, and otherwise in host memory behind a GPU cache.

        Args:
            host_bytes: The host memory available to one rank.
            gpu_bytes: The free memory of one rank's GPU, or None when training on CPUs.

        Raises:
            UserError: The shard does not fit. The message gives settings with which it would.
        """
        if self.rows_per_rank > MAX_ROWS_PER_RANK:
            raise UserError(
                f"Each rank would hold {self.rows_per_rank:,} rows, and the limit is "
                f"{MAX_ROWS_PER_RANK:,}. Use more ranks."
            )

        shard_bytes = self.shard_bytes
        if gpu_bytes is None:
            if shard_bytes > host_bytes:
                raise self._build_memory_error(_format_gigabytes(host_bytes), host_bytes)
            return Placement(host_bytes=shard_bytes)

        gpu_budget = self._compute_gpu_budget(gpu_bytes)
        if shard_bytes <= gpu_budget:
            return Placement(gpu_bytes=shard_bytes)

        cache_fraction = self._compute_cache_fraction(gpu_budget)
        if cache_fraction < _MIN_CACHE_FRACTION or shard_bytes > host_bytes:
            available_memory = (
                f"{_format_gigabytes(gpu_budget, decimals=2)} on its GPU and "
                f"{_format_gigabytes(host_bytes)} on its host"
            )
            raise self._build_memory_error(available_memory, gpu_budget)
        return Placement(shard_bytes, gpu_budget, min(cache_fraction, 1))

    def _append_slice(self, name: str, row_count: int) -> None:
        self.slices[name] = range(self.rows_per_rank, self.rows_per_rank + row_count)
        self.rows_per_rank += row_count

    def _compute_gpu_budget(self, free_bytes: float) -> float:
        """Return how many of the GPU's `free_bytes` the tables may use."""
        budget = free_bytes - _GPU_RESERVE_BYTES - self.storage.step_bytes
        if budget <= 0:
            raise UserError(
                f"A step needs about {_format_gigabytes(free_bytes - budget)} of GPU memory, and "
                f"{_format_gigabytes(free_bytes)} is free. Lower train.batch_size, or use more "
                "ranks."
            )
        if self.storage.gpu_bytes:
            return min(budget, self.storage.gpu_bytes)
        return budget

    def _compute_cache_fraction(self, gpu_budget: float) -> float:
        """Return the fraction of a shard's rows that a GPU cache of `gpu_budget` bytes holds."""
        resident_bytes_per_row = _CACHE_INDEX_BYTES
        if self.storage.optimizer == "rowwise_adagrad":
            resident_bytes_per_row += _FLOAT32_BYTES  # FBGEMM keeps row-wise state on the GPU.

        cache_bytes = gpu_budget - self.rows_per_rank * resident_bytes_per_row
        full_cache_bytes = self.rows_per_rank * (self.storage.weight_row_bytes + _CACHE_TAG_BYTES)
        return cache_bytes / full_cache_bytes

    def _build_memory_error(self, available_memory: str, budget_bytes: float) -> UserError:
        """Describe the rank count, and the `model.dim`, at which a shard fits in `budget_bytes`."""
        excess_ratio = self.shard_bytes / max(budget_bytes, 1)
        remedies = [f"{math.ceil(self.rank_count * excess_ratio):,} ranks with as much memory each"]

        # Subtracting 1 leaves memory for row-wise optimizer state, which does not shrink with dim.
        max_dim = int(self.storage.padded_dim / excess_ratio) - 1
        aligned_dim = max_dim // self.storage.alignment * self.storage.alignment
        if aligned_dim > 0:
            remedies.append(f"model.dim={aligned_dim}")

        return UserError(
            f"The tables need {_format_gigabytes(self.shard_bytes)} on each rank, which has "
            f"{available_memory} available. They would fit with {' or with '.join(remedies)}."
        )


def _get_table_storage(spec: TableSpec, storage: StorageSpec) -> StorageSpec:
    if spec.is_grouped_by_dim and spec.dim:
        return replace(storage, dim=spec.dim)
    return storage


def _format_gigabytes(byte_count: float, decimals: int = 1) -> str:
    return f"{byte_count / _BYTES_PER_GB:,.{decimals}f} GB"
