"""The bytes that each kind of exchange sends for a table, and choosing the cheaper kind."""

from collections.abc import Mapping
from typing import NamedTuple

from .planner import StorageSpec

_ADDRESS_BYTES = 8
_LOCAL_ROW_BYTES = 4
_BAG_LENGTH_BYTES = 4
# Pooling at the owners adds a physical table and several collectives to every step, which cost
# more than it saves below this many bytes per rank and step.
MIN_SAVED_BYTES = 1 << 22


class TableUsage(NamedTuple):
    """What one rank looks up in a table during a typical step."""

    distinct_row_count: float
    id_count: float  # including repeats
    bag_count: float


def count_row_exchange_bytes(distinct_row_count: float, storage: StorageSpec) -> float:
    """Each distinct row's address is sent, the row returns, and its gradient is sent."""
    return distinct_row_count * (_ADDRESS_BYTES + 2 * storage.output_row_bytes)


def count_bag_exchange_bytes(usage: TableUsage, storage: StorageSpec, rank_count: int) -> float:
    """Each id is sent, each owner returns a partial sum per bag, and is sent its gradient."""
    partial_bag_bytes = _BAG_LENGTH_BYTES + 2 * storage.output_row_bytes
    return usage.id_count * _LOCAL_ROW_BYTES + usage.bag_count * rank_count * partial_bag_bytes


def choose_owner_pooled_tables(
    usages: Mapping[str, TableUsage], storages: Mapping[str, StorageSpec], rank_count: int
) -> list[str]:
    """Return the names in `usages` whose bags are cheaper to sum at the owners of their rows."""
    if rank_count == 1:
        return []
    saved_bytes = {
        name: count_row_exchange_bytes(usage.distinct_row_count, storages[name])
        - count_bag_exchange_bytes(usage, storages[name], rank_count)
        for name, usage in usages.items()
    }
    names = [name for name, saved in saved_bytes.items() if saved > 0]
    return names if sum(saved_bytes[name] for name in names) >= MIN_SAVED_BYTES else []
