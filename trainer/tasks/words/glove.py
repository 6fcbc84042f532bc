"""Training of GloVe, one stratum of the co-occurrence matrix at a time.

The blocks of a stratum share no rows (see `data.cooccurrences`). Threads and ranks therefore never
update the same row, and their number does not affect the result.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from ....sharding.comm.clock import measure_data_wait
from ....sharding.comm.world import World
from ....sharding.planner import StorageSpec, TableSpec
from ....sharding.unique import find_unique
from ...config.base import Config
from ...config.words import GLOVE_TABLES, GloveConfig
from ...data.cooccurrences import CooccurrenceMatrix
from ...data.prefetching import map_with_prefetch
from ...data.prepared import PreparedDataset
from ...kernels.cpu import glove
from ...kernels.cpu.cooccurrence import RECORD
from ...kernels.cpu.simd import LANES
from ..performance import Workload, estimate_distinct_rows
from ..task import LossSum, Step, Task, TrainedSteps
from .pull import GpuRows, PulledRows, choose_round_count, create_word_tables
from .row_transfer import create_row_transfer
from .tiling import Tiling, choose_program_count

_GPU_LOADER_THREADS = 4
_CURVATURE = 1.0  # of one record's loss at a row, times the learning rate
# The tables that a record's word and its context index: a vector, and its Adagrad accumulator.
_TABLES_BY_SIDE = (GLOVE_TABLES[0::2], GLOVE_TABLES[1::2])


def estimate_glove_workload(config: Config, data: PreparedDataset, rank_count: int) -> Workload:
    """Describe GloVe's tables, and one rank's part of the largest stratum."""
    matrix = CooccurrenceMatrix(data)
    dim = config.model.dim
    vocabulary_size = len(matrix.partner_counts)
    record_count = matrix.max_stratum_size / rank_count
    rows_per_table = (
        estimate_distinct_rows(matrix.partner_counts, 1 / matrix.group_count) / rank_count
    )

    # With `groups`, a rank owns the word rows that it trains, and exchanges only context rows.
    init_ranges = [0.5 / dim, 0.5 / dim, 0, 0]
    specs = [
        TableSpec(name, vocabulary_size, init_range, group_count=matrix.group_count)
        for name, init_range in zip(GLOVE_TABLES, init_ranges, strict=True)
    ]

    # Allowances of GPU memory: for the records, and for the pulled rows or else all words' slots.
    record_bytes = 64 * record_count
    row_bytes = 64 * dim * rows_per_table if rank_count > 1 else 32 * vocabulary_size
    storage = StorageSpec(
        dim + 1,  # the last column is the bias
        "sgd",
        alignment=LANES,
        step_bytes=record_bytes + row_bytes,
        gpu_bytes=config.train.gpu_bytes,
    )
    return Workload(
        specs,
        storage,
        batch_size=matrix.max_stratum_size,
        distinct_row_counts=dict.fromkeys(GLOVE_TABLES, rows_per_table),
        lookup_count=len(GLOVE_TABLES) * record_count,
    )


class _RecordBatch(NamedTuple):
    """A rank's records for one step.

    Attributes:
        step: The step.
        blocks: The records of each of the rank's groups, of dtype RECORD, for the CPU kernel.
        records: int32 [records, 3]. The concatenated blocks, on the rank's device. On a CPU it
            shares memory with `blocks`, or is empty if the tables are local.
    """

    step: Step
    blocks: list[np.ndarray]
    records: torch.Tensor


class _GloveRows(NamedTuple):
    """The rows that records refer to."""

    slots: torch.Tensor  # int32 [words, 4]: each word's slot in each of GLOVE_TABLES
    record_counts: torch.Tensor  # [words]: each word's records per epoch, for damping on a GPU
    pulled: PulledRows | None  # None if the tables are local


class GloveTask(Task):
    """Trains on co-occurrence records. A step never crosses the end of a stratum."""

    def __init__(self, config: GloveConfig, world: World, data: PreparedDataset) -> None:
        self._config = config
        self._options = config.model
        self._world = world
        self._matrix = CooccurrenceMatrix(data)

        workload = estimate_glove_workload(config, data, world.size)
        self.batch_size = config.train.batch_size or workload.batch_size
        self.tables = create_word_tables(world, workload.specs, workload.storage, config.seed)

        thread_count = config.train.get_threads_per_rank(world.local_size)
        self._transfer = create_row_transfer(self.tables, thread_count)
        self._pool = ThreadPoolExecutor(thread_count)
        self._round_count = choose_round_count(
            self.tables, sum(workload.distinct_row_counts.values())
        )
        frozen = config.frozen_tables
        self._trainable = ("words" not in frozen, "contexts" not in frozen)

    def get_step_size(self, examples_done: int) -> int:
        remaining = self._matrix.count_remaining_in_stratum(
            examples_done % len(self._matrix.records)
        )
        return min(remaining, self.batch_size)

    def train(self, steps: Iterator[Step]) -> TrainedSteps:
        uses_gpu = self._world.uses_gpu_code
        loader_count = _GPU_LOADER_THREADS if uses_gpu else 1
        for step, blocks, records in measure_data_wait(
            map_with_prefetch(self._load_batch, steps, loader_count)
        ):
            rows = self._vocabulary_rows if self.tables.is_local else self._pull_rows(records)
            loss = (
                self._train_on_gpu(rows, records) if uses_gpu else self._train_on_cpu(rows, blocks)
            )
            if rows.pulled is not None:
                rows.pulled.push_deltas(damping=None)
            yield step, LossSum(loss, sum(len(block) for block in blocks))

    @cached_property
    def _vocabulary_rows(self) -> _GloveRows:
        """The rows of all words, for local tables, whose addresses are their slots."""
        ids = np.arange(len(self._matrix.partner_counts))
        addresses = np.stack(
            [self.tables.compute_addresses(table, ids) for table in GLOVE_TABLES],
            axis=1,
            dtype=np.int32,
        )
        slots, record_counts = self.tables.side_stream.upload(
            [addresses, self._matrix.partner_counts]
        )
        return _GloveRows(slots, record_counts, None)

    def _load_batch(self, step: Step) -> _RecordBatch:
        """Select this rank's blocks, and copy them unless the CPU kernel can read them in place."""
        uses_gpu = self._world.uses_gpu_code
        side_stream = self.tables.side_stream
        blocks = self._matrix.get_blocks(
            step.examples, self._world.get_local_range(range(self._matrix.group_count))
        )

        needs_copy = uses_gpu or not self.tables.is_local
        chunks = [block.view(np.int32) for block in blocks] if needs_copy else []
        values = side_stream.allocate_host_array(sum(len(chunk) for chunk in chunks), np.int32)
        if chunks:
            np.concatenate(chunks, out=values)
        if chunks and not uses_gpu:
            # `_pull_rows` renumbers the copy, so the kernel's blocks must be views of it.
            block_ends = np.cumsum([len(block) for block in blocks])
            blocks = np.split(values.view(RECORD), block_ends[:-1])

        (records,) = side_stream.upload([values.reshape(-1, 3)])
        return _RecordBatch(step, blocks, records)

    def _pull_rows(self, records: torch.Tensor) -> _GloveRows:
        """Pull the rows of `records`, and overwrite their ids with indices into the result.

        The distinct words come first in the result, and the distinct contexts after them.
        """
        vocabulary_size = len(self._matrix.partner_counts)
        addresses = []
        first_index = 0
        for side, tables in enumerate(_TABLES_BY_SIDE):
            ids, indices = find_unique(records[:, side], vocabulary_size)
            records[:, side] = indices.add_(first_index)
            first_index += len(ids)
            addresses.append(
                torch.stack([self.tables.compute_addresses(name, ids) for name in tables], 1)
            )

        pulled = PulledRows(self._transfer, torch.cat(addresses).flatten(), None, self._round_count)
        pulled.fetch_rows()
        # An index is used as a word or as a context, never both, so its two slots fill both roles.
        slots = pulled.slots.view(-1, 2).repeat_interleave(2, dim=1)

        # Each stratum has an equal fraction of a word's records. A word is listed because of its
        # first record, so only further records count toward the estimate.
        stratum_count = self._matrix.group_count
        record_counts = torch.full([len(slots)], -float(stratum_count), device=records.device)
        if self._world.uses_gpu_code:
            increments = record_counts.new_full([2 * len(records)], stratum_count)
            record_counts.index_add_(0, records[:, :2].flatten(), increments)
        return _GloveRows(slots, record_counts, pulled)

    def _train_on_cpu(self, rows: _GloveRows, blocks: list[np.ndarray]) -> float:
        """Train the blocks in parallel, and return the summed loss."""
        options = self._options
        learning_rate = self._config.train.lr
        shard = self.tables.local_weight.numpy()
        no_rows = shard[:0]
        pulled_rows = no_rows if rows.pulled is None else rows.pulled.rows.numpy()
        matrices = (no_rows, pulled_rows, shard)
        slots = rows.slots.numpy()
        log_x_max = float(np.log(options.x_max))

        def train_block(block: np.ndarray) -> float:
            log_counts = np.log(block["count"].copy())
            # GloVe's weighting function, min(count / x_max, 1) ** alpha.
            weights = np.exp(options.alpha * np.minimum(log_counts - log_x_max, 0))
            return glove.train_records(
                matrices,
                slots,
                block,
                log_counts,
                weights,
                options.dim,
                learning_rate,
                self._trainable,
            )

        return sum(self._pool.map(train_block, blocks))

    def _train_on_gpu(self, rows: _GloveRows, records: torch.Tensor) -> torch.Tensor:
        """Queue the training kernel on the current stream, and return the summed loss."""
        from ...kernels.gpu.glove import train_records

        options = self._options
        tiling = Tiling.from_width(self.tables.width, negatives_per_word=0)
        records_per_epoch = len(self._matrix.records)
        loss = rows.record_counts.new_zeros(())
        program_count = choose_program_count(
            loss.device, records_per_epoch / tiling.tile_size, programs_per_sm=4
        )
        # A rank's programs work on its fraction of the rows, so they collide that much more often.
        concurrent_records = program_count * tiling.tile_size * self._world.size
        contention = _CURVATURE * concurrent_records / records_per_epoch

        if rows.pulled is None:
            gpu_rows = GpuRows.from_matrix(self.tables.local_weight)
        else:
            gpu_rows = rows.pulled.get_gpu_rows()
        trains_words, trains_contexts = self._trainable
        train_records[(program_count,)](
            *gpu_rows,
            rows.slots,
            rows.record_counts,
            loss,
            records,
            len(records),
            options.dim,
            options.x_max,
            options.alpha,
            self._config.train.lr,
            float(trains_words),
            float(trains_contexts),
            contention,
            self.tables.width,
            tiling.column_count,
            tiling.tile_size,
            num_warps=tiling.warp_count,
        )
        return loss
