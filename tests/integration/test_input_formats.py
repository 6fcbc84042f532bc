"""A value has the same meaning in every file format, and in training, prediction and serving."""

import json
import random
import uuid
from dataclasses import dataclass
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from shardvec import Run, Scorer
from tests.prepared_data import write_input
from tests.support import (
    FIXTURES,
    evaluate_on_file,
    export_for_serving,
    predict_on_file,
    read_summary,
)

SMALL_MODEL = ["data.label=click", "model.dim=4", "model.hidden=[8]", "model.init_range=1"]
NAMES = ["007", "7", 'say "hi"', "a,b", "two\nlines", "tab\there", "Łódź", "back\\slash", "1e10"]
NULL_FRACTION = 0.15
SCORE_TOLERANCE = 1e-5

# Each training file has a different seed for the table in it.
SEEDS_BY_TRAINING_FILE = {"pandas.csv": 0, "duckdb.parquet": 1}


@dataclass(frozen=True)
class MultiFormatRun:
    """A run that was trained on `table`, which each of `paths` holds in a different format."""

    table: pa.Table
    paths: list[Path]
    run_dir: Path
    scorer: Scorer
    expected_scores: list[float]


def generate_table(seed, row_count):
    rng = random.Random(seed)

    def sample_column(values):
        return [
            None if rng.random() < NULL_FRACTION else rng.choice(values) for _ in range(row_count)
        ]

    return pa.table(
        {
            "click": [index % 2 for index in range(row_count)],
            "user": sample_column([0, 7, -3, 12_345_678_901_234]),
            "member": sample_column([True, False]),
            "stars": sample_column([1.0, 2.5, 0.00001]),
            "name": sample_column(NAMES),
            "hashed": sample_column(range(20)),
            "tags": sample_column([[], ["a"], ["b c", "a"], ["it's", "x,y", "a"]]),
            "past": sample_column([[], [7], [3, 1000, 7]]),
            "price": sample_column([1.125, 3.0, 1234.5, -2e-7]),
        }
    )


def write_in_every_format(table, directory):
    """Write `table` as pandas, Arrow and DuckDB do into a new directory, and return the paths."""
    directory.mkdir()

    frame = table.to_pandas()
    frame.to_csv(directory / "pandas.csv", index=False)
    frame.to_csv(directory / "pandas.tsv", index=False, sep="\t")
    frame.to_csv(directory / "german.csv", index=False, sep=";", decimal=",")
    frame.to_json(directory / "pandas.jsonl", orient="records", lines=True)
    frame.to_parquet(directory / "pandas.parquet")
    pd.DataFrame(table.to_pylist()).to_csv(directory / "lists.csv")

    for name in ["tags", "past"]:  # Arrow's CSV writer does not support lists
        frame[name] = [json.dumps(cell) if cell else None for cell in table[name].to_pylist()]
    flat_table = pa.Table.from_pandas(frame)
    pa.csv.write_csv(flat_table, directory / "arrow.csv")
    pa.csv.write_csv(flat_table, directory / "arrow.tsv", pa.csv.WriteOptions(delimiter="\t"))
    pq.write_table(table, directory / "arrow.parquet")

    database = duckdb.connect()
    database.register("rows", table)
    copy_options = {"csv": "", "tsv": "(DELIMITER '\t')", "jsonl": "(FORMAT json)", "parquet": ""}
    for suffix, options in copy_options.items():
        database.sql(f"COPY rows TO '{directory}/duckdb.{suffix}' {options}")

    return sorted(directory.iterdir())


@pytest.fixture(scope="module", params=SEEDS_BY_TRAINING_FILE)
def multi_format_run(request, train_model, world, tmp_path_factory):
    directory = tmp_path_factory.mktemp("formats")
    table = generate_table(SEEDS_BY_TRAINING_FILE[request.param], row_count=120)
    paths = write_in_every_format(table, directory / "data")
    overrides = [
        f"data.train={directory}/data/{request.param}",
        "data.categorical=[user,member,stars,name,tags,past]",
        "data.numeric=price",
        "data.features.hashed={mapping: hash, size: 50}",
    ]
    run_dir = train_model("dcnv2", directory / "run", *SMALL_MODEL, *overrides)

    expected_scores = predict_on_file(world, run_dir, directory / "data/arrow.parquet")["score"]
    # Comparing scores can detect a misread value only if the scores depend on the values.
    assert len(set(expected_scores)) > 110

    scorer = Scorer(export_for_serving(run_dir, directory / "serving"))
    return MultiFormatRun(table, paths, run_dir, scorer, expected_scores)


@pytest.mark.any_device
def test_every_file_format_gives_the_same_scores(world, multi_format_run):
    for path in multi_format_run.paths:
        scores = predict_on_file(world, multi_format_run.run_dir, path)["score"]
        np.testing.assert_allclose(
            scores, multi_format_run.expected_scores, atol=SCORE_TOLERANCE, err_msg=path.name
        )


def test_every_file_format_gives_the_same_loss(world, multi_format_run):
    losses = [
        evaluate_on_file(world, multi_format_run.run_dir, path)["logloss"]
        for path in multi_format_run.paths
    ]
    assert len({round(loss, 5) for loss in losses}) == 1


