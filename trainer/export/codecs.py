"""Quantization codecs, which compress float32 vectors for an export."""

from typing import Any, Literal

import numpy as np

from ...sharding.errors import UserError

Quantization = Literal["fp16", "int8", "binary", "pq"]
NamedArrays = dict[str, np.ndarray]

# Product quantization replaces each subvector of 8 values with the one-byte index of a centroid.
PQ_CODE_BITS = 8
_PQ_CENTROID_COUNT = 1 << PQ_CODE_BITS
_PQ_SUBVECTOR_DIM = 8

_INT8_MAX = 127
_MIN_MAGNITUDE = 1e-30  # Avoids division by zero for a zero vector.


class Codec:
    """The identity codec, and the base class of the quantizing ones.

    Args:
        sample: Vectors of shape [count, dim], to which a subclass fits its parameters.

    Attributes:
        parameters: The fitted arrays that all rows have in common. Their names are part of the
            names of the exported files, as are those that `encode_rows` returns.
    """

    def __init__(self, sample: np.ndarray) -> None:
        self.dim = sample.shape[1]
        self.parameters: NamedArrays = {}

    def encode_rows(self, rows: np.ndarray) -> NamedArrays:
        """Encode [count, dim] vectors as "codes", and any other arrays with one entry per row."""
        return {"codes": rows}

    def decode_rows(self, encoded: NamedArrays) -> np.ndarray:
        """Reconstruct approximate float32 vectors of shape [count, dim]."""
        return encoded["codes"].astype(np.float32, copy=False)

    def transform_queries(self, queries: np.ndarray) -> np.ndarray:
        """Convert [count, dim] queries to the form that is compared with decoded rows."""
        return queries


class Float16Codec(Codec):
    """IEEE half precision."""

    def encode_rows(self, rows: np.ndarray) -> NamedArrays:
        max_magnitude = np.abs(rows).max()
        if max_magnitude > np.finfo(np.float16).max:
            raise UserError(
                f"A value of magnitude {max_magnitude:g} is too large for --quantize fp16. "
                "Add --normalize."
            )
        return {"codes": rows.astype(np.float16)}


class Int8Codec(Codec):
    """Symmetric 8-bit quantization with one scale per row."""

    def encode_rows(self, rows: np.ndarray) -> NamedArrays:
        step_sizes = np.abs(rows).max(1, keepdims=True).clip(_MIN_MAGNITUDE) / _INT8_MAX
        codes = np.rint(rows / step_sizes)
        # The scale preserves each row's norm, so inner products of unit vectors rank as cosines do.
        scales = np.linalg.norm(rows, axis=1) / np.linalg.norm(codes, axis=1).clip(1)
        return {"codes": codes.astype(np.int8), "scales": scales}

    def decode_rows(self, encoded: NamedArrays) -> np.ndarray:
        return encoded["codes"] * encoded["scales"][:, None]


class BinaryCodec(Codec):
    """One bit per value: whether it exceeds the mean of its dimension.

    The threshold is the mean rather than zero because a bit that is equal in most vectors carries
    no information.
    """

    def __init__(self, sample: np.ndarray) -> None:
        super().__init__(sample)
        self._center = sample.mean(0)
        self.parameters = {"centre": self._center}

    def encode_rows(self, rows: np.ndarray) -> NamedArrays:
        return {"codes": np.packbits(rows > self._center, axis=1)}

    def decode_rows(self, encoded: NamedArrays) -> np.ndarray:
        """Map the bits 0 and 1 to -1.0 and 1.0."""
        return np.unpackbits(encoded["codes"], axis=1, count=self.dim) * np.float32(2) - 1

    def transform_queries(self, queries: np.ndarray) -> np.ndarray:
        """Binarize the queries too, so that cosine similarity ranks as Hamming distance does."""
        return self.decode_rows(self.encode_rows(queries))


class ProductQuantizationCodec(Codec):
    """Product quantization by FAISS, with a codebook of shape [dim / 8, 256, 8]."""

    def __init__(self, sample: np.ndarray) -> None:
        super().__init__(sample)
        faiss = import_faiss()
        self._quantizer = faiss.ProductQuantizer(self.dim, count_subvectors(sample), PQ_CODE_BITS)
        self._quantizer.cp.min_points_per_centroid = 1  # Silences a warning about small tables.
        self._quantizer.train(sample)

        centroids = faiss.vector_to_array(self._quantizer.centroids)
        self.parameters = {"codebook": centroids.reshape(-1, _PQ_CENTROID_COUNT, _PQ_SUBVECTOR_DIM)}

    def encode_rows(self, rows: np.ndarray) -> NamedArrays:
        return {"codes": self._quantizer.compute_codes(rows)}

    def decode_rows(self, encoded: NamedArrays) -> np.ndarray:
        return self._quantizer.decode(encoded["codes"])


CODECS: dict[Quantization | None, type[Codec]] = {
    None: Codec,
    "fp16": Float16Codec,
    "int8": Int8Codec,
    "binary": BinaryCodec,
    "pq": ProductQuantizationCodec,
}


def count_subvectors(sample: np.ndarray) -> int:
    """Return the number of subvectors, and thus of bytes, per product-quantized vector.

    Raises:
        UserError: If `sample`, of shape [count, dim], cannot train a product quantizer.
    """
    row_count, dim = sample.shape
    if dim % _PQ_SUBVECTOR_DIM != 0 or row_count < _PQ_CENTROID_COUNT:
        raise UserError(
            f"--quantize pq needs {_PQ_CENTROID_COUNT} vectors or more, with a dimension that is a "
            f"multiple of {_PQ_SUBVECTOR_DIM}; got {row_count:,} vectors of dimension {dim}. "
            "--dim truncates them."
        )
    return dim // _PQ_SUBVECTOR_DIM


def import_faiss() -> Any:
    """Import the optional `faiss` module, or raise a `UserError` that says how to install it."""
    try:
        import faiss
    except ImportError:
        raise UserError("This export needs the `faiss` extra: pip install faiss-cpu") from None
    return faiss
