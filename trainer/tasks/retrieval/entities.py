"""The users or the items of a two-tower model's data, with their features and interactions.

Checkpoints include these files, so that a run can recommend without its training data.
"""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

from ....sharding.checkpoint.tensor_file import map_tensors
from ....sharding.comm.communicator import SINGLE_PROCESS, Communicator
from ....sharding.comm.world import World
from ...arrays import BLOCK_VALUES, Arrays, expand_ranges, iterate_array_blocks
from ...data.prepared import DataSummary
from ...features.id_maps import Vocabulary
from ...features.key_files import read_counts
from ...features.schema import KeyFeature

# The two sides of an interaction, identified by the names of their vocabularies.
USERS = "data.user"
ITEMS = "data.item"
ENTITY_FILES = {USERS: "users.safetensors", ITEMS: "items.safetensors"}

# A user's index in a list of users and an item id, as parallel int64 arrays.
type SeenPairs = tuple[np.ndarray, np.ndarray]

_PAIRS_PER_BLOCK = 1 << 20
_WORK_SAMPLE_COUNT = 1 << 16  # the number of ids at which the cumulative work is computed
_ID_BITS = 32


class Entities:
    """All users or all items, memory-mapped and indexed by id.

    Attributes:
        vocabulary: Their keys.
        counts: The number of training rows of each, in the current increment.
        popularity: The same, including the rows of source runs and previous increments.
        arrays: The features of each one's last training row, as prepared rows. For users, it also
            has the distinct items of user u, in `seen[seen-bounds[u] : seen-bounds[u + 1]]`.
    """

    def __init__(self, side: str, data: DataSummary, directory: Path) -> None:
        """`side` is `USERS` or `ITEMS`. `directory` is the prepared data's or a checkpoint's."""
        key_file = directory / data.key_files[side]
        self.vocabulary = Vocabulary(key_file)
        self.counts = read_counts(key_file)
        self.arrays = map_tensors(directory / ENTITY_FILES[side])
        self.popularity = self.arrays.get("popularity", self.counts)

    def __len__(self) -> int:
        return self.vocabulary.size

    def compute_max_popularity(self, communicator: Communicator) -> int:
        """Return the maximum of `popularity`. Every rank of `communicator` must call this."""
        local_maximum = communicator.get_local_slice(self.popularity).max(initial=0)
        return int(max(communicator.all_gather_objects(local_maximum)))

    def get_scaled_popularity(self, ids: np.ndarray, max_popularity: int) -> np.ndarray:
        """Return the float32 log-popularity of `ids`: 0 for a new id, 1 at `max_popularity`."""
        counts = np.where(ids < len(self), self.popularity.take(ids, mode="clip"), 0)
        return (np.log1p(counts) / np.log1p(max_popularity)).astype(np.float32)

    def get_seen_pairs(self, users: np.ndarray) -> SeenPairs:
        """Return all items that `users` have interacted with. A new user has none."""
        starts, stops = get_seen_bounds(self.arrays, users)
        items = self.arrays["seen"][expand_ranges(starts, stops)].astype(np.int64)
        return np.repeat(np.arange(len(users)), stops - starts), items

    def iterate_seen_pairs(self, users: np.ndarray) -> Iterator[tuple[slice, SeenPairs]]:
        """Yield slices of `users` that have a bounded number of pairs, each with its pairs."""
        starts, stops = get_seen_bounds(self.arrays, users)
        lengths = stops - starts
        block_indices = (lengths.cumsum() - lengths) // _PAIRS_PER_BLOCK
        block_starts = np.flatnonzero(np.diff(block_indices, prepend=-1))
        for start, stop in pairwise([*block_starts, len(users)]):
            yield slice(start, stop), self.get_seen_pairs(users[start:stop])

    def compute_item_degrees(self, item_count: int, world: World) -> np.ndarray:
        """Return each item's number of distinct users, as float32. Every rank must call this."""
        degrees = np.zeros(item_count, np.float32)
        for items in iterate_array_blocks(world.get_local_slice(self.arrays["seen"])):
            degrees += np.bincount(items, minlength=item_count)
        return world.all_reduce_in_place(degrees)


def get_seen_bounds(arrays: Arrays, users: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each user's start and stop in `arrays["seen"]`. They are equal for a new user."""
    bounds = arrays["seen-bounds"]
    return bounds.take(users, mode="clip"), bounds.take(users + 1, mode="clip")


def pack_pairs(first_ids: np.ndarray, second_ids: np.ndarray) -> np.ndarray:
    """Pack pairs of 32-bit ids into keys that sort like the pairs. `first_ids` must be int64."""
    return (first_ids << _ID_BITS) | second_ids


def unpack_pairs(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Invert `pack_pairs`."""
    return keys >> _ID_BITS, keys & ((1 << _ID_BITS) - 1)


def is_in_hash_sample(hashes: np.ndarray, fraction: float) -> np.ndarray:
    """Select `fraction` of all keys by their uint64 `hashes`, independently of ids and ranks."""
    return hashes <= fraction * 2.0**64


def partition_ids(counts: np.ndarray, source_bounds: np.ndarray | None) -> list[range]:
    """Split all ids into ranges of about `BLOCK_VALUES` units of work.

    Args:
        counts: The number of rows of each id. An id costs 1 unit, and 1 more for each row.
        source_bounds: The source run's `seen-bounds`, if any. Each seen item also costs 1 unit.
    """
    sample_starts = np.arange(0, len(counts), len(counts) // _WORK_SAMPLE_COUNT + 1)
    sample_ids = np.append(sample_starts, len(counts))
    cumulative_work = np.append(0, np.add.reduceat(counts, sample_starts)).cumsum() + sample_ids
    if source_bounds is not None:
        cumulative_work += source_bounds.take(sample_ids, mode="clip")

    total_work = cumulative_work[-1]
    work_at_bounds = np.linspace(0, total_work, total_work // BLOCK_VALUES + 2)
    bounds = np.interp(work_at_bounds, cumulative_work, sample_ids).round().astype(int)
    return [range(start, stop) for start, stop in pairwise(np.unique(bounds).tolist())]


def assign_entity_ids(
    arrays: Arrays,
    key: KeyFeature,
    known_count: int,
    rows: np.ndarray,
    communicator: Communicator = SINGLE_PROCESS,
) -> tuple[np.ndarray, np.ndarray]:
    """Give the users or items of `rows` ids that also distinguish the unknown ones.

    Args:
        arrays: The prepared rows.
        key: The column of users or items.
        known_count: The size of its vocabulary. Unknown keys are numbered from this id on.
        rows: This rank's row indices.
        communicator: The ranks whose unknown keys are numbered together.

    Returns:
        The int64 id for each of `rows`, and a row index for each unknown key of any rank.
    """
    ids = arrays[key.array][rows].astype(np.int64)
    is_unknown = ids >= known_count
    unknown_rows = rows[is_unknown]
    unknown_hashes = arrays[key.hashes_array][unknown_rows]

    local_hashes, first_indices = np.unique(unknown_hashes, return_index=True)
    all_hashes = communicator.all_gather_rows(local_hashes)
    all_rows = communicator.all_gather_rows(unknown_rows[first_indices])
    order = np.lexsort((all_rows, all_hashes))
    distinct_hashes, first_indices = np.unique(all_hashes[order], return_index=True)

    ids[is_unknown] = known_count + distinct_hashes.searchsorted(unknown_hashes)
    return ids, all_rows[order[first_indices]]
