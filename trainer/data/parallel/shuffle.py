"""A MapReduce-style shuffle through the scratch directory, so that a task holds only one bucket."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from ..prepared import PreparationContext
from .arrow_files import read_columns, write_columns

# Columns of equal length.
Records = Mapping[str, pa.Array | np.ndarray]

_ORDER_COLUMN = "order"  # each stored record's index before its sender sorted it by bucket
_REPLY_DTYPE = np.dtype(np.uint32)


class Shuffle[Sender]:
    """Routes the records of senders to buckets, and optionally one uint32 per record back.

    Attributes:
        record_counts: The number of records for each sender and bucket: (senders, buckets).
    """

    def __init__(
        self,
        context: PreparationContext,
        senders: Sequence[Sender],
        bucket_count: int,
        route_records: Callable[[Sender], tuple[Records, np.ndarray]],
    ) -> None:
        """Write the records of all senders. This is a collective call.

        Args:
            context: Distributes the senders over the ranks.
            senders: One task for each group of records.
            bucket_count: The number of destinations.
            route_records: Returns a sender's records, and the bucket of each record.
        """
        self._path_prefix = context.scratch_directory / context.communicator.run_on_rank_zero(
            lambda: uuid.uuid4().hex
        )

        def send_records(sender_index: int) -> np.ndarray:
            records, buckets = route_records(senders[sender_index])
            # NumPy's stable sort is a radix sort for integers of at most 16 bits.
            order = buckets.astype(np.min_scalar_type(bucket_count)).argsort(stable=True)
            if len(buckets) and buckets.min() < buckets.max():
                columns = {name: values.take(order) for name, values in records.items()}
            else:
                columns = dict(records)
            columns[_ORDER_COLUMN] = order.astype(np.uint32)
            write_columns(self._get_records_path(sender_index), columns)
            return np.bincount(buckets, minlength=bucket_count)

        self.record_counts = np.array(context.map_tasks(send_records, range(len(senders))))
        # Where the records of each (sender, bucket) pair start in the sender's and in the bucket's.
        self._sender_offsets = self.record_counts.cumsum(axis=1) - self.record_counts
        self._bucket_offsets = self.record_counts.cumsum(axis=0) - self.record_counts

    def read_bucket(self, bucket: int) -> dict[str, pa.Array]:
        """Return the records of `bucket`, ordered by sender."""
        # An empty bucket reads no records from sender 0, which gives the columns and their types.
        sender_indices = np.flatnonzero(self.record_counts[:, bucket]).tolist() or [0]
        slices = [self._read_slice(sender_index, bucket) for sender_index in sender_indices]

        # Popping frees each column's slices as soon as they are concatenated.
        names = list(slices[0])
        return {name: pa.concat_arrays([part.pop(name) for part in slices]) for name in names}

    def write_replies(self, bucket: int, replies: np.ndarray) -> None:
        """Store one integer for each record of `bucket`, in the order of `read_bucket`."""
        replies.astype(_REPLY_DTYPE).tofile(self._get_replies_path(bucket))

    def read_replies(self, sender_index: int) -> np.ndarray:
        """Return the uint32 replies to a sender's records, in the records' original order."""
        counts = self.record_counts[sender_index]
        byte_offsets = _REPLY_DTYPE.itemsize * self._bucket_offsets[sender_index]
        slices = [np.empty(0, _REPLY_DTYPE)]
        for bucket in np.flatnonzero(counts).tolist():
            path = self._get_replies_path(bucket)
            slices.append(
                np.fromfile(path, _REPLY_DTYPE, counts[bucket], offset=byte_offsets[bucket])
            )

        order = read_columns(self._get_records_path(sender_index))[_ORDER_COLUMN].to_numpy()
        replies = np.empty(len(order), _REPLY_DTYPE)
        replies[order] = np.concatenate(slices)
        return replies

    def _read_slice(self, sender_index: int, bucket: int) -> dict[str, pa.Array]:
        """Return the records that one sender routed to one bucket."""
        start = self._sender_offsets[sender_index, bucket]
        stop = start + self.record_counts[sender_index, bucket]
        columns = read_columns(self._get_records_path(sender_index))
        del columns[_ORDER_COLUMN]
        # `concat_arrays` copies, which releases the file. A process has a limit on mapped files.
        return {name: pa.concat_arrays([values[start:stop]]) for name, values in columns.items()}

    def _get_records_path(self, sender_index: int) -> Path:
        return self._path_prefix.with_suffix(f".records-{sender_index}")

    def _get_replies_path(self, bucket: int) -> Path:
        return self._path_prefix.with_suffix(f".replies-{bucket}")
