"""Evaluating a run's best checkpoint on new data, before a job trains on from it."""

import logging
from pathlib import Path

from ....sharding.comm.world import World
from ....sharding.errors import UserError
from ...data.prepared import PreparedDataset
from ...runs.run_directory import RunDirectory
from ...tasks.capabilities import HasWordVectors
from ...tasks.dense.capabilities import ScoresRows
from ...tasks.model import ModelDefinition
from ...tasks.words.evaluation import compute_neighbor_auc

log = logging.getLogger(__name__)


def evaluate_on_validation_data(
    model: ModelDefinition, data: PreparedDataset, world: World
) -> dict[str, float]:
    assert isinstance(model, ScoresRows)  # no other model has validation data
    with model.load_best_model(lambda _: world) as best:
        return best.validate(data.map_split_arrays("valid"), data.summary.examples["valid"]).metrics


def evaluate_on_increment(
    model: ModelDefinition, files: list[Path], data: PreparedDataset, world: World
) -> dict[str, float]:
    """Return the metrics on the next increment's training `files`, which `data` was made from."""
    if isinstance(model, ScoresRows):
        return _evaluate_training_rows(model, files, world)
    assert isinstance(model, HasWordVectors)
    run = RunDirectory(model.config.run_dir)
    with run.open_best_checkpoint(
        lambda candidate: model.open_vectors(candidate).verify_checksums(world)
    ) as checkpoint:
        keys, codes = world.run_on_rank_zero(lambda: model.read_first_words(files[0], data))
        return compute_neighbor_auc(model.open_vectors(checkpoint), keys, codes)


def _evaluate_training_rows(model: ScoresRows, files: list[Path], world: World) -> dict[str, float]:
    from ...tasks.dense.scoring import encode_input_rows

    with model.load_best_model(lambda _: world) as best:
        try:
            with encode_input_rows(best, files) as (arrays, row_count):
                return best.evaluate_training(arrays, row_count).metrics
        except UserError as error:  # rows that cannot be scored can still be trained on
            log.info("This increment has no score: %s", error)
            return {}
