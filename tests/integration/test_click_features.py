"""The features of click models: tables of several widths, vector columns and timestamps."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

from shardvec import Scorer, UserError
from shardvec.trainer.models.registry import load_model
from shardvec.trainer.runs.run_directory import RunDirectory
from tests.integration.model_support import create_scorer, predict_scores
from tests.integration.synthetic_logs import (
    SINGLE_LABEL_OVERRIDES,
    TABLE_WIDTHS,
    generate_multi_label_log,
    write_multi_label_test_log,
    write_multi_label_train_log,
)
from tests.support import evaluate_on_file

HASH_TABLE_SIZE = 300_000
FLOAT32_BYTES = 4


def read_table_schemas(run_dir):
    return RunDirectory(run_dir).read_state().data.features.tables


@pytest.fixture(scope="module")
def mixed_width_overrides(tmp_path_factory):
    log = write_multi_label_train_log(tmp_path_factory.mktemp("logs"))
    features = [
        f"data.features.{name}={{dim: {width}, mapping: hash, size: {HASH_TABLE_SIZE}}}"
        for name, width in TABLE_WIDTHS.items()
    ]
    return [f"data.train={log}", *SINGLE_LABEL_OVERRIDES, *features]


@pytest.mark.any_device
def test_table_memory_is_proportional_to_each_width(world, mixed_width_overrides, tmp_path):
    model = load_model("dcnv2", [*mixed_width_overrides, f"run_dir={tmp_path}"])

    tables = model.create_task(world, model.load_or_prepare_data()).tables

    allocated_bytes = sum(
        tensor.nbytes for group in tables.groups for tensor in group._table.tensors.values()
    )
    weight_bytes = FLOAT32_BYTES * HASH_TABLE_SIZE * sum(TABLE_WIDTHS.values())
    assert allocated_bytes < 1.1 * weight_bytes


@pytest.mark.any_device
def test_mixed_widths_are_served(train_model, world, mixed_width_overrides, tmp_path):
    run_dir = train_model("dcnv2", tmp_path / "run", *mixed_width_overrides)
    log = write_multi_label_test_log(tmp_path)

    served = create_scorer(run_dir, tmp_path).score(pd.read_csv(log))

    assert served == pytest.approx(predict_scores(world, run_dir, log), abs=1e-5)


def train_with_automatic_widths(train_model, directory, user_count, *overrides):
    """Train with `data.dim=auto` on a log that has one row for each user."""
    rows = generate_multi_label_log(seed=0, row_count=user_count).assign(user=range(user_count))
    rows.to_parquet(directory / "log.parquet")
    return train_model(
        "dcnv2",
        directory / "run",
        f"data.train={directory}/log.parquet",
        *SINGLE_LABEL_OVERRIDES,
        "data.dim=auto",
        "data.min_count=1",
        *overrides,
    )


@pytest.fixture(scope="module")
def automatic_width_run(train_model, tmp_path_factory):
    return train_with_automatic_widths(train_model, tmp_path_factory.mktemp("automatic"), 3000)


def test_automatic_widths_depend_on_table_size(automatic_width_run):
    widths = {name: table.dim for name, table in read_table_schemas(automatic_width_run).items()}

    assert widths == {"user": 16, "item": 4, "shop": 4}


def test_automatic_widths_are_unchanged_when_a_table_grows(
    train_model, automatic_width_run, tmp_path
):
    run_dir = train_with_automatic_widths(
        train_model, tmp_path, 30_000, f"warm_start.source={automatic_width_run}"
    )

    widths = {name: table.dim for name, table in read_table_schemas(run_dir).items()}
    assert widths == {"user": 16, "item": 4, "shop": 4}


def test_column_kind_is_inferred_if_only_its_width_is_set(train_model, tmp_path):
    rows = generate_multi_label_log(seed=0, row_count=900)[["click", "seconds"]]
    rows = rows.assign(tags=[f"a{index % 3}|b{index % 5}" for index in range(len(rows))])
    rows.to_csv(tmp_path / "log.csv", index=False)

    run_dir = train_model(
        "dcnv2",
        tmp_path / "run",
        f"data.train={tmp_path}/log.csv",
        "data.label=click",
        "data.features={seconds: {dim: 4}, tags: {dim: 8}}",
    )

    tables = read_table_schemas(run_dir)
    actual = {name: (table.mapping, table.size, table.dim) for name, table in tables.items()}
    assert actual == {"tags": ("vocabulary", 8, 8), "seconds": ("buckets", 32, 4)}


class VectorColumnRun(NamedTuple):
    run_dir: Path
    scorer: Scorer
    held_out_rows: pd.DataFrame
    held_out_path: Path


def generate_vector_log(has_ids):
    """Return rows whose label is a linear function of `image`, which is missing in a few."""
    row_count = 6000
    rng = np.random.default_rng(0)
    vectors = rng.normal(3, 0.02, (row_count, 24)).astype("f4")
    is_clicked = (vectors - 3) @ rng.normal(size=24) > 0

    rows = pd.DataFrame({"click": is_clicked, "image": list(vectors)})
    rows["image"] = rows["image"].where(rows.index % 500 > 0, None)
    if has_ids:
        rows["user"] = [f"u{index % 50}" for index in range(row_count)]
    return rows


def write_data_frame(rows, path):
    if path.suffix == ".parquet":
        rows.to_parquet(path)
    elif path.suffix == ".csv":
        rows.to_csv(path, index=False)
    else:
        rows.to_json(path, orient="records", lines=True)


@pytest.fixture(
    scope="module",
    params=[("parquet", True), ("csv", True), ("jsonl", False)],
    ids=["parquet", "csv", "jsonl-without-ids"],
)
def vector_column_run(request, train_model, tmp_path_factory):
    extension, has_ids = request.param
    directory = tmp_path_factory.mktemp("vectors")
    train_path = directory / f"train.{extension}"
    held_out_path = directory / f"held-out.{extension}"
    rows = generate_vector_log(has_ids)
    held_out_rows = rows[5000:]
    write_data_frame(rows[:5000], train_path)
    write_data_frame(held_out_rows, held_out_path)

    run_dir = train_model(
        "dcnv2", directory / "run", f"data.train={train_path}", "data.label=click"
    )
    return VectorColumnRun(run_dir, create_scorer(run_dir, directory), held_out_rows, held_out_path)


@pytest.mark.any_device
def test_vector_column_is_learned_without_settings(vector_column_run, world):
    run = vector_column_run

    assert evaluate_on_file(world, run.run_dir, run.held_out_path)["auc"] > 0.95


@pytest.mark.any_device
def test_vector_column_is_served(vector_column_run, world):
    run = vector_column_run
    expected = predict_scores(world, run.run_dir, run.held_out_path)

    assert run.scorer.score(run.held_out_rows) == pytest.approx(expected, abs=1e-4)


def test_scorer_rejects_a_vector_of_another_length(vector_column_run):
    with pytest.raises(UserError, match=r"Row 0, column 'image'.*not a vector of 24"):
        vector_column_run.scorer.score([{"user": "u1", "image": [0.5, 1.5]}])


@pytest.fixture(scope="module")
def timestamp_log(tmp_path_factory):
    """A log whose rows are clicked before 08:00 and on Wednesdays."""
    seconds = np.random.default_rng(0).integers(10**9, 2 * 10**9, 5000)
    times = pd.to_datetime(seconds, unit="s")
    is_clicked = (times.hour < 8) | (times.weekday == 2)
    rows = pd.DataFrame({"click": is_clicked, "at": times.strftime("%d.%m.%Y %H:%M")})
    path = tmp_path_factory.mktemp("timestamps") / "log.csv"
    rows.to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def time_part_run(train_model, timestamp_log, tmp_path_factory):
    return train_model(
        "dcnv2",
        tmp_path_factory.mktemp("time-parts"),
        f"data.train={timestamp_log}",
        "data.label=click",
        "data.features.at.time_parts=[hour,weekday]",
    )


@pytest.mark.any_device
def test_time_parts_are_learned(time_part_run, world, timestamp_log):
    assert evaluate_on_file(world, time_part_run, timestamp_log)["auc"] > 0.99


@pytest.mark.any_device
def test_time_parts_are_served(time_part_run, world, timestamp_log, tmp_path):
    rows = pd.read_csv(timestamp_log)[:9].to_dict("records")

    served = create_scorer(time_part_run, tmp_path).score(rows)

    expected = predict_scores(world, time_part_run, timestamp_log)[: len(rows)]
    assert served == pytest.approx(expected, abs=1e-5)
