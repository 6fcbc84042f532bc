"""Starting the ranks of a GPU test."""

import json

import torch

from tests.support import (
    ROOT,
    assert_same_state,
    create_torchrun_command,
    read_stored_state,
    run_command,
)

# DIN's last attention bias cancels in the softmax, so its gradient is only rounding error.
_PARAMETER_WITHOUT_GRADIENT = "attention.2.bias"


def create_rank_command(rank_count, module, *arguments):
    """Run `module` with a GPU for each rank if the host has enough, or else with one for all."""
    if 0 < torch.cuda.device_count() < rank_count:
        return create_torchrun_command(rank_count, "-m", "tests.gpu.one_card", module, *arguments)
    return create_torchrun_command(rank_count, "-m", module, *arguments)


def train_on_gpu_ranks(rank_count, directory, jobs):
    """Train `jobs`, which are pairs of a run's name and its kind and settings, in `directory`.

    Without a GPU, the ranks run the GPU code on CPU tensors.
    """
    arguments = [[*job, f"run_dir={directory / name}"] for name, job in jobs]
    device = "cuda" if torch.cuda.is_available() else "gpu-path"
    command = create_rank_command(rank_count, "tests.train_jobs", json.dumps(arguments), device)
    run_command(command, cwd=ROOT)


def assert_same_training(run_directory, expected_run_directory, tolerance):
    actual, expected = (
        {
            name: tensor
            for name, tensor in read_stored_state(directory).items()
            if _PARAMETER_WITHOUT_GRADIENT not in name
        }
        for directory in (run_directory, expected_run_directory)
    )
    assert_same_state(actual, expected, tolerance)


def read_log(run_directory, rank=0):
    return (run_directory / f"logs/rank-{rank}.log").read_text()