@pytest.mark.any_device
@pytest.mark.parametrize("input_type", ["Arrow table", "Python dicts", "pandas records"])
def test_scorer_gives_the_same_scores_for_every_input_type(multi_format_run, input_type):
    table = multi_format_run.table
    inputs = {
        "Arrow table": table,
        "Python dicts": table.to_pylist(),
        "pandas records": table.to_pandas().to_dict("records"),
    }
    scores = multi_format_run.scorer.score(inputs[input_type])
    np.testing.assert_allclose(scores, multi_format_run.expected_scores, atol=SCORE_TOLERANCE)


def test_scorer_finds_every_id_of_the_training_table(multi_format_run):
    unknown_fractions = multi_format_run.scorer.unknown_shares(multi_format_run.table)
    assert set(unknown_fractions.values()) == {0}


# `Run.predict` starts a process, so it is tested with one of the runs only.
@pytest.mark.parametrize("multi_format_run", ["duckdb.parquet"], indirect=True)
def test_run_api_gives_the_same_scores_for_pandas_records(multi_format_run):
    records = multi_format_run.table.to_pandas().to_dict("records")
    scores = Run(multi_format_run.run_dir).predict(records)["score"]
    np.testing.assert_allclose(scores, multi_format_run.expected_scores, atol=SCORE_TOLERANCE)


def test_stored_export_with_float_keys_also_finds_integers():
    path = FIXTURES / "float-ids.csv"
    text_rows = pd.read_csv(path, dtype=str)[:24].to_dict("records")
    typed_rows = pd.read_csv(path, dtype={"site": str})[:24].to_dict("records")

    scorer = Scorer(FIXTURES / "float-ids-serving")
    np.testing.assert_allclose(scorer.score(typed_rows), scorer.score(text_rows), atol=1e-6)


@pytest.mark.parametrize("overrides", [["data.decimal=,"], []], ids=["explicit", "inferred"])
def test_decimal_comma_applies_to_python_and_json_values(train_model, world, tmp_path, overrides):
    lines = [f"{index % 2};u{index % 5};{index % 2 * 900 + index % 7},5\n" for index in range(200)]
    log_path = write_input(tmp_path / "log.csv", "click;user;price\n" + "".join(lines))
    run_dir = train_model(
        "dlrm", tmp_path / "run", f"data.train={log_path}", *SMALL_MODEL, *overrides
    )
    scorer = Scorer(export_for_serving(run_dir, tmp_path / "serving"))

    csv_path = write_input(tmp_path / "new.csv", "user;price\nu1;1,125\nu1;2,5\n")
    expected = predict_on_file(world, run_dir, csv_path)["score"][0]

    rows = [{"user": "u1", "price": price} for price in (1.125, "1,125", 1125)]
    json_path = write_input(tmp_path / "new.jsonl", json.dumps(rows[0]))
    (json_score,) = predict_on_file(world, run_dir, json_path)["score"]
    (float_score,) = scorer.score(rows[:1])
    # `Run.predict` starts a process, so only one of the two cases uses it.
    mixed_scores = Run(run_dir).predict(rows)["score"] if overrides else scorer.score(rows)
    mixed_float_score, mixed_text_score, thousand_score = map(float, mixed_scores)

    actual = [json_score, float_score, mixed_float_score, mixed_text_score]
    assert actual == pytest.approx([expected] * 4, abs=SCORE_TOLERANCE)
    assert abs(thousand_score - expected) > 0.01


def test_parquet_types_are_read_as_their_text(train_model, world, tmp_path):
    row_count = 30
    users = [uuid.UUID(int=index % 3) for index in range(row_count)]
    texts = [f"k{index % 4}" for index in range(row_count)]
    text_columns = {
        "click": [index % 2 for index in range(row_count)],
        "user": [str(user) for user in users],
        "raw": texts,
        "view": texts,
        "doc": [json.dumps(text) for text in texts],
        "many": [[text] for text in texts],
        "blob": ["?"] * row_count,
    }
    typed_columns = text_columns | {
        "user": pa.array([user.bytes for user in users], pa.uuid()),
        "raw": pa.array([text.encode() for text in texts]),
        "view": pa.array(texts, pa.string_view()),
        "doc": pa.array(text_columns["doc"], pa.json_()),
        "many": pa.array(text_columns["many"], pa.large_list(pa.binary())),
        "blob": [bytes([255, index]) for index in range(row_count)],
        "extras": pa.array([[("a", 1)]] * row_count, pa.map_(pa.string(), pa.int8())),
        "events": [[{"a": 1}]] * row_count,
    }
    text_path = write_input(tmp_path / "text.parquet", pa.table(text_columns))
    typed_path = write_input(tmp_path / "typed.parquet", pa.table(typed_columns))

    run_dir = train_model("dcnv2", tmp_path / "run", f"data.train={typed_path}", *SMALL_MODEL)

    assert read_summary(run_dir)["examples"] == row_count
    assert predict_on_file(world, run_dir, typed_path) == predict_on_file(world, run_dir, text_path)
