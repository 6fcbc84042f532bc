"""Writing a FAISS index for search by cosine similarity."""

from pathlib import Path
from typing import Any

import numpy as np

from .codecs import PQ_CODE_BITS, BinaryCodec, Quantization, count_subvectors, import_faiss
from .matrix import KeyedMatrix
from .output import Output
from .recall import SearchFunction
from .sidecar_files import write_sidecar_files

_BITS_PER_BYTE = 8
_INDEX_FACTORY_NAMES = {None: "Flat", "fp16": "SQfp16", "int8": "SQ8"}


def write_faiss_export(
    vectors: KeyedMatrix, sample: np.ndarray, quantization: Quantization | None, output: Output
) -> tuple[SearchFunction, list[Path]]:
    """Write a FAISS index, with sidecar files. Collective.

    FAISS builds an index in memory, so rank 0 builds and searches it alone.

    Args:
        vectors: The vectors to export, which must have unit L2 norm.
        sample: Vectors of shape [count, dim] to train the quantizer on.
        quantization: The kind of quantizer, or None for float32.
        output: The path of the index.

    Returns:
        A search over the index, and the paths of the index and of its codec's parameters.
    """
    communicator = output.communicator
    binary_codec = BinaryCodec(sample) if quantization == "binary" else None
    parameters = binary_codec.parameters if binary_codec else {}

    with write_sidecar_files(output, vectors, parameters) as parameter_paths:
        index = _FaissIndex(sample, quantization, binary_codec)
        with output.stage_file() as temporary_path:
            communicator.run_on_rank_zero(lambda: index.build_and_save(vectors, temporary_path))

    def search_index(query_ids: np.ndarray, count: int) -> np.ndarray:
        return communicator.run_on_rank_zero(
            lambda: index.search_ids(vectors.read_vectors(query_ids), count)
        )

    return search_index, [output.path, *parameter_paths]


class _FaissIndex:
    """One interface to FAISS's float indexes and its binary index, which takes packed bits."""

    def __init__(
        self,
        sample: np.ndarray,
        quantization: Quantization | None,
        binary_codec: BinaryCodec | None,
    ) -> None:
        self._faiss = import_faiss()
        self._sample = sample
        self._binary_codec = binary_codec
        self._index = self._create_index(quantization)

    def _create_index(self, quantization: Quantization | None) -> Any:
        faiss = self._faiss
        dim = self._sample.shape[1]
        if quantization == "binary":
            code_bytes = self._convert_rows(self._sample[:1]).shape[1]
            return faiss.IndexBinaryFlat(_BITS_PER_BYTE * code_bytes)

        if quantization == "pq":
            # Reconstructed vectors are shorter than the originals by varying amounts. That distorts
            # L2 distance, this index's default metric, less than it distorts the inner product.
            index = faiss.IndexPQ(dim, count_subvectors(self._sample), PQ_CODE_BITS)
            index.pq.cp.min_points_per_centroid = 1  # Silences a warning about small tables.
            return index

        factory_name = _INDEX_FACTORY_NAMES[quantization]
        return faiss.index_factory(dim, factory_name, faiss.METRIC_INNER_PRODUCT)

    def _convert_rows(self, rows: np.ndarray) -> np.ndarray:
        if self._binary_codec:
            return self._binary_codec.encode_rows(rows)["codes"]
        return rows

    def build_and_save(self, vectors: KeyedMatrix, path: Path) -> None:
        self._index.train(self._convert_rows(self._sample))
        for _, rows in vectors.iterate_blocks():
            self._index.add(self._convert_rows(rows))

        faiss = self._faiss
        write_index = faiss.write_index_binary if self._binary_codec else faiss.write_index
        with path.open("wb") as file:
            write_index(self._index, faiss.PyCallbackIOWriter(file.write))

    def search_ids(self, queries: np.ndarray, count: int) -> np.ndarray:
        """Return the ids of each query's nearest neighbors, with shape [len(queries), count]."""
        _, ids = self._index.search(self._convert_rows(queries), count)
        return ids
