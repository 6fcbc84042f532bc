"""The `export` command. Exporting stored vectors on one rank does not import torch."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, cast

from ...sharding.comm.communicator import Communicator
from ...sharding.errors import UserError
from ..config.base import TrainConfig
from ..export import formats
from ..export.delta import DeltaBase, write_delta
from ..export.matrix import KeyedMatrix
from ..export.output import Output
from ..export.token_ids import TokenIdMatrix
from ..export.torchrec_format import write_torchrec
from ..models.registry import load_stored_model, open_tables, open_vectors
from ..runs.run_directory import RunDirectory
from ..tasks.dense.capabilities import ScoresRows
from ..tasks.model import JoinRanks, ModelDefinition
from .delta_base import open_delta_base
from .prediction import require_towers

if TYPE_CHECKING:
    from ...sharding.comm.world import World

# Joins the ranks for work without a device. It reads the settings only if there are several.
JoinWriters = Callable[[Callable[[], TrainConfig]], Communicator]


@dataclass(frozen=True)
class ExportOptions:
    """The options of `shardvec export`, in a combination that the command line has checked."""

    format_name: str | None = None  # None selects it by the output's suffix
    table: str | None = None
    tower: str | None = None
    dim: int | None = None
    normalize: bool = False
    quantize: Literal["fp16", "int8", "binary", "pq"] | None = None
    token_ids: bool = False
    since: Path | None = None


class ExportResult(NamedTuple):
    path: Path
    contents: str | None  # such as "1,000 vectors"; None for a whole model
    statistics: dict[str, float]  # such as the recall of a lossy export


def export_run(
    run_dir: Path,
    output_path: Path,
    options: ExportOptions,
    join: JoinRanks,
    join_writers: JoinWriters,
) -> ExportResult:
    """Export the run's best checkpoint. Every rank must make this call."""
    inputs = [options.since] if options.since else []
    RunDirectory(run_dir).check_output(output_path, *inputs)

    with ExitStack() as exit_stack:
        tower_vectors = None
        if options.tower:
            model = require_towers(load_stored_model(run_dir))
            tower_vectors, writers = exit_stack.enter_context(
                model.open_tower_vectors(options.tower, join)
            )
        else:
            writers = join_writers(lambda: load_stored_model(run_dir).config.train)
        output = Output.from_run(output_path, run_dir, writers)
        base = None
        if options.since:
            base = exit_stack.enter_context(open_delta_base(run_dir, options.since, writers))

        if options.format_name == "serving":
            export_serving(
                load_stored_model(run_dir), output, base, partial(_join_once, join, writers)
            )
            return ExportResult(output.path, None, {})

        if options.format_name == "torchrec":
            if options.tower and tower_vectors is not None:
                tables = {options.tower: tower_vectors}
            else:
                tables = exit_stack.enter_context(open_tables(run_dir, options.table, writers))
            shaping = formats.VectorTransform(options.dim, options.normalize)
            write_torchrec(
                {name: shaping.create_view(table) for name, table in tables.items()}, output
            )
            return ExportResult(output.path, None, {})

        if tower_vectors is not None:
            return _export_vectors(tower_vectors, output, base, options)
        vectors = exit_stack.enter_context(open_vectors(run_dir, options.table, writers))
        return _export_vectors(vectors, output, base, options)


def export_serving(
    model: ModelDefinition, output: Output, base: DeltaBase | None, join: JoinRanks
) -> None:
    """Write the directory that `Scorer` reads, or with a `base` only what has changed since."""
    if not isinstance(model, ScoresRows):
        raise UserError("Word models have no serving export. Choose another --format.")
    from ..tasks.dense.serving import write_serving_export

    with RunDirectory(model.config.run_dir).open_verified_checkpoint(
        output.communicator
    ) as checkpoint:
        spec = model.load_serving_spec(checkpoint, join)
        write_serving_export(spec, model.config, checkpoint, output, base)


def _export_vectors(
    vectors: KeyedMatrix, output: Output, base: DeltaBase | None, options: ExportOptions
) -> ExportResult:
    shaping = formats.VectorTransform(options.dim, options.normalize, options.quantize)
    statistics: dict[str, float] = {}
    if options.token_ids:
        vectors = TokenIdMatrix(vectors)
        statistics = {"padding_idx": vectors.padding_index, "unknown_idx": vectors.unknown_index}

    if base:
        change_count = write_delta(shaping.create_view(vectors), base, options.table, output)
        return ExportResult(output.path, f"{change_count:,} changes", statistics)
    statistics |= formats.export_vectors(vectors, output, options.format_name, shaping)
    return ExportResult(output.path, f"{len(vectors):,} vectors", statistics)


def _join_once(join: JoinRanks, writers: Communicator, settings: TrainConfig) -> "World":
    """Several writers have already joined a process group, which cannot be done twice."""
    return cast("World", writers) if writers.size > 1 else join(settings)
