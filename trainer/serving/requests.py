"""Uniform access to the rows of a request, whichever form they have."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any

import pyarrow as pa

from ...sharding.errors import UserError
from ..data.readers.base import find_column
from ..features.values import (
    build_arrow_table,
    collect_column_names,
    normalize_column_type,
    to_arrow_array,
)

# A list of dicts, a dict of columns, an Arrow table or a DataFrame.
Rows = Any

_MAX_PYTHON_ROWS = 1024  # columns up to this length are encoded faster as Python values
_INPUT_NAME = "The input"  # in error messages


class Request:
    """Implements the `RawRows` protocol of the feature encoder.

    Column names are matched as in training: "User ID" is found for "user_id".
    """

    def __init__(self, rows: Rows, first_row: int = 0) -> None:
        self._rows = rows
        self.first_row = first_row

        if isinstance(rows, list | tuple):
            # Rows of equal length almost always have the same names. `get_row_values` checks.
            have_equal_length = len(set(map(len, rows))) == 1
            self.column_names = tuple(rows[0] if have_equal_length else collect_column_names(rows))
            self.row_count = len(rows)
        elif isinstance(rows, Mapping):
            self.column_names = tuple(rows)
            self.row_count = _get_common_length(rows)
        else:
            self.column_names = tuple(getattr(rows, "column_names", None) or rows.columns)
            self.row_count = len(rows)

    def split_rows(self, batch_size: int) -> list["Request"]:
        """Split into nonempty batches of at most `batch_size` rows."""
        if 0 < self.row_count <= batch_size:
            return [self]

        batches = []
        for start in range(0, self.row_count, batch_size):
            stop = start + batch_size
            if isinstance(self._rows, Mapping):
                rows = {name: column[start:stop] for name, column in self._rows.items()}
            else:
                rows = self._rows[start:stop]
            batches.append(Request(rows, first_row=start))
        return batches

    def get_row_values(self, columns: tuple[str, ...]) -> list[Sequence[Any]] | None:
        """Return each row's Python values in `columns`, or None if Arrow would be faster.

        A row may have more values after those of `columns`.
        """
        rows = self._rows
        if isinstance(rows, list | tuple):
            try:
                return list(map(_build_getter(columns, self.column_names), rows))
            except (KeyError, UserError):  # the rows differ in their column names
                self.column_names = tuple(collect_column_names(rows))
                names = _resolve_columns(columns, self.column_names)
                return [list(map(row.get, names)) for row in rows]

        if isinstance(rows, pa.Table) or self.row_count > _MAX_PYTHON_ROWS:
            return None
        arrays = (rows[name] for name in _resolve_columns(columns, self.column_names))
        value_lists = [array.tolist() if hasattr(array, "tolist") else array for array in arrays]
        return list(zip(*value_lists, strict=True))

    def get_column(self, name: str) -> pa.Array:
        rows = self._rows
        if isinstance(rows, list | tuple):
            input_name = find_column(name, collect_column_names(rows), _INPUT_NAME)
            return normalize_column_type(build_arrow_table(rows, [input_name])[0].combine_chunks())

        input_name = find_column(name, self.column_names, _INPUT_NAME)
        return normalize_column_type(to_arrow_array(rows[input_name]))


def _get_common_length(columns: Mapping[str, Any]) -> int:
    lengths = {
        len(column) if hasattr(column, "__len__") and not isinstance(column, str) else None
        for column in columns.values()
    }
    length = lengths.pop() if len(lengths) == 1 else None
    if length is None:
        raise UserError(
            "If `rows` is a dict, it must hold columns of one length. Put a single row in a list."
        )
    return length


@lru_cache(256)
def _resolve_columns(columns: tuple[str, ...], input_names: tuple[str, ...]) -> list[str]:
    """Return the name that each of the model's columns has in the input."""
    return [find_column(column, input_names, _INPUT_NAME) for column in columns]


@lru_cache(256)
def _build_getter(
    columns: tuple[str, ...], input_names: tuple[str, ...]
) -> Callable[[Mapping[str, Any]], Sequence[Any]]:
    names = _resolve_columns(columns, input_names)
    return itemgetter(*names, names[0])  # with a single name, it would not return a tuple
