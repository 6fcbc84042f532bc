"""Dividing a model's tables into groups, each with a physical table and an exchange.

Tables are in one group if they have the same width and the same kind of exchange.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from ..comm.world import World
from ..planner import StorageSpec, TableShardingPlan, TableSpec
from .owner_pooled import OwnerPooledTables
from .sharded import ShardedTables, choose_placement


def create_tables(
    world: World,
    specs: Sequence[TableSpec],
    storage: StorageSpec,
    seed: int,
    owner_pooled: Collection[str] = (),
) -> ShardedTables:
    """Allocate and initialize this rank's shards of the tables in `specs`.

    Args:
        world: The ranks that the tables are sharded over.
        specs: The tables.
        storage: The settings that they have in common.
        seed: For their initial values.
        owner_pooled: The names of the tables whose bags the owners of their rows are to sum. It is
            ignored if the tables stay in host memory, where one group has the GPU's whole cache.

    Returns:
        The first table's group, which holds the others in `other_groups`.
    """
    if owner_pooled:
        plan = TableShardingPlan(specs, storage, world.size, world.uses_exchange)
        if choose_placement(world, plan).cache_fraction:
            owner_pooled = ()

    specs_by_group: dict[tuple[int, bool], list[TableSpec]] = {}
    for spec in specs:
        dim = spec.dim if spec.is_grouped_by_dim and spec.dim else storage.dim
        specs_by_group.setdefault((dim, spec.name in owner_pooled), []).append(spec)

    total_values = sum(spec.size * (spec.dim or storage.dim) for spec in specs)
    groups = []
    for (dim, is_owner_pooled), group_specs in specs_by_group.items():
        group_storage = replace(storage, dim=dim)
        if storage.gpu_bytes and len(specs_by_group) > 1:
            fraction = sum(spec.size for spec in group_specs) * dim / total_values
            group_storage = replace(group_storage, gpu_bytes=storage.gpu_bytes * fraction)
        group_class = OwnerPooledTables if is_owner_pooled else ShardedTables
        groups.append(group_class(world, group_specs, group_storage, seed))

    first, *others = groups
    for other in others:
        first.add_group(other)
    return first
