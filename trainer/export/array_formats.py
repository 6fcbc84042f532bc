"""Export formats that store vectors as arrays, and therefore support any key.

Every writer is collective: all ranks call it, and each writes its partition of the rows.
"""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow as pa

from ...sharding.checkpoint.tensor_file import preallocate_tensors
from ...sharding.comm.communicator import Communicator
from ...sharding.comm.shared_files import append_in_rank_order
from ...sharding.io.files import write_at_offset
from ..arrays import iterate_id_blocks, to_vector_column
from .codecs import CODECS, NamedArrays, Quantization
from .matrix import KeyedMatrix
from .output import Output
from .recall import SearchFunction, create_decoded_search
from .sidecar_files import write_sidecar_files

# The key in a Parquet file's metadata whose value is the identity of the exported checkpoint.
IDENTITY_METADATA_KEY = "shardvec.identity"


def write_npy_export(
    vectors: KeyedMatrix, sample: np.ndarray, quantization: Quantization | None, output: Output
) -> tuple[SearchFunction, list[Path]]:
    """Write the vectors, or their codes, as a NumPy array, with sidecar files.

    Args:
        vectors: The vectors to export.
        sample: Vectors of shape [count, dim] to fit the codec to.
        quantization: The codec's name, or None for float32.
        output: The path of the codes. Other arrays are written to STEM.NAME.npy beside it.

    Returns:
        A search over the vectors as they were stored, and the paths of all arrays.
    """
    communicator = output.communicator
    codec = CODECS[quantization](sample)
    templates = codec.encode_rows(sample[:1])
    paths = {name: output.path.with_suffix(f".{name}.npy") for name in templates}
    paths["codes"] = output.path

    with (
        write_sidecar_files(output, vectors, codec.parameters) as parameter_paths,
        ExitStack() as exit_stack,
    ):
        temporary_paths = {
            name: exit_stack.enter_context(output.with_path(path).stage_file())
            for name, path in paths.items()
        }
        blocks = (
            codec.encode_rows(vectors.read_vectors(ids))
            for ids in iterate_id_blocks(len(vectors), vectors.dim, communicator)
        )
        write_npy(communicator, temporary_paths, templates, len(vectors), blocks)

    search = create_decoded_search(vectors, codec, communicator)
    return search, [*paths.values(), *parameter_paths]


def write_npy(
    communicator: Communicator,
    paths: dict[str, Path],
    templates: NamedArrays,
    row_count: int,
    blocks: Iterable[NamedArrays],
) -> None:
    """Stream arrays to .npy files, with the ranks' rows concatenated in rank order.

    Args:
        communicator: The ranks that write together.
        paths: The file of each array, by the array's name.
        templates: For each array, an array with its dtype and its shape after the first axis.
        row_count: The number of rows in each array, summed over all ranks.
        blocks: This rank's rows, as C-contiguous arrays.
    """
    # The inner stack closes every file before the outer one concatenates the ranks' files.
    with ExitStack() as append_stack, ExitStack() as file_stack:
        local_paths = {
            name: append_stack.enter_context(append_in_rank_order(communicator, path))
            for name, path in paths.items()
        }
        files = {
            name: file_stack.enter_context(path.open("wb")) for name, path in local_paths.items()
        }

        if communicator.is_rank_zero:
            for name, template in templates.items():
                header = {
                    "descr": template.dtype.str,
                    "shape": (row_count, *template.shape[1:]),
                    "fortran_order": False,
                }
                np.lib.format.write_array_header_1_0(files[name], header)

        for block in blocks:
            for name, rows in block.items():
                files[name].write(rows.data)


def write_parquet_export(vectors: KeyedMatrix, output: Output) -> None:
    """Write a Parquet table with the columns `key` and `vector`."""
    schema = pa.schema(
        {"key": pa.string(), "vector": pa.list_(pa.float32(), vectors.dim)},
        metadata={IDENTITY_METADATA_KEY: vectors.identity},
    )
    batches = (
        pa.record_batch([keys, to_vector_column(rows)], schema=schema)
        for keys, rows in vectors.iterate_blocks(output.communicator)
    )
    output.write_parquet(schema, batches, use_dictionary=False, compression={"key": "zstd"})


def write_safetensors_export(vectors: KeyedMatrix, output: Output) -> None:
    """Write the state dict of an `nn.Embedding`, with the keys in a sidecar file."""
    communicator = output.communicator
    dtype = np.dtype(np.float32)
    tensor_specs = {"weight": (dtype, [len(vectors), vectors.dim])}
    row_bytes = dtype.itemsize * vectors.dim

    with write_sidecar_files(output, vectors, {}), output.stage_file() as temporary_path:
        offsets = communicator.run_on_rank_zero(
            lambda: preallocate_tensors(temporary_path, tensor_specs)
        )
        for ids in iterate_id_blocks(len(vectors), vectors.dim, communicator):
            offset = offsets["weight"] + row_bytes * int(ids[0])
            write_at_offset(temporary_path, offset, vectors.read_vectors(ids).data)
