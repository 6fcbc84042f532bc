"""The rows and the noise distribution of a set of words: the whole vocabulary, or one step's words.

A step draws its negatives from the most frequent words (the *head*) and from its own text, so they
need no additional rows. Each occurrence of a rarer word has an importance weight, its noise
probability divided by its frequency, which gives the right distribution on average.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import torch

from ....sharding.tables.sharded import ShardedTables
from ....sharding.unique import find_unique
from ...config.words import Subwords
from ...data.windows import Corpus
from ...features.subwords import compute_subword_ids
from ...kernels.cpu.sampling import ALIAS_TABLE_COLUMNS, build_alias_table
from .losses import WordLoss
from .row_frequencies import DistinctWords, RowFrequencies
from .row_lists import RowLists, WordRows

_MIN_HEAD_SIZE = 256
_MAX_HEAD_SIZE = 30_000
_NOISE_ENTRIES_PER_WORD = 2  # in a step's noise table
_MIN_NOISE_ENTRIES = 1 << 14
# With a larger vocabulary, each step hashes the n-grams of its own words.
_MAX_WORDS_WITH_CACHED_NGRAMS = 1 << 20
_MIN_DIVISOR = 1e-30
# Bounds on a word's expected count in a step, between which `expm1` is positive and finite.
_MIN_EXPECTED_COUNT = 1e-12
_MAX_EXPECTED_COUNT = 30


class WordSet(NamedTuple):
    """The rows that training on a set of words accesses.

    Until `assign_slots` is called, the slots in `inputs` index the concatenated rows of
    `row_frequencies`, and those in `targets` and `noise_table` index the output rows alone.

    Attributes:
        inputs: Each word's input rows.
        targets: Each word's output rows.
        noise_table: The table of negatives that `draw_outputs` takes.
        row_frequencies: The distinct rows of each table. The output table is last.
    """

    inputs: WordRows
    targets: WordRows
    noise_table: torch.Tensor
    row_frequencies: list[RowFrequencies]

    @property
    def output_row_count(self) -> int:
        return len(self.row_frequencies[-1].ids)

    def concatenate_frequencies(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return each row's frequency, and its index into `Curvatures`: 0 (input) or 1 (output)."""
        frequencies = torch.cat([rows.frequencies for rows in self.row_frequencies])
        table_indices = torch.zeros_like(frequencies, dtype=torch.uint8)
        table_indices[len(table_indices) - self.output_row_count :] = 1
        return frequencies, table_indices

    def compute_addresses(self, tables: ShardedTables) -> torch.Tensor:
        return torch.cat(
            [tables.compute_addresses(rows.table, rows.ids) for rows in self.row_frequencies]
        )

    def assign_slots(self, slots: torch.Tensor) -> Self:
        """Return a copy in which row i has the slot `slots[i]`. It has no `row_frequencies`."""
        output_slots = slots[len(slots) - self.output_row_count :]
        noise_table = self.noise_table.clone()
        # This selects all of a one-column table, and all but the thresholds of an alias table.
        noise_table[:, -2:] = output_slots[self.noise_table[:, -2:]]
        inputs = self.inputs.remap_slots(slots)
        targets = self.targets.remap_slots(output_slots)
        return type(self)(inputs, targets, noise_table, [])


