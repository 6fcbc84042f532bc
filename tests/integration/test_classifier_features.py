"""The text classifier's n-grams, and rows with several labels."""

import numpy as np
import pandas as pd
import pytest

from tests.support import evaluate_on_file, predict_on_file

pytestmark = pytest.mark.any_device

TRAIN_LINE_COUNT = 3000
TEST_LINE_COUNT = 500


@pytest.fixture(scope="module")
def lines_by_signal():
    """Two datasets in fastText's format, by the only property of a text that predicts its label."""
    random = np.random.default_rng(0)
    line_count = TRAIN_LINE_COUNT + TEST_LINE_COUNT

    order_lines = []
    for _ in range(line_count):
        first, second = random.choice(9, 2, replace=False)
        order_lines.append(f"__label__{first < second} w{first} w{second}")

    suffixes = ["ing", "ung"]
    suffix_lines = []
    for index in range(line_count):
        label = index % 2
        suffix_lines.append(f"__label__{label} {random.integers(10**9)}{suffixes[label]}")

    return {"word order": order_lines, "suffix": suffix_lines}


@pytest.fixture
def measure_accuracy(train_model, world, tmp_path):
    """A function that trains on the first lines, and returns the accuracy on the others."""

    def train_and_evaluate(lines, *overrides):
        train_file = tmp_path / "train"
        test_file = tmp_path / "test"
        train_file.write_text("\n".join(lines[:TRAIN_LINE_COUNT]))
        test_file.write_text("\n".join(lines[TRAIN_LINE_COUNT:]))
        run_dir = train_model(
            "classifier", tmp_path / "run", f"data.train={train_file}", *overrides
        )
        return evaluate_on_file(world, run_dir, test_file)["accuracy"]

    return train_and_evaluate


@pytest.mark.parametrize("signal", ["word order", "suffix"])
def test_the_default_ngrams_capture_the_signal(measure_accuracy, lines_by_signal, signal):
    assert measure_accuracy(lines_by_signal[signal]) > 0.98


@pytest.mark.parametrize(
    ("signal", "override"),
    [("word order", "data.word_ngrams=1"), ("suffix", "data.char_ngrams=none")],
)
def test_the_signal_is_lost_without_its_ngrams(measure_accuracy, lines_by_signal, signal, override):
    assert measure_accuracy(lines_by_signal[signal], override) < 0.6


@pytest.fixture(scope="module", params=["lines.txt", "table.csv", "lists.parquet"])
def multilabel_file(request, tmp_path_factory):
    """Rows with one to three of six labels. A text has the word `wN` for each of its labels N."""
    random = np.random.default_rng(0)
    label_lists = []
    texts = []
    for _ in range(TRAIN_LINE_COUNT):
        labels = random.choice(6, random.integers(1, 4), replace=False)
        label_lists.append([str(label) for label in labels])
        texts.append(" ".join(f"w{label}" for label in labels))

    path = tmp_path_factory.mktemp("multilabel") / request.param
    if path.suffix == ".parquet":
        pd.DataFrame({"label": label_lists, "text": texts}).to_parquet(path)
    elif path.suffix == ".csv":
        joined_labels = ["|".join(labels) for labels in label_lists]
        pd.DataFrame({"label": joined_labels, "text": texts}).to_csv(path, index=False)
    else:
        with path.open("w") as file:
            for labels, text in zip(label_lists, texts, strict=True):
                prefixed_labels = " ".join(f"__label__{label}" for label in labels)
                file.write(f"{prefixed_labels} {text}\n")
    return path


@pytest.fixture(scope="module")
def multilabel_run(train_model, multilabel_file, tmp_path_factory):
    overrides = [f"data.train={multilabel_file}"]
    if multilabel_file.suffix == ".csv":
        overrides.append("data.label_separator=|")
    return train_model("classifier", tmp_path_factory.mktemp("run"), *overrides)


def test_several_labels_per_row_are_learned(world, multilabel_run, multilabel_file):
    assert evaluate_on_file(world, multilabel_run, multilabel_file)["f1"] > 0.97


def test_predict_ranks_all_true_labels_first(world, multilabel_run, tmp_path):
    query_file = tmp_path / "queries.txt"
    query_file.write_text("w4 w1\n")

    predictions = predict_on_file(world, multilabel_run, query_file, count=3)

    assert set(predictions["label"][:2]) == {"1", "4"}
    assert predictions["rank"] == [1, 2, 3]
    assert predictions["score"][1] > 0.8
    assert predictions["score"][2] < 0.2
