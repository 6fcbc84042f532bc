"""Looking up the table rows of a batch, and pooling them into a network's inputs."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.nn import functional

from ...sharding.tables.bags import Bags, concatenate_bags
from ...sharding.tables.pooling import pool_rows
from ...sharding.tables.sharded import ShardedTables, StepRoute
from .device_batch import DeviceFeatureBatch
from .inputs import Inputs


class InputBatch(NamedTuple):
    """The features of one step for one network, before their table rows are looked up.

    Attributes:
        groups: A batch for each group of tables.
        field_order: For each of the network's fields, its index among the fields of all groups.
        has_mixed_widths: See `InputSpec.has_mixed_widths`.
    """

    groups: tuple[DeviceFeatureBatch, ...]
    field_order: tuple[int, ...]
    has_mixed_widths: bool


def get_bags_by_group(batches: Sequence[InputBatch]) -> list[list[Bags]]:
    """For each group of tables, return the bags that `look_up_inputs` looks up for `batches`."""
    batches_by_group = zip(*(batch.groups for batch in batches), strict=True)
    return [[_get_bags(batch) for batch in group_batches] for group_batches in batches_by_group]


def look_up_inputs(
    tables: ShardedTables,
    batches: Sequence[InputBatch],
    routes: Sequence[StepRoute] | None = None,
    l2: float = 0,
) -> list[Inputs]:
    """Look up several batches together, in one exchange for each group of tables.

    Args:
        tables: The first group of tables, which refers to the others.
        batches: The batches of one step, such as the users and the items of a two-tower model.
        routes: The route for each group of tables, if the step was routed ahead.
        l2: The coefficient of the L2 penalty.

    Returns:
        The inputs for each of `batches`.
    """
    inputs_by_group = []
    for index, group in enumerate(tables.groups):
        group_batches = [batch.groups[index] for batch in batches]
        group_route = routes[index] if routes else None
        inputs_by_group.append(_look_up_group(group, group_batches, group_route, l2))

    inputs_by_batch = zip(*inputs_by_group, strict=True)
    return [
        _merge_groups(batch, inputs) for batch, inputs in zip(batches, inputs_by_batch, strict=True)
    ]


def gather_with_padding(rows: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """Gather `rows` at 1-based `indices`. Index 0 is padding: zeros, with no gradient."""
    return functional.embedding(indices, functional.pad(rows, [0, 0, 1, 0]), padding_idx=0)


def _merge_groups(batch: InputBatch, group_inputs: Sequence[Inputs]) -> Inputs:
    """Combine the inputs of all groups, with the fields in the network's order."""
    if len(group_inputs) == 1 and not batch.has_mixed_widths:
        return group_inputs[0]

    fields = [field for inputs in group_inputs for field in inputs.fields.unbind(1)]
    ordered = [fields[index] for index in batch.field_order]
    merged = torch.cat(ordered, 1)[:, None] if batch.has_mixed_widths else torch.stack(ordered, 1)
    # At most one group has a history, and only the first has numeric features.
    with_history = max(group_inputs, key=lambda inputs: inputs.history.shape[1])
    return with_history._replace(fields=merged, numeric=group_inputs[0].numeric)


def _look_up_group(
    tables: ShardedTables, batches: Sequence[DeviceFeatureBatch], route: StepRoute | None, l2: float
) -> list[Inputs]:
    parts = [_get_bags(batch) for batch in batches]
    if all(batch.history_indices is None for batch in batches):
        sums = tables.lookup_bags(parts, route, l2)
        sizes = [len(batch.numeric) * batch.field_count for batch in batches]
        return [
            _build_inputs(batch, fields, fields)
            for batch, fields in zip(batches, _split_rows(sums, sizes), strict=True)
        ]

    # A history needs the row of every single id.
    all_rows = tables.lookup_rows(concatenate_bags(parts), route, l2)
    sizes = [len(batch.addresses) for batch in batches]
    inputs = []
    for batch, rows in zip(batches, _split_rows(all_rows, sizes), strict=True):
        fields = (
            rows if batch.offsets is None else pool_rows(rows, None, batch.offsets, batch.weights)
        )
        inputs.append(_build_inputs(batch, fields, rows))
    return inputs


def _get_bags(batch: DeviceFeatureBatch) -> Bags:
    return Bags(
        batch.addresses, batch.offsets, batch.weights, batch.inverse_counts, batch.is_trained
    )


def _split_rows(rows: torch.Tensor, sizes: list[int]) -> Sequence[torch.Tensor]:
    # Even a split into one part would copy the gradient.
    return rows.split(sizes) if len(sizes) > 1 else [rows]


def _build_inputs(batch: DeviceFeatureBatch, fields: torch.Tensor, rows: torch.Tensor) -> Inputs:
    """Assemble inputs from pooled `fields` [batch * fields, dim] and the history's `rows`."""
    batch_size = len(batch.numeric)
    dim = fields.shape[1]
    if batch.history_indices is None:
        history = rows.new_empty(batch_size, 0, dim)
        history_mask = rows.new_empty(batch_size, 0, dtype=torch.bool)
    else:
        history = gather_with_padding(rows, batch.history_indices)
        history_mask = batch.history_indices > 0

    fields = fields.unflatten(0, (batch_size, batch.field_count))
    if batch.scales is not None:
        fields = fields * batch.scales[..., None].to(fields.dtype)
    # Numeric features in fp32 would promote whatever they are concatenated with to fp32.
    return Inputs(fields, batch.numeric.to(fields.dtype), history, history_mask)
