"""The device-independent description of a window model's job: its tables, text and step sizes."""

import math
from functools import cached_property
from typing import NamedTuple

import torch

from ....sharding.errors import UserError
from ....sharding.planner import StorageSpec, TableSpec
from ...config.words import Subwords, WindowConfig, WindowMode
from ...data.prepared import PreparedDataset
from ...data.windows import Corpus, WindowBuffers
from ...features.key_files import read_keys
from ...kernels.cpu.simd import LANES
from ..performance import Workload
from ..task import Step
from .losses import LOSSES, WordLoss
from .row_lists import as_signed_tensor
from .tiling import Tiling
from .word_set import WordSetBuilder

# If one word is a larger fraction of the subsampled text, windows often contain it several times.
_DOMINANT_WORD_FRACTION = 0.2
_CPU = torch.device("cpu")


class StepStatistics(NamedTuple):
    """One rank's row accesses in a step."""

    distinct_rows: dict[str, float]  # by table
    lookup_count: float  # on a GPU, including repeated rows


class WindowSpec:
    """What the CPU trainer, the GPU trainer and the planner need to know about a window model.

    Args:
        config: The run's settings.
        mode: Skip-gram or CBOW.
        subwords: The n-gram settings, if a word's vector includes its character n-grams.
        data: The prepared corpus.
        rank_count: The number of ranks that share each step.

    Attributes:
        batch_size: Tokens per step on all ranks together, before subsampling.
        trainable: Whether the input tables are updated, and whether the output table is.
    """

    def __init__(
        self,
        config: WindowConfig,
        mode: WindowMode,
        subwords: Subwords | None,
        data: PreparedDataset,
        rank_count: int,
    ) -> None:
        self.config = config
        self.options = config.model
        self.mode = mode
        self.rank_count = rank_count
        self._subwords = subwords
        self._data = data

        self.corpus = Corpus(data, config.data.sample, config.model.window, config.seed)
        self.batch_size = config.train.batch_size or self.corpus.get_default_batch_size(rank_count)
        self.loss = self._create_loss(_CPU)
        self.table_specs = self._create_table_specs()

        frozen = config.frozen_tables
        if subwords and ("words" in frozen) != ("ngrams" in frozen):
            raise UserError(
                f"warm_start.freeze is {sorted(frozen)}: freeze both words and ngrams, or neither."
            )
        self.trainable = ("words" not in frozen, self.loss.table not in frozen)

    @property
    def is_cbow(self) -> bool:
        return self.mode is WindowMode.CBOW

    @cached_property
    def pairs_per_word(self) -> float:
        """The mean number of context words in a window."""
        return self.corpus.estimate_pairs_per_word()

    @property
    def predictions_per_word(self) -> float:
        return 1 if self.is_cbow else self.pairs_per_word

    @cached_property
    def tiling(self) -> Tiling:
        width = math.ceil(self.options.dim / LANES) * LANES
        return Tiling.from_width(width, self.loss.negative_count * self.predictions_per_word)

    @property
    def inputs_per_update(self) -> int:
        """The most context words whose gradients the CPU kernel computes before it applies them.

        If many of them are the same word, the sum of their gradients overshoots and diverges.
        """
        if self.corpus.frequencies.max() > _DOMINANT_WORD_FRACTION * self.corpus.retained_fraction:
            return 1
        return 2 * self.options.window

    @cached_property
    def step_statistics(self) -> StepStatistics:
        """The statistics of a typical step, measured on the first tokens of the first epoch."""
        token_count = min(math.ceil(self.batch_size / self.rank_count), len(self.corpus))
        text = as_signed_tensor(
            self.corpus.sample_context_windows(
                0, range(token_count), WindowBuffers(token_count + 1)
            )[0]
        )
        words, word_indices = self.create_word_set_builder(_CPU).build_for_step(
            text, token_count, [0]
        )

        lookup_count = len(text) * self.tiling.draw_count / self.tiling.tile_size
        for word_rows in (words.inputs, words.targets):
            if word_rows.lists is None:
                lookup_count += len(text)
            else:
                lookup_count += int(word_rows.lists.bounds.diff()[word_indices].sum())
        return StepStatistics(
            {rows.table: len(rows.ids) for rows in words.row_frequencies}, lookup_count
        )

    def get_learning_rate(self, step: Step) -> float:
        """Return `train.lr`, decayed linearly to zero over the run."""
        return self.config.train.lr * (1 - step.progress)

    def get_step_seed(self, step: Step, local_examples: range) -> list[int]:
        return [self.config.seed, step.number, local_examples.start]

    def create_word_set_builder(self, device: torch.device) -> WordSetBuilder:
        loss = self.loss if device == _CPU else self._create_loss(device)
        keys = read_keys(self._data.get_key_file("words"))
        return WordSetBuilder(self.corpus, loss, self._subwords, keys, device)

    def create_storage(self, *, has_gpu: bool, exchanges_rows: bool) -> StorageSpec:
        return StorageSpec(
            self.options.dim,
            "sgd",
            alignment=LANES,
            output_precision="bf16",
            step_bytes=self._estimate_gpu_step_bytes(exchanges_rows) if has_gpu else 0,
            gpu_bytes=self.config.train.gpu_bytes,
        )

    def estimate_workload(self) -> Workload:
        distinct_rows, lookup_count = self.step_statistics
        storage = self.create_storage(has_gpu=True, exchanges_rows=self.rank_count > 1)
        return Workload(self.table_specs, storage, self.batch_size, distinct_rows, lookup_count)

    def _create_loss(self, device: torch.device) -> WordLoss:
        return LOSSES[self.options.loss](self.options, self.corpus, device)

    def _create_table_specs(self) -> list[TableSpec]:
        """Input rows are initialized as in fastText or word2vec, and output rows with zeros."""
        init_range = (1 if self._subwords else 0.5) / self.options.dim
        specs = [
            TableSpec("words", self.corpus.counts.vocabulary_size, init_range),
            TableSpec(self.loss.table, self.loss.table_size, 0),
        ]
        if self._subwords:
            specs.append(TableSpec("ngrams", self._subwords.buckets, init_range))
        return specs

    def _estimate_gpu_step_bytes(self, exchanges_rows: bool) -> float:
        """Estimate the GPU memory that a rank needs in addition to its shard.

        The coefficients are generous allowances, in bytes per token, lookup, value or word.
        """
        distinct_rows, lookup_count = self.step_statistics
        token_count = self.batch_size / self.rank_count
        if exchanges_rows:
            sampling_bytes = 64 * (token_count + lookup_count)
            pulled_row_bytes = 16 * self.options.dim * sum(distinct_rows.values())  # two steps
            return sampling_bytes + pulled_row_bytes

        # Without an exchange, the slots of the whole vocabulary stay on the GPU.
        sampling_bytes = 64 * token_count + 16 * lookup_count
        retained_count = max(token_count * self.corpus.retained_fraction, 1)
        slot_bytes_per_word = 64 + 32 * lookup_count / retained_count
        return sampling_bytes + slot_bytes_per_word * self.corpus.counts.vocabulary_size
