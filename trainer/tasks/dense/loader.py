"""Shuffling, loading and routing a dense model's training steps ahead of time.

Steps move through three stages in groups, so that Python's overhead is paid once per group: one
thread computes their row indices, loader threads read and upload the rows, and the training
thread sends their addresses to the owners.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

from ....sharding.comm.clock import measure_data_wait
from ....sharding.tables.sharded import Router, StepRoute
from ...data.paging import PagePrefetcher, is_too_large_for_memory
from ...data.prefetching import map_with_prefetch
from ...data.prepared import PreparedDataset
from ...data.shuffling import RowShuffleOrder, ShardedShuffleOrder
from ..task import Step
from .sharded import DeviceBatch, ShardedModel, StepIndices
from .workload import compute_ids_per_example

# From this size on, training data is shuffled in partitions, of which a rank reads only a part.
PARTITIONED_SHUFFLE_MIN_BYTES = 1 << 30
_MAX_IDS_PER_LOAD = 1 << 24
_MAX_STEPS_PER_GPU_LOAD = 32
_MAX_STEPS_PER_CPU_LOAD = 4
_MAX_LOADER_THREADS = 10
_RESERVED_THREADS = 2  # for shuffling and for training


class RoutedStep(NamedTuple):
    step: Step
    loaded: DeviceBatch
    routes: Sequence[StepRoute] | None  # for each group of tables, if rows are exchanged


class _LoadedGroup(NamedTuple):
    steps: list[Step]
    loaded: Iterable[DeviceBatch]
    routers: list[Router]  # for each group of tables


class StepLoader:
    def __init__(self, model: ShardedModel, data: PreparedDataset, batch_size: int) -> None:
        self._model = model
        self._world = world = model.world
        self._arrays = data.map_split_arrays("train")

        ids_per_step = batch_size // world.size * compute_ids_per_example(data)
        max_steps = _MAX_STEPS_PER_GPU_LOAD if world.uses_gpu_code else _MAX_STEPS_PER_CPU_LOAD
        self._steps_per_load = min(int(_MAX_IDS_PER_LOAD / (ids_per_step + 1)) + 1, max_steps)
        self._thread_count = 1
        if world.uses_gpu_code:
            free_threads = (
                model.config.train.get_threads_per_rank(world.local_size) - _RESERVED_THREADS
            )
            self._thread_count = min(max(free_threads, 1), _MAX_LOADER_THREADS)

        example_count = data.summary.examples["train"]
        is_partitioned = (
            sum(array.nbytes for array in self._arrays.values()) > PARTITIONED_SHUFFLE_MIN_BYTES
            and example_count > RowShuffleOrder.WINDOW
            and data.summary.features.allows_partitioned_shuffle
        )

        @lru_cache(maxsize=1)
        def get_epoch_order(epoch: int) -> ShardedShuffleOrder | RowShuffleOrder:
            order_class = ShardedShuffleOrder if is_partitioned else RowShuffleOrder
            return order_class(example_count, model.config.seed, epoch)

        self._get_epoch_order = get_epoch_order

    def load_steps(self, steps: Iterator[Step], is_padded: bool) -> Iterator[Iterator[RoutedStep]]:
        """Yield groups of consecutive steps. Getting each group is a collective.

        Args:
            steps: The steps to load.
            is_padded: Pad the routes to shapes that rarely change, as a CUDA graph needs.
        """
        load_batches = self._model.create_loader(self._arrays)

        def load_group(row_indices: StepIndices) -> _LoadedGroup:
            group_steps = [step for step, _ in row_indices]
            if not self._world.uses_exchange:
                return _LoadedGroup(group_steps, load_batches(row_indices), [])
            loaded = list(load_batches(row_indices))
            routers = [
                tables.prepare_routing([step.bags[index] for step in loaded])
                for index, tables in enumerate(self._model.tables.groups)
            ]
            return _LoadedGroup(group_steps, loaded, routers)

        groups = map_with_prefetch(
            load_group, self._prefetch_row_indices(steps), self._thread_count
        )
        for group in measure_data_wait(groups):
            routes: Iterable[Sequence[StepRoute] | None] = itertools.repeat(None)
            if group.routers:
                routes = zip(*(router(is_padded) for router in group.routers), strict=True)
            yield map(RoutedStep, group.steps, group.loaded, routes)

    def _prefetch_row_indices(self, steps: Iterator[Step]) -> Iterator[StepIndices]:
        """Compute shuffled row indices on a background thread, a group of steps at a time."""
        pager = None
        if is_too_large_for_memory(self._arrays.values(), self._world):
            pager = PagePrefetcher(partial(self._model.find_extents, self._arrays), self._world)
        step_groups = itertools.batched(steps, self._steps_per_load)
        return map_with_prefetch(partial(self._compute_row_indices, pager), step_groups, 1)

    def _compute_row_indices(
        self, pager: PagePrefetcher | None, steps: Sequence[Step]
    ) -> StepIndices:
        row_indices = []
        for step in steps:
            order = self._get_epoch_order(step.epoch)
            if pager and isinstance(order, ShardedShuffleOrder):
                pager.update_resident_pages(order, step.epoch, step.examples.start)
            examples = step.examples
            if not self._model.LOADS_GLOBAL_BATCH:
                examples = self._world.get_local_range(examples)
            row_indices.append((step, order.get_row_indices(step.examples, examples)))
        return row_indices
