"""An event log, regrouped into each user's items in time order.

Checkpoints include the histories, which are the context of a sequence model's predictions.
"""

from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ....sharding.checkpoint.tensor_file import map_tensors
from ....sharding.comm.communicator import Communicator
from ....sharding.errors import UserError
from ...arrays import Arrays, expand_ranges, get_block_ranges, map_arrays
from ...config.tabular import Split
from ...data.parallel.parallel_array_writer import (
    collect_segments,
    create_array_allocator,
    create_tensor_allocator,
)
from ...data.parallel.shuffle import Records, Shuffle
from ...data.prepared import DataSummary, PreparationContext
from ...features.key_files import read_counts
from ...features.schema import Schema
from .entities import USERS, get_seen_bounds, is_in_hash_sample, pack_pairs, partition_ids

HISTORIES_FILE = "histories.safetensors"


class ItemLists(NamedTuple):
    """Lists of items, each with the latest item last.

    Attributes:
        ids: Item ids. List i is `ids[starts[i] : stops[i]]`.
        starts: The start offset of each list.
        stops: The stop offset of each list.
        rows: The input row that each list belongs to.
    """

    ids: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    rows: np.ndarray


class Events(NamedTuple):
    """Events as parallel arrays. `user_indices` refer to the users that were asked for."""

    user_indices: np.ndarray
    items: np.ndarray
    times: np.ndarray


class Histories:
    """The memory-mapped histories of all users. `arrays` has these tensors:

    - `seen`, `times`: the item and the time of each event, ordered by user and then by time.
    - `seen-bounds`: user u's events are those from `seen-bounds[u]` up to `seen-bounds[u + 1]`.
    - `skipped`, `trained`: of a user's events, the current increment trains on `trained` many,
      after the first `skipped`.
    - `held`: the hash of the user's key if they have a held-out event, and otherwise 0.
    """

    def __init__(self, directory: Path) -> None:
        self.arrays = map_tensors(directory / HISTORIES_FILE)

    def get_events(self, users: np.ndarray) -> Events:
        """Return all events of `users`. A new user has none."""
        starts, stops = get_seen_bounds(self.arrays, users)
        indices = expand_ranges(starts, stops)
        return Events(
            user_indices=np.arange(len(users)).repeat(stops - starts),
            items=self.arrays["seen"][indices].astype(np.int64),
            times=self.arrays["times"][indices],
        )

    def get_training_bounds(self, users: range) -> tuple[np.ndarray, np.ndarray]:
        """Return the start and stop in `seen` of the events that each user is trained on."""
        selection = slice(users.start, users.stop)
        starts = self.arrays["seen-bounds"][selection] + self.arrays["skipped"][selection]
        return starts, starts + self.arrays["trained"][selection]

    def build_query_lists(
        self,
        schema: Schema,
        arrays: Arrays,
        row_count: int,
        communicator: Communicator,
        user_fraction: float = 1,
    ) -> ItemLists:
        """Build this rank's lists for an input. Every rank must call this.

        If the input has no item column, each row gets its user's stored history. Otherwise the
        rows are events. Each user then gets one list, which belongs to their last row: the stored
        events that precede their first input event, followed by their input events.

        Args:
            schema: The features of the input.
            arrays: The prepared rows of the input.
            row_count: The number of rows.
            communicator: The ranks. A list goes to the rank whose partition has its row.
            user_fraction: For an input of events, the fraction of its users to include.
        """
        user_key = schema.active_keys[USERS]
        item_array = schema.ids[0].array
        local_rows = communicator.get_local_range(range(row_count))
        rows = np.arange(local_rows.start, local_rows.stop)

        if item_array not in arrays:
            stored = self.get_events(arrays[user_key.array][rows].astype(np.int64))
            return _group_into_lists(stored.user_indices, stored.items, rows)

        hashes = arrays[user_key.hashes_array]
        rows = rows[is_in_hash_sample(hashes[rows], user_fraction)]
        rows, last_rows = _send_to_rank_of_last_row(rows, hashes, row_count, communicator)
        list_rows, user_indices = np.unique(last_rows, return_inverse=True)
        stored = self.get_events(arrays[user_key.array][list_rows].astype(np.int64))
        new = Events(user_indices, arrays[item_array][rows], _read_times(arrays, rows, np.inf))

        is_context = _precedes_new_events(stored, new, len(list_rows))
        order = np.lexsort((rows, new.times, new.user_indices))
        user_indices = np.append(stored.user_indices[is_context], new.user_indices[order])
        items = np.append(stored.items[is_context], new.items[order])
        items = items[user_indices.argsort(stable=True)]
        return _group_into_lists(user_indices, items, list_rows)


