"""The losses of window models.

A loss defines the output rows against which a prediction is trained, and their labels. The kernels
then take a step of logistic regression on those rows.
"""

import math
from abc import ABC, abstractmethod

import numpy as np
import torch

from ...config.words import WindowOptions
from ...data.windows import Corpus
from ...kernels.cpu.sampling import draw_outputs
from ...kernels.cpu.simd import TILE_ROWS
from .huffman import HuffmanTree
from .row_frequencies import DistinctWords, RowFrequencies
from .row_lists import RowLists, WordRows, as_signed_tensor


class WordLoss(ABC):
    """The output layer of a window model.

    Attributes:
        table: The name of the output table.
        table_size: Its number of rows.
        negative_count: The number of negatives per prediction.
        probabilities: For each run of `WordCounts`, the probability of drawing any one of its words
            as a negative.
    """

    table: str
    table_size: int
    negative_count = 0
    probabilities: np.ndarray

    def __init__(self, options: WindowOptions, corpus: Corpus, device: torch.device) -> None:
        self._retained_fraction = corpus.retained_fraction
        self.probabilities = np.zeros(len(corpus.frequencies))

    @abstractmethod
    def build_targets(
        self, words: DistinctWords, noise_probabilities: torch.Tensor
    ) -> tuple[RowFrequencies, WordRows]:
        """Return the distinct output rows of `words`, and each word's indices among those rows."""

    @abstractmethod
    def build_cpu_outputs(
        self, targets: WordRows, noise_table: torch.Tensor, words: np.ndarray, states: np.ndarray
    ) -> WordRows:
        """Return each window's list of output slots, as the CPU kernel takes it.

        Args:
            targets: The output slots of each word of a `WordSet`.
            noise_table: That set's table for drawing negatives.
            words: uint32 [windows]. Each center word's index in the set.
            states: uint64 [windows]. The random states from `sample_windows`.
        """


class NegativeSampling(WordLoss):
    """The center word's row has label 1. Rows drawn from the noise distribution have label 0."""

    table = "contexts"

    def __init__(self, options: WindowOptions, corpus: Corpus, device: torch.device) -> None:
        super().__init__(options, corpus, device)
        self.table_size = corpus.counts.vocabulary_size
        self.negative_count = options.negatives

        counts = corpus.counts.counts
        weights = np.where(counts > 0, counts.clip(min=1) ** options.noise_power, 0)
        self.probabilities = weights / (weights @ corpus.counts.run_lengths)

    def build_targets(
        self, words: DistinctWords, noise_probabilities: torch.Tensor
    ) -> tuple[RowFrequencies, WordRows]:
        negatives_per_token = self.negative_count * self._retained_fraction
        negative_frequencies = negatives_per_token * noise_probabilities.float()
        rows = RowFrequencies(self.table, words.ids, words.frequencies + negative_frequencies)
        return rows, WordRows.from_ids(words.ids)

    def build_cpu_outputs(
        self, targets: WordRows, noise_table: torch.Tensor, words: np.ndarray, states: np.ndarray
    ) -> WordRows:
        list_length = math.ceil((1 + self.negative_count) / TILE_ROWS) * TILE_ROWS
        slots = np.empty((len(words), list_length), np.uint32)
        positives = targets.indices.numpy().view(np.uint32)
        noise = noise_table.numpy().view(np.uint32)
        draw_outputs(words, states, positives, noise, self.negative_count, slots)

        bounds = np.arange(0, slots.size + 1, list_length)
        codes = np.ones(len(words), int)  # only the first slot of a list has label 1
        lists = RowLists(
            as_signed_tensor(bounds), as_signed_tensor(slots.ravel()), as_signed_tensor(codes)
        )
        return WordRows(as_signed_tensor(np.arange(len(words), dtype=np.int32)), lists)


class HierarchicalSoftmax(WordLoss):
    """Each node on the center word's path through a Huffman tree is labeled with its branch."""

    table = "nodes"

    def __init__(self, options: WindowOptions, corpus: Corpus, device: torch.device) -> None:
        super().__init__(options, corpus, device)
        self.table_size = corpus.counts.vocabulary_size - 1
        self._tree = HuffmanTree(corpus.counts.sort_descending(), device)

    def build_targets(
        self, words: DistinctWords, noise_probabilities: torch.Tensor
    ) -> tuple[RowFrequencies, WordRows]:
        rows, paths = RowFrequencies.from_lists(
            self.table, self.table_size, self._tree.compute_paths(words.ids, TILE_ROWS), words
        )
        # Paths are padded with the root, which overstates its frequency.
        rows.frequencies.clamp_(max=self._retained_fraction)
        return rows, WordRows.from_lists(paths)

    def build_cpu_outputs(
        self, targets: WordRows, noise_table: torch.Tensor, words: np.ndarray, states: np.ndarray
    ) -> WordRows:
        return targets.select_words(as_signed_tensor(words))


# By the value of `model.loss`.
LOSSES: dict[str, type[WordLoss]] = {"ns": NegativeSampling, "hs": HierarchicalSoftmax}
