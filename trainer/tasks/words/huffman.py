"""The Huffman tree of a hierarchical softmax, in memory that does not grow with the vocabulary.

Huffman's algorithm repeatedly pops the lightest item from a queue of words and a queue of inner
nodes. Pop number t becomes child t % 2 of the inner node that is created as number t // 2. Each
queue is popped in order, so the tree is determined by the lengths of the *runs* of consecutive pops
from one queue. Only those runs are stored.
"""

from collections import deque

import numpy as np
import torch

from ...data.word_counts import WordCounts
from .row_lists import RowLists, compute_bounds

# Words whose paths are computed at once.
_CPU_CHUNK_SIZE = 1 << 16
_GPU_CHUNK_SIZE = 1 << 20

_WORD_QUEUE = 0
_NODE_QUEUE = 1


class HuffmanTree:
    """A tree whose inner nodes have ids in order of descending weight. The root is node 0."""

    def __init__(self, counts: WordCounts, device: torch.device) -> None:
        """`counts` must be in descending order."""
        self._word_count = counts.vocabulary_size
        runs = np.array(_compute_pop_runs(counts))
        self._word_runs = _index_runs(runs, _WORD_QUEUE, device)
        self._node_runs = _index_runs(runs, _NODE_QUEUE, device)

        # The lightest word is popped first, and has the longest path.
        self._max_depth = 1
        pop_index = 0
        while pop_index // 2 < self._word_count - 2:
            self._max_depth += 1
            parent = torch.tensor([pop_index // 2], device=device)
            pop_index = int(_find_pop_indices(self._node_runs, parent))

    def compute_paths(self, words: torch.Tensor, length_multiple: int) -> RowLists:
        """Return the inner nodes on the path from the root to each of `words`.

        Each path is padded with the root to a multiple of `length_multiple`. Bit k of its code is
        the branch taken at its node k.
        """
        chunks = words.split(_CPU_CHUNK_SIZE if words.is_cpu else _GPU_CHUNK_SIZE)
        chunk_paths = (self._compute_chunk_paths(chunk, length_multiple) for chunk in chunks)
        lengths, nodes, codes = (torch.cat(parts) for parts in zip(*chunk_paths, strict=True))
        return RowLists(compute_bounds(lengths), nodes, codes)

    def _compute_chunk_paths(
        self, words: torch.Tensor, length_multiple: int
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return the padded lengths of the paths, their concatenated nodes, and their codes."""
        # The node that is created as number n has the id `last_node - n`.
        last_node = self._word_count - 2
        pop_indices = _find_pop_indices(self._word_runs, self._word_count - 1 - words)
        codes = pop_indices & 1
        ancestors = [last_node - (pop_indices >> 1)]

        # Ascend from all words in parallel. A path that has reached the root stays there.
        for _ in range(self._max_depth - 1):
            pop_indices = _find_pop_indices(self._node_runs, last_node - ancestors[-1])
            is_below_root = ancestors[-1] > 0
            codes = torch.where(is_below_root, 2 * codes + (pop_indices & 1), codes)
            ancestors.append((last_node - (pop_indices >> 1)) * is_below_root)
        upward_paths = torch.stack(ancestors, 1).int()

        # Reverse and pad each path.
        depths = (upward_paths > 0).sum(1, keepdim=True) + 1
        lengths = (depths + length_multiple - 1) // length_multiple * length_multiple
        levels = torch.arange(self._max_depth + length_multiple - 1, device=words.device)
        paths = upward_paths.gather(1, (depths - 1 - levels).clamp_min(0)) * (levels < depths)
        return lengths[:, 0], paths[levels < lengths], codes


def _compute_pop_runs(counts: WordCounts) -> list[tuple[int, int]]:
    """Run Huffman's algorithm on groups of items of equal weight.

    Returns:
        For each run, the number of words and the number of nodes that it pops. One of them is 0.
    """
    # Both queues hold (weight, item count), by ascending weight.
    word_weights = counts.counts.clip(min=1)[::-1].tolist()
    words = deque(zip(word_weights, counts.run_lengths[::-1].tolist(), strict=True))
    nodes: deque[tuple[int, int]] = deque()

    runs = []
    unpaired_weight = 0  # of the last popped item, if it has no sibling yet
    while words or nodes:
        if words and (not nodes or words[0][0] < nodes[0][0]):
            weight, count = words.popleft()
            runs.append((count, 0))
        else:
            weight, count = nodes.popleft()
            runs.append((0, count))

        if unpaired_weight:
            nodes.append((unpaired_weight + weight, 1))
            count -= 1
        if count > 1:
            nodes.append((2 * weight, count // 2))
        unpaired_weight = weight if count % 2 else 0
    return runs


def _index_runs(runs: np.ndarray, queue: int, device: torch.device) -> torch.Tensor:
    """Return [2, runs of `queue`]: the earlier pops from that queue, and from the other one."""
    previous_pops = (runs.cumsum(0) - runs)[runs[:, queue] > 0]
    other_queue = 1 - queue
    return torch.tensor(previous_pops[:, [queue, other_queue]].T.copy(), device=device)


def _find_pop_indices(run_index: torch.Tensor, queue_positions: torch.Tensor) -> torch.Tensor:
    """Convert positions in one queue to indices in the sequence of all pops."""
    run_starts = run_index[0]
    other_queue_pops = run_index[1]
    runs = torch.searchsorted(run_starts, queue_positions, right=True) - 1
    return queue_positions + other_queue_pops[runs]
