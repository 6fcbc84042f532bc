"""`shardvec.train` and `shardvec.Run`, which run commands in child processes."""

import sys

import pandas as pd
import pytest

import shardvec
from tests.support import ROOT, run_command

NOISY_STATEMENTS = """
import sys
print("error: none", file=sys.stderr)
print("x" * 1_000_000)
"""


@pytest.fixture(scope="module")
def noisy_run(click_log, tmp_path_factory):
    """A custom model whose module prints a fake error, and more than a pipe's buffer holds."""
    directory = tmp_path_factory.mktemp("noisy")
    module_path = directory / "noisy.py"
    module_path.write_text((ROOT / "tests/custom_model.py").read_text() + NOISY_STATEMENTS)
    settings = {
        "data.train": click_log,
        "data.label": "click",
        "model.module": f"{module_path}:Linear",
        "run_dir": directory / "run",
    }
    return shardvec.train("custom", settings)


@pytest.fixture(scope="module")
def click_frame(click_log):
    return pd.read_csv(click_log)


@pytest.fixture(scope="module")
def resumed_training(click_frame, tmp_path_factory):
    """Train on a DataFrame for one epoch, and resume for another.

    Returns:
        The run, and the (step, metrics) of each call of `on_metrics`.
    """
    settings = {"data.label": "click", "run_dir": tmp_path_factory.mktemp("frame")}
    callback_calls = []

    def record_call(metrics, step):
        callback_calls.append((step, metrics))

    for epoch_count in (1, 2):
        run = shardvec.train(
            "dcnv2",
            settings | {"train.epochs": epoch_count},
            data=click_frame[:9000],
            valid=click_frame[9000:],
            on_metrics=record_call,
        )
    return run, callback_calls


def test_reading_vectors_does_not_import_torch(word_run):
    program = (
        "import sys, shardvec\n"
        f"shardvec.Run({str(word_run)!r}).vectors().neighbors('t1_é1')\n"
        "print('torch' in sys.modules)"
    )

    assert run_command([sys.executable, "-c", program]).stdout == "False\n"


def test_output_of_a_custom_module_does_not_corrupt_results(noisy_run, click_log):
    assert 0.7 < noisy_run.evaluate(click_log)["auc"] < 0.8


def test_output_of_a_custom_module_does_not_corrupt_errors(noisy_run):
    with pytest.raises(shardvec.UserError, match=r"^\S+ has no column 'item'[^\n]*$"):
        noisy_run.predict([{"user": "u1", "price": 2}])


def test_error_of_the_child_process_is_raised_verbatim(word_run):
    with pytest.raises(shardvec.UserError, match=r"^Name a file of analogies"):
        shardvec.Run(word_run).evaluate()


def test_callback_gets_each_record_once_across_a_resume(resumed_training):
    run, callback_calls = resumed_training

    assert [step for step, _ in callback_calls] == [record["step"] for record in run.metrics]


def test_callback_gets_the_validation_metrics(resumed_training):
    run, callback_calls = resumed_training
    _, last_metrics = callback_calls[-1]

    assert last_metrics["auc"] == run.metrics[-1]["auc"]
    assert last_metrics["auc"] > 0.7


def test_predict_copies_a_passthrough_column(resumed_training, click_frame):
    run, _ = resumed_training

    predictions = run.predict(click_frame[:3], keep="item")

    assert predictions["item"].to_pylist() == click_frame["item"][:3].tolist()


@pytest.mark.parametrize(
    ("sentences", "expected_keys"),
    [
        (["the cat sat", "a\ndog ran"], {"the", "cat", "sat", "a", "dog", "ran"}),
        ([["new york", "cat"]], {"new york", "cat"}),
    ],
    ids=["strings", "token_lists"],
)
def test_training_takes_an_iterator_of_sentences(tmp_path, sentences, expected_keys):
    run = shardvec.train("sgns", {"run_dir": tmp_path}, data=iter(sentences * 9))

    assert set(run.vectors().keys) == expected_keys
