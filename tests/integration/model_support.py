"""Helpers for the tests of click models, retrieval models and classifiers."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardvec import Scorer
from tests.support import (
    ROOT,
    create_torchrun_command,
    export_for_serving,
    predict_on_file,
    read_summary,
    run_command,
)


def read_metric(run_dir, name):
    """Return a validation metric from the run's summary."""
    return read_summary(run_dir)["metrics"][name]


def predict_scores(world, run_dir, path):
    """Return the [rows] scores of a click model that has one label."""
    return np.array(predict_on_file(world, run_dir, path)["score"])


def predict_on_columns(world, run_dir, directory, columns, **options):
    """Write `columns`, a dict of lists, to a file in `directory`, and predict on that file."""
    path = directory / "input.parquet"
    pq.write_table(pa.table(columns), path)
    return predict_on_file(world, run_dir, path, **options)


def create_scorer(run_dir, directory):
    """Write the run's serving export under `directory`, and load it."""
    return Scorer(export_for_serving(run_dir, directory / "serving"))


def train_on_ranks(rank_count, jobs):
    """Train `jobs` in order, in one torchrun launch. A job is a list of a kind and overrides."""
    command = create_torchrun_command(rank_count, "-m", "tests.train_jobs", json.dumps(jobs))
    run_command(command, cwd=ROOT)
