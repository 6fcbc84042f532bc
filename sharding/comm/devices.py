"""Device selection. A job that was allocated GPUs never falls back to CPUs."""

import logging
import os
from pathlib import Path

import torch

from ..errors import UserError
from .rendezvous import Rendezvous

log = logging.getLogger(__name__)

# The GPU architectures that FBGEMM has kernels for, by major compute capability.
SUPPORTED_ARCHITECTURES = {8: "Ampere and Ada", 9: "Hopper", 10: "Blackwell's B100 and B200"}
_CPU_ADVICE = "Set train.device=cpu to train without a GPU."


def choose_device(device_name: str, rendezvous: Rendezvous) -> torch.device:
    """Return this rank's device. A GPU also becomes the current CUDA device.

    Args:
        device_name: The value of `train.device`: "auto", "cpu" or "cuda".
        rendezvous: Gives the local rank, which is the index of the GPU.
    """
    if device_name == "cpu":
        return torch.device("cpu")

    if not torch.cuda.is_available():
        has_slurm_gpus = os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0"
        if device_name == "cuda" or has_slurm_gpus:
            raise UserError(f"This job is for GPUs, but {_diagnose_cuda_failure()} {_CPU_ADVICE}")
        if has_nvidia_gpu():
            log.warning("Training on CPUs, since %s", _diagnose_cuda_failure())
        return torch.device("cpu")

    gpu_count = torch.cuda.device_count()
    if gpu_count < rendezvous.local_size:
        raise UserError(
            f"This host runs {rendezvous.local_size} rank(s) but PyTorch sees {gpu_count} GPU(s). "
            "Start one rank per GPU, or set train.device=cpu."
        )
    properties = torch.cuda.get_device_properties(rendezvous.local_rank)
    check_compute_capability(properties.name, properties.major, properties.minor)
    torch.cuda.set_device(rendezvous.local_rank)
    return torch.device("cuda", rendezvous.local_rank)


def has_nvidia_gpu() -> bool:
    """Return whether the host has an NVIDIA GPU, and `CUDA_VISIBLE_DEVICES` does not hide all."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and any(Path("/dev").glob("nvidia[0-9]*"))


def check_compute_capability(gpu_name: str, major: int, minor: int) -> None:
    """Raise `UserError` if FBGEMM has no kernels for compute capability `major.minor`."""
    if major not in SUPPORTED_ARCHITECTURES:
        raise UserError(
            f"The GPU {gpu_name} has compute capability {major}.{minor}, and FBGEMM has kernels "
            f"only for {', '.join(SUPPORTED_ARCHITECTURES.values())}. {_CPU_ADVICE}"
        )


def _diagnose_cuda_failure() -> str:
    """Return the reason why CUDA is unavailable, as text for a message."""
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        # Replace PyTorch's generic advice, which starts with "Please", by specific advice.
        cause = str(error).partition(". Please")[0].strip(". ")
        return (
            f"PyTorch can use no GPU here: {cause}. Its CUDA 13 build needs driver R580 or later, "
            "and a container needs --gpus all, --nv or NVIDIA_VISIBLE_DEVICES."
        )
    return "PyTorch sees no GPU here."
