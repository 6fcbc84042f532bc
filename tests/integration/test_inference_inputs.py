"""Evaluation and prediction on inputs with empty rows, unknown ids or fewer columns."""

import logging

import pandas as pd
import pyarrow as pa
import pytest

from shardvec import Scorer
from tests.prepared_data import write_input
from tests.support import evaluate_on_file, export_for_serving, predict_on_file

SMALL_MODEL = ["data.label=click", "model.dim=4", "model.hidden=[8]", "model.init_range=1"]
# Only the user `a` is in the vocabulary of `rare_users_run`.
MOSTLY_UNKNOWN_ROWS = [{"click": index % 2, "user": user} for index, user in enumerate("axyz")]


@pytest.fixture(scope="module")
def classifier_run(train_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("sentiment")
    path = write_input(directory / "text", "__label__up good fine\n__label__down bad poor\n" * 200)
    return train_model("classifier", directory / "run", f"data.train={path}", "model.dim=4")


@pytest.fixture(scope="module")
def rare_users_run(train_model, tmp_path_factory):
    """A run in which 2 of the 10 training rows have users too rare for the vocabulary."""
    directory = tmp_path_factory.mktemp("rare_users")
    path = write_input(directory / "log.csv", "click,user\n" + "0,a\n1,b\n" * 4 + "0,c\n1,d\n")
    return train_model("dcnv2", directory / "run", f"data.train={path}", *SMALL_MODEL)


@pytest.fixture(scope="module")
def weighted_log(tmp_path_factory):
    """A log with equal weights, in which only every third row has a user."""
    lines = ["click,who,item,weight"]
    for index in range(300):
        user = "" if index % 3 else f"u{index % 4 // 2}"
        lines.append(f"{index % 2},{user},i{index % 2 + index % 5},2")
    return write_input(tmp_path_factory.mktemp("weighted") / "log.csv", "\n".join(lines))


@pytest.fixture(scope="module")
def weighted_run(train_model, weighted_log):
    overrides = [
        f"data.train={weighted_log}",
        "data.categorical=item",
        "data.user=who",
        "data.weight=weight",
    ]
    return train_model("dcnv2", weighted_log.parent / "run", *SMALL_MODEL, *overrides)


@pytest.mark.any_device
@pytest.mark.parametrize(
    ("file_name", "text", "row_count"),
    [
        ("a.csv", 'text\ngood\n""\n\nbad\n', 4),
        ("a.csv", "id,text\n1,good\n2,\n,\n\n3,bad\n", 4),
        ("a.txt", "good\n\n \nbad", 4),
        ("a.txt", "good\rfine\nbad\n", 2),
        ("a.jsonl", '{"text": "good"}\n{}\n\n{"text": ""}\n{"Text": "bad"}\n', 4),
    ],
    ids=["one column", "two columns", "blank lines", "carriage return", "JSON Lines"],
)
def test_every_input_row_has_one_prediction(
    world, classifier_run, tmp_path, file_name, text, row_count
):
    path = write_input(tmp_path / file_name, text)

    labels = predict_on_file(world, classifier_run, path)["label"]

    assert len(labels) == row_count
    assert labels[0] == "up"
    assert labels[-1] == "down"


@pytest.mark.parametrize("run_on_file", [evaluate_on_file, predict_on_file])
def test_unknown_id_rate_is_logged_with_that_of_training(
    world, rare_users_run, tmp_path, caplog, run_on_file
):
    path = write_input(tmp_path / "new.parquet", pa.Table.from_pylist(MOSTLY_UNKNOWN_ROWS))

    with caplog.at_level(logging.INFO, "shardvec"):
        run_on_file(world, rare_users_run, path)

    assert caplog.text.count("Unknown ids in user: 75.0% here, and 20.0% in training") == 1


def test_scorer_reports_unknown_id_rates(rare_users_run, tmp_path):
    scorer = Scorer(export_for_serving(rare_users_run, tmp_path / "serving"))
    assert scorer.unknown_shares(MOSTLY_UNKNOWN_ROWS) == {"user": 0.75}
    assert scorer.training_unknown_shares == {"user": 0.2}


@pytest.mark.any_device
def test_evaluation_does_not_require_weights_or_users(world, weighted_run, weighted_log, tmp_path):
    pd.read_csv(weighted_log)[["click", "item"]].to_csv(tmp_path / "features.csv")

    actual = evaluate_on_file(world, weighted_run, tmp_path / "features.csv")

    expected = evaluate_on_file(world, weighted_run, weighted_log)
    assert actual["auc"] == pytest.approx(expected["auc"])


def test_user_auc_ignores_rows_without_a_user(world, weighted_run, weighted_log, tmp_path):
    pd.read_csv(weighted_log).dropna().to_csv(tmp_path / "users.csv")

    actual = evaluate_on_file(world, weighted_run, tmp_path / "users.csv")

    expected = evaluate_on_file(world, weighted_run, weighted_log)
    assert actual["user_auc"] == expected["user_auc"]
