"""The Huffman tree of a hierarchical softmax."""

import heapq

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.word_support import compute_huffman_paths


def sort_descending(counts):
    return np.array(sorted(counts, reverse=True))


# The small counts produce ties and zeros.
WORD_COUNTS = st.lists(st.integers(0, 10**6) | st.integers(0, 4), min_size=2, max_size=60).map(
    sort_descending
)


def compute_optimal_code_length(weights):
    """Return the minimum weighted sum of code lengths, by Huffman's algorithm on a heap."""
    heap = sorted(weights.tolist())
    total_length = 0
    while len(heap) > 1:
        merged_weight = heapq.heappop(heap) + heapq.heappop(heap)
        total_length += merged_weight
        heapq.heappush(heap, merged_weight)
    return total_length


@given(counts=WORD_COUNTS)
def test_codes_have_the_minimum_total_length(counts):
    bounds, _, _ = compute_huffman_paths(counts, length_multiple=1)

    weights = np.maximum(counts, 1)
    assert np.diff(bounds) @ weights == compute_optimal_code_length(weights)


@given(counts=WORD_COUNTS)
def test_paths_and_codes_describe_one_full_binary_tree(counts):
    bounds, nodes, codes = compute_huffman_paths(counts, length_multiple=1)

    child_by_edge = {}
    paths = np.split(nodes, bounds[1:-1])
    for word, (path, code) in enumerate(zip(paths, codes, strict=True)):
        children = [*path[1:], f"word {word}"]
        for depth, (node, child) in enumerate(zip(path, children, strict=True)):
            branch = (code >> depth) & 1
            assert child_by_edge.setdefault((node, branch), child) == child

    inner_node_count = len(counts) - 1
    assert len(child_by_edge) == 2 * inner_node_count
