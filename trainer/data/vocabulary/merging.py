"""Merging of the chunks' keys into new vocabularies, on all ranks and in bounded memory.

1. A first shuffle routes the keys to buckets by hash. Each bucket sums the counts of its keys, and
   admits those that are frequent enough.
2. A second shuffle routes the admitted keys to ranges of the vocabulary's order. Each range is
   sorted, which gives its keys their ids, and is written to the key file.
3. The ids are returned to the chunks as replies, through both shuffles in reverse.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ....sharding.errors import UserError
from ....sharding.memory import get_available_host_bytes
from ...arrays import Arrays, find_sorted_indices, get_string_buffers
from ...features.id_maps import get_index_path, hash_keys
from ...features.key_files import KEY_TENSORS
from ...ids import MAX_KEYS
from ..database import connect_duckdb
from ..parallel.array_specs import ArrayRole
from ..parallel.arrow_files import read_columns, write_columns
from ..parallel.chunk import Chunk
from ..parallel.parallel_array_writer import (
    ArrayLocations,
    ArraySizes,
    Extent,
    create_tensor_allocator,
    write_segments,
)
from ..parallel.shuffle import Records, Shuffle
from ..prepared import PreparationContext
from .key_order import argsort_records, choose_splitters, find_range_indices

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

# A vocabulary with this many keys has a stored hash index. Each rank indexes smaller ones itself.
MIN_INDEXED_KEYS = 1 << 20

# An entry is one key of one chunk.
MIN_BUCKET_ENTRIES = 1 << 18
# A table that would fill at most this many minimal buckets gets one, which avoids hashing its keys.
_MAX_UNSPLIT_BUCKETS = 8
_BUCKETS_PER_WORKER = 16
_BYTES_PER_ENTRY = 400  # the memory that processing a bucket needs
_SAMPLES_PER_BUCKET = 64  # for choosing the splitters

_INT64 = np.dtype(np.int64)
_UINT8 = np.dtype(np.uint8)
_RARE_KEY_DTYPES: dict[str, np.dtype] = {"hashes": _INT64, "counts": np.dtype(np.uint32)}

# Returns the keys that a chunk has for a table, and each key's count in the training rows.
EntryReader = Callable[[Chunk, str], tuple[pa.Array, np.ndarray]]


class VocabularySpec(NamedTuple):
    """A vocabulary to build. Its ids are assigned in order of descending count.

    Attributes:
        key_file: The output file.
        min_count: The count that a key needs in order to be admitted.
        pending_keys: The "hashes" and "counts" of keys from previous increments, which count
            toward `min_count`. It may be an empty mapping.
        requires_index: Whether to store a hash index, however small the vocabulary is.
    """

    key_file: Path
    min_count: float
    pending_keys: Arrays
    requires_index: bool = False


class _Sender(NamedTuple):
    table: str
    chunk: Chunk


class _BucketSummary(NamedTuple):
    admitted_count: int
    rare_count: int
    sample: pa.Table  # of the admitted keys and their counts


def needs_stored_index(vocabulary_size: int) -> bool:
    return vocabulary_size >= MIN_INDEXED_KEYS


def encode_key_segment(keys: pa.Array, counts: np.ndarray, is_first: bool) -> Arrays:
    """Return one segment of a key file's tensors. Its "offsets" have `ArrayRole.OFFSETS`."""
    bounds, utf8 = get_string_buffers(keys)
    # The file's offsets start with a zero, which the first segment contributes.
    lengths = np.diff(bounds, prepend=0) if is_first else np.diff(bounds)
    return {"counts": counts, "offsets": lengths, "utf8": utf8}


