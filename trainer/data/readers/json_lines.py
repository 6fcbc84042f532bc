"""The reader for JSON Lines.

Values are read as text, so that 7 and "7" are the same id and 64-bit ids stay exact.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from pathlib import Path
from types import NoneType

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ....sharding.errors import UserError
from ...config.tabular import FileSettings
from ..database import connect_duckdb
from .bad_rows import BadRowCounter
from .base import normalize_column_name
from .line_formats import LineFile
from .spans import Span

_SAMPLE_LINE_COUNT = 1000
_JSON_ARRAY_START = r'^\[($|[-\d"\]])'

# DuckDB expressions on the column `line`.
_IS_JSON_OBJECT = "starts_with(line, '{') AND json_valid(line)"
_TO_STRING_LIST = """CASE WHEN starts_with(line, '[') AND json_valid(line)
    THEN from_json(line, '["VARCHAR"]') ELSE [line] END"""


class JsonLinesFile(LineFile):
    """A file with one JSON object per line. Keys with the same normalized name are one column.

    The columns and their types are inferred from the first lines, and extended as later lines
    reveal new keys.
    """

    expected_syntax = "one JSON object"

    def __init__(self, path: Path, settings: FileSettings, expected_columns: Sequence[str]) -> None:
        super().__init__(path, settings)
        self._database = connect_duckdb(None, 1)
        self._is_fully_scanned = False
        # By normalized column name: its JSON keys, and the Python types of its values.
        self._keys: dict[str, list[str]] = {}
        self._value_types: dict[str, set[type]] = defaultdict(set)

        lines = self._read_first_lines()[:_SAMPLE_LINE_COUNT]
        self._update_schema(lines)
        if len(lines) and not self.columns:
            raise UserError(
                f"{path} is not JSON Lines: each line should be {self.expected_syntax}."
            )

    def scan_all_columns(self) -> list[str]:
        if not self._is_fully_scanned:
            bad_rows = BadRowCounter(self.settings.max_bad_rows)
            for _, lines in self._read_line_blocks(Span(self.path), bad_rows):
                self._discover_keys(lines)
            self._is_fully_scanned = True
        return self.columns

    def _get_valid_line_mask(self, lines: pa.Array) -> np.ndarray:
        return self._evaluate_sql(_IS_JSON_OBJECT, lines).to_numpy(zero_copy_only=False)

    def _parse_lines(self, lines: pa.Array, columns: Sequence[str]) -> pa.RecordBatch:
        values = self._extract_values(lines, columns)
        # A line that lacks a value may have it under a variant of the key that is not yet known.
        has_null = reduce(pc.or_, (column.is_null() for column in values))
        if not self._is_fully_scanned and self._discover_keys(lines.filter(has_null)):
            values = self._extract_values(lines, columns)
        return pa.record_batch(list(map(self._convert_column, columns, values)), columns)

    def _extract_values(self, lines: pa.Array, columns: Sequence[str]) -> list[pa.Array]:
        """Return each column's values as text, from the first of its keys that a line has."""
        keys_by_column = [self._keys[normalize_column_name(name)] for name in columns]
        arrays_by_column: list[list[pa.Array]] = [[] for _ in columns]

        # Each variant of a key needs a separate pass: DuckDB's struct fields are case-insensitive.
        for variant in range(max(len(keys) for keys in keys_by_column)):
            indices = [index for index, keys in enumerate(keys_by_column) if variant < len(keys)]
            structure = json.dumps({keys_by_column[index][variant]: "VARCHAR" for index in indices})
            fields = self._evaluate_sql("json_transform(line, $1)", lines, structure).flatten()
            for index, field in zip(indices, fields, strict=True):
                arrays_by_column[index].append(field)
        return [pc.coalesce(*arrays) for arrays in arrays_by_column]

    def _convert_column(self, name: str, texts: pa.Array) -> pa.Array:
        """Parse JSON arrays into lists, and numbers into floats where text would be misread."""
        value_types = self._value_types[normalize_column_name(name)]
        if value_types == {NoneType}:  # the type is unknown, since the sampled values were null
            is_list = pc.all(pc.match_substring_regex(texts, _JSON_ARRAY_START)).as_py()
        else:
            is_list = list in value_types
        if is_list:
            return self._evaluate_sql(_TO_STRING_LIST, texts)

        # JSON numbers have a decimal point, whatever `data.decimal` says about strings.
        if self.settings.decimal == "," and str not in value_types:
            with suppress(pa.ArrowInvalid):
                if pc.any(pc.match_substring(texts, ".")).as_py():
                    return texts.cast(pa.float64())
        return texts

    def _discover_keys(self, lines: pa.Array) -> bool:
        """Update the schema from one line per distinct key list. Return whether a key was new."""
        previous_key_count = self._count_keys()
        self._database.register("lines", pa.table({"line": lines}))
        query = "SELECT first(line) FROM lines GROUP BY TRY(json_keys(line)) ORDER BY 1"
        self._update_schema(self._database.sql(query).to_arrow_table()[0])
        return self._count_keys() > previous_key_count

    def _count_keys(self) -> int:
        return sum(len(keys) for keys in self._keys.values())

    def _update_schema(self, lines: pa.Array) -> None:
        """Record the keys and value types of `lines`, and update `columns`."""
        normalized_names: dict[str, str] = {}
        for line in lines.to_pylist():
            # Malformed lines are reported by `read_batches`.
            with suppress(ValueError, AttributeError, RecursionError):
                for key, value in json.loads(line).items():
                    if key not in normalized_names:
                        normalized_names[key] = normalize_column_name(key)
                        variants = self._keys.setdefault(normalized_names[key], [])
                        if key not in variants:
                            variants.append(key)
                    self._value_types[normalized_names[key]].add(type(value))
        self.columns = [keys[0] for keys in self._keys.values()]
        self._check_column_count()

    def _evaluate_sql(self, expression: str, lines: pa.Array, *parameters: str) -> pa.Array:
        """Evaluate `expression` for each element of `lines`, which it refers to as `line`."""
        self._database.register("lines", pa.table({"line": lines}))
        result = self._database.sql(f"SELECT {expression} FROM lines", params=list(parameters))
        return result.to_arrow_table()[0].combine_chunks()
