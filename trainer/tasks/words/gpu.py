"""Training of window models on a GPU.

If rows are exchanged, three stages run concurrently on different steps. Planner threads subsample
the text and assign slots, the side stream pulls and pushes rows, and the main stream runs the
training kernel. Every tensor that crosses streams must be registered with the `SideStream`, or the
caching allocator could reuse its memory too early.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import torch
import triton

from ....sharding.tables.sharded import ShardedTables
from ...data.prefetching import map_with_prefetch
from ...kernels.cpu.sampling import ALIAS_TABLE_COLUMNS
from ...kernels.gpu.sampling import draw_negatives
from ...kernels.gpu.windows import train_tiles
from ..task import LossSum, Step, TrainedSteps
from .curvature import MAX_SAMPLED_OUTPUTS, estimate_curvatures, select_sample_windows
from .damping import MAX_UNCONTENDED_UPDATES, Curvatures, Damping
from .gpu_text import DeviceText, GpuTextSampler, SubsampledTokens
from .pull import GpuRows, PulledRows
from .row_lists import WordRows
from .row_transfer import create_row_transfer
from .spec import WindowSpec
from .tiling import choose_program_count
from .word_set import WordSet

_DRAWS_PER_PROGRAM = 1024
# Planning synchronizes with the GPU several times per step, while a training kernel occupies it.
_PLANNER_THREADS = 3
# The curvature of one prediction's loss at an input row and at one output row, with which the
# kernel damps its concurrent programs. Training on real text diverges below a tenth of these
# values, and their being high does not reduce its quality.
_INPUT_CURVATURE = 2.0
_OUTPUT_CURVATURE = 0.4
# In steps. Estimating curvatures takes the host longer than a step takes the GPU.
_CURVATURE_INTERVAL = 8
_CURVATURE_WARMUP_STEPS = 16  # in which every step has its own estimate


class _WindowBatch(NamedTuple):
    """One step's windows, with their words resolved to slots."""

    inputs: WordRows
    spans: torch.Tensor  # [windows, 2]
    targets: WordRows
    negatives: torch.Tensor  # [tiles, draws]
    window_count: torch.Tensor  # a scalar: the number of valid windows

    def list_kernel_arguments(self) -> list[torch.Tensor | None]:
        """Return the tensors in the order of the parameters of `train_tiles`."""
        subwords = self.inputs.lists
        paths = self.targets.lists
        return [
            self.inputs.indices,
            self.spans,
            self.targets.indices,
            self.negatives,
            self.window_count,
            subwords.bounds if subwords else None,
            subwords.slots if subwords else None,
            paths.bounds if paths else None,
            paths.slots if paths else None,
            paths.codes if paths else None,
        ]


class _StepPlan(NamedTuple):
    """A step on pulled rows. The last two fields are those of `Damping`."""

    step: Step
    batch: _WindowBatch
    pulled: PulledRows
    frequencies: torch.Tensor
    table_indices: torch.Tensor


