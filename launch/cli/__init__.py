"""The `shardvec` program.

A command imports its heavy dependencies inside its function, so that `--help` and the commands
that only read a run start without torch. A command function's docstring is its `--help` text.
"""

import io
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from ...sharding.errors import UserError
from ...trainer.monitoring import logs
from ..outcome import report_error
from ..worker import tune_process
from . import diagnostics, scoring, submission, training, vectors

# In the order in which `--help` lists them.
_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": training.train_demo_models,
    "train": training.train_model,
    "prepare": training.prepare_data,
    "plan": training.print_plan,
    "tune": training.tune_settings,
    "rollback": training.roll_back_run,
    "submit": submission.submit_job,
    "evaluate": scoring.evaluate_model,
    "predict": scoring.write_predictions,
    "export": vectors.export_model,
    "neighbors": vectors.print_neighbors,
    "analogy": vectors.print_analogy,
    "similarity": vectors.print_similarity,
    "inspect": diagnostics.inspect_run,
    "report": diagnostics.write_html_report,
    "doctor": diagnostics.diagnose_installation,
}


def main() -> None:
    """Run the command in `sys.argv`. A `UserError` or `OSError` is reported without a traceback."""
    tune_process()
    logs.configure_logging(quiet=False)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Keys can contain characters that the locale's encoding cannot represent.
        sys.stdout.reconfigure(errors="backslashreplace")

    app = create_app()
    try:
        app(prog_name="shardvec")
    except (UserError, OSError) as error:
        report_error(str(error))
        sys.exit(1)


def create_app() -> typer.Typer:
    app = typer.Typer(
        help="Train very large, sharded embedding tables.",
        callback=_declare_global_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for name, function in _COMMANDS.items():
        app.command(name)(function)
    return app


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib import metadata

        print(f"shardvec {metadata.version('shardvec')}")
        raise typer.Exit


def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Typer reads the options that precede the command's name from this signature."""
