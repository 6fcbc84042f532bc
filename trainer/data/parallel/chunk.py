"""A chunk: consecutive encoded rows, stored in one file in the scratch directory."""

from pathlib import Path

import numpy as np
import pyarrow as pa
from pydantic import BaseModel

from .array_specs import DEFAULT_SPEC, ArraySpec
from .arrow_files import read_columns

ROW_COUNT = "rows"  # the counter of a chunk's rows; for text, of its words


def get_keys_column(table: str) -> str:
    """Return the name of the column in which a chunk's file stores the keys of `table`."""
    return f"keys/{table}"


class Chunk(BaseModel):
    """The metadata of a chunk's file.

    An array whose vocabulary does not exist yet is *coded*: its values index the chunk's keys for
    that table. These keys may contain duplicates, and a null key stands for a missing value.

    Attributes:
        path: The file.
        split: The split whose files the rows were read from.
        part_index: The index of the part that the rows were read from, within the split.
        key_counts: The number of keys that the file stores for each table.
        specs: The specs of the arrays that do not have `DEFAULT_SPEC`.
        counters: Totals that the encoder reported, such as `ROW_COUNT`.
        crc32: The checksum of the file.
    """

    path: Path
    split: str
    part_index: int
    key_counts: dict[str, int]
    specs: dict[str, ArraySpec]
    counters: dict[str, int]
    crc32: int

    def get_spec(self, array: str) -> ArraySpec:
        return self.specs.get(array, DEFAULT_SPEC)

    def read_arrays(self, *names: str) -> dict[str, np.ndarray]:
        """Memory-map those of the arrays `names` that exist, or all arrays if none is named."""
        key_columns = {get_keys_column(table) for table in self.key_counts}
        columns = read_columns(self.path, names or None)
        return {
            name: values.to_numpy() for name, values in columns.items() if name not in key_columns
        }

    def read_keys(self, table: str) -> pa.Array:
        column = get_keys_column(table)
        return read_columns(self.path, [column])[column]
