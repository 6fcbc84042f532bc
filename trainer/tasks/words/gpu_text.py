"""Subsampling of text on a GPU.

A small corpus is uploaded once. Otherwise background threads upload each step's tokens ahead of it.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import triton

from ....sharding.comm.clock import measure_data_wait
from ....sharding.tables.sharded import ShardedTables
from ...data.prefetching import map_with_prefetch
from ...data.shuffling import compute_block_size
from ...data.windows import BLOCK_WORDS, Corpus
from ...kernels.cpu.sampling import SPLITMIX_GAMMA
from ...kernels.gpu.sampling import count_retained_tokens, sample_windows
from ..task import Step

MAX_RESIDENT_BYTES = 1 << 30  # well within the GPU memory that the planner leaves unallocated
_LOADER_THREADS = 3
_WARP_COUNT = 8


class DeviceText(NamedTuple):
    """A rank's tokens for one step, on its GPU."""

    tokens: torch.Tensor  # int32
    runs: torch.Tensor  # int64 [runs, 3]: the initial random state, start in `tokens`, and length
    token_count: int  # in all runs


class SubsampledTokens(NamedTuple):
    """The outputs of `sample_windows`, sized for all tokens.

    The host does not know the number of valid entries. After those, `words` and `states` are zero.
    """

    words: torch.Tensor  # int32 [capacity]
    spans: torch.Tensor  # int32 [capacity, 2]
    states: torch.Tensor  # int64 [capacity]
    retained_count: torch.Tensor  # a scalar


class _StepRuns(NamedTuple):
    """The ranges of the corpus that a rank reads in one step."""

    step: Step
    bounds: np.ndarray  # [runs, 2]: start and stop
    key: np.uint64  # the epoch's random key


class GpuTextSampler:
    """Uploads text and samples its windows, with the same results as `Corpus` has on a CPU."""

    def __init__(self, corpus: Corpus, tables: ShardedTables) -> None:
        self._corpus = corpus
        self._world = tables.world
        self._side_stream = tables.side_stream
        self._tokens = corpus.tokens.view(np.int32)
        self._max_run_length = triton.next_power_of_2(compute_block_size(len(corpus), BLOCK_WORDS))
        (self._keep_probabilities,) = self._side_stream.upload([corpus.keep_probabilities])

        # One of several ranks would read only a fraction of a resident copy in each epoch.
        self._resident_tokens: torch.Tensor | None = None
        if self._world.size == 1 and self._tokens.nbytes <= MAX_RESIDENT_BYTES:
            (self._resident_tokens,) = self._side_stream.upload([self._tokens])

    def upload_steps(self, steps: Iterator[Step]) -> Iterator[tuple[Step, DeviceText]]:
        """Yield each step with this rank's text, which background threads upload."""
        step_runs = map(self._find_runs, steps)
        return measure_data_wait(map_with_prefetch(self._upload_runs, step_runs, _LOADER_THREADS))

    def subsample_text(self, text: DeviceText) -> SubsampledTokens:
        """Subsample `text` and draw its windows on the current stream, without synchronizing."""
        run_count = len(text.runs)
        capacity = max(text.token_count, 1)
        device = text.runs.device
        # The extra entry gives `ends` a last element even if there are no runs.
        counts = torch.zeros(run_count + 1, dtype=torch.int32, device=device)
        words = torch.zeros(capacity, dtype=torch.int32, device=device)
        spans = torch.empty(capacity, 2, dtype=torch.int32, device=device)
        states = torch.zeros(capacity, dtype=torch.int64, device=device)

        # The first kernel counts each run's retained tokens, which tells the second where to write.
        grid = (run_count,)
        source = (
            text.tokens,
            text.runs,
            self._keep_probabilities,
            len(self._keep_probabilities) - 1,
            self._corpus.counts.vocabulary_size,
        )
        options = {"RUN": self._max_run_length, "num_warps": _WARP_COUNT}
        count_retained_tokens[grid](*source, counts, **options)
        ends = counts.cumsum(0)
        sample_windows[grid](*source, ends, self._corpus.window, words, spans, states, **options)
        return SubsampledTokens(words, spans, states, ends[-1].clone())

    def _find_runs(self, step: Step) -> _StepRuns:
        bounds, key = self._corpus.get_sampling_inputs(
            step.epoch, self._world.get_local_range(step.examples)
        )
        return _StepRuns(step, bounds, key)

    def _upload_runs(self, step_runs: _StepRuns) -> tuple[Step, DeviceText]:
        step, bounds, key = step_runs
        starts = bounds[:, 0]
        lengths = bounds[:, 1] - bounds[:, 0]
        states = (key + starts.astype(np.uint64) * SPLITMIX_GAMMA).view(np.int64)

        if self._resident_tokens is not None:
            tokens = self._resident_tokens
            (runs,) = self._side_stream.upload([np.stack([states, starts, lengths], axis=1)])
        else:
            chunks = [self._tokens[start:stop] for start, stop in bounds.tolist()]
            host_runs = np.stack([states, lengths.cumsum() - lengths, lengths], axis=1)
            host_tokens = self._side_stream.allocate_host_array(lengths.sum(), np.int32)
            if chunks:
                np.concatenate(chunks, out=host_tokens)
            tokens, runs = self._side_stream.upload([host_tokens, host_runs])
        return step, DeviceText(tokens, runs, int(lengths.sum()))
