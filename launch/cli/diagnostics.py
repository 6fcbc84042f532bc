"""Commands that show the state of a run, or of the installation."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from ..torchrun import relaunch_command
from ..worker import exit_immediately, get_rendezvous, run_as_rank
from .options import RankCountOption, RunArgument

_DOCTOR_TIMEOUT_SECONDS = 120


def inspect_run(
    run: RunArgument,
    list_files: Annotated[bool, Option("--files", help="List every shard.")] = False,
) -> None:
    """Show a run's progress and tables, and verify its checkpoints."""
    from ...trainer.runs.run_directory import RunDirectory
    from ..inspection import print_run_state, verify_checkpoints

    run_directory = RunDirectory(run)
    state = print_run_state(run_directory, list_files=list_files)
    if not verify_checkpoints(run_directory, state.position.best_step):
        raise typer.Exit(1)


def write_html_report(
    run: RunArgument,
    output: Annotated[Path | None, Argument(help="Default: RUN/report.html")] = None,
) -> None:
    """Write an HTML page with a run's curves and vectors."""
    from ...trainer.monitoring.report import write_report
    from ...trainer.runs.run_directory import RunDirectory

    output = output or run / "report.html"
    RunDirectory(run).check_output(output)
    write_report(run, output)
    print(output)


def diagnose_installation(rank_count: RankCountOption = 1) -> None:
    """Check versions, devices, a sharded update and the collectives."""
    if rank_count > 1:
        exit_immediately(relaunch_command(rank_count))

    with run_as_rank():
        from ...sharding.comm.devices import has_nvidia_gpu
        from ...sharding.comm.world import World
        from ..doctor import check_installation

        rendezvous = get_rendezvous()
        # With "auto", a GPU that PyTorch cannot use would pass unnoticed.
        device = "cuda" if has_nvidia_gpu() else "auto"
        check_installation(World.from_rendezvous(rendezvous, device, _DOCTOR_TIMEOUT_SECONDS))
    exit_immediately(0)
