"""Commands that export or query a run's vectors."""

import json
import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from ...sharding.errors import UserError
from ..torchrun import relaunch_command
from ..worker import create_communicator, exit_immediately, join_world, run_as_rank
from .options import CountOption, RankCountOption, RunArgument, TableOption

_FORMAT_HELP = (
    "word2vec, word2vec-bin, glove, fasttext, npy, safetensors, parquet, faiss, projector, "
    "torchrec or serving; default: by suffix."
)
_SINCE_HELP = "Only the changes since an export, a run, or an increment's number."


def export_model(
    run: RunArgument,
    output: Path,
    format_name: Annotated[str | None, Option("--format", help=_FORMAT_HELP)] = None,
    table: TableOption = None,
    tower: Annotated[
        Literal["user", "item"] | None, Option(help="Its outputs, not a table.")
    ] = None,
    dim: Annotated[int | None, Option(min=1, help="Keep only the first values.")] = None,
    normalize: Annotated[bool, Option("--normalize", help="Scale to length 1.")] = False,
    quantize: Literal["fp16", "int8", "binary", "pq"] | None = None,
    token_ids: Annotated[bool, Option("--token-ids", help="In the tokenizer's order.")] = False,
    since: Annotated[Path | None, Option(metavar="OLDER", help=_SINCE_HELP)] = None,
    rank_count: RankCountOption = 1,
) -> None:
    """Write vectors for other tools, or a model for serving.

    A lossy export prints its recall and its size, as JSON.
    """
    if since:
        format_name = format_name or ("parquet" if output.suffix == ".parquet" else "serving")
        _check_delta_options(since, format_name, tower, quantize)
    if format_name == "serving" and (table or tower or dim or normalize or quantize):
        raise UserError(
            "--format=serving exports the whole model unchanged. "
            "Omit --table, --tower, --dim, --normalize and --quantize."
        )
    if format_name in ("torchrec", "serving") and (quantize or token_ids):
        raise UserError(f"--format={format_name} takes neither --quantize nor --token-ids.")
    if tower and table:
        raise UserError(f"Give --tower={tower} or --table={table}, not both.")

    if rank_count > 1:
        exit_immediately(relaunch_command(rank_count))

    with run_as_rank() as is_rank_zero:
        from ...trainer.engine.exporting import ExportOptions, export_run

        options = ExportOptions(
            format_name=format_name,
            table=table,
            tower=tower,
            dim=dim,
            normalize=normalize,
            quantize=quantize,
            token_ids=token_ids,
            since=since,
        )
        result = export_run(run, output, options, join_world, create_communicator)
        if is_rank_zero:
            if result.statistics:
                print(json.dumps(result.statistics))
            contents = f"{result.contents} to " if result.contents else ""
            print(f"Wrote {contents}{result.path}", file=sys.stderr)
    exit_immediately(0)


def _check_delta_options(
    since: Path, format_name: str, tower: str | None, quantize: str | None
) -> None:
    """Raise `UserError` if an option cannot be combined with `--since`."""
    if format_name not in ("parquet", "serving"):
        raise UserError(f"--since requires --format=serving or parquet; got {format_name}.")
    if quantize:
        raise UserError(f"--since cannot write a quantized delta. Omit --quantize={quantize}.")
    if tower and not since.is_file():
        raise UserError(
            f"With --tower, --since must name the tower's last exported file; got {since}."
        )


def print_neighbors(
    run: RunArgument, key: str, table: TableOption = None, count: CountOption = 10
) -> None:
    """List the keys nearest to KEY, with their cosines."""
    from ...trainer.export.neighbors import find_neighbors
    from ...trainer.models.registry import open_vectors

    with open_vectors(run, table) as vectors:
        _print_scored_keys(find_neighbors(vectors, key, count))


def print_analogy(
    run: RunArgument, a: str, b: str, c: str, table: TableOption = None, count: CountOption = 10
) -> None:
    """List the keys that are to C as B is to A, with their cosines."""
    from ...trainer.export.neighbors import solve_analogy
    from ...trainer.models.registry import open_vectors

    with open_vectors(run, table) as vectors:
        _print_scored_keys(solve_analogy(vectors, a, b, c, count))


def print_similarity(run: RunArgument, a: str, b: str, table: TableOption = None) -> None:
    """Print the cosine of two keys or texts."""
    from ...trainer.export.neighbors import compute_similarity
    from ...trainer.models.registry import open_vectors

    with open_vectors(run, table) as vectors:
        print(f"{compute_similarity(vectors, a, b):.4f}")


def _print_scored_keys(scored_keys: list[tuple[str, float]]) -> None:
    for key, score in scored_keys:
        # A tab or a newline in a key would break the two-column format.
        printable_key = key if key.isprintable() else repr(key)
        print(f"{printable_key}\t{score:.4f}")
