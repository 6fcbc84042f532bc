"""One stretch of training: a whole run, or one increment of it."""

import logging

from ...sharding.checkpoint.writer import CheckpointContents
from ...sharding.comm.world import World
from ..config.loader import dump_yaml
from ..data.prepare.cache import remove_other_cache_entries
from ..runs.run_directory import RunDirectory
from ..runs.state import RunState
from ..tasks.capabilities import HasUserCode
from .loop import Pruner, run_training_loop
from .start.initialization import freeze_tables, initialize_training
from .start.plan import StartPlan

log = logging.getLogger(__name__)


class Job:
    """A model with its prepared data and its initialized tables. Every rank creates one."""

    def __init__(self, plan: StartPlan, world: World) -> None:
        self._plan = plan
        self._world = world
        self._epoch_size = plan.data.summary.examples["train"]
        self._model, self._task, self.position = initialize_training(plan, world)

        config = self._model.config
        if not config.data.cache:  # a shared cache may hold other runs' data
            world.run_on_rank_zero(lambda: remove_other_cache_entries(plan.data))
        freeze_tables(self._task, config.frozen_tables)

    @property
    def is_finished(self) -> bool:
        return self.position.is_finished(self._model.config.train, self._epoch_size)

    def train(self, should_prune: Pruner | None = None) -> bool:
        """Train until the job is finished or is asked to stop. Returns whether it was asked."""
        config = self._model.config
        run = RunDirectory(config.run_dir)
        self._world.run_on_rank_zero(
            lambda: run.truncate_after(self.position.step, dump_yaml(config))
        )
        if self.is_finished:
            return False

        log.info("Training on %d rank(s), %s", self._world.size, self._world.device.type)
        return run_training_loop(
            config,
            self._task,
            self._epoch_size,
            self.position,
            self._get_checkpoint_contents,
            len(self._plan.increments),
            should_prune,
        )

    def get_state(self) -> RunState:
        """Return what a checkpoint records, and mark the increment as finished if it is."""
        increments = self._plan.increments
        if increments and self.is_finished:
            increments[-1].finish(self.position)
        return RunState(
            config=self._model.config.model_dump(mode="json"),
            data=self._plan.data.summary,
            position=self.position,
            chosen=self._model.config.derived_defaults,
            increments=increments,
            input_files=self._plan.input_files,
        )

    def gather_row_requests(self) -> list[int]:
        """Return how many row lookups each rank has served."""
        return self._world.all_gather_objects(self._task.tables.served_row_count)

    def _get_checkpoint_contents(self) -> CheckpointContents:
        state = self.get_state()
        files = self._plan.data.list_checkpoint_files()
        if isinstance(self._model, HasUserCode):
            files += self._model.get_code_files()
        dense_state = self._task.get_dense_state()
        return CheckpointContents(
            self.position.step, state.model_dump(), dense_state, files, state.retained_steps
        )