def _send_to_rank_of_last_row(
    rows: np.ndarray, user_hashes: np.ndarray, row_count: int, communicator: Communicator
) -> tuple[np.ndarray, np.ndarray]:
    """Send all rows of a user to the rank whose partition has that user's last row.

    Returns:
        The rows that this rank received, and for each the last row of its user.
    """
    (rows,) = communicator.exchange_rows(user_hashes[rows] % communicator.size, rows)

    # The rows arrive in ascending order, so a user's last row is the first in reverse.
    reversed_rows = rows[::-1]
    _, first_indices, user_indices = np.unique(
        user_hashes[reversed_rows], return_index=True, return_inverse=True
    )
    last_rows = reversed_rows[first_indices][user_indices][::-1]

    target_ranks = ((last_rows + 1) * communicator.size - 1) // row_count
    rows, last_rows = communicator.exchange_rows(target_ranks, rows, last_rows)
    return rows, last_rows


def _precedes_new_events(stored: Events, new: Events, user_count: int) -> np.ndarray:
    """Whether each stored event precedes all new events of its user.

    If the times are equal it does, unless the new events repeat its item.
    """
    first_new_times = np.full(user_count, np.inf)
    np.minimum.at(first_new_times, new.user_indices, new.times)
    cutoffs = first_new_times[stored.user_indices]
    is_repeated = np.isin(
        pack_pairs(stored.user_indices, stored.items), pack_pairs(new.user_indices, new.items)
    )
    return (stored.times < cutoffs) | ((stored.times == cutoffs) & ~is_repeated)


def _group_into_lists(user_indices: np.ndarray, items: np.ndarray, rows: np.ndarray) -> ItemLists:
    """Return a list for each of `rows`. `items` must be ordered by user."""
    lengths = np.bincount(user_indices, minlength=len(rows))
    stops = lengths.cumsum()
    return ItemLists(items, stops - lengths, stops, rows)


def _read_times(arrays: Arrays, rows: np.ndarray, default: float) -> np.ndarray:
    return arrays["time"][rows] if "time" in arrays else np.full(len(rows), default)


def write_histories(
    context: PreparationContext,
    data: DataSummary,
    split: Split | None,
    length: int,
    includes_validation: bool,
) -> None:
    """Write the histories to the prepared data, and add them to the attachments of `data`.

    Args:
        context: The preparation in progress.
        data: Its summary.
        split: If given, the last events of a fraction of the users become the validation split.
        length: The number of older events before a user's training events to train on as context.
        includes_validation: Whether existing validation rows are added to the histories.
    """
    data.attachments.append(HISTORIES_FILE)
    if context.is_resumed:
        context.copy_source_file(HISTORIES_FILE)
    else:
        _HistoryWriter(context, data, split, length).write(includes_validation)
    if split:
        _write_validation_split(context, data)


class _EventKind(IntEnum):
    SOURCE = 0  # from the source run or the previous increment
    TRAINING = 1
    HELD_OUT = 2


