"""The batch script that `shardvec submit --dry-run` prints."""

import re

import pytest
from typer.testing import CliRunner

from shardvec.launch.cli import create_app
from shardvec.sharding.errors import UserError


@pytest.fixture
def generate_script(click_overrides, tmp_path, monkeypatch):
    """A function that does a dry run with the given options, in `tmp_path`."""
    monkeypatch.chdir(tmp_path)

    def run_submit(*options):
        arguments = ["submit", "dlrm", *click_overrides, "run_dir=runs/a", "--dry-run", *options]
        result = CliRunner().invoke(create_app(), arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return run_submit


@pytest.fixture
def pyxis_script(generate_script, tmp_path):
    (tmp_path / "image.sqsh").touch()
    return generate_script("--gpus=8", "--srun=--container-image=image.sqsh")


def test_options_become_sbatch_directives(generate_script):
    script = generate_script("--gpus=4", "--nodes=3", "--account=lab", "--time=1-00")

    expected_lines = {
        "#SBATCH --gpus-per-node=4",
        "#SBATCH --nodes=3",
        "#SBATCH --account=lab",
        "#SBATCH --signal=B:USR1@300",
        "#SBATCH --requeue",
        "ranks_per_node=4",
    }
    assert expected_lines <= set(script.splitlines())


def test_dry_run_writes_no_files(generate_script, tmp_path):
    generate_script("--gpus=4", "--nodes=3")

    assert not list(tmp_path.iterdir())


def test_time_limit_below_the_save_time_is_rejected(generate_script):
    with pytest.raises(UserError, match="no time to train"):
        generate_script("--time=4:00")


def test_option_with_a_newline_is_rejected(generate_script):
    with pytest.raises(UserError, match="cannot be an sbatch option"):
        generate_script("--partition=a\nrm x")


def test_gpu_job_requires_the_cuda_device(generate_script):
    assert " train.device=cuda)" in generate_script("--gpus=8")


def test_pyxis_receives_an_absolute_image_path(pyxis_script, tmp_path):
    assert f"--container-image={tmp_path}/image.sqsh" in pyxis_script


def test_pyxis_receives_the_working_directory(pyxis_script, tmp_path):
    assert f"--container-workdir={tmp_path}" in pyxis_script


def test_pyxis_mounts_the_working_and_data_directories(pyxis_script, click_log, tmp_path):
    (mounts,) = re.findall(r"--container-mounts=(\S+)", pyxis_script)

    expected_mounts = {f"{directory}:{directory}" for directory in (tmp_path, click_log.parent)}
    assert set(mounts.split(",")) == expected_mounts
