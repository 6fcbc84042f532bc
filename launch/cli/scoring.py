"""Commands that apply a run's model to a file."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from ...sharding.io.s3_path import resolve_url
from ..outcome import has_outcome_file, report_result
from ..torchrun import relaunch_command
from ..worker import exit_immediately, join_world, run_as_rank
from .options import OverridesOption, RankCountOption, RunArgument


def evaluate_model(
    run: RunArgument,
    overrides: OverridesOption,
    file: Annotated[Path | None, Argument()] = None,
    rank_count: RankCountOption = 1,
    most_frequent: Annotated[int, Option(min=2, help="Words to score among.")] = 300_000,
) -> None:
    """Print a model's metrics on FILE, as JSON.

    Without FILE, they are those on its validation data.
    For word vectors, FILE has analogies or similarity ratings.
    """
    if rank_count > 1:
        exit_immediately(relaunch_command(rank_count))

    with run_as_rank() as is_rank_zero:
        from ...trainer.engine.evaluation import evaluate_run
        from ...trainer.models.registry import load_stored_model
        from ...trainer.tasks.model import InferenceOptions

        options = InferenceOptions(most_frequent=most_frequent, encoding=_find_encoding(overrides))
        metrics = evaluate_run(load_stored_model(run, overrides), file, options, join_world)
        if is_rank_zero:
            report_result(metrics)
    exit_immediately(0)


def write_predictions(
    run: RunArgument,
    file: Annotated[Path, Argument(metavar="INPUT")],
    output: Path,
    overrides: OverridesOption,
    passthrough_columns: Annotated[
        list[str],
        Option(
            "--keep",
            metavar="COLUMN",
            default_factory=list,
            show_default=False,
            help="Copy it to the output.",
        ),
    ],
    rank_count: RankCountOption = 1,
    count: Annotated[int | None, Option("--count", "-k", min=1, help="Items or classes.")] = None,
    vectors: Annotated[bool, Option("--vectors", help="Write the rows' vectors.")] = False,
    tower: Annotated[Literal["user", "item"] | None, Option(help="That tower's vectors.")] = None,
) -> None:
    """Write scores, classes or the best items for INPUT's rows.

    OUTPUT is CSV or Parquet.
    """
    if rank_count > 1:
        exit_immediately(relaunch_command(rank_count))

    with run_as_rank() as is_rank_zero:
        from ...trainer.engine.prediction import predict_file
        from ...trainer.models.registry import load_stored_model
        from ...trainer.tasks.model import InferenceOptions

        distinct_columns = tuple(dict.fromkeys(passthrough_columns))
        options = InferenceOptions(
            count=count, vectors=vectors or tower is not None, tower=tower, keep=distinct_columns
        )
        predict_file(load_stored_model(run, overrides), file, output, options, join_world)
        # The Python API's output is a temporary file, whose path is of no use to the user.
        if is_rank_zero and not has_outcome_file():
            print(f"Wrote {resolve_url(output)}", file=sys.stderr)
    exit_immediately(0)


def _find_encoding(overrides: Sequence[str]) -> str:
    """Return the last `data.encoding` among the `key=value` overrides, or else UTF-8."""
    for override in reversed(overrides):
        key, _, value = override.partition("=")
        if key == "data.encoding":
            return value
    return "utf-8"
