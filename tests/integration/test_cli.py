"""The output of the `shardvec` commands, and the modules that they start without."""

import json
import os
import pty
import shutil
import subprocess
import sys
from importlib import metadata

import pytest

from tests.forked_commands import run_forked_shardvec
from tests.support import SHARDVEC, read_summary, run_command, run_shardvec


def run_without_module(module_name, *arguments):
    """Run a command in a process in which importing `module_name` fails, and return its stdout."""
    program = (
        f"import sys; sys.modules[{module_name!r}] = None; "
        "from shardvec.launch.cli import main; main()"
    )
    return run_command([sys.executable, "-c", program, *arguments]).stdout


@pytest.fixture(scope="module")
def demo_output():
    return run_shardvec("demo").stdout


def test_demo_prints_related_words(demo_output):
    (line,) = [line for line in demo_output.splitlines() if line.startswith("  matrix")]

    assert "matrices" in line


def test_demo_prints_the_auc_of_a_trained_click_model(demo_output):
    auc = float(demo_output.split("synthetic log: ")[1].split()[0])

    assert auc > 0.78


def test_training_shows_a_progress_bar_on_a_terminal(sgns_overrides, tmp_path):
    controller, terminal = pty.openpty()
    command = [*SHARDVEC, "train", "sgns", *sgns_overrides, f"run_dir={tmp_path}"]

    output = ""
    with subprocess.Popen(command, stderr=terminal, env=os.environ | {"TERM": "xterm"}):
        while "Finished" not in output and "error" not in output:
            output += os.read(controller, 1 << 16).decode(errors="ignore")

    assert "━" in output
    assert "100%" in output


def test_help_lists_the_commands_without_torch():
    assert "neighbors" in run_without_module("torch", "--help")


@pytest.mark.parametrize("command", ["submit", "predict"])
def test_command_help_shows_no_default_factory(command):
    assert "<class" not in run_without_module("torch", command, "--help")


def test_version_is_printed_without_torch():
    assert run_without_module("torch", "--version") == f"shardvec {metadata.version('shardvec')}\n"


def test_neighbors_are_listed_without_torch(word_run):
    output = run_without_module("torch", "neighbors", word_run, "t4_é0", "-k3")

    topics = [line.partition("_")[0] for line in output.splitlines()]
    assert topics == ["t4", "t4", "t4"]


def test_inspect_describes_a_run_without_torch(word_run):
    output = run_without_module("torch", "inspect", word_run, "--files")

    for expected in ["sgns, finished", "words: 300 x 20", "checksums ok", "crc32"]:
        assert expected in output


def test_table_is_exported_without_torch(word_run, tmp_path):
    path = tmp_path / "vectors"

    run_without_module("torch", "export", word_run, path, "--format=word2vec", "--table=contexts")

    assert path.read_text().startswith("300 20\n")


def test_evaluation_on_a_cpu_runs_without_torchrec(
    train_model, click_overrides, click_log, tmp_path
):
    validation_path = shutil.copy(click_log, tmp_path / "valid.csv")
    overrides = [*click_overrides, f"data.valid={validation_path}", "train.epochs=1"]
    train_model("dlrm", tmp_path, *overrides)

    metrics = json.loads(run_without_module("torchrec", "evaluate", tmp_path, click_log))

    assert metrics["auc"] == pytest.approx(read_summary(tmp_path)["metrics"]["auc"])


def test_inspect_names_a_missing_checkpoint_file(train_model, click_overrides, tmp_path):
    train_model("dlrm", tmp_path, *click_overrides)
    next(tmp_path.glob("checkpoints/*/dense.safetensors")).unlink()

    output = run_forked_shardvec("inspect", tmp_path, status=1).stdout

    assert "DAMAGED: dense.safetensors is missing" in output


def test_training_reuses_the_output_of_prepare(train_model, click_overrides, tmp_path):
    result = run_forked_shardvec("prepare", "dlrm", *click_overrides, f"run_dir={tmp_path}")
    train_model("dlrm", tmp_path, *click_overrides)

    directories = [str(path.parent) for path in tmp_path.glob("prepared/*/prepared.json")]
    assert directories == [result.stdout.strip()]
    assert read_summary(tmp_path)["examples"] == 12_000


def test_doctor_checks_every_rank():
    output = run_forked_shardvec("doctor", "--nproc=2").stdout

    for expected in ["torchrec 1.", "rank 1:", "update: ok", "2 rank(s): ok"]:
        assert expected in output
