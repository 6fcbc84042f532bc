"""Training of window models on a rank's CPU threads."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from ....sharding.comm.clock import measure_time
from ....sharding.comm.communicator import partition_range
from ....sharding.tables.sharded import ShardedTables
from ...data.windows import WindowBuffers
from ...kernels.cpu.windows import WindowExamples, train_windows
from ..task import LossSum, Step, TrainedSteps
from .curvature import MAX_SAMPLED_OUTPUTS, estimate_curvatures, select_sample_windows
from .damping import Curvatures
from .pull import choose_round_count
from .row_lists import RowLists, WordRows, as_signed_tensor
from .row_transfer import create_row_transfer
from .spec import WindowSpec
from .working_set import WorkingSet

_EMPTY_LISTS = RowLists(
    bounds=torch.zeros(1, dtype=torch.int64),
    slots=torch.zeros(0, dtype=torch.int32),
    codes=torch.zeros(0, dtype=torch.int64),
)


class _SampledText(NamedTuple):
    """The outputs of `sample_windows` for one thread."""

    words: np.ndarray
    spans: np.ndarray
    states: np.ndarray


class _WindowBatch(NamedTuple):
    """One thread's windows, with their words resolved to slots."""

    inputs: WordRows
    spans: np.ndarray
    outputs: WordRows

    def to_kernel_examples(self) -> WindowExamples:
        subword_lists = self.inputs.lists or _EMPTY_LISTS
        output_lists = self.outputs.lists or _EMPTY_LISTS
        return WindowExamples(
            inputs=_as_unsigned_array(self.inputs.indices),
            spans=self.spans,
            targets=_as_unsigned_array(self.outputs.indices),
            subword_bounds=subword_lists.bounds.numpy(),
            subword_slots=_as_unsigned_array(subword_lists.slots),
            output_bounds=output_lists.bounds.numpy(),
            output_slots=_as_unsigned_array(output_lists.slots),
            codes=output_lists.codes.numpy(),
        )


class CpuTrainer:
    """Runs each step: subsample the text, pull its rows, train them, and push their deltas."""

    def __init__(self, spec: WindowSpec, tables: ShardedTables) -> None:
        self._spec = spec
        self._tables = tables
        world = tables.world

        thread_count = spec.config.train.get_threads_per_rank(world.local_size)
        token_count = min(spec.batch_size, len(spec.corpus)) // spec.rank_count
        capacity = token_count // thread_count + 2  # each division may leave a remainder
        self._thread_count = thread_count
        self._sampling_buffers = [WindowBuffers(capacity) for _ in range(thread_count)]
        self._pool = ThreadPoolExecutor(thread_count)
        self._transfer = create_row_transfer(tables, thread_count)
        self._word_set_builder = spec.create_word_set_builder(world.device)

        # If the tables are local, one working set of the whole vocabulary serves every step.
        self._vocabulary_rows: WorkingSet | None = None
        if tables.is_local:
            words = self._word_set_builder.build_for_vocabulary()
            self._vocabulary_rows = WorkingSet(
                self._transfer, words, thread_count, token_count, round_count=1
            )
        else:
            rows_per_step = sum(spec.step_statistics.distinct_rows.values())
            self._round_count = choose_round_count(tables, rows_per_step)

    def train(self, steps: Iterator[Step]) -> TrainedSteps:
        """Implement `Task.train`."""
        for step in steps:
            loss, push_deltas = self.train_partition(
                step, self._tables.world.get_local_range(step.examples)
            )
            push_deltas()
            del push_deltas  # frees this step's rows before the next step pulls its own
            yield step, loss

    def train_partition(self, step: Step, examples: range) -> tuple[LossSum, Callable[[], None]]:
        """Train on `examples`, which are one rank's partition of `step.examples`.

        Returns:
            The loss, and a function that pushes the deltas to the rows' owners.
        """
        with measure_time("data"):
            sample_text = partial(self._sample_text, step.epoch, examples)
            texts = list(self._pool.map(sample_text, range(self._thread_count)))
        rows = self._vocabulary_rows or self._pull_rows(texts, step, examples)

        learning_rate = self._spec.get_learning_rate(step)
        train_text = partial(self._train_text, rows, learning_rate, self._spec.inputs_per_update)
        results = self._pool.map(train_text, range(self._thread_count), texts)
        thread_losses, batches = zip(*results, strict=True)
        loss = LossSum(*np.sum(thread_losses, axis=0))
        if not rows.has_replicas:
            return loss, lambda: None

        curvatures = self._estimate_curvatures(rows, batches[0])
        exposure = learning_rate * len(step.examples)
        rows.merge_private_rows(curvatures, exposure / self._spec.rank_count)
        return loss, partial(rows.push_deltas, curvatures, exposure, self._spec.rank_count)

    def _sample_text(self, epoch: int, examples: range, thread: int) -> _SampledText:
        thread_examples = partition_range(examples, thread, self._thread_count)
        buffers = self._sampling_buffers[thread]
        return _SampledText(
            *self._spec.corpus.sample_context_windows(epoch, thread_examples, buffers)
        )

    def _pull_rows(self, texts: list[_SampledText], step: Step, examples: range) -> WorkingSet:
        """Pull the rows of `texts`, and overwrite their ids with indices into the step's words."""
        ids = as_signed_tensor(np.concatenate([text.words for text in texts]))
        seed = self._spec.get_step_seed(step, examples)
        words, word_indices = self._word_set_builder.build_for_step(ids, len(examples), seed)

        lengths = [len(text.words) for text in texts]
        for text, indices in zip(texts, word_indices.split(lengths), strict=True):
            text.words[:] = indices.numpy()
        return WorkingSet(
            self._transfer, words, self._thread_count, len(examples), self._round_count
        )

    def _train_text(
        self,
        rows: WorkingSet,
        learning_rate: float,
        inputs_per_update: int,
        thread: int,
        text: _SampledText,
    ) -> tuple[tuple[float, int], _WindowBatch]:
        """Run the kernel on one thread's text. Return the kernel's loss, and its input."""
        spec = self._spec
        words = rows.words
        inputs = words.inputs.select_words(as_signed_tensor(text.words))
        outputs = spec.loss.build_cpu_outputs(
            words.targets, words.noise_table, text.words, text.states
        )
        batch = _WindowBatch(inputs, text.spans, outputs)
        loss = train_windows(
            rows.prepare_matrices(thread),
            batch.to_kernel_examples(),
            spec.is_cbow,
            learning_rate,
            spec.trainable,
            inputs_per_update,
        )
        return loss, batch

    def _estimate_curvatures(self, rows: WorkingSet, batch: _WindowBatch) -> Curvatures:
        inputs, spans, outputs = batch
        assert outputs.lists is not None
        output_count = MAX_SAMPLED_OUTPUTS
        if self._spec.loss.negative_count:
            output_count = min(1 + self._spec.loss.negative_count, MAX_SAMPLED_OUTPUTS)

        windows = select_sample_windows(len(spans), outputs.indices.device)
        output_slots = outputs.lists.get_leading_slots(outputs.indices[windows], output_count)
        return estimate_curvatures(
            self._spec, rows.read_rows, inputs, as_signed_tensor(spans), output_slots
        )


def _as_unsigned_array(indices: torch.Tensor) -> np.ndarray:
    """View int32 indices as uint32, for which Numba omits the check for negative indices."""
    return indices.numpy().view(np.uint32)