class _HistoryWriter:
    """Shuffles the events into ranges of users, and writes each range's histories in parallel."""

    def __init__(
        self,
        context: PreparationContext,
        data: DataSummary,
        split: Split | None,
        context_length: int,
    ) -> None:
        self._context = context
        self._data = data
        self._split = split
        self._context_length = context_length
        self._user_key = data.features.active_keys[USERS]
        self._item_feature = data.features.ids[0]
        self._user_key_file = context.directory / data.key_files[USERS]
        self._item_key_file = context.directory / data.key_files[self._item_feature.table]

        self._source_histories = None
        source_bounds = None
        if context.source and HISTORIES_FILE in context.source.summary.attachments:
            self._source_histories = Histories(context.source.directory)
            source_bounds = self._source_histories.arrays["seen-bounds"]

        counts = read_counts(self._user_key_file)
        self._user_count = len(counts)
        self._user_ranges = partition_ids(counts, source_bounds)

    def write(self, includes_validation: bool) -> None:
        split_names = ["train"]
        if includes_validation and "valid" in self._data.examples:
            split_names.append("valid")
        row_blocks = [
            (name, rows)
            for name in split_names
            for rows in get_block_ranges(self._data.examples[name])
        ]
        shuffle = Shuffle(self._context, row_blocks, len(self._user_ranges), self._read_events)

        def build_chunk(index: int) -> Arrays:
            events = {
                name: column.to_numpy() for name, column in shuffle.read_bucket(index).items()
            }
            return self._build_histories(self._user_ranges[index], events)

        output = create_tensor_allocator(self._context.directory / HISTORIES_FILE)
        tasks = range(len(self._user_ranges))
        collect_segments(self._context, tasks, build_chunk, output, offset_arrays=["seen-bounds"])

    def _read_events(self, row_block: tuple[str, range]) -> tuple[Records, np.ndarray]:
        """Return the events of known users in a block of a split, and the user range of each."""
        split_name, row_range = row_block
        arrays = map_arrays(self._context.directory / split_name)
        rows = np.arange(row_range.start, row_range.stop)
        rows = rows[arrays[self._user_key.array][rows] < self._user_count]

        kind = _EventKind.TRAINING if split_name == "train" else _EventKind.HELD_OUT
        events = {
            "user": arrays[self._user_key.array][rows].astype(np.int64),
            "item": arrays[self._item_feature.array][rows],
            "time": _read_times(arrays, rows, self._context.increment),
            "hash": arrays[self._user_key.hashes_array][rows],
            "kind": np.full(len(rows), kind, np.int8),
        }
        range_starts = [user_range.start for user_range in self._user_ranges]
        return events, np.searchsorted(range_starts, events["user"], "right") - 1

    def _build_histories(self, user_range: range, events: Arrays) -> Arrays:
        """Return the part of each tensor in `Histories` that belongs to `user_range`."""
        user_count = len(user_range)
        users = events["user"] - user_range.start
        items = events["item"]
        times = events["time"]
        kinds = events["kind"]
        hashes = np.zeros(user_count, np.uint64)
        hashes[users] = events["hash"]

        if self._source_histories:
            # The source's events go first, so the stable sort puts them first among equal times.
            source = self._read_source_events(user_range)
            users = np.append(source.user_indices, users)
            items = np.append(source.items, items)
            times = np.append(source.times, times)
            kinds = np.append(np.full(len(source.items), _EventKind.SOURCE), kinds)

        order = np.lexsort((times, users))
        users = users[order]
        kinds = kinds[order]
        lengths = np.bincount(users, minlength=user_count)
        positions = np.arange(len(users)) - (lengths.cumsum() - lengths)[users]

        if self._split:
            is_sampled = (lengths > 1) & is_in_hash_sample(hashes, self._split.valid)
            is_last = positions == lengths[users] - 1
            is_held_out = is_sampled[users] & is_last & (kinds == _EventKind.TRAINING)
            kinds[is_held_out] = _EventKind.HELD_OUT

        is_training = kinds == _EventKind.TRAINING
        training_starts = lengths.copy()
        np.minimum.at(training_starts, users[is_training], positions[is_training])
        training_stops = np.zeros_like(lengths)
        np.maximum.at(training_stops, users[is_training], positions[is_training] + 1)
        skipped = (training_starts - self._context_length).clip(min=0)
        has_held_out_event = np.bincount(users, kinds == _EventKind.HELD_OUT, user_count) > 0

        return {
            # The writer accumulates lengths into bounds, which start with a 0.
            "seen-bounds": lengths if user_range.start else np.append(0, lengths),
            "seen": items[order].astype(np.uint32),
            "times": times[order],
            "skipped": skipped,
            "trained": (training_stops - skipped).clip(min=0),
            "held": np.where(has_held_out_event, hashes, np.uint64(0)),
        }

    def _read_source_events(self, user_range: range) -> Events:
        """Return the source's events whose user and item still have the same ids."""
        source = self._context.source
        assert source and self._source_histories
        user_ids = np.arange(user_range.start, user_range.stop)
        retained_users = np.flatnonzero(source.is_id_retained(self._user_key_file, user_ids))
        events = self._source_histories.get_events(retained_users + user_range.start)

        is_retained = events.items < source.get_vocabulary_size(self._item_feature.table)
        is_retained[is_retained] = source.is_id_retained(
            self._item_key_file, events.items[is_retained]
        )
        return Events(
            user_indices=retained_users[events.user_indices[is_retained]],
            items=events.items[is_retained],
            times=events.times[is_retained],
        )


def _write_validation_split(context: PreparationContext, data: DataSummary) -> None:
    """Write a validation row with the last event of each user who has a held-out event."""
    histories = Histories(context.directory).arrays
    user_key = data.features.active_keys[USERS]
    item_feature = data.features.ids[0]

    def build_chunk(user_range: range) -> Arrays:
        hashes = histories["held"][user_range.start : user_range.stop]
        users = user_range.start + np.flatnonzero(hashes)
        last_events = histories["seen-bounds"][users + 1] - 1
        return {
            user_key.array: users.astype(np.uint32),
            user_key.hashes_array: histories["held"][users],
            item_feature.array: histories["seen"][last_events],
            "time": histories["times"][last_events],
        }

    directory = context.directory / "valid"
    collect_segments(
        context,
        get_block_ranges(len(histories["held"])),
        build_chunk,
        create_array_allocator(directory),
    )
    row_count = len(map_arrays(directory)["time"])
    if not row_count:
        raise UserError(
            "No user has two events among those that data.split selects, so there is none to "
            "hold out."
        )
    data.examples["valid"] = row_count
