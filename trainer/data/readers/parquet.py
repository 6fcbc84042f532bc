"""The reader for Parquet files."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ....sharding.errors import UserError
from ....sharding.io.s3_path import open_arrow_file
from ...config.tabular import FileSettings
from .bad_rows import BadRowCounter
from .base import LocatedBatch, RowReader
from .spans import Span

_BUFFER_BYTES = 1 << 20
_BATCH_ROWS = 1 << 17


class ParquetFile(RowReader):
    """A Parquet file. Spans divide it between row groups, and locations are row numbers."""

    def __init__(self, path: Path, settings: FileSettings, expected_columns: Sequence[str]) -> None:
        super().__init__(path, settings)
        try:
            self._file = pq.ParquetFile(
                open_arrow_file(path), buffer_size=_BUFFER_BYTES, pre_buffer=False
            )
        except pa.ArrowInvalid as error:
            raise UserError(f"Cannot read {path}: {error}") from error
        self.columns = self._file.schema_arrow.names
        self._file_bytes = path.stat().st_size

    def is_splittable(self) -> bool:
        return self._file.num_row_groups > 1

    def format_location(self, span: Span, location: int) -> str:
        return f"{self.path}, row {location:,}"

    def read_batches(
        self, span: Span, columns: Sequence[str], bad_rows: BadRowCounter, keep_empty_rows: bool
    ) -> Iterator[LocatedBatch]:
        row_groups, row_offset = self._select_row_groups(span)
        if not row_groups:
            return
        try:
            batches = self._file.iter_batches(
                _BATCH_ROWS, row_groups=row_groups, columns=list(columns), use_threads=False
            )
            for batch in batches:
                yield LocatedBatch(batch, row_offset + 1 + np.arange(len(batch)))
                row_offset += len(batch)
        except (pa.ArrowException, OSError) as error:
            raise UserError(f"Cannot read {self.path} past row {row_offset:,}: {error}") from error

    def _select_row_groups(self, span: Span) -> tuple[list[int], int]:
        """Return the indices of the row groups that start in `span`, and of their first row."""
        metadata = self._file.metadata
        row_counts = [
            metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)
        ]
        row_offsets = np.cumsum([0, *row_counts])
        # Byte offsets are estimated as if all rows had the same size.
        byte_offsets = row_offsets[:-1] / max(row_offsets[-1], 1) * (self._file_bytes - 1)

        stop = span.stop or math.inf
        row_groups = np.flatnonzero((byte_offsets >= span.start) & (byte_offsets < stop)).tolist()
        first_row = int(row_offsets[row_groups[0]]) if row_groups else 0
        return row_groups, first_row
