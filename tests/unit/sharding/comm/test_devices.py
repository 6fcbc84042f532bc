"""Device selection on a host without a usable GPU."""

import pytest
import torch.distributed as dist

from shardvec.sharding.comm.devices import check_compute_capability, choose_device
from shardvec.sharding.comm.rendezvous import Rendezvous
from shardvec.sharding.errors import UserError


@pytest.mark.parametrize(("device_name", "slurm_gpu_count"), [("cuda", "0"), ("auto", "8")])
def test_gpu_job_does_not_fall_back_to_cpu(monkeypatch, device_name, slurm_gpu_count):
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", slurm_gpu_count)

    with pytest.raises(UserError, match=r"for GPUs, but PyTorch can use no GPU here: \w+.*R580"):
        choose_device(device_name, Rendezvous(dist.HashStore()))


@pytest.mark.parametrize("slurm_gpu_count", ["0", "8"])
def test_explicit_cpu_device_overrides_the_slurm_allocation(monkeypatch, slurm_gpu_count):
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", slurm_gpu_count)

    assert choose_device("cpu", Rendezvous(dist.HashStore())).type == "cpu"


def test_supported_compute_capability_is_accepted():
    check_compute_capability("L4", 8, 9)


@pytest.mark.parametrize(("gpu_name", "major", "minor"), [("Tesla T4", 7, 5), ("RTX 5090", 12, 0)])
def test_unsupported_compute_capability_is_rejected(gpu_name, major, minor):
    with pytest.raises(UserError, match=f"{gpu_name} has compute capability {major}.{minor}"):
        check_compute_capability(gpu_name, major, minor)
