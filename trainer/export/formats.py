"""Exporting vectors: selecting the format, writing it, and measuring what a lossy export loses."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ...sharding.errors import UserError, suggest_alternative
from .array_formats import write_npy_export, write_parquet_export, write_safetensors_export
from .codecs import Codec, Quantization
from .faiss_index import write_faiss_export
from .fasttext_file import write_fasttext
from .matrix import KeyedMatrix
from .output import Output
from .recall import SearchFunction, create_decoded_search, measure_recall
from .text_formats import write_projector, write_word2vec_binary, write_word2vec_text
from .views import TransformedMatrix, drop_vacant_ids

_QUANTIZER_SAMPLE_ROWS = 1 << 16
_FLOAT32_BYTES = 4

_FLOAT_WRITERS: dict[str, Callable[[KeyedMatrix, Output], None]] = {
    "word2vec": write_word2vec_text,
    "word2vec-bin": write_word2vec_binary,
    "glove": partial(write_word2vec_text, with_header=False),
    "fasttext": write_fasttext,
    "projector": write_projector,
    "parquet": write_parquet_export,
    "safetensors": write_safetensors_export,
}
_QUANTIZING_WRITERS = {"npy": write_npy_export, "faiss": write_faiss_export}
_VECTOR_FORMATS = [*_FLOAT_WRITERS, *_QUANTIZING_WRITERS]

# These hold several tables and have their own entry points. They appear here only in suggestions.
_MODEL_FORMATS = ["serving", "torchrec"]

# In these formats a row's index is its id, so the rows of vacant ids are written too.
_ID_PRESERVING_FORMATS = ("npy", "safetensors")

_FORMATS_BY_SUFFIX = {
    ".txt": "word2vec",
    ".vec": "word2vec",
    ".npy": "npy",
    ".parquet": "parquet",
    ".faiss": "faiss",
    ".safetensors": "safetensors",
}


@dataclass(frozen=True)
class VectorTransform:
    """The transformations that an export applies to each vector, in the order of these fields.

    Attributes:
        dim: The number of leading values to retain, or None for all of them.
        normalize: Whether to scale each vector to unit L2 norm.
        quantize: The codec to compress the vectors with, or None for float32.
    """

    dim: int | None = None
    normalize: bool = False
    quantize: Quantization | None = None

    def create_view(self, vectors: KeyedMatrix) -> KeyedMatrix:
        """Return a view with `dim` and `normalize` applied. The format's writer quantizes."""
        if self.dim or self.normalize:
            return TransformedMatrix(vectors, self.dim, self.normalize)
        return vectors


def export_vectors(
    source: KeyedMatrix,
    output: Output,
    format_name: str | None = None,
    transform: VectorTransform | None = None,
) -> dict[str, float]:
    """Write vectors in the format of another tool. Collective, and atomic for each file.

    Args:
        source: The vectors to export.
        output: The path to write, and the ranks that write it.
        format_name: The value of `--format`, or None to infer it from the path's suffix.
        transform: The truncation, normalization and quantization to apply, if any.

    Returns:
        An empty dict if the export is lossless. Otherwise the metrics of `measure_recall`, with
        "bytes", the size of the export, and "exact_bytes", the size of `source` in float32.
    """
    transform = transform or VectorTransform()
    format_name = format_name or _infer_format(output.path, source)
    if format_name is None or format_name not in _VECTOR_FORMATS:
        hint = suggest_alternative(format_name or "", [*_VECTOR_FORMATS, *_MODEL_FORMATS])
        raise UserError(f"Give a --format for {output.path}. {hint}")
    if transform.quantize and format_name not in _QUANTIZING_WRITERS:
        raise UserError(f"--quantize needs the format npy or faiss, not {format_name}.")

    if format_name not in _ID_PRESERVING_FORMATS:
        source = drop_vacant_ids(source, output.communicator)
    if format_name == "faiss":
        transform = replace(transform, normalize=True)
    vectors = transform.create_view(source)
    search, paths = _write_vectors(vectors, output, format_name, transform.quantize)

    if not transform.quantize and vectors.dim == source.dim:
        return {}
    sizes = {
        "bytes": sum(_get_size_in_bytes(path) for path in paths),
        "exact_bytes": _FLOAT32_BYTES * len(source) * source.dim,
    }
    return measure_recall(source, search, output.communicator) | sizes


def _infer_format(path: Path, vectors: KeyedMatrix) -> str | None:
    """Return the format of the last known suffix, so that a.txt.gz selects word2vec."""
    formats_by_suffix = _FORMATS_BY_SUFFIX | {".bin": vectors.BIN_FORMAT}
    for suffix in reversed(path.suffixes):
        if suffix in formats_by_suffix:
            return formats_by_suffix[suffix]
    return None


def _write_vectors(
    vectors: KeyedMatrix, output: Output, format_name: str, quantization: Quantization | None
) -> tuple[SearchFunction, list[Path]]:
    """Write the export. Return a search over it, and the paths that count toward its size."""
    # Without quantization a codec needs only the dimension, which one row provides.
    sample_size = _QUANTIZER_SAMPLE_ROWS if quantization else 1
    if format_name in _QUANTIZING_WRITERS:
        sample = vectors.read_vectors(vectors.sample_ids(sample_size))
        return _QUANTIZING_WRITERS[format_name](vectors, sample, quantization, output)

    _FLOAT_WRITERS[format_name](vectors, output)
    identity_codec = Codec(vectors.read_vectors(vectors.sample_ids(sample_size)))
    return create_decoded_search(vectors, identity_codec, output.communicator), [output.path]


def _get_size_in_bytes(path: Path) -> int:
    """Return the size of a file, or the total size of the files in a directory."""
    files = list(path.glob("*")) or [path]
    return sum(file.stat().st_size for file in files)
