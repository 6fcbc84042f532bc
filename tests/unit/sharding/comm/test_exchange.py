"""Deduplication and routing of row addresses."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shardvec.sharding.comm.exchange import Requests
from shardvec.sharding.unique import find_unique

# Addresses below SHARDED_ROW_COUNT are requested from their owner. The others are replicated.
SHARDED_ROW_COUNT = 20
ADDRESS_COUNT = 30
ROUND_COUNT = 3
# Lists of (address, round index).
LOOKUPS = st.lists(
    st.tuples(st.integers(0, ADDRESS_COUNT - 1), st.integers(0, ROUND_COUNT - 1)), min_size=1
)


def create_requests(world, lookups) -> Requests:
    addresses, round_indices = torch.tensor(lookups).T
    return Requests(world, addresses, SHARDED_ROW_COUNT, ROUND_COUNT, round_indices)


def get_padded_capacity(max_length):
    return max_length + 2


@given(st.lists(st.integers(0, 2**62), max_size=60), st.sampled_from([3, 100, 10**6, 2**62]))
def test_deduplication_matches_numpy_unique(values, bound):
    values = np.array(values, np.int64) % bound
    expected_values, expected_inverse = np.unique(values, return_inverse=True)

    unique_values, inverse = find_unique(torch.from_numpy(values), bound)

    assert np.array_equal(unique_values, expected_values)
    assert np.array_equal(inverse, expected_inverse)


@pytest.mark.parametrize("get_capacity", [None, get_padded_capacity])
@given(lookups=LOOKUPS)
def test_slot_selects_the_requested_row_in_its_round(world, get_capacity, lookups):
    requests = create_requests(world, lookups)

    routes = requests.send(get_capacity)

    replicated_rows = range(SHARDED_ROW_COUNT, ADDRESS_COUNT)
    for (address, round_index), slot in zip(lookups, requests.compute_slots(), strict=True):
        rows = [*routes[round_index].local_rows.tolist(), *replicated_rows]
        assert rows[slot] == address


@given(lookups=LOOKUPS)
def test_padded_rounds_have_equal_lengths(world, lookups):
    routes = create_requests(world, lookups).send(get_padded_capacity)

    assert len({len(route.local_rows) for route in routes}) == 1


@given(lookups=LOOKUPS)
def test_sharded_address_is_requested_once_per_round(world, lookups):
    requests = create_requests(world, lookups)

    requests.send()

    unique_lookups = {
        (address, round_index) for address, round_index in lookups if address < SHARDED_ROW_COUNT
    }
    assert len(requests) == len(unique_lookups)
