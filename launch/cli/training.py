"""Commands that train on this host, and those that prepare, plan or undo training."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ..outcome import report_result
from ..torchrun import relaunch_command
from ..worker import (
    STOPPED,
    create_communicator,
    exit_immediately,
    is_under_torchrun,
    join_world,
    run_as_rank,
)
from .options import ConfigArgument, OverridesArgument, RankCountOption, RunArgument

if TYPE_CHECKING:
    from ...trainer.tasks.model import ModelDefinition

_BYTES_PER_GB = 1e9


def train_demo_models(
    output_directory: Annotated[
        Path | None, Option("--keep", help="A directory to keep the data and runs in.")
    ] = None,
) -> None:
    """Train two small models, with no data to download."""
    with run_as_rank(), tempfile.TemporaryDirectory() as temporary_directory:
        from ..demo import run_demo

        run_demo(output_directory or Path(temporary_directory))
    exit_immediately(0)


def train_model(
    config: ConfigArgument, overrides: OverridesArgument, rank_count: RankCountOption = 1
) -> None:
    """Train a model, or resume the run in its run_dir."""
    if rank_count > 1:
        exit_immediately(_relaunch_training(config, overrides, rank_count))

    with run_as_rank():
        from ...trainer.engine import training
        from ...trainer.models.registry import load_model

        model = load_model(config, overrides)
        is_finished = training.train(model, join_world(model.config.train))
    # torchrun treats any nonzero status as a failure, and restarts the ranks.
    exit_immediately(0 if is_finished or is_under_torchrun() else STOPPED)


def _relaunch_training(config: str, overrides: Sequence[str], rank_count: int) -> int:
    """Train on `rank_count` ranks, and return the exit status."""
    from ...trainer.models.registry import load_model
    from ...trainer.runs.run_directory import RunDirectory

    run = RunDirectory(load_model(config, overrides).config.run_dir)
    status = relaunch_command(rank_count)
    # Ranks that stop on request also exit with 0, but only a finished run has a summary.
    if status == 0 and not run.summary.exists():
        return STOPPED
    return status


def tune_settings(
    config: ConfigArgument,
    overrides: OverridesArgument,
    minutes: Annotated[float, Option(min=0, help="When to stop.")] = 10,
    max_trials: Annotated[
        int | None, Option("--trials", min=1, help="The most to run in all.")
    ] = None,
    rank_count: RankCountOption = 1,
) -> None:
    """Search for settings that score better on the validation data.

    The best run is left in run_dir/best, and its config in run_dir/best.yaml.
    """
    if rank_count > 1:
        exit_immediately(relaunch_command(rank_count))

    with run_as_rank() as is_rank_zero:
        from ...trainer.engine import tuning
        from ...trainer.models.registry import load_model

        def load_trial_model(trial_overrides: Sequence[str]) -> "ModelDefinition":
            return load_model(config, [*overrides, *trial_overrides])

        world = join_world(load_model(config, overrides).config.train)
        result = tuning.tune(load_trial_model, world, max_trials, timeout_seconds=60 * minutes)
        if is_rank_zero:
            report_result(result)
    exit_immediately(0)


def prepare_data(
    config: ConfigArgument, overrides: OverridesArgument, rank_count: RankCountOption = 1
) -> None:
    """Prepare the data now, rather than when training starts."""
    if rank_count > 1:
        exit_immediately(relaunch_command(rank_count))

    with run_as_rank() as is_rank_zero:
        from ...trainer.engine.preparing import prepare_next_job
        from ...trainer.models.registry import load_model

        model = load_model(config, overrides)
        communicator = create_communicator(lambda: model.config.train)
        plan = prepare_next_job(model, communicator)
        if is_rank_zero:
            print(plan.data.directory)
    exit_immediately(0)


def roll_back_run(run: RunArgument, increment: Annotated[int, Argument(min=1)]) -> None:
    """Go back to the model that an earlier increment gave."""
    from ...trainer.runs.rollback import roll_back
    from ...trainer.runs.run_directory import RunDirectory

    reverted_increments = roll_back(RunDirectory(run), increment)
    print(f"{run} is back at increment {increment}.")
    if reverted_increments:
        print("Unless they are removed, these files will be trained on again:")
        paths = [file.path for reverted in reverted_increments for file in reverted.files]
        print("\n".join(f"  {path}" for path in paths))


def print_plan(
    config: ConfigArgument,
    overrides: OverridesArgument,
    gpu_count: Annotated[int, Option("--gpus", min=1, help="In all, each with a rank.")] = 1,
    gpu_gb: Annotated[float, Option(min=1, help="The memory of each.")] = 80,
    host_gb: Annotated[float, Option(min=0, help="The host memory of each rank.")] = 128,
) -> None:
    """Predict a job's memory, traffic and speed on GPUs. It needs none."""
    from ...trainer.models.registry import load_model
    from ..planning import describe_plan

    model = load_model(config, overrides)
    lines = describe_plan(model, gpu_count, gpu_gb * _BYTES_PER_GB, host_gb * _BYTES_PER_GB)
    print("\n".join(lines))
    exit_immediately(0)
