"""How the prepared arrays of a split store their rows, as derived from the schema."""

from typing import NamedTuple

import numpy as np

from ...arrays import Arrays
from ...features.schema import KeyFeature, Schema


class ArrayLayout(NamedTuple):
    """A prepared array, and the mapping from rows to its elements.

    Attributes:
        values: The flat array.
        list_ends: For variable-length lists, the end offset of each row in `values`.
        width: Otherwise, the number of elements per row.
    """

    values: np.ndarray
    list_ends: np.ndarray | None = None
    width: int = 1

    def get_offsets(self, rows: np.ndarray) -> np.ndarray:
        """Return the offset in `values` at which each of `rows` starts."""
        if self.list_ends is None:
            return rows * self.width
        return np.where(rows > 0, self.list_ends[rows - 1], 0)


def get_key_layout(key: KeyFeature, arrays: Arrays) -> ArrayLayout:
    """Return the layout of a key column's ids, which are lists if a row can have several keys."""
    return ArrayLayout(arrays[key.array], list_ends=arrays.get(f"{key.array}-ends"))


def get_row_layouts(schema: Schema, arrays: Arrays) -> list[ArrayLayout]:
    """Return the layout of every array that holds rows, fixed-width arrays first.

    An array of list ends is itself fixed-width, so it precedes the lists that it delimits.
    """
    id_count_names = {table.array for table in schema.tables.values()}
    layouts = {
        name: ArrayLayout(values) for name, values in arrays.items() if name not in id_count_names
    }

    for vector in schema.active_vectors:
        layouts[vector.array] = ArrayLayout(arrays[vector.array], width=vector.width)
    for key in schema.active_keys.values():
        layouts[key.array] = get_key_layout(key, arrays)
    for feature in schema.active_ids:
        stored = feature.get_arrays(arrays)
        for name, values in feature.name_arrays(stored.ids, None, stored.weights).items():
            layouts[name] = ArrayLayout(values, list_ends=stored.ends)

    return sorted(layouts.values(), key=lambda layout: layout.list_ends is not None)
