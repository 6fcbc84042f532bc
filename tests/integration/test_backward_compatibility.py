"""The runs and exports that earlier releases stored still open and give the same results.

The shipped configs also follow their stored loss curves.
"""

import json
import shutil

import numpy as np
import pyarrow.csv
import pytest

from shardvec import Embeddings, Scorer, UserError
from shardvec.trainer.config.loader import list_shipped_configs
from tests.loss_curves import CURVE_NAMES, STORED_CURVES_PATH, compute_loss_curve
from tests.support import (
    FIXTURES,
    evaluate_on_file,
    predict_on_file,
    read_doc_example,
    read_summary,
    read_vectors_by_key,
)

FORMAT_1 = FIXTURES
FORMAT_2 = FIXTURES.with_name("format-2")
FORMAT_3 = FIXTURES.with_name("format-3")

# The results of the runs `words` and `clicks`, which two ranks trained, and of `serving`.
TWO_RANK_OUTPUTS = json.loads((FORMAT_1 / "expected.json").read_text())
FORMAT_1_OUTPUTS = json.loads((FORMAT_1 / "outputs.json").read_text())
FORMAT_2_OUTPUTS = json.loads((FORMAT_2 / "outputs.json").read_text())
FORMAT_3_OUTPUTS = json.loads((FORMAT_3 / "outputs.json").read_text())

TWO_RANK_TABLES = [("words", "words"), ("clicks", "user")]
FORMAT_1_PREDICTION_COUNT = 24  # only the first rows of each prediction are stored
FORMAT_3_INPUTS = {
    "clicks": FORMAT_3 / "rows.csv",
    "towers": FORMAT_3 / "rows.csv",
    "events": FORMAT_3 / "users.csv",
    "tags": FORMAT_3 / "rows.csv",
}


def resume_stored_run(train_model, stored_run, directory, *overrides):
    """Copy `stored_run` into `directory`, and train the copy with its checkpoint's config."""
    run_dir = shutil.copytree(stored_run, directory / "run")
    (manifest_path,) = run_dir.glob("checkpoints/*/manifest.json")
    config = json.loads(manifest_path.read_text())["run"]["config"]
    config_path = directory / "config.yaml"
    config_path.write_text(json.dumps(config))
    return train_model(str(config_path), run_dir, *overrides)


def finish_format_1_run(train_model, run_name, data_name, directory, *overrides):
    """Train a copy of a stored format-1 run to its end, and return its summary."""
    overrides = [f"data.train={FORMAT_1 / data_name}", "train.stop_at_step=", *overrides]
    return read_summary(resume_stored_run(train_model, FORMAT_1 / run_name, directory, *overrides))


def assert_columns_close(actual, expected):
    assert actual == {name: pytest.approx(values, abs=1e-5) for name, values in expected.items()}


def convert_to_lists(vectors):
    return {key: vector.tolist() for key, vector in vectors.items()}


@pytest.mark.parametrize(("run_name", "table"), TWO_RANK_TABLES)
def test_format_1_checkpoint_has_the_stored_vectors(run_name, table):
    vectors = read_vectors_by_key(FORMAT_1 / run_name, table)
    assert convert_to_lists(vectors) == TWO_RANK_OUTPUTS[run_name]


@pytest.mark.parametrize(("run_name", "table"), TWO_RANK_TABLES)
def test_example_in_the_manual_reads_a_format_1_checkpoint(run_name, table):
    namespace = {}
    exec(read_doc_example("checkpoints.md", "python"), namespace)
    checkpoint_path = next((FORMAT_1 / run_name).glob("checkpoints/step-*"))

    vectors = namespace["read_table"](checkpoint_path, table)
    assert convert_to_lists(vectors) == TWO_RANK_OUTPUTS[run_name]


@pytest.mark.parametrize(
    ("run_name", "data_name"), [("words", "corpus.txt"), ("clicks", "log.csv")]
)
def test_format_1_run_of_two_ranks_resumes(train_model, tmp_path, run_name, data_name):
    summary = finish_format_1_run(train_model, run_name, data_name, tmp_path)
    assert summary["examples"] == TWO_RANK_OUTPUTS["examples"][run_name]


@pytest.mark.parametrize("run_name", FORMAT_1_OUTPUTS)
def test_format_1_run_resumes_to_the_stored_loss(train_model, tmp_path, run_name):
    expected = FORMAT_1_OUTPUTS[run_name]
    summary = finish_format_1_run(train_model, run_name, expected["trained"], tmp_path)
    assert summary["metrics"]["loss"] == pytest.approx(expected["final_loss"], rel=1e-3)


def test_format_1_run_does_not_resume_with_an_added_validation_split(train_model, tmp_path):
    """The stored `data.split` is null, and as a default it must not erase the user's setting."""
    message = r"Cannot resume the run in .*data\.split\.valid was None and is now 0\.2.*new run_dir"
    with pytest.raises(UserError, match=message):
        finish_format_1_run(train_model, "clicks", "log.csv", tmp_path, "data.split.valid=0.2")


@pytest.mark.parametrize("run_name", ["fasttext", "glove"])
def test_format_1_word_run_gives_the_stored_vectors(run_name):
    expected = FORMAT_1_OUTPUTS[run_name]
    with Embeddings(FORMAT_1 / run_name) as embeddings:
        assert embeddings.keys == list(expected["vectors"])
        for text, vector in (expected["vectors"] | expected["queries"]).items():
            np.testing.assert_allclose(embeddings[text], vector, atol=1e-6, err_msg=text)


@pytest.mark.parametrize("run_name", ["fasttext", "glove"])
def test_format_1_word_run_gives_the_stored_neighbors(run_name):
    with Embeddings(FORMAT_1 / run_name) as embeddings:
        actual = dict(embeddings.neighbors("dog", 4))
    assert actual == pytest.approx(FORMAT_1_OUTPUTS[run_name]["neighbors"], abs=1e-5)


