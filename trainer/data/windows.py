"""Subsampling of a prepared text corpus, and sampling of its context windows."""

import functools

import numpy as np

from ..features.key_files import read_counts
from ..kernels.cpu.sampling import sample_windows
from .paging import prefetch_pages
from .prepared import PreparedDataset
from .shuffling import BlockShuffleOrder
from .word_counts import WordCounts

# An epoch shuffles blocks of this many words. Windows end at block boundaries, which loses 0.1% of
# the pairs.
BLOCK_WORDS = 4096

_ESTIMATION_WORDS = 1 << 16
_TARGET_BATCH_WORDS = 1 << 21
_MIN_STEPS_PER_EPOCH = 16
_TARGET_STEPS_PER_EPOCH = 256


class WindowBuffers:
    """One thread's output buffers. They are reused, since allocation costs more than sampling.

    Attributes:
        words: The ids of the words that subsampling retains.
        spans: For each word, the number of context words before and after it.
        states: For each word, a random state from which its further random choices are derived.
    """

    def __init__(self, capacity: int) -> None:
        self.words = np.empty(capacity, np.uint32)
        self.spans = np.empty((capacity, 2), np.uint16)
        self.states = np.empty(capacity, np.uint64)


class Corpus:
    """The token ids of a training text, with its subsampling probabilities and its epoch order.

    Args:
        data: The prepared text.
        sample: The subsampling threshold for frequent words. 0 disables subsampling.
        window: The maximum distance between a word and a context word.
        seed: The seed of the block order and of all sampling.

    Attributes:
        tokens: The memory-mapped uint32 tokens, in the format of `trainer.ids`.
        counts: The run-length encoded count of each word id.
        frequencies: For each run of `counts`, how often one of its words is retained, per token.
        retained_fraction: The expected fraction of tokens that subsampling retains.
        keep_probabilities: By word id, the float32 probability that a token is retained. The last
            element is 1 and applies to all higher ids.
        is_paged: Whether `tokens` is too large for memory, and so is prefetched explicitly.
    """

    def __init__(self, data: PreparedDataset, sample: float, window: int, seed: int) -> None:
        self.tokens = data.map_split_arrays("train")["tokens"]
        self.window = window
        self.is_paged = False
        self._seed = seed
        create_order = functools.partial(BlockShuffleOrder, len(self), BLOCK_WORDS, seed)
        self._get_epoch_order = functools.lru_cache(maxsize=1)(create_order)

        self.counts = WordCounts.from_counts(read_counts(data.get_key_file("words")))
        run_probabilities = _compute_keep_probabilities(self.counts, sample)
        self.frequencies = self.counts.counts * run_probabilities / len(self)
        self.retained_fraction = float(self.frequencies @ self.counts.run_lengths)

        # Only the runs up to the last one that is subsampled are expanded to ids.
        run_count = np.flatnonzero(run_probabilities < 1).max(initial=-1) + 1
        id_probabilities = run_probabilities[:run_count].repeat(self.counts.run_lengths[:run_count])
        self.keep_probabilities = np.append(id_probabilities, 1).astype(np.float32)

    def __len__(self) -> int:
        return len(self.tokens)

    def get_default_batch_size(self, rank_count: int) -> int:
        """Return the default number of tokens per step.

        Large steps amortize the exchange of rows, but quality requires enough steps per epoch. So
        the size grows with `rank_count` only if the corpus is large enough.
        """
        base_size = min(len(self) // _MIN_STEPS_PER_EPOCH + 1, _TARGET_BATCH_WORDS)
        scaled_size = min(
            len(self) // _TARGET_STEPS_PER_EPOCH, max(rank_count, 2) * _TARGET_BATCH_WORDS
        )
        return max(base_size, scaled_size)

    def estimate_pairs_per_word(self) -> float:
        """Estimate the mean number of context words per retained word, from a sample."""
        examples = range(min(len(self), _ESTIMATION_WORDS))
        _, spans, _ = self.sample_context_windows(0, examples, WindowBuffers(len(examples) + 1))
        return float(spans.sum()) / max(len(spans), 1)

    def get_sampling_inputs(self, epoch: int, examples: range) -> tuple[np.ndarray, np.uint64]:
        """Return the inputs that a sampling kernel needs for `examples` of `epoch`.

        Returns:
            The (start, stop) ranges of `tokens` with shape [n, 2], and the epoch's random key.
        """
        key = np.random.SeedSequence([self._seed, epoch]).generate_state(1, np.uint64)[0]
        token_ranges = self._get_epoch_order(epoch).get_row_ranges(examples)
        if self.is_paged:
            prefetch_pages(self.tokens, token_ranges)
        return token_ranges, key

    def sample_context_windows(
        self, epoch: int, examples: range, buffers: WindowBuffers
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Subsample `examples` of `epoch`, and draw a context window for each retained word.

        Args:
            epoch: The zero-based epoch.
            examples: Token positions in the epoch's order.
            buffers: The output buffers, with a capacity above `len(examples)`.

        Returns:
            Views of `buffers.words`, `buffers.spans` and `buffers.states`, with one row per
            retained word.
        """
        token_ranges, key = self.get_sampling_inputs(epoch, examples)
        word_count = sample_windows(
            self.tokens,
            token_ranges,
            key,
            self.keep_probabilities,
            self.counts.vocabulary_size,
            self.window,
            buffers.words,
            buffers.spans,
            buffers.states,
        )
        return buffers.words[:word_count], buffers.spans[:word_count], buffers.states[:word_count]


def _compute_keep_probabilities(counts: WordCounts, sample: float) -> np.ndarray:
    """Return, for each run of `counts`, the probability that subsampling retains a token.

    The formula is that of the word2vec tool and gensim, which differs from the paper's.
    """
    if not sample:
        return np.ones(len(counts.run_ends))
    token_count = counts.counts @ counts.run_lengths
    ratios = sample * token_count / counts.counts.clip(min=1)
    return np.minimum(np.sqrt(ratios) + ratios, 1)
