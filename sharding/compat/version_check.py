"""Importing torch, FBGEMM and TorchRec, which work together only in matching releases."""

import ctypes
import functools
import importlib
import logging
import shlex
import sys
from importlib import metadata
from pathlib import Path

from ..errors import UserError
from . import nvml_placeholder

# Maps each torch release to the release of both FBGEMM and TorchRec that was built for it.
RELEASE_TRAINS = {"2.14": "1.9", "2.13": "1.8", "2.12": "1.7", "2.11": "1.6"}
DEFAULT_TORCH_RELEASE = "2.14"
_FBGEMM_DISTRIBUTIONS = ["fbgemm-gpu", "fbgemm-gpu-cpu"]


def get_installed_versions() -> dict[str, str]:
    """Return the versions of the installed torch, FBGEMM and TorchRec distributions, by name."""
    versions = {}
    for name in ["torch", *_FBGEMM_DISTRIBUTIONS, "torchrec"]:
        distribution = next(iter(metadata.distributions(name=name)), None)
        if distribution is not None:
            versions[name] = distribution.version
    return versions


def check_versions(versions: dict[str, str]) -> None:
    """Raise `UserError` unless `versions`, keyed by distribution name, form one release train."""
    releases = {name: _get_release(version) for name, version in versions.items()}
    torch_release = releases.pop("torch", "")
    expected_release = RELEASE_TRAINS.get(torch_release)

    # Exactly one FBGEMM distribution is allowed, because the two overwrite each other's files.
    valid_combinations = [
        {fbgemm: expected_release, "torchrec": expected_release} for fbgemm in _FBGEMM_DISTRIBUTIONS
    ]
    if releases not in valid_combinations:
        raise _build_installation_error("are not a matching set", versions)


@functools.cache
def load_torchrec() -> None:
    """Import TorchRec, or raise a `UserError` with the commands that repair the installation."""
    versions = get_installed_versions()
    check_versions(versions)
    nvml_placeholder.load_nvml()

    logging.disable(logging.ERROR)  # FBGEMM logs a long report of each error before raising it.
    try:
        _load_libtorch_globally()
        importlib.import_module("torchrec")
    except (ImportError, OSError) as error:
        raise _build_installation_error(f"do not load together ({error})", versions) from error
    finally:
        logging.disable(logging.NOTSET)


def _get_release(version: str) -> str:
    """Return the major and minor version: "2.14" for "2.14.1+cpu"."""
    return ".".join(version.split(".")[:2])


def _load_libtorch_globally() -> None:
    """Let FBGEMM detect AVX2. Otherwise it uses scalar kernels, which are several times slower.

    torch 2.14 contains two copies of the `cpuinfo` library, and initializes only the one in
    libtorch. FBGEMM binds to the one in libc10 unless libtorch precedes it in the symbol search.
    """
    import torch

    libtorch_path = Path(torch.__file__).parent / "lib" / "libtorch.so"
    ctypes.CDLL(str(libtorch_path), mode=ctypes.RTLD_GLOBAL)


def _build_installation_error(reason: str, versions: dict[str, str]) -> UserError:
    """Give the pip commands that install a matching set, for the installed torch if possible."""
    torch_version = versions.get("torch", "")
    torch_release = next(
        (release for release in RELEASE_TRAINS if torch_version.startswith(release)),
        DEFAULT_TORCH_RELEASE,
    )
    torchrec_release = RELEASE_TRAINS[torch_release]
    requirements = (
        f"'torch=={torch_release}.*' 'fbgemm-gpu=={torchrec_release}.*' "
        f"'torchrec=={torchrec_release}.*'"
    )

    # A CPU build of torch satisfies the requirement, but cannot load FBGEMM's CUDA build.
    names_to_uninstall = [name for name in versions if name != "torch" or "+cpu" in torch_version]
    installed = ", ".join(f"{name} {version}" for name, version in versions.items())
    pip = f"{shlex.quote(sys.executable)} -m pip"
    return UserError(
        f"The installed {installed} {reason}. To repair them, run:\n"
        f"  {pip} uninstall -y {' '.join(names_to_uninstall)}; {pip} install {requirements}"
    )
