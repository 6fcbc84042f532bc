"""Splitting lists into chunks of bounded length."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from shardvec.trainer.data.chunks import split_into_chunks


@given(list_lengths=st.lists(st.integers(0, 30), min_size=1), max_length=st.integers(1, 9))
def test_chunks_partition_their_lists(list_lengths, max_length):
    list_stops = np.cumsum(list_lengths)

    list_indices, starts, stops = split_into_chunks(
        list_stops - list_lengths, list_stops, max_length
    )

    chunk_lengths = stops - starts
    assert all(0 < length <= max_length for length in chunk_lengths)

    offsets = []
    for start, stop in zip(starts, stops, strict=True):
        offsets.extend(range(start, stop))
    assert offsets == list(range(list_stops[-1]))

    expected_list_indices = np.arange(len(list_lengths)).repeat(list_lengths)
    np.testing.assert_array_equal(list_indices.repeat(chunk_lengths), expected_list_indices)
