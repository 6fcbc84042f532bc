"""Vocabulary updates across increments, compared with a reference that uses dicts."""

import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from shardvec.trainer.data.prepared import SourceState, StartMode
from shardvec.trainer.features.id_maps import Vocabulary
from shardvec.trainer.models.registry import load_model
from tests.small_limits import use_small_limits

USAGE_DECAY = 0.5 ** (1 / 7)  # a half-life of 7 increments


class ReferenceVocabulary:
    """The rules for the admission, expiry and eviction of keys, and for the reuse of ids.

    Args:
        min_count: The value of `data.min_count`.
        expire_after: The value of `data.expire_after_increments`, or None.
        max_ids: The value of `data.max_ids`, or None.
    """

    def __init__(self, min_count, expire_after, max_ids):
        self.keys_by_id = []  # None marks a free id
        self._min_count = min_count
        self._expire_after = expire_after
        self._max_ids = max_ids
        self._increment = 0
        self._pending_counts = Counter()  # of the keys that have no id
        self._usage = {}  # the decayed counts of the keys that have one
        self._last_seen = {}

    def add_increment(self, keys):
        counts = Counter(keys)
        self._increment += 1
        self._last_seen |= dict.fromkeys(counts, self._increment)
        for key, usage in self._usage.items():
            self._usage[key] = np.float32(np.float32(usage * USAGE_DECAY) + counts[key])

        new_keys = self._admit_keys(counts)
        self._evict_keys(new_keys)
        self._assign_ids([key for key in new_keys if key in self._usage])

    def lookup_ids(self, keys):
        """Unknown keys get the id that follows the vocabulary's."""
        ids = {key: index for index, key in enumerate(self.keys_by_id)}
        return [ids.get(key, len(self.keys_by_id)) for key in keys]

    def _admit_keys(self, counts):
        """Return the keys that reach `min_count`, by descending count and then by key."""
        pending = self._pending_counts
        pending.update({key: count for key, count in counts.items() if key not in self._usage})
        new_keys = [key for key in counts if pending[key] >= self._min_count]
        new_keys.sort(key=lambda key: (-pending[key], key))
        self._usage |= {key: pending.pop(key) for key in new_keys}
        return new_keys

    def _evict_keys(self, new_keys):
        """Drop the expired keys, and then the least used ones that exceed `max_ids`."""
        candidates = [key for key in self.keys_by_id + new_keys if key is not None]
        live_keys = [key for key in candidates if not self._is_expired(key)]
        live_keys.sort(key=lambda key: -self._usage[key])
        self._usage = {key: self._usage[key] for key in live_keys[: self._max_ids]}

    def _is_expired(self, key):
        if self._expire_after is None:
            return False
        return self._increment - self._last_seen[key] >= self._expire_after

    def _assign_ids(self, new_keys):
        """Give the free ids to `new_keys` in ascending order, and append the remaining keys."""
        remaining_keys = iter(new_keys)
        for index, key in enumerate(self.keys_by_id):
            if key not in self._usage:
                self.keys_by_id[index] = next(remaining_keys, None)
        self.keys_by_id.extend(remaining_keys)


def prepare_increment(path, keys, overrides, source):
    """Write a click log whose `user` column has `keys` to `path`, and prepare it."""
    pd.DataFrame({"user": keys, "click": np.arange(len(keys)) % 2}).to_csv(path, index=False)
    data_overrides = [f"data.train={path}", "data.label=click", "data.categorical=user"]
    model = load_model("dcnv2", [f"run_dir={path.parent}", *data_overrides, *overrides])
    return model.load_or_prepare_data(source)


@settings(max_examples=12)
@given(
    seed=st.integers(0, 99),
    min_count=st.integers(1, 3),
    expire_after=st.sampled_from([None, 1, 2]),
    max_ids=st.sampled_from([None, 20, 650]),
)
def test_vocabulary_matches_the_reference(seed, min_count, expire_after, max_ids):
    rng = np.random.default_rng(seed)
    reference = ReferenceVocabulary(min_count, expire_after, max_ids)
    overrides = [
        f"data.min_count={min_count}",
        f"data.expire_after_increments={expire_after or ''}",
        f"data.max_ids={max_ids or ''}",
    ]

    with tempfile.TemporaryDirectory() as directory, use_small_limits():
        source = None
        for day in range(4):
            row_count = rng.integers(5, 2500)
            keys = [f"k{number}" for number in rng.integers(0, 900, row_count)]
            reference.add_increment(keys)
            data = prepare_increment(Path(directory, f"{day}.csv"), keys, overrides, source)
            source = SourceState(data.summary, data.directory, StartMode.WARM_START)

            vocabulary = Vocabulary(data.get_key_file("user"))
            keys_by_id = vocabulary.lookup_keys(np.arange(vocabulary.size)).to_pylist()
            assert keys_by_id == reference.keys_by_id
            expected_ids = reference.lookup_ids(keys)
            assert data.map_split_arrays("train")["id0"].tolist() == expected_ids
            assert vocabulary.lookup_ids(pa.array(keys)).tolist() == expected_ids
