"""Writing tabular results, such as predictions, as Parquet or CSV."""

import csv
import io
from collections.abc import Iterable, Iterator
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from xopen import xopen

from ...sharding.errors import UserError
from .output import Output

# Matches text that a spreadsheet would evaluate as a formula. A negative number does not match.
_FORMULA_PATTERN = r"^([=+@\t\r]|-.*[^\d.])"


def write_table(output: Output, batches: Iterator[pa.RecordBatch]) -> None:
    """Write every rank's batches to one table, in rank order. Collective.

    Args:
        output: A Parquet file if its suffix is .parquet or .pq, and otherwise a CSV file.
        batches: This rank's rows. There must be at least one batch, which provides the schema.
    """
    first_batch = next(batches)
    all_batches = chain([first_batch], batches)
    if output.path.suffix.lower() in (".parquet", ".pq"):
        output.write_parquet(first_batch.schema, all_batches)
    else:
        _write_csv(output, first_batch.schema, all_batches)


def _write_csv(output: Output, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
    if any(pa.types.is_nested(column_type) for column_type in schema.types):
        raise UserError(f"CSV cannot hold vectors. Name a .parquet file, not {output.path.name}.")

    options = pa.csv.WriteOptions(include_header=False)
    with output.stage_local_part() as local_path, xopen(local_path, "wb", threads=0) as file:
        if output.communicator.is_rank_zero:
            file.write(_format_csv_header(schema.names).encode())
        with pa.csv.CSVWriter(file, schema, write_options=options) as writer:
            for batch in batches:
                columns = [_escape_formulas(column) for column in batch.columns]
                writer.write_batch(pa.record_batch(columns, batch.schema))


def _format_csv_header(column_names: list[str]) -> str:
    escaped_names = _escape_formulas(pa.array(column_names, pa.large_string())).to_pylist()
    header = io.StringIO()
    csv.writer(header, lineterminator="\n").writerow(escaped_names)
    return header.getvalue()


def _escape_formulas(column: pa.Array) -> pa.Array:
    """Prefix an apostrophe to each string that a spreadsheet would evaluate as a formula."""
    if not pa.types.is_large_string(column.type):
        return column
    return pc.replace_substring_regex(column, _FORMULA_PATTERN, r"'\1", max_replacements=1)
