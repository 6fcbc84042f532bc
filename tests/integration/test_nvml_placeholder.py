"""Loading the NVML placeholder, in a new process that has a different LD_LIBRARY_PATH."""

import sys

from shardvec.sharding.compat import nvml_placeholder
from tests.support import run_command

NVML_ERROR_DRIVER_NOT_LOADED = 9


def test_nvml_placeholder_does_not_shadow_an_installed_library(tmp_path):
    # A copy of the stub on the library path acts as the driver's library.
    (tmp_path / nvml_placeholder.SONAME).write_bytes(nvml_placeholder.build_shared_object())
    program = f"""
import ctypes
from pathlib import Path
from shardvec.sharding.compat import nvml_placeholder

nvml_placeholder.{nvml_placeholder.load_nvml.__name__}()
print(ctypes.CDLL(nvml_placeholder.SONAME).nvmlInit_v2())
print(Path("/proc/self/maps").read_text())
"""

    output = run_command(
        [sys.executable, "-c", program], env={"LD_LIBRARY_PATH": str(tmp_path)}
    ).stdout

    return_code, memory_maps = output.split("\n", 1)
    assert int(return_code) == NVML_ERROR_DRIVER_NOT_LOADED
    assert str(tmp_path) in memory_maps
    assert "memfd:libnvidia" not in memory_maps
