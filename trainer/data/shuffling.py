"""The order in which an epoch reads the data, which never depends on the number of ranks.

An *example index* is a position in the epoch, and a *row index* is a position in storage. Each
class here is a permutation from the first to the second, determined by the seed and the epoch.
"""

import numpy as np

from ...sharding.comm.communicator import Communicator
from ..arrays import expand_ranges

_TARGET_BLOCK_COUNT = 1024
_MAX_BLOCK_SHRINK_FACTOR = 64


def compute_block_size(row_count: int, max_block_size: int) -> int:
    """Return the rows per block: fewer than the maximum for small data, so that it still mixes."""
    min_block_size = max_block_size // _MAX_BLOCK_SHRINK_FACTOR
    return min(max(row_count // _TARGET_BLOCK_COUNT, min_block_size), max_block_size)


class BlockShuffleOrder:
    """Shuffles whole blocks, which keeps reads sequential. A final partial block stays last."""

    def __init__(self, row_count: int, max_block_size: int, seed: int, epoch: int) -> None:
        self._block_size = compute_block_size(row_count, max_block_size)
        full_block_count = row_count // self._block_size
        permutation = np.random.default_rng([seed, epoch]).permutation(full_block_count)
        self._first_rows = np.append(permutation, full_block_count) * self._block_size

    def get_row_ranges(self, examples: range) -> np.ndarray:
        """Return the row ranges that store `examples`, as (start, stop) pairs of shape [n, 2]."""
        block_stop = (examples.stop + self._block_size - 1) // self._block_size
        blocks = np.arange(examples.start // self._block_size, block_stop)
        first_examples = blocks * self._block_size
        example_ranges = np.stack([first_examples, first_examples + self._block_size], axis=1)
        shifts = self._first_rows[blocks] - first_examples
        return example_ranges.clip(examples.start, examples.stop) + shifts[:, None]


class RowShuffleOrder:
    """Shuffles blocks, and then the rows within each window of thousands of blocks.

    A batch mixes rows from all over a sorted log, yet only one window needs to be in memory.
    """

    WINDOW = 1 << 20  # rows
    _MAX_BLOCK_SIZE = 128

    def __init__(self, row_count: int, seed: int, epoch: int) -> None:
        self._row_count = row_count
        self._seed = seed
        self._epoch = epoch
        self._block_order = BlockShuffleOrder(row_count, self._MAX_BLOCK_SIZE, seed, epoch)
        self._cached_window = -1
        self._cached_rows = np.empty(0, np.int64)

    def get_row_indices(self, examples: range, local_examples: range | None = None) -> np.ndarray:
        """Return the int64 row indices for one step.

        Args:
            examples: The example indices of the whole step.
            local_examples: This rank's subrange of `examples`, to which the result is restricted.
                The default is all of them.
        """
        remaining = examples if local_examples is None else local_examples
        chunks = [np.empty(0, np.int64)]
        while remaining:
            window, offset = divmod(remaining.start, self.WINDOW)
            chunk = self._get_window_rows(window)[offset : offset + len(remaining)]
            chunks.append(chunk)
            remaining = remaining[len(chunk) :]
        return np.concatenate(chunks)

    def _get_window_rows(self, window: int) -> np.ndarray:
        """Return the shuffled row indices of `window`. The most recent window is cached."""
        if window != self._cached_window:
            start = window * self.WINDOW
            examples = range(self._row_count)[start : start + self.WINDOW]
            starts, stops = self._block_order.get_row_ranges(examples).T
            rng = np.random.default_rng([self._seed, self._epoch, window + 1])
            self._cached_rows = rng.permutation(expand_ranges(starts, stops))
            self._cached_window = window
        return self._cached_rows


class ShardedShuffleOrder:
    """An order for large data, in which each rank reads large blocks from its own part of the file.

    The rows are divided into contiguous *partitions* of `window_count` blocks each, and the epoch
    takes rows from the partitions round-robin, so that each step samples all of them evenly. A
    partition yields its blocks in a random order, and the rows of each block in a random order.
    *Window* w consists of the w-th block that each partition yields.

    A step's rows are sorted by partition, so a rank's subrange of every step comes from the same
    partitions. The rows after the last full partition form a *tail* partition, which may be empty.
    It comes last in each round and is not shuffled.

    Attributes:
        block_size: The number of rows per block.
        window_count: The number of blocks per full partition.
    """

    # A block has 2^10 to 2^16 rows, so at least a page of each column. Within those limits, its
    # size is chosen to give about 2^18 blocks.
    _MIN_BLOCK_BITS = 10
    _MAX_BLOCK_BITS = 16
    _BLOCK_COUNT_BITS = 18

    # As the data grows, first the partitions grow in number up to their target, then the windows
    # up to theirs, then the partitions up to their maximum, and then the windows again.
    _MIN_WINDOW_COUNT = 16
    _TARGET_WINDOW_COUNT = 32
    _TARGET_PARTITION_COUNT = 512
    _MAX_PARTITION_COUNT = 4096

    def __init__(self, row_count: int, seed: int, epoch: int) -> None:
        block_bits = row_count.bit_length() - self._BLOCK_COUNT_BITS
        self.block_size = 1 << min(max(block_bits, self._MIN_BLOCK_BITS), self._MAX_BLOCK_BITS)
        block_count = row_count // self.block_size
        self.window_count = max(
            self._MIN_WINDOW_COUNT,
            min(block_count // self._TARGET_PARTITION_COUNT, self._TARGET_WINDOW_COUNT),
            block_count // self._MAX_PARTITION_COUNT,
        )
        self._partition_size = self.window_count * self.block_size
        self._full_partition_count, self._tail_size = divmod(row_count, self._partition_size)

        rng = np.random.default_rng([seed, epoch])
        # Each partition's position within a round.
        self._round_positions = np.append(
            rng.permutation(self._full_partition_count), self._full_partition_count
        )
        # All partitions use the same two permutations, each with its own cyclic shifts.
        self._block_permutation = rng.permutation(self.window_count)
        self._row_permutation = rng.permutation(self.block_size)
        self._block_shifts, self._row_shifts = rng.integers(
            self._partition_size, size=(2, self._full_partition_count + 1)
        )

    def get_row_indices(self, examples: range, local_examples: range | None = None) -> np.ndarray:
        """Return the row indices for one step. See `RowShuffleOrder.get_row_indices`."""
        if local_examples is None:
            local_examples = examples

        # By partition: its rows consumed after this step, and where its rows end in the step.
        consumed_counts = self._count_consumed_rows(examples.stop)
        step_ends = (consumed_counts - self._count_consumed_rows(examples.start)).cumsum()

        # By example: its partition, and how many rows that partition has yielded before it.
        step_offsets = np.arange(local_examples.start, local_examples.stop) - examples.start
        partitions = step_ends.searchsorted(step_offsets, "right")
        partition_offsets = consumed_counts[partitions] - (step_ends[partitions] - step_offsets)

        windows, block_offsets = np.divmod(partition_offsets, self.block_size)
        shifted_offsets = (block_offsets + self._row_shifts[partitions]) % self.block_size
        block_starts = self._get_block_starts(partitions, windows)
        shuffled_rows = block_starts + self._row_permutation[shifted_offsets]
        sequential_rows = partitions * self._partition_size + partition_offsets
        return np.where(partitions < self._full_partition_count, shuffled_rows, sequential_rows)

    def get_window_progress(self, example_index: int) -> float:
        """Return the fractional number of windows that are consumed before `example_index`."""
        return self._count_consumed_rows(example_index)[0] / self.block_size

    def get_window_ranges(self, window: int, communicator: Communicator) -> np.ndarray:
        """Return this rank's blocks of `window`, as (start, stop) row indices of shape [n, 2]."""
        local_partitions = communicator.get_local_range(range(self._full_partition_count))
        # A rank's subrange of a step may extend into the adjacent partitions.
        partitions = np.arange(
            max(local_partitions.start - 1, 0),
            min(local_partitions.stop + 1, self._full_partition_count),
        )
        return self._get_block_starts(partitions, window)[:, None] + [0, self.block_size]

    def _get_block_starts(self, partitions: np.ndarray, windows: np.ndarray | int) -> np.ndarray:
        """Return the first row index of the block that each partition yields in its window."""
        shifted_windows = (windows + self._block_shifts[partitions]) % self.window_count
        blocks = self._block_permutation[shifted_windows]
        return partitions * self._partition_size + blocks * self.block_size

    def _count_consumed_rows(self, example_count: int) -> np.ndarray:
        """Return how many of the epoch's first `example_count` examples each partition yields."""
        # The rounds include the tail partition until it is exhausted.
        early_round_size = self._full_partition_count + 1
        early_example_count = min(example_count, self._tail_size * early_round_size)
        early_counts = self._distribute_round_robin(early_example_count, early_round_size)
        late_example_count = example_count - early_example_count
        late_counts = self._distribute_round_robin(late_example_count, self._full_partition_count)
        late_counts[-1] = 0  # the tail partition
        return early_counts + late_counts

    def _distribute_round_robin(self, example_count: int, round_size: int) -> np.ndarray:
        round_count, remainder = divmod(example_count, round_size)
        return np.where(self._round_positions < remainder, round_count + 1, round_count)
