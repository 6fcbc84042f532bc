"""The order of a new vocabulary, and range partitioning by that order for a sample sort.

The records here have the columns "count" and "key".
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

# The same order, for Arrow and for DuckDB.
_SORT_KEYS = [("count", "descending"), ("key", "ascending")]
_SORT_QUERY = "SELECT row_index FROM records ORDER BY count DESC, key"


def argsort_records(database: "DuckDBPyConnection", records: dict[str, pa.Array]) -> np.ndarray:
    """Return the indices that sort `records` by descending count, and then by key."""
    row_indices = np.arange(len(records["key"]))
    with database.cursor() as cursor:
        cursor.register("records", pa.table(records | {"row_index": row_indices}))
        return cursor.sql(_SORT_QUERY).to_arrow_table()[0].to_numpy()


def choose_splitters(samples: Sequence[pa.Table]) -> pa.Table:
    """Return the records that divide the order into `len(samples)` ranges of similar size.

    Each splitter is the first record of a range. The first range has none.
    """
    sorted_sample = pa.concat_tables(samples).sort_by(_SORT_KEYS).combine_chunks()
    range_count = len(samples) if len(sorted_sample) else 1
    return sorted_sample.take(np.arange(1, range_count) * len(sorted_sample) // range_count)


def find_range_indices(records: Mapping[str, pa.Array], splitters: pa.Table) -> np.ndarray:
    """Return, for each record, the number of splitters that precede or equal it.

    This is a vectorized binary search, which determines one bit of all results per iteration.
    """
    range_indices = np.zeros(len(records["key"]), np.int64)
    for bit in reversed(range(len(splitters).bit_length())):
        candidates = range_indices + (1 << bit)
        probes = splitters.take(candidates.clip(max=len(splitters)) - 1)
        is_accepted = _is_at_or_after(records, probes) & (candidates <= len(splitters))
        range_indices = np.where(is_accepted, candidates, range_indices)
    return range_indices


def _is_at_or_after(records: Mapping[str, pa.Array], probes: pa.Table) -> np.ndarray:
    """Compare each record lexicographically with the probe at the same index."""
    result = np.ones(len(probes), bool)
    for column, direction in reversed(_SORT_KEYS):
        compare = pc.less if direction == "descending" else pc.greater
        is_after = np.asarray(compare(records[column], probes[column]))
        is_tied = np.asarray(pc.equal(records[column], probes[column]))
        result = is_after | (is_tied & result)
    return result
