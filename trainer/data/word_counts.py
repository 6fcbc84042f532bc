"""A run-length encoding of a vocabulary's word counts."""

from typing import NamedTuple, Self

import numpy as np

from ..arrays import get_block_ranges


class WordCounts(NamedTuple):
    """Word counts, stored as runs of consecutive ids with equal counts.

    A new vocabulary is sorted by descending count, so a text of n tokens gives fewer than sqrt(2n)
    runs.

    Attributes:
        run_ends: For each run, the id after its last one.
        counts: For each run, the count of each of its words.
    """

    run_ends: np.ndarray
    counts: np.ndarray

    @classmethod
    def from_counts(cls, counts: np.ndarray) -> Self:
        """Encode one count per id. `counts` is read in blocks, so it may be memory-mapped."""
        end_blocks = []
        for block in get_block_ranges(len(counts)):
            differences = np.diff(counts[block.start : block.stop + 1])
            end_blocks.append(block.start + 1 + np.flatnonzero(differences))
        final_end = [len(counts)] if len(counts) else []
        ends = np.concatenate([*end_blocks, np.array(final_end, int)])
        return cls(ends, counts[ends - 1])

    def sort_descending(self) -> "WordCounts":
        """Return the encoding of the same counts sorted in descending order."""
        distinct_counts, inverse = np.unique(self.counts, return_inverse=True)
        lengths = np.bincount(inverse, weights=self.run_lengths)
        return WordCounts(lengths[::-1].cumsum().astype(int), distinct_counts[::-1])

    @property
    def vocabulary_size(self) -> int:
        """The number of ids."""
        return int(self.run_ends[-1])

    @property
    def run_lengths(self) -> np.ndarray:
        """The number of ids in each run."""
        return np.diff(self.run_ends, prepend=0)