@pytest.mark.parametrize("run_name", ["two_tower", "sequence", "classifier", "float-ids"])
def test_format_1_run_gives_the_stored_metrics(world, run_name):
    expected = FORMAT_1_OUTPUTS[run_name]
    actual = evaluate_on_file(world, FORMAT_1 / run_name, FORMAT_1 / expected["scored"])
    assert actual == pytest.approx(expected["metrics"], abs=1e-5)


@pytest.mark.parametrize("run_name", ["two_tower", "sequence", "classifier", "float-ids"])
def test_format_1_run_gives_the_stored_predictions(world, run_name):
    expected = FORMAT_1_OUTPUTS[run_name]["predictions"]
    input_path = FORMAT_1 / FORMAT_1_OUTPUTS[run_name]["scored"]
    count = 2 if "rank" in expected else None

    columns = predict_on_file(world, FORMAT_1 / run_name, input_path, count=count)
    actual = {name: values[:FORMAT_1_PREDICTION_COUNT] for name, values in columns.items()}
    assert_columns_close(actual, expected)


def test_format_1_export_gives_the_stored_scores():
    scores = Scorer(FORMAT_1 / "serving").score(TWO_RANK_OUTPUTS["rows"])
    np.testing.assert_allclose(scores, TWO_RANK_OUTPUTS["scores"], atol=1e-6)


def test_format_1_export_with_float_ids_gives_the_stored_scores():
    column_types = dict.fromkeys(["user", "member", "site"], "string")
    options = pyarrow.csv.ConvertOptions(column_types=column_types)
    rows = pyarrow.csv.read_csv(FORMAT_1 / "float-ids.csv", convert_options=options)

    scores = Scorer(FORMAT_1 / "float-ids-serving").score(rows[:FORMAT_1_PREDICTION_COUNT])
    expected = FORMAT_1_OUTPUTS["float-ids"]["predictions"]["score"]
    np.testing.assert_allclose(scores, expected, atol=1e-5)


@pytest.mark.parametrize("run_name", ["clicks", "towers"])
def test_format_2_run_gives_the_stored_predictions(world, run_name):
    actual = predict_on_file(world, FORMAT_2 / run_name, FORMAT_2 / "rows.csv", count=1)
    assert_columns_close(actual, FORMAT_2_OUTPUTS[run_name])


def test_format_2_export_gives_the_stored_scores():
    scores = Scorer(FORMAT_2 / "serving").score(pyarrow.csv.read_csv(FORMAT_2 / "rows.csv"))
    np.testing.assert_allclose(scores, FORMAT_2_OUTPUTS["clicks"]["score"], atol=1e-5)


@pytest.mark.parametrize("run_name", FORMAT_3_INPUTS)
def test_format_3_run_gives_the_stored_predictions(world, run_name):
    actual = predict_on_file(world, FORMAT_3 / run_name, FORMAT_3_INPUTS[run_name], count=2)
    assert_columns_close(actual, FORMAT_3_OUTPUTS[run_name])


def test_format_3_delta_export_gives_the_stored_scores():
    """`clicks-serving` is a delta, and its base is the sibling directory `clicks-base`."""
    scorer = Scorer(FORMAT_3 / "clicks-serving")
    scores = scorer.score(pyarrow.csv.read_csv(FORMAT_3_INPUTS["clicks"]))
    expected = [FORMAT_3_OUTPUTS["clicks"][f"score_{label}"] for label in scorer.labels]
    np.testing.assert_allclose(scores.T, expected, atol=1e-5)


@pytest.mark.parametrize("run_name", ["towers", "events", "tags"])
def test_format_3_export_gives_the_stored_top_scores(run_name):
    rows = pyarrow.csv.read_csv(FORMAT_3_INPUTS[run_name])
    results = Scorer(FORMAT_3 / f"{run_name}-serving").top(rows, 2)
    scores = [score for row_results in results for _, score in row_results]
    assert scores == pytest.approx(FORMAT_3_OUTPUTS[run_name]["score"], abs=1e-5)


def test_format_3_run_joins_its_stored_phrases():
    with Embeddings(FORMAT_3 / "phrases") as embeddings:
        assert "new_york" in embeddings.keys
        (actual,) = embeddings.sentences(["new york is big"])
    np.testing.assert_allclose(actual, FORMAT_3_OUTPUTS["phrases"], atol=1e-6)


def test_format_3_incremental_run_trains_its_next_increment(train_model, tmp_path):
    with Embeddings(FORMAT_3 / "clicks", "user") as users:
        previous_keys = users.keys

    run_dir = resume_stored_run(
        train_model, FORMAT_3 / "clicks", tmp_path, f"data.train={FORMAT_3}/days"
    )

    increments = read_summary(run_dir)["increments"]
    assert [increment["examples"] for increment in increments] == [60, 60, 60]
    with Embeddings(run_dir, "user") as users:
        assert set(users.keys) - {None} == {f"u{number}" for number in range(6, 12)}
        for key in ["u6", "u7", "u8"]:
            assert users.index[key] == previous_keys.index(key)


def test_every_shipped_config_has_a_stored_loss_curve():
    stored_curves = json.loads(STORED_CURVES_PATH.read_text())
    assert stored_curves.keys() >= list_shipped_configs().keys()


@pytest.mark.parametrize("curve_name", CURVE_NAMES)
def test_training_follows_the_stored_loss_curve(world, curve_name):
    expected = json.loads(STORED_CURVES_PATH.read_text())[curve_name]
    assert compute_loss_curve(world, curve_name) == pytest.approx(expected, rel=2e-3)