class MergedVocabularies:
    """New vocabularies for the keys of some chunks.

    In a vocabulary of V keys, every other key has the id V, and a missing value has the id V + 1.

    Attributes:
        sizes: The number of keys in each table's vocabulary.
    """

    def __init__(
        self,
        context: PreparationContext,
        chunks: Sequence[Chunk],
        specs: Mapping[str, VocabularySpec],
        read_entries: EntryReader,
    ) -> None:
        """Write each table's key file, index and rare keys. This is a collective call.

        Args:
            context: Distributes the work over the ranks.
            chunks: The chunks of all splits.
            specs: The vocabulary to build for each table.
            read_entries: Gives the keys to merge.
        """
        self._context = context
        self._specs = specs
        self._read_entries = read_entries

        senders = [
            _Sender(table, chunk)
            for chunk in chunks
            for table in chunk.key_counts
            if table in specs
        ]
        self._sender_indices = {
            (sender.table, id(sender.chunk)): index for index, sender in enumerate(senders)
        }
        # Both shuffles number their buckets in the same way: each table has a consecutive range.
        self._table_buckets = self._allocate_buckets(senders)
        self._bucket_tables = [
            table for table, table_buckets in self._table_buckets.items() for _ in table_buckets
        ]
        buckets = range(len(self._bucket_tables))

        # Step 1: count the keys.
        self._hash_shuffle = Shuffle(context, senders, len(buckets), self._route_by_hash)
        self._summaries = context.map_tasks(self._count_bucket, buckets)
        self.sizes = {table: self._count_admitted_keys(table) for table in specs}

        # Step 2: sort and write the admitted keys.
        self._splitters = {
            table: choose_splitters([self._summaries[bucket].sample for bucket in table_buckets])
            for table, table_buckets in self._table_buckets.items()
        }
        # The bytes of key text that this rank routes from each hash bucket to each range.
        self._routed_bytes = np.zeros((len(buckets), len(buckets)), np.int64)
        self._order_shuffle = Shuffle(context, buckets, len(buckets), self._route_by_order)
        spill_directory = context.scratch_directory / f"rank-{context.communicator.rank}"
        with connect_duckdb(
            spill_directory, context.thread_count, context.communicator.local_size
        ) as database:
            self._write_key_files(database)

        # Step 3: return the ids.
        context.map_tasks(self._forward_ids, buckets)

        for table, spec in specs.items():
            if spec.requires_index or needs_stored_index(self.sizes[table]):
                self._write_index(table)
            self._write_rare_keys(table)

    def read_ids(self, chunk: Chunk, table: str) -> np.ndarray:
        """Return the uint32 id of each key that `read_entries` gave for `chunk` and `table`."""
        return self._hash_shuffle.read_replies(self._sender_indices[table, id(chunk)])

    def get_rare_keys_path(self, table: str) -> Path:
        """Return the file with the sorted "hashes" and the "counts" of the keys not admitted."""
        return self._context.scratch_directory / f"rare-{self._specs[table].key_file.name}"

    def _allocate_buckets(self, senders: Sequence[_Sender]) -> dict[str, range]:
        """Give each table enough buckets to occupy all workers, and for each to fit in memory."""
        entry_counts = dict.fromkeys(self._specs, 0)
        for table, chunk in senders:
            entry_counts[table] += chunk.key_counts[table]
        bucket_size = self._choose_bucket_size(sum(entry_counts.values()))

        table_buckets = {}
        first_bucket = 0
        for table, entry_count in entry_counts.items():
            if entry_count > _MAX_UNSPLIT_BUCKETS * MIN_BUCKET_ENTRIES:
                bucket_count = math.ceil(entry_count / bucket_size)
            else:
                bucket_count = 1
            table_buckets[table] = range(first_bucket, first_bucket + bucket_count)
            first_bucket += bucket_count
        return table_buckets

    def _choose_bucket_size(self, entry_count: int) -> int:
        """Return the number of entries per bucket, which is the same on all ranks."""
        communicator = self._context.communicator
        local_worker_count = self._context.worker_count
        worker_count = sum(communicator.all_gather_objects(local_worker_count))
        local_bytes_per_worker = (
            get_available_host_bytes(communicator.local_size) // local_worker_count
        )
        bytes_per_worker = min(communicator.all_gather_objects(local_bytes_per_worker))

        balanced_size = entry_count // (worker_count * _BUCKETS_PER_WORKER)
        max_size = bytes_per_worker // _BYTES_PER_ENTRY
        return max(min(balanced_size, max_size), MIN_BUCKET_ENTRIES)

    def _route_by_hash(self, sender: _Sender) -> tuple[Records, np.ndarray]:
        keys, counts = self._read_entries(sender.chunk, sender.table)
        buckets = self._table_buckets[sender.table]
        return {"key": keys, "count": counts}, buckets.start + _partition_keys(keys, len(buckets))

    def _count_bucket(self, bucket: int) -> _BucketSummary:
        """Sum the counts of a hash bucket's keys, and write the result to a scratch file.

        The file has three groups of columns:

        - "key" and "count", for each admitted key.
        - "hashes" and "counts", for each key that is too rare, sorted by hash.
        - "key_index", for each entry. With N admitted keys, it is N for any other key and N + 1
          for a missing value.
        """
        spec = self._specs[self._bucket_tables[bucket]]
        entries = self._hash_shuffle.read_bucket(bucket)
        encoded = entries.pop("key").dictionary_encode()
        keys = encoded.dictionary
        codes = encoded.indices.fill_null(len(keys)).to_numpy()
        counts = np.bincount(codes, entries["count"].to_numpy(), minlength=len(keys) + 1)
        counts = counts[:-1].astype(np.int64)  # the last bin counts the missing values

        # Only keys that may be pending, before or after this increment, need to be hashed.
        candidates = np.flatnonzero(counts > 0 if spec.pending_keys else counts < spec.min_count)
        candidates, hashes = _sort_by_hash(keys, candidates)
        if len(spec.pending_keys.get("hashes", ())):
            matches = find_sorted_indices(spec.pending_keys["hashes"], hashes)
            counts[candidates] += np.where(matches >= 0, spec.pending_keys["counts"][matches], 0)

        is_admitted = counts >= spec.min_count
        admitted_count = int(is_admitted.sum())
        admitted = {"count": counts[is_admitted], "key": keys.filter(is_admitted)}

        is_rare = ~is_admitted[candidates] & (counts[candidates] > 0)
        rare = {"hashes": hashes[is_rare], "counts": counts[candidates[is_rare]].astype(np.uint32)}

        key_indices = np.where(is_admitted, is_admitted.cumsum() - 1, admitted_count)
        key_indices = np.append(key_indices, admitted_count + 1)[codes]
        write_columns(self._get_bucket_path(bucket), admitted | rare | {"key_index": key_indices})

        sample_stride = admitted_count // _SAMPLES_PER_BUCKET + 1
        sample = pa.table(admitted).take(np.arange(0, admitted_count, sample_stride))
        return _BucketSummary(admitted_count, int(is_rare.sum()), sample)

    def _count_admitted_keys(self, table: str) -> int:
        """Return the size of the table's vocabulary, after checking it against `MAX_KEYS`."""
        size = sum(self._summaries[bucket].admitted_count for bucket in self._table_buckets[table])
        if size > MAX_KEYS:
            raise UserError(
                f"The table {table!r} has {size:,} keys, which exceeds the limit of {MAX_KEYS:,}. "
                f"Raise min_count, which is {self._specs[table].min_count}."
            )
        return size

    def _route_by_order(self, bucket: int) -> tuple[Records, np.ndarray]:
        table = self._bucket_tables[bucket]
        records = read_columns(self._get_bucket_path(bucket), ["count", "key"])
        first_bucket = self._table_buckets[table].start
        destinations = first_bucket + find_range_indices(records, self._splitters[table])

        key_lengths = pc.binary_length(records["key"]).to_numpy()
        bucket_count = len(self._bucket_tables)
        self._routed_bytes[bucket] = np.bincount(destinations, key_lengths, minlength=bucket_count)
        return records, destinations

    def _write_key_files(self, database: "DuckDBPyConnection") -> None:
        """Sort each range, write it to its table's key file, and reply with its keys' ids.

        All tables are written in one pass, so their arrays are named `<table>/<tensor>`.
        """
        key_counts = self._order_shuffle.record_counts.sum(axis=0).tolist()
        byte_counts = self._context.communicator.all_reduce_sum(
            self._routed_bytes.sum(axis=0)
        ).tolist()

        extents = []
        for bucket, table in enumerate(self._bucket_tables):
            key_count = key_counts[bucket]
            byte_count = byte_counts[bucket]
            is_first = bucket == self._table_buckets[table].start
            offset_count = key_count + 1 if is_first else key_count
            extents.append(
                {
                    f"{table}/counts": Extent(_INT64, key_count),
                    f"{table}/offsets": Extent(_INT64, offset_count, ArrayRole.OFFSETS, byte_count),
                    f"{table}/utf8": Extent(_UINT8, byte_count),
                }
            )

        def compute_segment(bucket: int) -> Arrays:
            table = self._bucket_tables[bucket]
            first_bucket = self._table_buckets[table].start
            records = self._order_shuffle.read_bucket(bucket)
            order = argsort_records(database, records)

            first_id = sum(key_counts[first_bucket:bucket])
            ids = np.empty(len(order), np.int64)
            ids[order] = first_id + np.arange(len(order))
            self._order_shuffle.write_replies(bucket, ids)

            keys = records["key"].take(order)
            counts = records["count"].to_numpy()[order]
            tensors = encode_key_segment(keys, counts, is_first=bucket == first_bucket)
            return {f"{table}/{name}": values for name, values in tensors.items()}

        write_segments(self._context, extents, compute_segment, self._allocate_key_files)

    def _allocate_key_files(self, sizes: ArraySizes) -> ArrayLocations:
        locations: ArrayLocations = {}
        for table, spec in self._specs.items():
            allocate = create_tensor_allocator(spec.key_file)
            tensor_locations = allocate({name: sizes[f"{table}/{name}"] for name in KEY_TENSORS})
            for name, location in tensor_locations.items():
                locations[f"{table}/{name}"] = location
        return locations

    def _forward_ids(self, bucket: int) -> None:
        """Reply to each entry of a hash bucket with the id that its key received in step 2."""
        size = self.sizes[self._bucket_tables[bucket]]
        ids = np.append(self._order_shuffle.read_replies(bucket), [size, size + 1])
        key_indices = read_columns(self._get_bucket_path(bucket))["key_index"].to_numpy()
        self._hash_shuffle.write_replies(bucket, ids[key_indices])

    def _write_index(self, table: str) -> None:
        buckets = self._table_buckets[table]

        def compute_segment(index: int) -> Arrays:
            bucket = buckets[index]
            hashes = hash_keys(read_columns(self._get_bucket_path(bucket))["key"]).view(np.int64)
            ids = self._order_shuffle.read_replies(bucket).astype(np.int64)
            order = hashes.argsort()
            return {"hashes": hashes[order], "ids": ids[order]}

        extents = []
        for bucket in buckets:
            extent = Extent(_INT64, self._summaries[bucket].admitted_count)
            extents.append({"hashes": extent, "ids": extent})
        allocate = create_tensor_allocator(get_index_path(self._specs[table].key_file))
        write_segments(self._context, extents, compute_segment, allocate)

    def _write_rare_keys(self, table: str) -> None:
        buckets = self._table_buckets[table]

        def compute_segment(index: int) -> Arrays:
            columns = read_columns(self._get_bucket_path(buckets[index]))
            return {name: columns[name].to_numpy() for name in _RARE_KEY_DTYPES}

        rare_counts = [self._summaries[bucket].rare_count for bucket in buckets]
        extents = [
            {name: Extent(dtype, rare_count) for name, dtype in _RARE_KEY_DTYPES.items()}
            for rare_count in rare_counts
        ]
        allocate = create_tensor_allocator(self.get_rare_keys_path(table))
        write_segments(self._context, extents, compute_segment, allocate)

    def _get_bucket_path(self, bucket: int) -> Path:
        return self._context.scratch_directory / f"bucket-{bucket}.arrow"


def _partition_keys(keys: pa.Array, bucket_count: int) -> np.ndarray:
    """Return each key's bucket, from 0 to `bucket_count - 1`.

    The bucket increases with the key's int64 hash, so sorted buckets concatenate into an index.
    """
    if bucket_count == 1:
        return np.zeros(len(keys), np.int64)
    # The top 31 bits, shifted from [-2**30, 2**30) to [0, 2**31).
    hash_prefixes = (hash_keys(keys).view(np.int64) >> 33) + 2**30
    return (hash_prefixes * bucket_count) >> 31


def _sort_by_hash(keys: pa.Array, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `indices` sorted by the int64 hashes of their keys, and those hashes."""
    hashes = hash_keys(keys.take(indices)).view(np.int64)
    order = hashes.argsort()
    return indices[order], hashes[order]
