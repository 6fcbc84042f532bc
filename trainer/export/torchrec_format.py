"""Writing tables as a distributed checkpoint that TorchRec loads, with a keys file for each."""

from collections.abc import Mapping
from urllib.parse import quote

from ..arrays import iterate_id_blocks
from .matrix import KeyedMatrix
from .output import Output
from .sidecar_files import KEYS_SUFFIX, write_keys_json


def get_keys_file_name(table: str) -> str:
    """Return the name of a table's keys file, percent-encoded to be a valid file name."""
    return quote(table, safe="") + KEYS_SUFFIX


def write_torchrec(tables: Mapping[str, KeyedMatrix], output: Output) -> None:
    """Write `tables`, by name, to a new or empty directory. Collective."""
    # Imported here so that the other formats do not load torch.
    from ...sharding.checkpoint.dcp import TableExport, write_tables

    communicator = output.communicator
    checkpoint_tables = {}
    with output.stage_new_directory() as directory:
        for table_name, vectors in tables.items():
            module_name = table_name.replace(".", "_")  # torch forbids dots in module names.
            shape = (len(vectors), vectors.dim)
            local_ranges = [
                range(ids[0], ids[-1] + 1)
                for ids in iterate_id_blocks(len(vectors), vectors.dim, communicator)
            ]
            checkpoint_tables[module_name] = TableExport(shape, local_ranges, vectors.read_vectors)
            write_keys_json(vectors, directory / get_keys_file_name(module_name), communicator)
        write_tables(directory, checkpoint_tables, communicator)
