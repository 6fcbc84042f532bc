"""The version check and the workarounds for loading FBGEMM."""

import ctypes
import sys
from pathlib import Path

import pytest
import torch

from shardvec.sharding.compat import version_check
from shardvec.sharding.errors import UserError

MATCHING_VERSIONS = [
    {"torch": "2.14.1", "fbgemm-gpu": "1.9.0", "torchrec": "1.9.2"},
    {"torch": "2.11.0+cu130", "fbgemm-gpu": "1.6.0", "torchrec": "1.6.1"},
    {"torch": "2.13.0+cpu", "fbgemm-gpu-cpu": "1.8.0", "torchrec": "1.8.0"},
]


@pytest.mark.parametrize("versions", MATCHING_VERSIONS)
def test_matching_versions_are_accepted(versions):
    version_check.check_versions(versions)


@pytest.mark.parametrize("versions", MATCHING_VERSIONS)
def test_mismatched_torchrec_version_is_rejected(versions):
    with pytest.raises(UserError, match="not a matching set"):
        version_check.check_versions(versions | {"torchrec": "1.5.0"})


def test_repair_command_keeps_the_installed_torch_release():
    versions = {"torch": "2.13.0", "fbgemm-gpu": "1.9.0", "torchrec": "1.9.2"}

    with pytest.raises(UserError, match=r"install 'torch==2\.13\.\*' 'fbgemm-gpu==1\.8\.\*'"):
        version_check.check_versions(versions)


def test_two_fbgemm_distributions_are_rejected():
    versions = {
        "torch": "2.14.1",
        "fbgemm-gpu": "1.9.0",
        "fbgemm-gpu-cpu": "1.9.0",
        "torchrec": "1.9.2",
    }

    with pytest.raises(UserError, match="uninstall -y fbgemm-gpu fbgemm-gpu-cpu torchrec"):
        version_check.check_versions(versions)


@pytest.mark.skipif("AVX" not in torch.backends.cpu.get_cpu_capability(), reason="needs AVX2")
def test_fbgemm_detects_avx2():
    version_check.load_torchrec()
    library = ctypes.CDLL(Path(sys.modules["fbgemm_gpu"].__file__).with_name("fbgemm.so"))
    library.cpuinfo_initialize()
    has_avx2 = library._ZN6fbgemm20fbgemmHasAvx2SupportEv  # fbgemm::fbgemmHasAvx2Support()
    has_avx2.restype = ctypes.c_bool

    assert has_avx2()
