"""The files beside an array export: its keys, and the parameters of its codec."""

import glob
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from ...sharding.checkpoint.tensor_file import compute_crc32
from ...sharding.comm.communicator import Communicator
from ...sharding.comm.shared_files import append_in_rank_order
from ...sharding.errors import UserError
from ..arrays import iterate_id_blocks
from .codecs import NamedArrays
from .matrix import KeyedMatrix
from .output import Output

KEYS_SUFFIX = ".keys.json"

# The first two bytes of a .npy file, a FAISS index and a binary FAISS index.
_ARRAY_EXPORT_SIGNATURES = (b"\x93N", b"Ix", b"IB")


def write_keys_json(vectors: KeyedMatrix, path: Path, communicator: Communicator) -> None:
    """Write the keys as a JSON array in id order, with null for a vacant id. Collective."""
    with (
        append_in_rank_order(communicator, path) as local_path,
        local_path.open("w", encoding="utf-8") as file,
    ):
        if communicator.is_rank_zero:
            file.write("[")

        for ids in iterate_id_blocks(len(vectors), vectors.dim, communicator):
            if ids[0] > 0:
                file.write(", ")
            json_array = json.dumps(vectors.get_keys(ids).to_pylist(), ensure_ascii=False)
            file.write(json_array[1:-1])

        if communicator.rank == communicator.size - 1:
            file.write("]\n")


@contextmanager
def write_sidecar_files(
    output: Output, vectors: KeyedMatrix, arrays: NamedArrays
) -> Iterator[list[Path]]:
    """Stage STEM.keys.json and STEM.NAME.npy, and commit them if the block succeeds. Collective.

    Args:
        output: The export's main file, which the caller writes inside the block.
        vectors: The source of the keys.
        arrays: The arrays to store, by NAME.

    Yields:
        The final paths of `arrays`.
    """
    communicator = output.communicator
    array_paths = [output.path.with_suffix(f".{name}.npy") for name in arrays]
    keys_path = output.path.with_suffix(KEYS_SUFFIX)

    with ExitStack() as exit_stack:
        temporary_paths = {
            path: exit_stack.enter_context(output.with_path(path).stage_file())
            for path in [*array_paths, keys_path]
        }
        write_keys_json(vectors, temporary_paths[keys_path], communicator)

        def save_arrays_and_check_conflicts() -> None:
            for path, array in zip(array_paths, arrays.values(), strict=True):
                np.save(temporary_paths[path], array)
            for path, temporary_path in temporary_paths.items():
                _check_replaceable(path, temporary_path, output.path)

        communicator.run_on_rank_zero(save_arrays_and_check_conflicts)
        yield array_paths


def _check_replaceable(sidecar_path: Path, replacement_path: Path, export_path: Path) -> None:
    """Raise a `UserError` if the replacement would change a file that another export needs."""
    if not sidecar_path.exists() or _is_sole_owner_of_sidecars(export_path):
        return
    if compute_crc32(sidecar_path) != compute_crc32(replacement_path):
        raise UserError(
            f"{sidecar_path} belongs to another export. "
            f"Choose an output name other than {export_path.stem}."
        )


def _is_sole_owner_of_sidecars(export_path: Path) -> bool:
    """Return whether `export_path` exists and no other array export has the same stem.

    For example, a.npy and a.faiss both use a.keys.json.
    """
    for path in export_path.parent.glob(f"{glob.escape(export_path.stem)}*"):
        if path != export_path and path.stem == export_path.stem and _is_array_export(path):
            return False
    return export_path.exists()


def _is_array_export(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(2) in _ARRAY_EXPORT_SIGNATURES or path.suffix == ".safetensors"