class WordSetBuilder:
    """Builds the `WordSet`s of a corpus on one device. `keys` are the vocabulary's words, by id."""

    def __init__(
        self,
        corpus: Corpus,
        loss: WordLoss,
        subwords: Subwords | None,
        keys: pa.Array,
        device: torch.device,
    ) -> None:
        self._corpus = corpus
        self._loss = loss
        self._subwords = subwords
        self._keys = keys
        self._device = device
        self._vocabulary_size = corpus.counts.vocabulary_size

        # Indexed by run of `WordCounts`, that is, by range of ids with equal counts.
        self._run_ends = torch.tensor(corpus.counts.run_ends, device=device)
        self._run_frequencies = torch.tensor(corpus.frequencies.astype(np.float32), device=device)
        self._run_probabilities = torch.tensor(loss.probabilities, device=device)

        self._cached_ngrams: RowLists | None = None
        if subwords and self._vocabulary_size <= _MAX_WORDS_WITH_CACHED_NGRAMS:
            self._cached_ngrams = self._hash_ngrams(keys)

    def build_for_vocabulary(self) -> WordSet:
        """Build the set of all words, in which a word's index is its id."""
        ids = torch.arange(self._vocabulary_size, device=self._device)
        runs = torch.searchsorted(self._run_ends, ids, right=True)
        if self._loss.negative_count:
            aliases = build_alias_table(
                self._loss.probabilities.repeat(self._corpus.counts.run_lengths),
                np.arange(self._vocabulary_size, dtype=np.uint32),
            )
        else:
            aliases = np.empty((0, ALIAS_TABLE_COLUMNS), np.uint32)

        words = DistinctWords(ids, self._run_frequencies[runs], None)
        noise_table = torch.from_numpy(aliases.view(np.int32))
        return self._build_set(words, self._run_probabilities[runs], noise_table.to(self._device))

    def build_for_step(
        self, text: torch.Tensor, token_count: int, seed: Sequence[int]
    ) -> tuple[WordSet, torch.Tensor]:
        """Build the set of one rank's words in a step.

        Args:
            text: The ids of the tokens that subsampling retained.
            token_count: The number of tokens before subsampling.
            seed: The seed for sampling the noise table.

        Returns:
            The set, and the int32 index in it of each token of `text`.
        """
        head_size = self._choose_head_size(token_count)
        all_ids = torch.cat([torch.arange(head_size, dtype=text.dtype, device=self._device), text])
        ids, word_indices = find_unique(all_ids, self._vocabulary_size)
        word_indices = word_indices[head_size:]

        runs = torch.searchsorted(self._run_ends, ids, right=True)
        frequencies = self._run_frequencies[runs]
        probabilities = self._run_probabilities[runs]

        noise_table = text.new_empty(0, 1)
        if self._loss.negative_count:
            weights = _compute_noise_weights(word_indices, frequencies, probabilities, head_size)
            entry_count = max(_NOISE_ENTRIES_PER_WORD * len(ids), _MIN_NOISE_ENTRIES)
            noise_table = _sample_systematically(weights, entry_count, seed)

        words = DistinctWords(ids, frequencies, _estimate_absent(frequencies, token_count))
        return self._build_set(words, probabilities, noise_table), word_indices.int()

    def _choose_head_size(self, token_count: int) -> int:
        if not self._loss.negative_count:
            return 1  # so that the set is never empty
        return min(max(token_count // 2, _MIN_HEAD_SIZE), _MAX_HEAD_SIZE, self._vocabulary_size)

    def _build_set(
        self, words: DistinctWords, noise_probabilities: torch.Tensor, noise_table: torch.Tensor
    ) -> WordSet:
        input_rows = [RowFrequencies("words", words.ids, words.frequencies)]
        inputs = WordRows.from_ids(words.ids)
        if self._subwords:
            ngrams = self._get_ngrams(words.ids)
            ngram_rows, lists = RowFrequencies.from_lists(
                "ngrams", self._subwords.buckets, ngrams, words
            )
            input_rows.append(ngram_rows)
            # A word's list is its own row, then its n-grams' rows, whose slots follow the words'.
            ngram_lists = lists._replace(slots=lists.slots + len(words.ids))
            inputs = WordRows.from_lists(ngram_lists.prepend_slots(inputs.indices))

        output_rows, targets = self._loss.build_targets(words, noise_probabilities)
        return WordSet(inputs, targets, noise_table, [*input_rows, output_rows])

    def _get_ngrams(self, ids: torch.Tensor) -> RowLists:
        """Return the n-gram buckets of each word."""
        if self._cached_ngrams is not None:
            return self._cached_ngrams.select_lists(ids)
        return self._hash_ngrams(self._keys.take(ids.cpu().numpy()))

    def _hash_ngrams(self, keys: pa.Array) -> RowLists:
        assert self._subwords
        bounds, buckets = compute_subword_ids(keys, self._subwords)
        return RowLists(
            bounds=torch.from_numpy(bounds).to(self._device),
            slots=torch.from_numpy(buckets.view(np.int32)).to(self._device),
            codes=torch.from_numpy(np.zeros(len(keys), np.int64)).to(self._device),
        )


def _compute_noise_weights(
    word_indices: torch.Tensor,
    frequencies: torch.Tensor,
    probabilities: torch.Tensor,
    head_size: int,
) -> torch.Tensor:
    """Return the probability of drawing each of a step's words as a negative.

    Head words keep their exact `probabilities`. The remaining mass is divided among the other
    words by the importance weights of their occurrences in `word_indices`.
    """
    counts = torch.zeros_like(frequencies)
    counts.index_add_(0, word_indices, frequencies.new_ones(len(word_indices)))
    weights = counts * probabilities / frequencies.clamp_min(_MIN_DIVISOR)

    tail_mass = (1 - probabilities[:head_size].sum()).clamp_min(0)
    weights *= tail_mass / weights[head_size:].sum().clamp_min(_MIN_DIVISOR)
    weights[:head_size] = probabilities[:head_size]
    return weights


def _estimate_absent(frequencies: torch.Tensor, token_count: int) -> torch.Tensor:
    """Return each frequency times the Poisson odds that its word is absent from a step."""
    odds_of_presence = (
        (frequencies * token_count).clamp(_MIN_EXPECTED_COUNT, _MAX_EXPECTED_COUNT).expm1()
    )
    return frequencies / odds_of_presence


def _sample_systematically(weights: torch.Tensor, size: int, seed: Sequence[int]) -> torch.Tensor:
    """Return int32 [size, 1] indices, each repeated in proportion to its weight, to within one."""
    offset = np.random.default_rng(seed).random()
    ends = weights.cumsum(0)
    ends = (ends * (size / ends[-1]) + offset).long().clamp_(max=size)
    ends[-1] = size
    counts = ends.diff(prepend=ends.new_zeros(1))
    return torch.repeat_interleave(counts, output_size=size).int()[:, None]