class GpuTrainer:
    """Runs each step on the shard itself if the tables are local, and otherwise on pulled rows."""

    def __init__(self, spec: WindowSpec, tables: ShardedTables) -> None:
        self._spec = spec
        self._tables = tables
        self._side_stream = tables.side_stream
        self._sampler = GpuTextSampler(spec.corpus, tables)
        self._transfer = create_row_transfer(tables, thread_count=1)
        self._word_set_builder = spec.create_word_set_builder(tables.world.device)
        self._tiling = spec.tiling

        retained_fraction = spec.corpus.retained_fraction
        tile_size = self._tiling.tile_size
        tiles_per_epoch = len(spec.corpus) * retained_fraction / tile_size
        self._program_count = choose_program_count(
            tables.world.device, tiles_per_epoch, programs_per_sm=2
        )

        # Concurrent programs are replicas too. A row's frequency times the learning rate times its
        # contention is the exponent `n r h` of `damping`, for one wave of programs.
        concurrent_tokens = float(self._program_count * tile_size / retained_fraction)
        self._input_contention = concurrent_tokens * spec.pairs_per_word * _INPUT_CURVATURE
        self._output_contention = concurrent_tokens * spec.predictions_per_word * _OUTPUT_CURVATURE

    def train(self, steps: Iterator[Step]) -> TrainedSteps:
        """Implement `Task.train`."""
        texts = self._sampler.upload_steps(steps)
        if self._tables.is_local:
            yield from self._train_on_local_rows(texts)
        else:
            yield from self._train_on_pulled_rows(texts)

    @cached_property
    def _vocabulary(self) -> tuple[WordSet, torch.Tensor]:
        """The set of all words, with addresses as slots, and the frequency of each address."""
        words = self._word_set_builder.build_for_vocabulary()
        frequencies, _ = words.concatenate_frequencies()
        addresses = words.compute_addresses(self._tables)
        by_address = frequencies.new_zeros(self._tables.address_count)
        words_by_address = words.assign_slots(addresses.int())
        return words_by_address, by_address.index_copy_(0, addresses, frequencies)

    def _train_on_local_rows(self, texts: Iterator[tuple[Step, DeviceText]]) -> TrainedSteps:
        rows = GpuRows.from_matrix(self._tables.local_weight)
        words, frequencies = self._vocabulary

        def train_step(step: Step, text: DeviceText) -> LossSum:
            batch = self._build_batch(words, self._sampler.subsample_text(text))
            return self._launch_training(step, batch, rows, frequencies)

        for step, text in texts:
            yield step, train_step(step, text)

    def _train_on_pulled_rows(self, texts: Iterator[tuple[Step, DeviceText]]) -> TrainedSteps:
        """Overlap each step's kernel with the previous step's push and the next step's pull."""
        spec = self._spec
        # FBGEMM's cache holds the rows of only one step, which rules out overlapping.
        is_overlapped = not self._tables.placement.cache_fraction
        # An overlapped step does not see the deltas of the previous one. For damping, the two are
        # one step on twice as many ranks.
        concurrent_steps = 2 if is_overlapped else 1
        replica_count = spec.rank_count * concurrent_steps

        def plan_step(step_text: tuple[Step, DeviceText]) -> _StepPlan:
            return self._plan_step(*step_text)

        self._tables.world.wait_for_device()
        # Without a GPU, Triton's interpreter runs the kernels, and only one at a time.
        planner_count = _PLANNER_THREADS if self._tables.world.has_gpu else 0
        # Advancing this iterator pulls the next step's rows.
        plans = map(self._pull_rows, map_with_prefetch(plan_step, texts, planner_count))

        plan = next(plans, None)
        curvatures = None
        while plan is not None:
            step, batch, pulled, frequencies, table_indices = plan
            loss = self._launch_training(step, batch, pulled.get_gpu_rows(), frequencies)
            if curvatures is None or _is_curvature_step(step):
                curvatures = self._estimate_curvatures(batch, pulled)
            exposure = spec.get_learning_rate(step) * len(step.examples) * concurrent_steps

            # The next pull is queued before this push, which must wait for the kernel.
            plan = next(plans, None) if is_overlapped else None
            with self._side_stream.use_side_stream(*curvatures):
                pulled.push_deltas(
                    Damping(frequencies, table_indices, curvatures, exposure, replica_count)
                )
            self._side_stream.limit_queued_steps()
            yield step, loss

            if plan is None:
                plan = next(plans, None)

    def _plan_step(self, step: Step, text: DeviceText) -> _StepPlan:
        """Subsample a step's text and assign its slots. This runs on a planner thread."""
        with self._side_stream.use_loader_stream() as shared_tensors:
            tokens = self._sampler.subsample_text(text)
            examples = self._tables.world.get_local_range(step.examples)
            ids = tokens.words[: int(tokens.retained_count)]
            seed = self._spec.get_step_seed(step, examples)
            words, word_indices = self._word_set_builder.build_for_step(ids, len(examples), seed)

            frequencies, table_indices = words.concatenate_frequencies()
            addresses = words.compute_addresses(self._tables)
            pulled = PulledRows(
                self._transfer,
                addresses,
                is_contended=frequencies * len(examples) > MAX_UNCONTENDED_UPDATES,
                round_count=1,
            )
            batch = self._build_batch(
                words.assign_slots(pulled.slots), tokens._replace(words=word_indices)
            )
            row_frequencies = pulled.reorder_by_row(frequencies)
            row_table_indices = pulled.reorder_by_row(table_indices)

            arguments = batch.list_kernel_arguments()
            shared_tensors += [tensor for tensor in arguments if tensor is not None]
            shared_tensors += [*pulled.list_plan_tensors(), row_frequencies, row_table_indices]
        return _StepPlan(step, batch, pulled, row_frequencies, row_table_indices)

    def _pull_rows(self, plan: _StepPlan) -> _StepPlan:
        """Fetch a step's rows on the side stream, and make the main stream wait for them."""
        with self._side_stream.use_side_stream():
            plan.pulled.fetch_rows()
        self._side_stream.transfer_to_main(plan.pulled.rows)
        return plan

    def _build_batch(self, words: WordSet, tokens: SubsampledTokens) -> _WindowBatch:
        """Draw negatives and look up slots. `tokens.words` are indices into `words`."""
        tile_size = self._tiling.tile_size
        draw_count = self._tiling.draw_count
        negatives = tokens.words.new_empty(triton.cdiv(len(tokens.words), tile_size), draw_count)
        if negatives.numel():
            # A one-column noise table becomes an alias table whose values are their own aliases.
            aliases = words.noise_table.expand(-1, ALIAS_TABLE_COLUMNS).contiguous()
            grid = (triton.cdiv(negatives.numel(), _DRAWS_PER_PROGRAM),)
            draw_negatives[grid](
                tokens.states,
                aliases,
                len(aliases),
                negatives,
                negatives.numel(),
                draw_count,
                tile_size,
                _DRAWS_PER_PROGRAM,
            )

        inputs = words.inputs.select_words(tokens.words)
        targets = words.targets.select_words(tokens.words)
        return _WindowBatch(inputs, tokens.spans, targets, negatives, tokens.retained_count)

    def _launch_training(
        self, step: Step, batch: _WindowBatch, rows: GpuRows, frequencies: torch.Tensor
    ) -> LossSum:
        """Queue the training kernel on the current stream. `frequencies` is indexed by slot."""
        options = self._spec.options
        tiling = self._tiling
        learning_rate = self._spec.get_learning_rate(step)
        trains_inputs, trains_outputs = self._spec.trainable
        negative_weight = options.negatives / max(tiling.draw_count, 1)

        loss = frequencies.new_zeros(2)  # the sum, and the number of predictions
        train_tiles[(self._program_count,)](
            *rows,
            frequencies,
            loss,
            *batch.list_kernel_arguments(),
            options.window,
            tiling.draw_count,
            negative_weight,
            learning_rate if trains_inputs else 0.0,
            learning_rate if trains_outputs else 0.0,
            learning_rate * self._input_contention,
            learning_rate * self._output_contention,
            self._spec.is_cbow,
            self._tables.width,
            tiling.column_count,
            tiling.tile_size,
            tiling.block_size,
            num_warps=tiling.warp_count,
            num_stages=1,
        )
        return LossSum(*loss)

    def _estimate_curvatures(self, batch: _WindowBatch, pulled: PulledRows) -> Curvatures:
        targets, paths = batch.targets
        windows = select_sample_windows(len(targets), targets.device)
        if paths is not None:
            output_slots = paths.get_leading_slots(targets[windows], MAX_SAMPLED_OUTPUTS)
        else:
            tiles = windows // self._tiling.tile_size
            negatives = batch.negatives[tiles, : MAX_SAMPLED_OUTPUTS - 1]
            output_slots = torch.cat([targets[windows, None], negatives], dim=1)
        return estimate_curvatures(
            self._spec, pulled.read_rows, batch.inputs, batch.spans, output_slots
        )


def _is_curvature_step(step: Step) -> bool:
    return step.number < _CURVATURE_WARMUP_STEPS or step.number % _CURVATURE_INTERVAL == 0
