"""Training a text classifier, and predicting with it."""

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

from tests.integration.model_support import predict_on_columns, read_metric
from tests.support import read_vectors_by_key

TOPIC_LABELS = ["=1+1", "-3", "news"]
# For each topic, a word that has a pretrained vector but is absent from the classifier's data.
UNSEEN_WORDS = [f"T{topic}_É9" for topic in range(len(TOPIC_LABELS))]


@pytest.fixture(scope="module")
def word_order_overrides(tmp_path_factory):
    """Overrides for texts whose label is whichever of `cat` and `dog` comes first."""
    rng = np.random.default_rng(0)
    lines = []
    for index in range(2000):
        other_words = rng.choice(list("abc"), index % 4)
        words = rng.permutation(["cat", "dog", *other_words]).tolist()
        label = min(["cat", "dog"], key=words.index)
        lines.append(f"__label__{label} {' '.join(words)}\n")

    path = tmp_path_factory.mktemp("word-order") / "texts.txt"
    path.write_text("".join(lines))
    return [f"data.train={path}", "data.split.valid=0.25", "data.word_ngrams=1", "train.epochs=6"]


@pytest.mark.any_device
@pytest.mark.parametrize("encoder", ["lstm", "transformer"])
def test_sequence_encoder_learns_word_order(train_model, word_order_overrides, tmp_path, encoder):
    train_model("classifier", tmp_path, *word_order_overrides, f"model.encoder={encoder}")

    assert read_metric(tmp_path, "accuracy") > 0.95


@pytest.mark.any_device
def test_mean_encoder_cannot_learn_word_order(train_model, word_order_overrides, tmp_path):
    train_model("classifier", tmp_path, *word_order_overrides, "model.encoder=mean")

    assert read_metric(tmp_path, "accuracy") < 0.6


@pytest.mark.any_device
def test_label_ends_at_any_unicode_space(train_model, world, tmp_path):
    (tmp_path / "texts.txt").write_text("__label__x\u00a0cat\n__label__y\u3000dog\n" * 99)

    run_dir = train_model("classifier", tmp_path / "run", f"data.train={tmp_path}/texts.txt")

    results = predict_on_columns(world, run_dir, tmp_path, {"text": ["dog", "cat"]})
    assert results["label"] == ["y", "x"]


@pytest.fixture(scope="module")
def pretrained_run(train_model, word_run, tmp_path_factory):
    """A classifier of single words by topic, on the frozen vectors of `word_run`."""
    directory = tmp_path_factory.mktemp("pretrained")
    rows = [
        {"topic": label, "text": f"t{topic}_é{word}"}
        for topic, label in enumerate(TOPIC_LABELS)
        for word in range(5)
    ]
    pa.csv.write_csv(pa.Table.from_pylist(rows * 40), directory / "texts.csv")
    return train_model(
        "classifier",
        directory / "run",
        f"data.train={directory}/texts.csv",
        "data.label=topic",
        "model.dim=20",
        "train.dense_lr=0.03",
        f"warm_start.source={word_run}",
        "warm_start.freeze=words",
    )


def test_frozen_word_vectors_are_unchanged(pretrained_run, word_run):
    expected = read_vectors_by_key(word_run)["t0_é0"]

    np.testing.assert_array_equal(read_vectors_by_key(pretrained_run)["t0_é0"], expected)


@pytest.mark.any_device
def test_pretrained_vectors_classify_unseen_words(pretrained_run, world, tmp_path):
    results = predict_on_columns(world, pretrained_run, tmp_path, {"text": UNSEEN_WORDS})

    assert results["label"] == TOPIC_LABELS


def test_csv_output_escapes_only_labels_that_are_formulas(pretrained_run, world, tmp_path):
    output = tmp_path / "output.csv"

    predict_on_columns(world, pretrained_run, tmp_path, {"text": UNSEEN_WORDS}, output=output)

    assert pa.csv.read_csv(output)["label"].to_pylist() == ["'=1+1", "-3", "news"]
