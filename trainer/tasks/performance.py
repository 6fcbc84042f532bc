"""Predicting a job's traffic and speed on GPUs. docs/scaling.md gives the costs' origin."""

from dataclasses import dataclass, field

import numpy as np

from ...sharding.planner import StorageSpec, TableShardingPlan, TableSpec
from ...sharding.traffic import (
    TableUsage,
    choose_owner_pooled_tables,
    count_bag_exchange_bytes,
    count_row_exchange_bytes,
)

# Per GPU and direction. An all-to-all reaches this much of NVLink 4's nominal 450 GB/s.
NVLINK_BYTES_PER_SECOND = 340e9
NETWORK_BYTES_PER_SECOND = 50e9  # 400 Gb/s InfiniBand between hosts
GPUS_PER_HOST = 8
_ALL_REDUCE_BYTES_PER_VALUE = 8  # a ring sends each fp32 value twice
_FREQUENCY_BLOCK_SIZE = 1 << 22


@dataclass(frozen=True)
class Costs:
    """The terms of a step's time, in seconds. `python -m benchmarks.gpu` prints their sums."""

    min_step: float  # the host's time to launch a step
    min_step_with_exchange: float
    per_looked_up_value: float  # for each value of a row, at each lookup
    per_exchanged_value: float  # to deduplicate, serve and update it, without its transfer
    per_field_value: float = 0  # for each value of the vectors that the dense layers receive
    per_parameter: float = 0  # for each dense parameter
    per_parameter_and_example: float = 0


WORD_COSTS = Costs(
    min_step=0.001,
    min_step_with_exchange=0.006,
    per_looked_up_value=5.5e-12,
    per_exchanged_value=3.4e-11,
)
DENSE_COSTS = Costs(
    min_step=0.0024,
    min_step_with_exchange=0.0058,
    per_looked_up_value=4.5e-12,
    per_exchanged_value=6e-11,
    per_field_value=4.4e-11,
    per_parameter=1.3e-11,
    per_parameter_and_example=1e-14,
)


@dataclass(frozen=True)
class Workload:
    """One rank's work in a step."""

    specs: list[TableSpec]
    storage: StorageSpec
    batch_size: int  # over all ranks
    distinct_row_counts: dict[str, float]  # the number of distinct rows, by table
    lookup_count: float  # including repeats
    costs: Costs = WORD_COSTS
    field_vector_count: float = 0
    dense_parameter_count: int = 0
    # The tables whose bags could be summed at the owners of their rows.
    list_usages: dict[str, TableUsage] = field(default_factory=dict)


@dataclass(frozen=True)
class Estimate:
    plan: TableShardingPlan
    owner_pooled: list[str]
    traffic_bytes: float  # that a rank sends in a step, and also receives
    transfer_seconds: float
    compute_seconds: float
    examples_per_second: float  # of the whole job


def estimate_step(workload: Workload, rank_count: int) -> Estimate:
    """Predict a step of `workload` on `rank_count` H100s, with transfer and compute in sequence."""
    storage = workload.storage
    costs = workload.costs
    has_exchange = rank_count > 1
    plan = TableShardingPlan(workload.specs, storage, rank_count, uses_exchange=has_exchange)
    owner_pooled = choose_owner_pooled_tables(workload.list_usages, plan.storages, rank_count)

    replicated_rows = plan.rows_per_rank - plan.sharded_rows_per_rank
    reduced_values = workload.dense_parameter_count + replicated_rows * storage.padded_dim
    traffic_bytes: float = reduced_values * _ALL_REDUCE_BYTES_PER_VALUE
    exchanged_vectors = 0.0
    for name, row_count in workload.distinct_row_counts.items():
        if name in owner_pooled:
            usage = workload.list_usages[name]
            traffic_bytes += count_bag_exchange_bytes(usage, plan.storages[name], rank_count)
            exchanged_vectors += usage.bag_count * rank_count
        elif name not in plan.replicated_tables:
            traffic_bytes += count_row_exchange_bytes(row_count, plan.storages[name])
            exchanged_vectors += row_count
    traffic_bytes *= 1 - 1 / rank_count  # the rest stays on the rank
    is_one_host = rank_count <= GPUS_PER_HOST
    bandwidth = NVLINK_BYTES_PER_SECOND if is_one_host else NETWORK_BYTES_PER_SECOND
    transfer_seconds = traffic_bytes / bandwidth

    local_batch_size = workload.batch_size / rank_count
    per_parameter = costs.per_parameter + local_batch_size * costs.per_parameter_and_example
    compute_seconds = (
        workload.lookup_count * storage.padded_dim * costs.per_looked_up_value
        + workload.field_vector_count * storage.dim * costs.per_field_value
        + workload.dense_parameter_count * per_parameter
    )
    if has_exchange:
        compute_seconds += exchanged_vectors * storage.padded_dim * costs.per_exchanged_value

    min_seconds = costs.min_step_with_exchange if has_exchange else costs.min_step
    step_seconds = max(compute_seconds + transfer_seconds, min_seconds)
    return Estimate(
        plan,
        owner_pooled,
        traffic_bytes,
        transfer_seconds,
        compute_seconds,
        examples_per_second=workload.batch_size / step_seconds,
    )


def estimate_distinct_rows(frequencies: np.ndarray, scale: float) -> float:
    """Return the expected number of distinct rows, if each is drawn `frequencies * scale` times."""
    total = 0.0
    for start in range(0, len(frequencies), _FREQUENCY_BLOCK_SIZE):
        block = frequencies[start : start + _FREQUENCY_BLOCK_SIZE]
        total -= float(np.expm1(-scale * block).sum(dtype=np.float64))
    return total
