"""The rows that a window model's step trains on CPUs, as the matrices that the kernel takes.

In addition to the shard and any pulled rows, each thread has a private copy of the most frequent
(*hot*) rows. If threads shared those, their cache lines would constantly move between cores.
"""

import torch

from ...kernels.cpu.memory import Matrices
from .damping import MAX_UNCONTENDED_UPDATES, Curvatures, Damping
from .pull import PulledRows
from .row_transfer import RowTransfer
from .word_set import WordSet

# Copying a private row in and out costs about as much as it saves over this many tokens.
_TOKENS_PER_PRIVATE_ROW = 64


class WorkingSet:
    """The rows of a `WordSet`, in slot order: private rows, pulled rows, and the local shard.

    Unless the tables are local, the constructor pulls rows, which is a collective operation.

    Args:
        transfer: The row operations of the CPU.
        words: The words to train.
        thread_count: The number of training threads.
        token_count: The tokens that this rank trains on in a step, before subsampling.
        round_count: The number of rounds in each exchange.

    Attributes:
        words: The same set, with its slots assigned.
    """

    def __init__(
        self,
        transfer: RowTransfer,
        words: WordSet,
        thread_count: int,
        token_count: int,
        round_count: int,
    ) -> None:
        self._transfer = transfer
        tables = transfer.tables
        frequencies, table_indices = words.concatenate_frequencies()
        slots = words.compute_addresses(tables)
        hot_indices = _select_hot_rows(frequencies, thread_count, token_count)

        self._shard = tables.local_weight
        self._pulled: PulledRows | None = None
        self._pulled_matrix = tables.local_weight[:0]
        self._hot_source = self._shard  # the matrix that holds the shared values of the hot rows
        if not tables.is_local:
            is_contended = frequencies * token_count > MAX_UNCONTENDED_UPDATES
            is_contended.index_fill_(0, hot_indices, True)
            self._pulled = PulledRows(transfer, slots, is_contended, round_count)
            self._pulled.fetch_rows()
            slots = self._pulled.slots
            self._pulled_matrix = self._pulled.rows
            self._hot_source = self._pulled.rows
            self._pulled_frequencies = self._pulled.reorder_by_row(frequencies)
            self._pulled_table_indices = self._pulled.reorder_by_row(table_indices)

        hot_count = len(hot_indices)
        self._hot_rows = slots[hot_indices].long()  # indices into `_hot_source`
        self._hot_frequencies = frequencies[hot_indices]
        self._hot_table_indices = table_indices[hot_indices]
        self._private = torch.empty(thread_count, hot_count, tables.width)

        slots = (slots + hot_count).int()
        slots.index_copy_(0, hot_indices, torch.arange(hot_count).int())
        self.words = words.assign_slots(slots)

    @property
    def has_replicas(self) -> bool:
        """Whether training changes copies of rows, whose deltas must be combined."""
        return self._pulled is not None or len(self._hot_rows) > 0

    def prepare_matrices(self, thread: int) -> Matrices:
        """Copy the hot rows to a thread's private matrix, and return that thread's matrices."""
        private = self._private[thread].numpy()
        # With the default mode, NumPy would write through a temporary buffer.
        self._hot_source.numpy().take(self._hot_rows.numpy(), axis=0, out=private, mode="clip")
        return private, self._pulled_matrix.numpy(), self._shard.numpy()

    def read_rows(self, slots: torch.Tensor) -> torch.Tensor:
        """Return [*slots.shape, width]: copies of these rows. Hot rows are those of thread 0."""
        indices = slots - len(self._hot_rows)
        if self._pulled is None:
            rows = self._shard[indices.clamp_min(0)]
        else:
            rows = self._pulled.read_rows(indices.clamp_min(0))
        is_private = indices < 0
        rows[is_private] = self._private[0][slots[is_private]]
        return rows

    def merge_private_rows(self, curvatures: Curvatures, exposure: float) -> None:
        """Apply the damped sum of all threads' deltas to the hot rows.

        `exposure` is the learning rate times the tokens that this rank trained on.
        """
        if not len(self._hot_rows):
            return
        before = self._hot_source.index_select(0, self._hot_rows)
        deltas = before.clone()
        after = self._private.sub_(before).sum(0).add_(before)

        thread_count = len(self._private)
        damping = Damping(
            self._hot_frequencies, self._hot_table_indices, curvatures, exposure, thread_count
        )
        self._transfer.compute_damped_deltas(deltas, after, damping)
        self._hot_source.index_copy_(0, self._hot_rows, before.sub_(deltas))

    def push_deltas(self, curvatures: Curvatures, exposure: float, rank_count: int) -> None:
        """Push the damped deltas of any pulled rows. This is a collective operation.

        `exposure` is the learning rate times the tokens that all ranks trained on.
        """
        if self._pulled is None:
            return
        damping = Damping(
            self._pulled_frequencies, self._pulled_table_indices, curvatures, exposure, rank_count
        )
        self._pulled.push_deltas(damping)


def _select_hot_rows(
    frequencies: torch.Tensor, thread_count: int, token_count: int
) -> torch.Tensor:
    """Return the ascending indices of the rows that each thread copies."""
    max_count = token_count // thread_count // _TOKENS_PER_PRIVATE_ROW if thread_count > 1 else 0
    most_frequent = frequencies.topk(min(max_count, len(frequencies)), sorted=False)
    return most_frequent.indices.sort().values
