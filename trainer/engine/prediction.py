"""The `predict` command."""

from pathlib import Path

from ...sharding.errors import UserError
from ..export.output import Output
from ..export.table_file import write_table
from ..runs.run_directory import RunDirectory
from ..tasks.capabilities import HasTowers
from ..tasks.dense.capabilities import ScoresRows
from ..tasks.model import InferenceOptions, JoinRanks, ModelDefinition


def predict_file(
    model: ModelDefinition,
    input_path: Path,
    output_path: Path,
    options: InferenceOptions,
    join: JoinRanks,
) -> None:
    """Write the best checkpoint's results for the rows of `input_path`, as CSV or Parquet."""
    run_dir = model.config.run_dir
    if not isinstance(model, ScoresRows):
        raise UserError(f"{run_dir} holds word vectors. Use `export` or `neighbors`.")
    from ..tasks.dense.scoring import add_passthrough_columns, encode_input_rows

    RunDirectory(run_dir).check_output(output_path, input_path)
    if options.tower:
        require_towers(model)

    with (
        model.load_best_model(join) as best,
        encode_input_rows(best, [input_path], options) as (arrays, row_count),
    ):
        results = best.predict(arrays, row_count, options)
        if options.keep:
            first_row = best.world.get_local_range(range(row_count)).start
            results = add_passthrough_columns(results, arrays, options.keep, first_row)
        write_table(Output.from_run(output_path, run_dir, best.world), results)


def require_towers(model: ModelDefinition) -> HasTowers:
    """Return `model`, or raise a UserError if it does not support `--tower`."""
    if not isinstance(model, HasTowers):
        raise UserError(f"--tower is for two_tower runs, and this is {model.config.model.kind}.")
    return model
