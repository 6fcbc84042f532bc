"""A failed command prints one error line and no traceback, on any number of ranks."""

import re

import pytest

from tests.forked_commands import run_forked_shardvec
from tests.support import create_torchrun_command, run_command, run_shardvec
from tests.user_errors import TRAINING_ERRORS, WORDS, create_input_files

LAUNCH_ERRORS = [
    pytest.param(
        f"{WORDS} train.device=cuda", r"can use no GPU.*Set train\.device=cpu", id="no_gpu"
    ),
    pytest.param(
        f"{WORDS} train.device=cuda --nproc=3",
        r"can use no GPU|Leave out --nproc",
        id="no_gpu_with_nproc",
    ),
]


@pytest.fixture
def working_directory(tmp_path, monkeypatch, click_log, word_run):
    create_input_files(tmp_path, click_log, word_run)
    monkeypatch.chdir(tmp_path)


@pytest.mark.usefixtures("working_directory")
@pytest.mark.parametrize("torchrun_rank_count", [None, 2], ids=["single_process", "torchrun"])
@pytest.mark.parametrize(("arguments", "pattern"), [*TRAINING_ERRORS, *LAUNCH_ERRORS])
def test_invalid_input_is_reported_once(torchrun_rank_count, arguments, pattern):
    result = run_forked_shardvec(
        "train", *arguments.split(), status=1, torchrun_rank_count=torchrun_rank_count
    )

    (error_line,) = [line for line in result.stderr.splitlines() if line.startswith("error: ")]
    assert re.search(pattern, error_line)
    assert "shardvec/" not in result.stderr  # no traceback through the package


@pytest.mark.parametrize(
    ("rank_count", "override", "message"),
    [
        (1, "model.windw=3", "Did you mean 'model.window'"),
        (1, "train.device=cuda", "PyTorch can use no GPU"),
        (2, "data.train=nowhere.txt", "nowhere.txt does not exist"),
        (2, "data.min_count=99999", "The vocabulary is empty"),
        (2, "train.lr=1000", "Training diverged"),
    ],
)
def test_error_is_the_last_line_of_a_short_output(
    sgns_overrides, tmp_path, rank_count, override, message
):
    overrides = [*sgns_overrides, f"run_dir={tmp_path}", override]

    result = run_shardvec("train", "sgns", *overrides, f"--nproc={rank_count}", status=1)

    lines = result.stderr.splitlines()
    assert [line for line in lines if "error" in line.lower()] == lines[-1:]
    assert message in lines[-1]
    assert len(lines) < 8


def test_one_rank_reports_the_error_when_torchrun_starts_the_module(sgns_overrides, tmp_path):
    overrides = [*sgns_overrides, f"run_dir={tmp_path}", "model.dim=-1"]
    command = create_torchrun_command(2, "-m", "shardvec", "train", "sgns", *overrides)

    stderr = run_command(command, status=1).stderr

    assert stderr.count("error: model.dim") == 1
    assert "loader.py" not in stderr
    assert "shardvec/" not in stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--since=1 --format=npy", "--since requires --format=serving or parquet; got npy"),
        ("--since=1 --quantize=int8", "Omit --quantize=int8"),
        ("--since=1 --tower=item", "--since must name the tower's last exported file"),
        ("--format=serving --dim=2", "exports the whole model unchanged"),
        ("--format=torchrec --token-ids", "--format=torchrec takes neither"),
        ("--tower=item --table=words", "--tower=item or --table=words, not both"),
    ],
)
def test_export_rejects_conflicting_options(word_run, tmp_path, options, message):
    arguments = ["export", word_run, tmp_path / "output", *options.split()]

    assert message in run_forked_shardvec(*arguments, status=1).stderr
    assert not (tmp_path / "output").exists()
