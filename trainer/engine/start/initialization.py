"""Carrying out a start plan: allocating the tables and giving them their initial values."""

import logging
import uuid
from typing import NamedTuple

from ....sharding.checkpoint.loader import load_dense, load_tables
from ....sharding.checkpoint.reader import Checkpoint
from ....sharding.comm.world import World
from ....sharding.errors import UserError, suggest_alternative
from ...data.prepared import StartMode
from ...monitoring.logs import format_metrics
from ...runs.state import TrainingProgress
from ...tasks.capabilities import HasUserCode
from ...tasks.model import ModelDefinition
from ...tasks.task import Task
from .plan import StartPlan
from .rescoring import evaluate_on_increment, evaluate_on_validation_data
from .resume import check_can_continue
from .warm_start import WarmStart

log = logging.getLogger(__name__)


class InitialState(NamedTuple):
    model: ModelDefinition  # with its final config
    task: Task
    position: TrainingProgress


def initialize_training(plan: StartPlan, world: World) -> InitialState:
    """Build the plan's task on every rank, ready for its next step."""
    model = plan.model.with_defaults(plan.model.get_task_defaults(plan.data, world))
    if plan.mode is StartMode.RESUME:
        return _resume(plan, model, world)

    if plan.mode is StartMode.INCREMENT:
        _score_increment(plan, world)
    _log_derived_defaults(plan)
    if plan.mode is StartMode.INCREMENT and isinstance(model, HasUserCode):
        assert plan.source
        model.restore_code(Checkpoint(plan.source.directory))

    task = model.create_task(world, plan.data)
    if plan.source:
        WarmStart(model, task, plan.data, plan.source).load()
    else:
        task.initialize_from_data()
    return InitialState(model, task, _create_position(plan, world))


def freeze_tables(task: Task, names: list[str]) -> None:
    """Clear the momentum of frozen tables: their gradients are zero, but Adam would move them."""
    shards = task.tables.shards
    for name in names:
        if name not in shards:
            hint = suggest_alternative(name, shards)
            raise UserError(f"warm_start.freeze: there is no table {name!r}. {hint}")
        momentum = shards[name].tensors.get("momentum")
        if momentum is not None:
            momentum.zero_()


def _resume(plan: StartPlan, model: ModelDefinition, world: World) -> InitialState:
    assert plan.source
    assert plan.previous_state
    checkpoint = Checkpoint(plan.source.directory)
    position = plan.previous_state.position
    if isinstance(model, HasUserCode):
        model.restore_code(checkpoint)
    check_can_continue(plan.model.config, plan.data.summary, plan.previous_state)

    saved_digest = plan.previous_state.data.digests.get("valid")
    if position.best_step and saved_digest != plan.data.summary.digests.get("valid"):
        _rescore_best_step(plan, position, world)

    log.info("Resuming from %s", checkpoint.path)
    task = model.create_task(world, plan.data)
    load_tables(checkpoint, task.tables)
    task.load_dense_state(load_dense(checkpoint))
    return InitialState(model, task, position)


def _rescore_best_step(plan: StartPlan, position: TrainingProgress, world: World) -> None:
    """The validation data has changed, and scores on different data are not comparable."""
    examples = plan.data.summary.examples
    if "valid" in examples:
        position.best_metrics = evaluate_on_validation_data(plan.model, plan.data, world)
        log.info(
            "The best step on the new validation data: %s", format_metrics(position.best_metrics)
        )
    elif not position.is_finished(plan.model.config.train, examples["train"]):
        position.reset_validations()


def _score_increment(plan: StartPlan, world: World) -> None:
    """Record the previous increment's metrics on the new rows, before they are trained on."""
    files = [fingerprint.resolved_path for fingerprint in plan.input_files["train"]]
    metrics = evaluate_on_increment(plan.model, files, plan.data, world)
    log.info("Before training on it: %s", format_metrics(metrics))
    plan.increments[-1].metrics = metrics


def _log_derived_defaults(plan: StartPlan) -> None:
    defaults = plan.model.config.derived_defaults
    if defaults:
        settings = " ".join(f"{key}={value}" for key, value in defaults.items())
        log.info("To suit the %s: %s", "source" if plan.source else "data", settings)


def _create_position(plan: StartPlan, world: World) -> TrainingProgress:
    """An increment keeps the run's id, and continues its step numbers."""
    if plan.previous_state is None:
        return TrainingProgress(run_id=world.all_gather_objects(uuid.uuid4().hex)[0])
    previous = plan.previous_state.position
    return TrainingProgress(run_id=previous.run_id, step=previous.step, first_step=previous.step)
