"""Parsing text cells as lists, in the notations of Python, NumPy, DuckDB and JSON."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .values import (
    annotate_column_errors,
    are_missing,
    is_list,
    is_text,
    read_numbers,
    require_scalar_column,
    require_valid,
)

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_BRACKETED = rf"""(?s)^\s*\[({_QUOTED}|[^\[\]'"])*\]\s*$"""
# NumPy writes no commas between numbers, and DuckDB no quotes around strings.
_ITEM = re.compile(rf"(?s)(?:np\.\w+\()?({_QUOTED}|[-+.\de]+(?=\)|\s+[-+\dn]|\s*$)|[^,\s)][^,]*)")
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|[nt'\"\\])")
_NULL_ITEMS = ("None", "NULL", "null", "<NA>")
_TRUNCATED_REASON = "is a list that NumPy truncated; save it as Parquet"


def are_bracketed(cells: pa.Array) -> bool:
    """Whether all nonempty cells are lists as pandas, NumPy, DuckDB or JSON write them into CSV."""
    if not is_text(cells):
        return False
    nonempty_cells = cells.filter(pc.not_equal(cells, ""))
    return bool(pc.all(pc.match_substring_regex(nonempty_cells, _BRACKETED)).as_py())


def split_cells(cells: pa.Array, separator: str, *, brackets: bool = True) -> pa.Array:
    """Split each text into a list of strings.

    Args:
        cells: A string column.
        separator: The string between the items of a cell.
        brackets: Whether a cell such as "[1, 2]" is parsed as a list literal instead.
    """
    lists = pc.split_pattern(cells, separator)
    if not brackets or not pc.any(pc.starts_with(cells, "[")).as_py():
        return lists

    is_bracketed = pc.match_substring_regex(cells, _BRACKETED).fill_null(False)
    is_truncated = pc.and_kleene(is_bracketed, pc.match_substring(cells, " ... "))
    require_valid(~np.asarray(is_truncated), cells, _TRUNCATED_REASON)

    literals = cells.filter(is_bracketed).to_pylist()
    parsed_lists = pa.array(map(_parse_list_literal, literals), lists.type)
    parsed_indices = len(cells) + np.cumsum(is_bracketed) - 1
    indices = np.where(is_bracketed, parsed_indices, np.arange(len(cells)))
    return pa.concat_arrays([lists, parsed_lists]).take(indices)


def split_number_lists(column: pa.Array) -> pa.Array:
    """Split texts at commas or white space, with or without brackets. Lists are returned as is."""
    if is_list(column):
        return column

    require_scalar_column(column)
    texts = pc.if_else(are_missing(column), None, column.cast(pa.string()))
    is_truncated = pc.match_substring(texts, "...").fill_null(False)
    require_valid(~np.asarray(is_truncated), column, _TRUNCATED_REASON)

    space_separated = pc.replace_substring_regex(texts, r"np\.\w+|[][(),;|]", " ")
    return pc.utf8_split_whitespace(pc.utf8_trim_whitespace(space_separated))


def read_vectors(column: pa.Array, width: int) -> np.ndarray:
    """Return float32, [rows, width], with NaN in the rows that have no vector."""
    lists = split_number_lists(column)
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    is_complete = lengths == width
    if is_text(lists.flatten()):
        is_empty = np.asarray(pc.equal(pc.binary_join(lists, ""), "").fill_null(True))
    else:
        is_empty = lengths == 0
    require_valid(is_complete | is_empty, column, f"is not a vector of {width} numbers")

    vectors = np.full((len(lists), width), np.nan, np.float32)
    with annotate_column_errors("", np.where(is_complete, lengths, 0)):
        items = lists.filter(is_complete).flatten()
        vectors[is_complete] = read_numbers(items, ".").reshape(-1, width)
    return vectors


def _parse_list_literal(cell: str) -> list[str]:
    contents = cell.strip()[1:-1]
    items = (item.strip() for item in _ITEM.findall(contents))
    return [_unquote_item(item) for item in items if item not in _NULL_ITEMS]


def _unquote_item(item: str) -> str:
    if item[0] not in "'\"":
        is_numpy_float = re.fullmatch(r"-?\d+\.", item)  # NumPy writes 7.0 as "7."
        return item + "0" if is_numpy_float else item

    text = _ESCAPE.sub(_decode_escape, item[1:-1])
    # JSON escapes a character beyond U+FFFF as a surrogate pair, which this round trip joins.
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _decode_escape(match: re.Match[str]) -> str:
    return match[0].encode().decode("unicode_escape")
