"""Reading the rows that a trained model is to score."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from ....sharding.comm.shared_files import enter_on_rank_zero, get_scratch_root
from ....sharding.comm.world import World
from ....sharding.io.files import create_scratch_directory
from ...arrays import Arrays, map_arrays
from ...data.prepare.passthrough_columns import get_passthrough_type, read_passthrough_column
from ...data.prepare.rows import check_rows, stage_rows
from ...data.prepare.staging import STAGING_DIRECTORY
from ...data.prepare.writer import ChunkWriter
from ...data.prepared import PreparationContext
from ...data.readers.bad_rows import BadRowCounter
from ...data.readers.files import find_files
from ...data.readers.rows import TableReader
from ...features.feature_set import FeatureSet
from ...features.schema import Schema
from ..model import InferenceOptions
from .sharded import ShardedModel

log = logging.getLogger(__name__)

_INPUT = "input"


@contextmanager
def encode_input_rows(
    model: ShardedModel, patterns: list[Path], prediction: InferenceOptions | None = None
) -> Iterator[tuple[Arrays, int]]:
    """Encode files like the model's training data, in a scratch directory that all ranks share.

    Args:
        model: The trained model.
        patterns: Files, directories or globs.
        prediction: The options of `predict`, whose rows need no labels. None for evaluation.

    Yields:
        The memory-mapped arrays of all rows, and the row count.
    """
    world = model.world
    config = model.config
    settings = config.data
    paths = world.run_on_rank_zero(lambda: find_files(patterns, "The input"))
    if prediction:
        schema = _get_prediction_schema(model, paths, prediction.tower)
        # A skipped row would misalign the results with the input.
        settings = settings.model_copy(update={"max_bad_rows": 0})
    else:
        schema = _get_evaluation_schema(model, paths)

    with enter_on_rank_zero(
        world, create_scratch_directory(get_scratch_root(world, config.run_dir))
    ) as directory:
        thread_count = config.train.get_threads_per_rank(world.local_size)
        context = PreparationContext({_INPUT: paths}, directory, thread_count, None, world)
        world.run_on_rank_zero(
            partial((context.scratch_directory / STAGING_DIRECTORY).mkdir, parents=True)
        )
        features = model.features.with_schema(schema)
        bad_rows = BadRowCounter(settings.max_bad_rows)
        chunks = stage_rows(
            context,
            _INPUT,
            TableReader(paths, settings, schema.columns),
            features,
            bad_rows,
            is_query=bool(prediction),
            passthrough_columns=prediction.keep if prediction else (),
        )
        bad_rows.log_skipped_rows()

        writer = ChunkWriter(context, chunks, {})
        check_rows(writer, _INPUT, paths[0], schema)
        writer.write_arrays(None)
        arrays = map_arrays(directory / _INPUT)
        _log_unknown_ids(features, arrays, world)
        yield arrays, writer.row_counts[_INPUT]
        arrays.clear()  # NFS cannot remove a directory whose files are mapped


def add_passthrough_columns(
    results: Iterator[pa.RecordBatch], arrays: Arrays, columns: Sequence[str], first_row: int
) -> Iterator[pa.RecordBatch]:
    """Prepend the input's `columns` to each batch of results.

    A batch's `row` column gives its input rows. Without one, the results belong to consecutive
    input rows, starting at `first_row`.
    """
    types = [get_passthrough_type(arrays, index) for index in range(len(columns))]
    for batch in results:
        if "row" in batch.schema.names:
            rows = batch["row"].to_numpy()
        else:
            rows = np.arange(first_row, first_row + len(batch))
        first_row += len(batch)

        for index, name in enumerate(columns):
            output_name = f"input_{name}" if name in batch.schema.names else name
            values = read_passthrough_column(arrays, index, rows).cast(types[index])
            batch = batch.add_column(index, output_name, values)
        yield batch


def _get_evaluation_schema(model: ShardedModel, paths: list[Path]) -> Schema:
    """The files may lack the weight column, the user column, and all labels but one."""
    schema = model.schema
    files = TableReader(paths, model.config.data, schema.columns)
    optional_columns = {"weight": schema.weight, "user": schema.user}
    missing_roles = model.world.run_on_rank_zero(
        lambda: [
            role for role, name in optional_columns.items() if name and not files.has_column(name)
        ]
    )
    heads = model.world.run_on_rank_zero(
        lambda: [head for head in schema.heads if files.has_column(head.column)]
    )
    for role in missing_roles:
        log.info("%s has no column %r, so it is scored without", paths[0], optional_columns[role])
    return schema.model_copy(update=dict.fromkeys(missing_roles) | {"heads": heads or schema.heads})


def _get_prediction_schema(model: ShardedModel, paths: list[Path], tower: str | None) -> Schema:
    settings = model.config.data
    optional_columns = settings.get_optional_prediction_columns()
    required_columns = [name for name in model.schema.columns if name not in optional_columns]
    files = TableReader(paths, settings, required_columns)
    missing = model.world.run_on_rank_zero(
        lambda: [name for name in optional_columns if not files.has_column(name)]
    )
    return model.schema.without_labels().without_columns(
        [*settings.get_unused_prediction_columns(tower), *missing]
    )


def _log_unknown_ids(features: FeatureSet, arrays: Arrays, world: World) -> None:
    for column, fraction in features.compute_unknown_fractions(arrays, world).items():
        in_training = features.schema.unknown_shares.get(column)
        comparison = "" if in_training is None else f", and {in_training:.1%} in training"
        log.info("Unknown ids in %s: %.1f%% here%s", column, 100 * fraction, comparison)
