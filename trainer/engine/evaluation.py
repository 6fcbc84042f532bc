"""The `evaluate` command. Evaluating word vectors does not import torch."""

import json
from pathlib import Path

from ...sharding.errors import UserError
from ..runs.run_directory import RunDirectory
from ..tasks.capabilities import HasWordVectors
from ..tasks.dense.capabilities import ScoresRows
from ..tasks.model import InferenceOptions, JoinRanks, ModelDefinition
from ..tasks.words import evaluation as word_evaluation


def evaluate_run(
    model: ModelDefinition, path: Path | None, options: InferenceOptions, join: JoinRanks
) -> dict[str, float]:
    """Return the metrics of the run's best checkpoint, the same on every rank.

    Args:
        model: The run's model; see `load_stored_model`.
        path: Labeled rows, or for word vectors a file of analogies or similarity ratings.
            If None, the metrics that were recorded on the validation data are returned.
        options: `most_frequent` and `encoding` apply to word vectors.
        join: Called only if the model has to run.
    """
    run = RunDirectory(model.config.run_dir)
    if isinstance(model, ScoresRows):
        return _evaluate_rows(model, path, join) if path else _read_validation_metrics(run)
    assert isinstance(model, HasWordVectors)
    if path is None:
        raise UserError("Name a file of analogies or similarity ratings to evaluate on.")
    with run.open_best_checkpoint(
        lambda candidate: model.open_vectors(candidate).verify_checksums()
    ) as checkpoint:
        vectors = model.open_vectors(checkpoint)
        return word_evaluation.evaluate_vectors(
            vectors, path, options.most_frequent, options.encoding
        )


def _evaluate_rows(model: ScoresRows, path: Path, join: JoinRanks) -> dict[str, float]:
    from ..tasks.dense.scoring import encode_input_rows

    with (
        model.load_best_model(join) as best,
        encode_input_rows(best, [path]) as (arrays, row_count),
    ):
        return best.evaluate(arrays, row_count).metrics


def _read_validation_metrics(run: RunDirectory) -> dict[str, float]:
    position = run.read_state().position
    if position.best_step != position.step:
        raise UserError("This run has no validated checkpoint. Name a file to evaluate on.")
    # The summary has newer scores if the validation data changed after the checkpoint was saved.
    summary = json.loads(run.summary.read_bytes()) if run.summary.exists() else {}
    newer = summary["metrics"] if summary.get("best_step") == position.step else {}
    return {name: newer.get(name, value) for name, value in position.best_metrics.items()}
