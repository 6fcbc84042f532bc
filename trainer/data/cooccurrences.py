"""A memory-mapped co-occurrence matrix, divided into blocks that workers can train in parallel.

Word ids are assigned to groups round-robin. The *block* (g, s) pairs the words of group g with the
contexts of group g + s, so no two blocks of the same *stratum* s update the same row (Gemulla et
al., 2011).
"""

import math

import numpy as np

from ..kernels.cpu.cooccurrence import RECORD
from .prepared import PreparedDataset


class CooccurrenceMatrix:
    """The nonzero entries of the matrix. An epoch iterates over them by stratum, then by group.

    An *example index* is an entry's position in that order.

    Attributes:
        records: The (word, context, count) entries, stored by group, then by stratum.
        partner_counts: For each word id, the number of distinct words that co-occur with it.
        group_count: The number of groups, which equals the number of strata.
        max_stratum_size: The number of records in the largest stratum.
    """

    def __init__(self, data: PreparedDataset) -> None:
        arrays = data.map_split_arrays("train")
        self.records = arrays["records"].view(RECORD)
        self.partner_counts = arrays["partners"]
        self.group_count = math.isqrt(len(arrays["blocks"]))

        # Row g holds the offsets of group g's blocks in `records`, followed by their end.
        offsets = arrays["blocks"].reshape(self.group_count, self.group_count + 1)
        # Both are indexed by [stratum, group].
        self._block_offsets = offsets[:, :-1].T
        self._block_sizes = np.diff(offsets).T

        stratum_sizes = self._block_sizes.sum(axis=1)
        self._stratum_ends = stratum_sizes.cumsum()
        self.max_stratum_size = int(stratum_sizes.max())

    def count_remaining_in_stratum(self, example_index: int) -> int:
        """Return the number of examples from `example_index` to the end of its stratum."""
        return int(self._stratum_ends[self._find_stratum(example_index)]) - example_index

    def get_blocks(self, examples: range, groups: range) -> list[np.ndarray]:
        """Return, for each of `groups`, a view of its records among `examples`.

        All of `examples` must be in the same stratum.
        """
        stratum = self._find_stratum(examples.start)
        sizes = self._block_sizes[stratum]
        stratum_start = self._stratum_ends[stratum] - sizes.sum()
        first_examples = stratum_start + sizes.cumsum() - sizes

        offsets = self._block_offsets[stratum]
        starts = offsets + (examples.start - first_examples).clip(0, sizes)
        stops = offsets + (examples.stop - first_examples).clip(0, sizes)
        return [self.records[starts[group] : stops[group]] for group in groups]

    def _find_stratum(self, example_index: int) -> int:
        return int(self._stratum_ends.searchsorted(example_index, "right"))
