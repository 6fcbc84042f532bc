"""Staging of tabular files, and validation of the staged rows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ....sharding.errors import NoRowsError, UserError
from ...config.tabular import Split
from ...features.feature_set import CodedBlock, FeatureSet
from ...features.schema import Schema
from ...features.times import read_seconds, read_times
from ...features.values import annotate_column_errors
from ..parallel.array_specs import ArrayRole, ArraySpec, describe_list_arrays, get_offsets_name
from ..parallel.chunk import ROW_COUNT, Chunk
from ..prepared import PreparationContext
from ..readers.bad_rows import BadRowCounter
from ..readers.rows import RowBatch, TableReader, parse_rows
from ..readers.spans import Part
from .passthrough_columns import describe_passthrough_arrays, encode_passthrough_column
from .splitting import (
    INPUT_ROW_COUNT,
    INPUT_TIMES,
    SPLIT_POSITIONS,
    RowReader,
    create_position_reader,
    create_time_reader,
)
from .staging import Block, Encoder, stage_parts
from .writer import EVENT_TIMES, ChunkWriter

_TIME_FORMAT_SETTING = "data.time_format"


def get_coded_tables(features: FeatureSet) -> dict[str, str]:
    """Return the table of each array whose vocabulary does not exist yet."""
    tables = {feature.array: feature.table for feature in features.schema.ids}
    tables |= {key.array: table for table, key in features.schema.active_keys.items()}
    return {array: table for array, table in tables.items() if table not in features.id_maps}


def stage_rows(
    context: PreparationContext,
    split: str,
    files: TableReader,
    features: FeatureSet,
    bad_rows: BadRowCounter,
    split_settings: Split | None = None,
    *,
    event_time_column: str | None = None,
    is_query: bool = False,
    passthrough_columns: Sequence[str] = (),
) -> list[Chunk]:
    """Encode the rows of `files` into chunks. This is a collective call.

    Args:
        context: Distributes the work over the ranks.
        split: The key of `context.files` that lists `files`.
        files: The input.
        features: Encodes the rows.
        bad_rows: Receives the count of the rows that were skipped.
        split_settings: If given, the chunks record what `create_split_assigner` needs.
        event_time_column: If given, the chunks record this column as `EVENT_TIMES`.
        is_query: Whether the rows are input to a prediction. Empty rows are then retained, because
            the results must align with the input.
        passthrough_columns: Columns to store as text, for copying to the results.
    """
    row_encoder = _RowEncoder(
        files, features, split_settings, event_time_column, is_query, passthrough_columns
    )
    specs = _describe_arrays(features.schema, len(passthrough_columns))
    encoder = Encoder(row_encoder.encode_part, get_coded_tables(features), specs)
    parts = context.communicator.run_on_rank_zero(
        lambda: files.split_into_parts(row_encoder.columns)
    )
    return stage_parts(context, split, parts, encoder, bad_rows)


def check_rows(
    writer: ChunkWriter,
    split: str,
    file: Path,
    schema: Schema,
    hint: str = "",
    *,
    allows_one_class: bool = False,
) -> None:
    """Raise a `UserError` if `split` has no rows, or if its click labels are unusable.

    Args:
        writer: Gives the split's row count and labels.
        split: The split to check.
        file: The file to name in the message.
        schema: Gives the label column's name.
        hint: Text to append to the message for an empty split.
        allows_one_class: Whether all rows may have the same label, as in a later increment.
    """
    if not writer.row_counts[split]:
        error_type = NoRowsError if split == "train" else UserError
        raise error_type(f"There are no {split} rows in {file}.{hint}")

    labels = writer.label_values.get(split)
    if labels is None:
        return
    column = schema.heads[0].column
    if labels == {-1, 0, 1}:
        raise UserError(
            f"{file}: the labels in column {column!r} include -1, 0 and 1, so -1 is ambiguous. "
            "Use only two of these values."
        )

    has_both_classes = len(labels) > 1 and 1 in labels
    if not has_both_classes and not allows_one_class:
        label_list = " and ".join(str(label) for label in sorted(labels))
        raise UserError(
            f"The {split} rows of {file} need both clicks and non-clicks, but "
            f"{column!r} is only {label_list}."
        )


def _describe_arrays(schema: Schema, passthrough_count: int) -> dict[str, ArraySpec]:
    """Return the specs of all arrays of a `_RowEncoder` that do not have the default spec."""
    temporary_spec = ArraySpec(ArrayRole.TEMPORARY)
    specs = dict.fromkeys([SPLIT_POSITIONS, INPUT_TIMES, EVENT_TIMES], temporary_spec)

    for feature in schema.active_ids:
        if feature.is_list or feature.ngrams:
            # The ids and their weights are divided by the same offsets.
            item_spec = ArraySpec(offsets_array=get_offsets_name(feature.array))
            specs |= feature.name_arrays(item_spec, ArraySpec(ArrayRole.OFFSETS), item_spec)
    for vector in schema.active_vectors:
        specs |= describe_list_arrays(vector.array)
    if schema.key_lists:
        for key in schema.active_keys.values():
            specs |= describe_list_arrays(key.array)
    for column_index in range(passthrough_count):
        specs |= describe_passthrough_arrays(column_index)
    return specs


class _RowEncoder:
    """Reads and encodes the parts of tabular files. See `stage_rows` for the parameters.

    Attributes:
        columns: The names of all columns that it reads.
    """

    def __init__(
        self,
        files: TableReader,
        features: FeatureSet,
        split_settings: Split | None,
        event_time_column: str | None,
        is_query: bool,
        passthrough_columns: Sequence[str],
    ) -> None:
        self._files = files
        self._features = features
        self._is_query = is_query
        self._passthrough_columns = passthrough_columns
        self._split_time_column = split_settings.time if split_settings else None
        self._read_positions = create_position_reader(split_settings) if split_settings else None

        schema = features.schema
        time_columns = [name for name in (self._split_time_column, event_time_column) if name]
        self.columns = [*schema.columns, *passthrough_columns, *time_columns]

        self._numeric_columns = [number.column for number in schema.active_numbers]
        if schema.weight:
            self._numeric_columns.append(schema.weight)
        self._numeric_columns += [head.column for head in schema.heads if head.loss != "binary"]

        pattern = getattr(files.settings, "time_format", None)
        self._time_readers: dict[str, RowReader] = {}  # by the array that they fill
        if schema.time is not None and schema.time in schema.columns:
            self._time_readers["time"] = create_time_reader(
                schema.time, pattern, read_times, _TIME_FORMAT_SETTING
            )
        if event_time_column:
            self._time_readers[EVENT_TIMES] = create_time_reader(
                event_time_column, pattern, read_seconds, _TIME_FORMAT_SETTING
            )

    def encode_part(
        self, part: Part, bad_rows: BadRowCounter, thread_count: int
    ) -> Iterator[Block]:
        # Blocks that describe the rows before encoding drops the bad ones.
        input_blocks: list[Block] = []

        def attach_positions(rows: RowBatch) -> RowBatch:
            """Replace the rows' indices by their positions, which then survive any filtering."""
            if self._read_positions is None or not len(rows):
                return rows

            positions = self._read_positions(rows)
            if self._split_time_column:
                input_blocks.append({INPUT_ROW_COUNT: len(rows), INPUT_TIMES: positions})
            else:
                input_blocks.append({INPUT_ROW_COUNT: len(rows)})
            return replace(rows, row_indices=positions)

        batches = self._files.read_part(
            part, self.columns, self._numeric_columns, bad_rows, keep_empty_rows=self._is_query
        )
        positioned_batches = parse_rows(batches, attach_positions, bad_rows, 0)
        for block in parse_rows(positioned_batches, self._encode_batch, bad_rows, thread_count):
            yield from [block, *input_blocks]
            input_blocks.clear()

    def _encode_batch(self, rows: RowBatch) -> Block:
        if not len(rows):
            return {}

        block: dict[str, np.ndarray | CodedBlock | int] = {}
        block |= self._features.encode_columns(
            rows.columns, rows.number_style, is_query=self._is_query
        )
        for column_index, column in enumerate(self._passthrough_columns):
            with annotate_column_errors(column):
                block |= encode_passthrough_column(rows.columns[column], column_index)
        for array, read_column in self._time_readers.items():
            block[array] = read_column(rows)

        block[ROW_COUNT] = len(rows)
        if self._read_positions is not None:
            block[SPLIT_POSITIONS] = rows.row_indices
        return block
