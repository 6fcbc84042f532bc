"""The parts of a schema that depend on the prepared training split: statistics and table widths.

A column that the source run also had retains the source's statistics, because the source's weights
were trained with them.
"""

import math
from functools import partial

import numpy as np

from ....sharding.errors import UserError
from ...arrays import Arrays
from ...config.tabular import TabularData
from ...features.schema import NumberFeature, Schema
from ..prepared import PreparationContext
from ..readers.base import normalize_column_name

_MIN_AUTO_DIM = 4
_MAX_AUTO_DIM = 64


def fit_schema(
    context: PreparationContext, settings: TabularData, schema: Schema, train_arrays: Arrays
) -> None:
    """Complete `schema` in place. Its vocabulary sizes must be set. This is a collective call."""
    source_schema = context.source.summary.features if context.source else None

    schema.numbers = context.map_tasks(
        partial(_fit_number, train_arrays, source_schema), schema.numbers
    )
    for number in schema.numbers:
        if number.is_bucketed:
            schema.tables[number.column].size = len(number.edges) + 1

    if not schema.has_single_binary_label:
        _fit_heads(schema, train_arrays, source_schema)
    _fit_vectors(schema, train_arrays, source_schema)
    _set_table_dims(schema, settings, source_schema)


def _fit_number(
    arrays: Arrays, source_schema: Schema | None, number: NumberFeature
) -> NumberFeature:
    """Fit `number` and return it, since the other ranks need the result."""
    source_numbers = source_schema.numbers if source_schema else []
    for source_number in source_numbers:
        if normalize_column_name(source_number.column) == normalize_column_name(
            number.column
        ) and number.copy_statistics(source_number):
            return number

    number.fit_statistics(arrays[number.array])
    return number


def _fit_heads(schema: Schema, arrays: Arrays, source_schema: Schema | None) -> None:
    source_heads = source_schema.heads if source_schema else []
    head_by_key = {(normalize_column_name(head.column), head.loss): head for head in source_heads}
    for head in schema.heads:
        source_head = head_by_key.get((normalize_column_name(head.column), head.loss))
        if source_head is None:
            head.fit_statistics(arrays[head.array])
        else:
            head.mean = source_head.mean
            head.scale = source_head.scale


def _fit_vectors(schema: Schema, arrays: Arrays, source_schema: Schema | None) -> None:
    source_vectors = source_schema.vectors if source_schema else []
    vector_by_key = {
        (normalize_column_name(vector.column), vector.width): vector for vector in source_vectors
    }
    for vector in schema.vectors:
        source_vector = vector_by_key.get((normalize_column_name(vector.column), vector.width))
        if source_vector is None:
            vector.fit_statistics(arrays)
        else:
            vector.means = source_vector.means
            vector.scale = source_vector.scale


def _set_table_dims(schema: Schema, settings: TabularData, source_schema: Schema | None) -> None:
    """An explicit width takes precedence over the source's width, and that over `auto`."""
    source_tables = source_schema.tables if source_schema else {}
    for name, table in schema.tables.items():
        requested_dim = _get_feature_dim(schema, name) or settings.dim
        if isinstance(requested_dim, int):
            table.dim = requested_dim
        elif name in source_tables:
            table.dim = source_tables[name].dim
        elif requested_dim == "auto":
            table.dim = _choose_auto_dim(table.size)


def _get_feature_dim(schema: Schema, table: str) -> int | str | None:
    """Return the `dim` that the features of `table` set, or None if none sets it."""
    dims = {feature.reading.dim for feature in schema.ids if feature.table == table}
    dims |= {number.reading.dim for number in schema.numbers if number.column == table}
    dims.discard(None)
    if len(dims) > 1:
        dim_list = " and ".join(sorted(str(dim) for dim in dims))
        raise UserError(f"The features of the table {table!r} differ in dim: {dim_list}.")
    return dims.pop() if dims else None


def _choose_auto_dim(table_size: int) -> int:
    """Return a width proportional to the fourth root of the size (Wang et al., 2017).

    It is rounded to a power of two, because each distinct width costs an exchange between ranks.
    """
    ideal_dim = 2 * max(table_size, 1) ** 0.25
    return int(np.clip(2 ** round(math.log2(ideal_dim)), _MIN_AUTO_DIM, _MAX_AUTO_DIM))
