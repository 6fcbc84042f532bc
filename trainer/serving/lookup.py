"""Pooled embedding lookups in a served model's tables."""

from collections.abc import Mapping

import numpy as np

from ..kernels.cpu.serving import ROW_TABLE, pool_rows
from .tables import ServedTable

_NO_ENDS = np.empty(0, np.int64)
_NO_WEIGHTS = np.empty(0, np.float32)


class EmbeddingLookup:
    """Describes all tables to one kernel, so that one call can read from any number of them."""

    def __init__(self, tables: Mapping[str, ServedTable]) -> None:
        self.table_indices = {name: index for index, name in enumerate(tables)}
        self._tables = list(tables.values())  # keeps the addresses in `_records` valid
        self._records = np.zeros(len(tables), ROW_TABLE)

        for record, table in zip(self._records, self._tables, strict=True):
            record["dim"] = table.dim
            record["base_rows"] = _get_address(table.base_rows)
            record["patch_rows"] = _get_address(table.patch_rows)
            record["patched_ids"] = _get_address(table.patched_ids)
            record["patched_count"] = len(table.patched_ids)

    def pool_rows(
        self,
        fields: np.ndarray,
        ids: np.ndarray,
        output: np.ndarray,
        ends: np.ndarray | None = None,
        weights: np.ndarray | None = None,
        is_mean: bool = False,
    ) -> None:
        """Write each example's pooled rows to `output`. The kernel documents the arguments."""
        if ends is None:
            ends = _NO_ENDS
        if weights is None:
            weights = _NO_WEIGHTS
        pool_rows(self._records, fields, ids, ends, weights, is_mean, output)


def _get_address(array: np.ndarray) -> int:
    assert array.flags.c_contiguous
    return array.ctypes.data
