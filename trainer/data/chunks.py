"""Splitting prepared lists into chunks of bounded length, and laying those out for an encoder."""

from typing import NamedTuple

import numpy as np

from ..arrays import expand_ranges
from ..features.schema import IdArrays


class Packing[Array](NamedTuple):
    """The layout of concatenated chunks in a two-dimensional grid.

    Attributes:
        cells: [items] int64, each item's index in the flattened grid.
        positions: [items] int64, each item's index in its chunk.
        chunk_ids: [grid rows, grid width] int64, the 1-based chunk of each cell. 0 is padding.
    """

    cells: Array
    positions: Array
    chunk_ids: Array


def get_list_bounds(lists: IdArrays, rows: range) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and stop offsets in `lists.ids` of the lists of `rows`."""
    assert lists.ends is not None
    stops = lists.ends[rows.start : rows.stop]
    first_start = lists.ends[rows.start - 1] if rows.start else 0
    starts = np.append(first_start, stops)[:-1]
    return starts, stops


def split_into_chunks(starts: np.ndarray, stops: np.ndarray, length: int) -> tuple[np.ndarray, ...]:
    """Split lists into chunks of `length` items. Only a list's first chunk may be shorter.

    Returns:
        For each chunk: the index of its list, its start offset and its stop offset.
    """
    chunk_counts = -((starts - stops) // length)  # rounds up
    list_indices = np.repeat(np.arange(len(starts)), chunk_counts)
    # For a list of n chunks, this runs from 1 - n to 0.
    indices_from_last = expand_ranges(1 - chunk_counts, np.ones_like(chunk_counts))
    chunk_stops = stops[list_indices] + indices_from_last * length
    chunk_starts = np.maximum(chunk_stops - length, starts[list_indices])
    return list_indices, chunk_starts, chunk_stops


def build_index_grid(lengths: np.ndarray) -> np.ndarray:
    """Return the 1-based item indices of concatenated chunks, a row per chunk, padded with 0."""
    columns = np.arange(lengths.max(initial=1))
    starts = lengths.cumsum() - lengths
    return np.where(columns < lengths[:, None], starts[:, None] + columns + 1, 0)


def pack_chunks(lengths: np.ndarray, *, can_share_rows: bool) -> Packing[np.ndarray]:
    """Lay out chunks in a grid that is as wide as the longest of them.

    Args:
        lengths: The number of items in each chunk.
        can_share_rows: Whether a row may hold several chunks. If not, chunk i is in row i.
    """
    width = int(lengths.max(initial=1))
    starts = _pack_next_fit(lengths, width) if can_share_rows else np.arange(len(lengths)) * width

    cells = expand_ranges(starts, starts + lengths)
    row_count = starts.max(initial=0) // width + 1
    chunk_ids = np.zeros((row_count, width), np.int64)
    chunk_ids.flat[cells] = np.arange(1, len(lengths) + 1).repeat(lengths)
    return Packing(cells, cells - starts.repeat(lengths), chunk_ids)


def _pack_next_fit(lengths: np.ndarray, width: int) -> np.ndarray:
    """Return each chunk's first cell under next-fit-decreasing bin packing."""
    starts = np.empty(len(lengths), np.int64)
    next_cell = 0
    for chunk in (-lengths).argsort(stable=True).tolist():
        length = int(lengths[chunk])
        if next_cell % width + length > width:
            next_cell += -next_cell % width  # advance to the next row
        starts[chunk] = next_cell
        next_cell += length
    return starts
