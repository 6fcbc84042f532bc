"""The training task of window models: skip-gram, CBOW and fastText."""

from collections.abc import Iterator

from ....sharding.comm.world import World
from ...data.paging import is_too_large_for_memory
from ..task import Step, Task, TrainedSteps
from .cpu import CpuTrainer
from .pull import create_word_tables
from .spec import WindowSpec

_WARMUP_DIVISOR = 8


class WindowTask(Task):
    """Allocates a window model's tables, and delegates its steps to the CPU or GPU trainer."""

    def __init__(self, spec: WindowSpec, world: World) -> None:
        self.batch_size = spec.batch_size
        storage = spec.create_storage(
            has_gpu=world.uses_gpu_code, exchanges_rows=world.uses_exchange
        )
        self.tables = create_word_tables(world, spec.table_specs, storage, spec.config.seed)
        spec.corpus.is_paged = is_too_large_for_memory([spec.corpus.tokens], world)

        if world.uses_gpu_code:
            from .gpu import GpuTrainer

            self._train_steps = GpuTrainer(spec, self.tables).train
        else:
            self._train_steps = CpuTrainer(spec, self.tables).train

    def get_step_size(self, examples_done: int) -> int:
        """Warm up from a fraction of `batch_size`.

        Vectors change fastest at the start, so replicas must then synchronize more often.
        """
        warmup_size = max(examples_done, self.batch_size) // _WARMUP_DIVISOR
        return min(max(warmup_size, 1), self.batch_size)

    def train(self, steps: Iterator[Step]) -> TrainedSteps:
        return self._train_steps(steps)
