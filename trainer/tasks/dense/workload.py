"""The table storage of a model with dense layers, and the estimated work of one of its steps."""

import numpy as np
from torch import nn

from ....sharding.planner import StorageSpec, TableSpec
from ...config.dense import DenseConfig
from ...data.prepared import PreparedDataset
from ...features.schema import IdArrays
from ..performance import DENSE_COSTS, Workload, estimate_distinct_rows

_FLOAT32_BYTES = 4
# Over its forward and backward passes, a step holds about this many fp32 copies of its rows.
_ROW_COPIES_PER_STEP = 8
# With this many local examples per table row, every rank would request most of the table in every
# step, so the table is replicated.
_MIN_EXAMPLES_PER_REPLICATED_ROW = 4
_LIST_LENGTH_SAMPLE_SIZE = 10_000


def choose_storage(
    config: DenseConfig,
    specs: list[TableSpec],
    local_batch_size: int | None,
    ids_per_row: float,
    is_bf16: bool,
) -> StorageSpec:
    """Choose how the tables are stored.

    Args:
        config: The run's settings.
        specs: The tables.
        local_batch_size: The number of examples per rank and step. None for inference, where the
            tables are read-only.
        ids_per_row: The mean number of ids in an example.
        is_bf16: Whether lookups return bfloat16.
    """
    is_read_only = local_batch_size is None
    example_count = local_batch_size or 0
    dim = max(spec.dim or config.model.dim for spec in specs)
    optimizer = "sgd" if is_read_only else config.train.optimizer  # SGD has no state to allocate
    return StorageSpec(
        dim,
        optimizer,
        is_read_only=is_read_only,
        weight_precision=config.train.table_precision,
        output_precision="bf16" if is_bf16 else "fp32",
        max_replicated_rows=example_count // _MIN_EXAMPLES_PER_REPLICATED_ROW,
        step_bytes=example_count * ids_per_row * dim * _FLOAT32_BYTES * _ROW_COPIES_PER_STEP,
        gpu_bytes=config.train.gpu_bytes,
    )


def compute_ids_per_example(data: PreparedDataset) -> float:
    """Return the mean number of table lookups for a training example."""
    schema = data.summary.features
    arrays = data.map_split_arrays("train")
    id_count = sum(len(feature.get_arrays(arrays).ids) for feature in schema.ids)
    # Each of the other fields is a bucketed number, which has one id.
    return id_count / data.summary.examples["train"] + len(schema.fields) - len(schema.ids)


def has_fixed_length_lists(data: PreparedDataset) -> bool:
    """Whether each feature's lists appear to have one length, so that steps have one shape."""
    arrays = data.map_split_arrays("train")
    return all(
        _has_fixed_length(feature.get_arrays(arrays)) for feature in data.summary.features.ids
    )


def _has_fixed_length(lists: IdArrays) -> bool:
    """Compare the mean length, and a sample of the lengths, with that of the first list."""
    if lists.ends is None:
        return True
    length = lists.ends[0]
    if len(lists.ids) != length * len(lists.ends):
        return False
    return bool(np.all(np.diff(lists.ends[:_LIST_LENGTH_SAMPLE_SIZE]) == length))


def estimate_dense_workload(
    config: DenseConfig,
    data: PreparedDataset,
    specs: list[TableSpec],
    layers: nn.Module,
    batch_size: int,
    rank_count: int,
) -> Workload:
    """Estimate one GPU rank's work in a step of `batch_size` examples over `rank_count` ranks."""
    schema = data.summary.features
    arrays = data.map_split_arrays("train")
    ids_per_row = compute_ids_per_example(data)
    local_batch_size = batch_size / rank_count
    data_fraction = local_batch_size / data.summary.examples["train"]

    # An output table has no id counts. It comes last, and is accessed like the first table.
    tables = [*schema.tables.values(), schema.tables[specs[0].name]]
    rows_touched = {
        spec.name: estimate_distinct_rows(arrays[table.array], data_fraction)
        for spec, table in zip(specs, tables, strict=False)
    }

    is_bf16 = config.train.uses_bf16(True)
    return Workload(
        specs,
        choose_storage(config, specs, batch_size // rank_count, ids_per_row, is_bf16),
        batch_size=batch_size,
        distinct_row_counts=rows_touched,
        lookup_count=local_batch_size * ids_per_row,
        costs=DENSE_COSTS,
        field_vector_count=local_batch_size * len(schema.fields),
        dense_parameter_count=sum(parameter.numel() for parameter in layers.parameters()),
    )
