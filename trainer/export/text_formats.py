"""Export formats with one delimited record per key, which cannot hold keys with a delimiter.

Every writer is collective: all ranks call it, and each writes its partition of the rows.
"""

from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xopen import xopen

from ...sharding.errors import UserError
from ..arrays import get_string_buffers, to_vector_column
from ..data.prefetching import map_with_prefetch
from .matrix import KeyedMatrix
from .output import Output

_VALUES_PER_CHUNK = 1 << 19
_MAX_ENCODER_THREADS = 8

# Readers of word2vec files split at ASCII white space only.
_INVALID_WORD2VEC_KEY_PATTERN = r"^$|[\s\v]"
_INVALID_PROJECTOR_KEY_PATTERN = r"^\s*$|[\t\r\n]"

_PROJECTOR_CONFIG = """embeddings {
  tensor_name: "vectors"
  tensor_path: "vectors.tsv"
  metadata_path: "keys.tsv"
}
"""

# Takes keys and their [len(keys), dim] vectors. Returns one record per key, with its terminator.
_RecordEncoder = Callable[[pa.Array, np.ndarray], pa.Array]


def write_word2vec_text(vectors: KeyedMatrix, output: Output, with_header: bool = True) -> None:
    """Write word2vec's text format, or GloVe's, which is the same without the header line."""
    _write_records(vectors, output, _encode_text_lines, _INVALID_WORD2VEC_KEY_PATTERN, with_header)


def write_word2vec_binary(vectors: KeyedMatrix, output: Output) -> None:
    """Write word2vec's binary format, in which each key is followed by raw float32 values."""
    _write_records(
        vectors, output, _encode_binary_records, _INVALID_WORD2VEC_KEY_PATTERN, with_header=True
    )


def write_projector(vectors: KeyedMatrix, output: Output) -> None:
    """Write a directory that `tensorboard --logdir` shows in its embedding projector."""
    keys_output = output.with_path(output.path / "keys.tsv")
    _write_records(vectors, keys_output, _encode_key_lines, _INVALID_PROJECTOR_KEY_PATTERN)

    vectors_output = output.with_path(output.path / "vectors.tsv")
    _write_records(vectors, vectors_output, _encode_vector_lines, _INVALID_PROJECTOR_KEY_PATTERN)

    config_output = output.with_path(output.path / "projector_config.pbtxt")
    with config_output.stage_local_part() as local_path:
        local_path.write_text(_PROJECTOR_CONFIG if output.communicator.is_rank_zero else "")


def _encode_text_lines(keys: pa.Array, rows: np.ndarray) -> pa.Array:
    return _concatenate_strings(keys.cast(pa.string()), " ", _format_vectors(rows, " "), "\n")


def _encode_binary_records(keys: pa.Array, rows: np.ndarray) -> pa.Array:
    row_type = pa.binary(rows[0].nbytes)
    raw_rows = pa.Array.from_buffers(row_type, len(rows), [None, pa.py_buffer(rows)])
    fields = [keys.cast(pa.binary()), b" ", raw_rows.cast(pa.binary()), b"\n"]
    separator = b""
    return pc.binary_join_element_wise(*fields, separator)


def _encode_key_lines(keys: pa.Array, rows: np.ndarray) -> pa.Array:
    return _concatenate_strings(keys.cast(pa.string()), "\n")


def _encode_vector_lines(keys: pa.Array, rows: np.ndarray) -> pa.Array:
    return _concatenate_strings(_format_vectors(rows, "\t"), "\n")


def _concatenate_strings(*fields: pa.Array | str) -> pa.Array:
    separator = ""
    return pc.binary_join_element_wise(*fields, separator)


def _format_vectors(rows: np.ndarray, separator: str) -> pa.Array:
    # Arrow prints the shortest decimal representation that parses back to the same float.
    return pc.binary_join(to_vector_column(rows).cast(pa.list_(pa.string())), separator)


def _write_records(
    vectors: KeyedMatrix,
    output: Output,
    encode_records: _RecordEncoder,
    invalid_key_pattern: str,
    with_header: bool = False,
) -> None:
    """Encode chunks on background threads, and write them with the suffix's compression, if any."""

    def encode_chunk(chunk: tuple[pa.Array, np.ndarray]) -> pa.Array:
        keys, rows = chunk
        return encode_records(keys, rows)

    chunks = _iterate_validated_chunks(vectors, output, invalid_key_pattern)
    thread_count = min(pa.cpu_count(), _MAX_ENCODER_THREADS)
    with output.stage_local_part() as local_path, xopen(local_path, "wb", threads=0) as file:
        if with_header and output.communicator.is_rank_zero:
            file.write(b"%d %d\n" % (len(vectors), vectors.dim))
        for records in map_with_prefetch(encode_chunk, chunks, thread_count):
            _, record_bytes = get_string_buffers(records)
            file.write(record_bytes.data)


def _iterate_validated_chunks(
    vectors: KeyedMatrix, output: Output, invalid_key_pattern: str
) -> Iterator[tuple[pa.Array, np.ndarray]]:
    """Yield this rank's (keys, vectors) chunks, and raise a `UserError` at an invalid key."""
    rows_per_chunk = _VALUES_PER_CHUNK // vectors.dim
    for keys, rows in vectors.iterate_blocks(output.communicator):
        invalid_keys = keys.filter(pc.match_substring_regex(keys, invalid_key_pattern))
        if len(invalid_keys) > 0:
            raise UserError(
                f"The key {invalid_keys[0].as_py()!r} has white space that this format cannot "
                "hold. Use --format parquet or npy."
            )

        for start in range(0, len(rows), rows_per_chunk):
            stop = start + rows_per_chunk
            yield keys[start:stop], rows[start:stop]
