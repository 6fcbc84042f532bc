"""The first example on each page of the manual runs as written."""

import json
import os
import re
import shlex
import sys
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from shardvec import Scorer
from shardvec.launch.demo_data import write_synthetic_clicks
from tests.forked_commands import run_forked_shardvec
from tests.support import evaluate_on_file, read_doc_example, read_vectors_by_key, run_command

MIN_TEST_AUC = 0.74  # the price alone gives 0.62


class ExampleResult(NamedTuple):
    directory: Path
    outputs: list[str]  # the stdout of each command


def run_shell_example(page, directory):
    """Run the page's `shardvec` commands in `directory`, and return the stdout of each."""
    outputs = []
    with chdir(directory):
        for line in read_doc_example(page, "sh").splitlines():
            _, *arguments = shlex.split(line)
            outputs.append(run_forked_shardvec(*arguments).stdout)
    return outputs


def run_python_example(page, directory):
    """Run the page's Python program in `directory`, and return its global variables."""
    variables = {}
    with chdir(directory):
        exec(read_doc_example(page, "python"), variables)
    return variables


def write_click_splits(directory):
    """Write the train.csv, valid.csv and test.csv that the examples read."""
    write_synthetic_clicks(directory / "all.csv", row_count=40_000)
    header, *rows = (directory / "all.csv").read_text().splitlines(keepends=True)
    splits = {"train": rows[:32_000], "valid": rows[32_000:36_000], "test": rows[36_000:]}
    for name, split_rows in splits.items():
        (directory / f"{name}.csv").write_text(header + "".join(split_rows))


@pytest.fixture(scope="module")
def word_example(tmp_path_factory):
    directory = tmp_path_factory.mktemp("word_example")
    (directory / "corpus.txt").write_text("the king and the queen, a man and a woman.\n" * 20)
    (directory / "questions-words.txt").write_text(": family\nman king woman queen\n")
    return ExampleResult(directory, run_shell_example("words.md", directory))


@pytest.fixture(scope="module")
def click_example(tmp_path_factory):
    directory = tmp_path_factory.mktemp("click_example")
    write_click_splits(directory)
    return ExampleResult(directory, run_shell_example("clicks.md", directory))


@pytest.fixture(scope="module")
def daily_job_directory(tmp_path_factory):
    """The working directory of the script in increments.md, after it has run on two days."""
    directory = tmp_path_factory.mktemp("daily_job")
    write_click_splits(directory)
    (directory / "daily.sh").write_text(read_doc_example("increments.md", "sh"))
    (directory / "logs").mkdir()
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}

    for day, split in [("2027-01-05", "train"), ("2027-01-06", "valid")]:
        (directory / f"{split}.csv").rename(directory / f"logs/{day}.csv")
        run_command(["sh", "-e", "daily.sh", day], env=environment, cwd=directory)
    return directory


def test_word_example_answers_its_queries(word_example):
    _, neighbors, analogy, _, metrics, _ = word_example.outputs

    assert "queen\t" in neighbors
    assert "queen\t" in analogy
    assert "king" not in analogy
    assert json.loads(metrics)["scored"] == 1


def test_word_example_exports_binary_vectors(word_example):
    assert (word_example.directory / "vectors.bin").read_bytes().startswith(b"7 128\na ")


def test_export_example_reports_its_recall(word_example):
    outputs = run_shell_example("exports.md", word_example.directory)

    assert json.loads(outputs[0])["recall@10"] == 1


def test_click_example_learns(click_example):
    assert json.loads(click_example.outputs[1])["auc"] > MIN_TEST_AUC


def test_click_example_scores_every_row(click_example):
    assert len((click_example.directory / "scores.csv").read_text().splitlines()) == 1 + 4000


def test_serving_example_scores_a_row_alone_as_in_a_batch(click_example, capsys):
    run_python_example("serving.md", click_example.directory)

    scores = [float(number) for number in re.findall(r"0\.\d+", capsys.readouterr().out)]
    single_score, first_batch_score, _ = scores
    assert single_score > 0
    assert single_score == pytest.approx(first_batch_score)


def test_plan_example_recommends_fewer_ranks(click_example):
    assert "More ranks do not help" in run_shell_example("gpus.md", click_example.directory)[0]


def test_monitoring_example_describes_the_run(click_example):
    outputs = run_shell_example("monitoring.md", click_example.directory)

    assert "dcnv2, finished" in outputs[0]
    assert "<svg" in (click_example.directory / "runs/ctr/report.html").read_text()


def test_retrieval_example_recommends_items_to_an_unknown_user(tmp_path):
    rows = (f"u{user},i{(user + offset) % 30}\n" for user in range(60) for offset in range(8))
    (tmp_path / "log.csv").write_text("user,item\n" + "".join(rows))
    (tmp_path / "users.csv").write_text("user\nunknown\n")

    run_shell_example("retrieval.md", tmp_path)

    assert len((tmp_path / "recommended.csv").read_text().splitlines()) == 1 + 5
    assert len(json.loads((tmp_path / "items.keys.json").read_text())) == 30


def test_python_example_trains_scores_and_reads_vectors(tmp_path, capsys):
    write_click_splits(tmp_path)

    variables = run_python_example("python.md", tmp_path)

    score_line, vector_line = capsys.readouterr().out.splitlines()
    assert 0 < float(score_line) < 1
    assert vector_line.startswith("(16,) [('")
    assert variables["layer"].num_embeddings == 100
    assert variables["run"].summary["examples"] == 32_000


def test_feature_example_parses_weighted_tags(train_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = (f'{i % 2},u{i},{i % 2},1|0,"news:0.7,sport:0.3",{i}\n' for i in range(200))
    (tmp_path / "log.csv").write_text("click,user,item,past,tags,price\n" + "".join(rows))
    (tmp_path / "my.yaml").write_text(read_doc_example("tabular-data.md", "yaml"))

    run_dir = train_model("my.yaml", tmp_path / "run", "data.train=log.csv")

    assert list(read_vectors_by_key(run_dir, "tags")) == ["news", "sport"]


def test_custom_model_example_learns(world, tmp_path):
    write_click_splits(tmp_path)
    (tmp_path / "my_model.py").write_text(read_doc_example("adding-a-model.md", "python"))

    run_shell_example("adding-a-model.md", tmp_path)

    metrics = evaluate_on_file(world, tmp_path / "runs/mine", tmp_path / "test.csv")
    assert metrics["auc"] > MIN_TEST_AUC


def test_daily_job_publishes_an_accurate_delta(daily_job_directory):
    export_directory = daily_job_directory / "serving/latest"
    rows = pd.read_csv(daily_job_directory / "test.csv")

    assert (export_directory / "changes-0.parquet").exists()
    assert roc_auc_score(rows["click"], Scorer(export_directory).score(rows)) > MIN_TEST_AUC


def test_rollback_of_the_daily_job_lists_the_reverted_file(daily_job_directory):
    result = run_forked_shardvec("rollback", daily_job_directory / "runs/ctr", 1)

    assert "logs/2027-01-06.csv" in result.stdout
