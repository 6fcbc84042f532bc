"""Input columns that `predict --keep` copies to its output.

Each is stored among the prepared arrays as text, with a type code for each row, because the input
files may give the column different types.
"""

from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...arrays import Arrays, get_string_buffers
from ...features.values import require_scalar_column
from ..parallel.array_specs import ArraySpec, describe_list_arrays, get_offsets_name


def _is_naive_timestamp(data_type: pa.DataType) -> bool:
    """Return whether `pa.timestamp("us")` can represent `data_type` without loss."""
    return pa.types.is_timestamp(data_type) and not data_type.tz and data_type.unit != "ns"


# Pairs of a predicate on an input type and the output type for it. A type code indexes this list.
_TYPE_RULES = [
    (pa.types.is_signed_integer, pa.int64()),
    (pa.types.is_floating, pa.float64()),
    (pa.types.is_boolean, pa.bool_()),
    (_is_naive_timestamp, pa.timestamp("us")),
    (pa.types.is_date, pa.date32()),
]
_TEXT_CODE = len(_TYPE_RULES)  # for every other input type
_NULL_CODE = -1


class _ArrayNames(NamedTuple):
    """The names of the arrays that store one column."""

    utf8: str
    offsets: str
    type_codes: str

    @classmethod
    def from_index(cls, column_index: int) -> Self:
        utf8 = f"passthrough{column_index}"
        return cls(utf8, get_offsets_name(utf8), f"{utf8}-types")


def describe_passthrough_arrays(column_index: int) -> dict[str, ArraySpec]:
    return describe_list_arrays(_ArrayNames.from_index(column_index).utf8)


def encode_passthrough_column(column: pa.Array, column_index: int) -> dict[str, np.ndarray]:
    """Return the arrays that store `column`, which is number `column_index` in `--keep`."""
    require_scalar_column(column)
    bounds, utf8 = get_string_buffers(column.cast(pa.string()).fill_null(""))
    type_codes = np.where(column.is_null(), _NULL_CODE, _get_type_code(column.type)).astype(np.int8)

    names = _ArrayNames.from_index(column_index)
    return {names.utf8: utf8, names.offsets: bounds[1:], names.type_codes: type_codes}


def read_passthrough_column(arrays: Arrays, column_index: int, rows: np.ndarray) -> pa.Array:
    """Return a stored column's values at the row indices `rows`, as strings or nulls."""
    names = _ArrayNames.from_index(column_index)
    ends = arrays[names.offsets]
    first_row = rows.min(initial=len(ends))
    last_row = rows.max(initial=-1)

    first_byte = ends[first_row - 1] if first_row else 0
    bounds = np.append(first_byte, ends[first_row : last_row + 1])
    texts = pa.LargeStringArray.from_buffers(
        len(bounds) - 1, pa.py_buffer(bounds), pa.py_buffer(arrays[names.utf8])
    )
    is_null = arrays[names.type_codes][rows] == _NULL_CODE
    return pc.if_else(is_null, None, texts.take(rows - first_row))


def get_passthrough_type(arrays: Arrays, column_index: int) -> pa.DataType:
    """Return the type that a stored column has in all input files, or a string type if none."""
    type_codes = arrays[_ArrayNames.from_index(column_index).type_codes]
    # The shift moves `_NULL_CODE` into the first bin, which is dropped.
    used_codes = np.flatnonzero(np.bincount(type_codes + 1)[1:])
    if len(used_codes) != 1 or used_codes[0] == _TEXT_CODE:
        return pa.large_string()
    _, output_type = _TYPE_RULES[used_codes[0]]
    return output_type


def _get_type_code(data_type: pa.DataType) -> int:
    for code, (matches_type, _) in enumerate(_TYPE_RULES):
        if matches_type(data_type):
            return code
    return _TEXT_CODE
