"""The `tune` command. Trials run one after another, each on all ranks."""

import gc
import json
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from ...sharding.comm.world import World
from ...sharding.errors import DivergedError, UserError
from ..tasks.capabilities import Tunable
from ..tasks.model import ModelDefinition
from . import training
from .preparing import prepare_next_job
from .study import Study


def tune(
    load_model: Callable[[Sequence[str]], ModelDefinition],
    world: World,
    max_trials: int | None,
    timeout_seconds: float,
) -> dict[str, Any]:
    """Search the settings that the user did not set for the best validation score.

    Args:
        load_model: Returns the user's model with additional `key=value` overrides.
        world: All ranks. Each of them must make this call.
        max_trials: The limit for the whole study, including trials of earlier calls.
        timeout_seconds: When to end the search. At least one trial is completed.

    Returns:
        The best `score`, its `settings`, and the number of `trials`.
    """
    model = load_model([])
    config = model.config
    if config.data.incremental:
        raise UserError("Tune on a fixed set of files, without data.incremental.")
    _get_search_space(model)  # rejects what cannot be tuned, before anything is written

    study = Study(config, max_trials, deadline=time.monotonic() + timeout_seconds)
    cache_override = f"data.cache={config.data.cache or config.run_dir / 'prepared'}"
    trial_locations = [f"run_dir={study.trial_directory}", cache_override, "checkpoint.mirror="]
    with ExitStack() as exit_stack:
        world.run_on_rank_zero(lambda: exit_stack.enter_context(study.open_journal()))
        # The search is centered on the defaults that suit the data.
        model = prepare_next_job(load_model([cache_override]), world).model
        search_space = {
            key: values
            for key, values in _get_search_space(model).items()
            if not config.is_set_by_user(key)
        }

        while True:
            suggested = world.run_on_rank_zero(lambda: study.start_trial(search_space))
            if suggested is None:
                return world.run_on_rank_zero(study.get_result)
            settings = model.config.derived_defaults | suggested
            overrides = [f"{key}={json.dumps(value)}" for key, value in settings.items()]
            _run_trial(load_model([*trial_locations, *overrides]), study, world)
            gc.collect()


def _get_search_space(model: ModelDefinition) -> dict[str, Any]:
    if not isinstance(model, Tunable):
        raise UserError("Tuning needs validation scores, which word models do not have.")
    return model.get_search_space()


def _run_trial(model: ModelDefinition, study: Study, world: World) -> None:
    is_pruned = False
    is_finished = False

    def should_prune(progress: float, score: float) -> bool:
        nonlocal is_pruned
        is_pruned = world.run_on_rank_zero(lambda: study.report_score(progress, score))
        return is_pruned

    world.run_on_rank_zero(lambda: shutil.rmtree(study.trial_directory, ignore_errors=True))
    try:
        is_finished = training.train(model, world, should_prune)
    except DivergedError:
        is_pruned = True
    if not is_finished and not is_pruned:
        raise UserError("The search was stopped. The same command goes on with it.")
    world.run_on_rank_zero(lambda: study.end_trial(model.config, is_finished))
