"""The hash of keys, which other programs must be able to reproduce from the manual."""

import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from shardvec.trainer.features.id_maps import hash_keys

FNV_OFFSET_BASIS = 0xCBF29CE484222325
FNV_PRIME = 0x100000001B3
UINT64_MASK = 2**64 - 1


def compute_documented_hash(key):
    """Apply 64-bit FNV-1a to the UTF-8 bytes, and then the output function of SplitMix64."""
    state = FNV_OFFSET_BASIS
    for byte in key.encode():
        state = ((state ^ byte) * FNV_PRIME) & UINT64_MASK

    state = ((state ^ (state >> 30)) * 0xBF58476D1CE4E5B9) & UINT64_MASK
    state = ((state ^ (state >> 27)) * 0x94D049BB133111EB) & UINT64_MASK
    return state ^ (state >> 31)


@given(keys=st.lists(st.text()))
def test_keys_have_the_documented_hash(keys):
    sliced_keys = pa.array(["x", *keys])[1:]  # an Arrow array with a nonzero offset
    assert hash_keys(sliced_keys).tolist() == [compute_documented_hash(key) for key in keys]
