"""The `train` command, as each rank runs it: lock the run, start its jobs, and summarize."""

import gc
import logging
from contextlib import ExitStack

import torch

from ...sharding.checkpoint.reader import Checkpoint
from ...sharding.comm.shared_files import refresh_directory_cache
from ...sharding.comm.world import World
from ...sharding.errors import UserError
from ...sharding.tables.self_test import verify_exchange
from ..monitoring import logs
from ..monitoring.logs import format_metrics
from ..runs.mirroring import get_mirror, synchronize_mirror
from ..runs.run_directory import RunDirectory
from ..runs.state import RunState
from ..tasks.model import ModelDefinition
from .job import Job
from .loop import Pruner
from .start.plan import StartPlanner

log = logging.getLogger(__name__)


def train(model: ModelDefinition, world: World, should_prune: Pruner | None = None) -> bool:
    """Train the model in its `run_dir`, continuing from whatever that directory holds.

    Args:
        model: The model with the user's config, which is left unchanged.
        world: All ranks. Each of them must make this call.
        should_prune: For tuning: decides after each validation whether to stop.

    Returns:
        True if the run is finished, and False if it was stopped and can be resumed.
    """
    config = model.config
    run = RunDirectory(config.run_dir)
    torch.set_num_threads(config.train.get_threads_per_rank(world.local_size))

    with ExitStack() as exit_stack:

        def lock_run() -> None:
            model.find_input_files()  # fails on a mistyped path before the directory is created
            exit_stack.enter_context(run.acquire_lock())
            run.stop_request.unlink(missing_ok=True)

        def verify(checkpoint: Checkpoint) -> None:
            checkpoint.verify_files(communicator=world)

        world.run_on_rank_zero(lock_run)
        refresh_directory_cache(run.logs)
        exit_stack.enter_context(logs.log_to_file(run.logs / f"rank-{world.rank}.log"))
        model.check_tables_fit(world)
        if world.uses_gpu_code and world.size > 1:
            verify_exchange(world)
        mirror = get_mirror(config)
        if mirror:
            synchronize_mirror(mirror, run, world)

        planner = StartPlanner(model, world, verify)
        if config.data.incremental:
            is_finished = _train_increments(planner, run, world)
        else:
            is_finished = _train_once(planner, run, world, should_prune)
        world.run_on_rank_zero(lambda: run.stop_request.unlink(missing_ok=True))
    return is_finished


def _start_next_job(planner: StartPlanner, world: World) -> Job | None:
    with planner.plan_next_job() as plan:
        return Job(plan, world) if plan else None


def _train_once(
    planner: StartPlanner, run: RunDirectory, world: World, should_prune: Pruner | None
) -> bool:
    job = _start_next_job(planner, world)
    assert job
    if job.is_finished and world.run_on_rank_zero(run.summary.exists):
        # The validation data may have changed since the summary was written.
        world.run_on_rank_zero(lambda: run.update_summary_metrics(job.position.best_metrics))
        log.info("%s has already finished. Raise train.epochs to continue it.", run.path)
        return True

    job.train(should_prune)
    _report_outcome(run, job.get_state(), job.gather_row_requests(), job.is_finished, world)
    return job.is_finished


def _train_increments(planner: StartPlanner, run: RunDirectory, world: World) -> bool:
    row_requests: list[int] = []
    is_stopped = False
    while not is_stopped:
        job = _start_next_job(planner, world)
        if job is None:
            break
        is_stopped = job.train()
        planner.latest_state = job.get_state()
        row_requests = job.gather_row_requests()
        # TorchRec's modules have reference cycles, and the next job needs their memory.
        del job
        gc.collect()

    increments = planner.increments
    assert increments
    if planner.latest_state is None:
        raise UserError("data.train has no whole file yet.")
    if not row_requests and world.run_on_rank_zero(run.summary.exists):
        log.info("No new files have arrived since increment %d.", len(increments.begun))
        return True

    is_finished = increments.is_last_finished and not increments.waiting
    _report_outcome(run, planner.latest_state, row_requests, is_finished, world)
    return is_finished


def _report_outcome(
    run: RunDirectory, state: RunState, row_requests: list[int], is_finished: bool, world: World
) -> None:
    """Log how the run ended, and write its summary if it is finished."""
    position = state.position
    if not is_finished:
        log.info("Stopped and saved at step %d. The same command resumes.", position.step)
        return

    summary = world.run_on_rank_zero(lambda: run.write_summary(state, row_requests))
    if position.best_step not in (None, position.step):
        log.info("The best checkpoint, which other commands use, is step %d", position.best_step)
    totals = f"{summary['examples']:,} examples in {summary['train_seconds']:.1f} s"
    log.info("Finished %s: %s  %s", run.path, totals, format_metrics(summary["metrics"]))
