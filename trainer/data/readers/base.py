"""The interface that the readers of all row formats implement, and column name matching."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ....sharding.errors import UserError, suggest_alternative
from ...config.tabular import Feature, FileSettings
from .bad_rows import BadRowCounter
from .spans import Span, is_line_splittable

_MAX_COLUMNS = 10_000


class LocatedBatch(NamedTuple):
    """Rows with their locations, for error messages.

    A location is the number of a row's first line within its span or, in Parquet, the row's number
    within the file. Both count from 1.
    """

    batch: pa.RecordBatch
    locations: np.ndarray


class RowReader(ABC):
    """A reader of one file's rows.

    Attributes:
        columns: The column names known from the start of the file. Empty if the file is blank.
        block_chars: The approximate number of characters per batch of a delimited file.
        may_group_with_points: Whether "." may be a thousands separator, as in "1.234" for 1234.
    """

    columns: list[str]
    block_chars = 16 << 20
    may_group_with_points = False

    def __init__(self, path: Path, settings: FileSettings) -> None:
        self.path = path
        self.settings = settings

    @abstractmethod
    def read_batches(
        self, span: Span, columns: Sequence[str], bad_rows: BadRowCounter, keep_empty_rows: bool
    ) -> Iterator[LocatedBatch]:
        """Yield the well-formed rows of `span`. A batch may be empty.

        Args:
            span: The byte range of this file to read.
            columns: The columns to read, as the file names them. A batch may have others too.
            bad_rows: Counts the malformed rows, which are skipped.
            keep_empty_rows: Whether to yield text rows whose cells are all empty.
        """

    def is_splittable(self) -> bool:
        """Return whether the file can be divided into spans that are read independently."""
        return is_line_splittable(self.path, self.settings.encoding)

    def format_location(self, span: Span, location: int) -> str:
        """Describe a location of `LocatedBatch` for an error message."""
        return f"{self.path}, line {span.to_file_line_number(location):,}"

    def scan_all_columns(self) -> list[str]:
        """Return all columns, including those of later rows. This may read the whole file."""
        return self.columns

    def get_feature_preset(self, column: str) -> Feature | None:
        """Return the feature settings that the file format implies for `column`, if any."""
        return None

    def _check_column_count(self) -> None:
        if len(self.columns) > _MAX_COLUMNS:
            raise UserError(f"{self.path} has over {_MAX_COLUMNS:,} columns.")


def find_column(name: str, columns: Sequence[str], table_name: str) -> str:
    """Return the element of `columns` that equals `name`, exactly or else after normalization.

    Raises:
        UserError: If there is no match or more than one. The message starts with `table_name`.
    """
    matches = [column for column in columns if column == name]
    if not matches:
        matches = [
            column
            for column in columns
            if normalize_column_name(column) == normalize_column_name(name)
        ]

    if not matches:
        hint = f"Write a list as [{name}]." if "," in name else suggest_alternative(name, columns)
        raise UserError(f"{table_name} has no column {name!r}. {hint}")
    if len(matches) > 1:
        raise UserError(f"{table_name} has {len(matches)} columns named {name!r}. Rename them.")
    return matches[0]


def normalize_column_name(name: str) -> str:
    """Fold the case and separators of a column name: "User ID" becomes "user_id"."""
    return re.sub(r"[\s_-]+", "_", name.strip()).casefold()


def normalize_column_names(names: Iterable[str]) -> set[str]:
    return {normalize_column_name(name) for name in names}
