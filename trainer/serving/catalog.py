"""The item catalog of a serving export."""

from pathlib import Path

import numpy as np

from ..arrays import iterate_array_blocks
from ..export.codecs import import_faiss
from .description import CATALOG_FILE, FAISS_INDEX_FILE

_MIN_QUANTIZED_ITEMS = 1 << 13
_MAX_QUANTIZED_DIM = 256
_TRAINING_ROWS = 1 << 13
_BLOCK_ROWS = 1 << 18


def map_item_vectors(directory: Path) -> np.ndarray:
    """Memory-map the items' vectors, float32, [ids, dim]."""
    return np.load(directory / CATALOG_FILE, mmap_mode="r").view(np.ndarray)


def write_faiss_index(directory: Path) -> None:
    """Write a FAISS index of the items' vectors, with 4 bits for each value if there are many.

    The index is approximate, so `Scorer` does not use it. It is part of format 3, and release
    0.5.0 needs it to open a large catalog.
    """
    faiss = import_faiss()
    vectors = map_item_vectors(directory)
    item_count, dim = vectors.shape

    is_quantized = item_count >= _MIN_QUANTIZED_ITEMS and dim <= _MAX_QUANTIZED_DIM
    index_type = f"PQ{dim}x4fs" if is_quantized else "Flat"
    index = faiss.index_factory(dim, index_type, faiss.METRIC_INNER_PRODUCT)
    index.train(np.ascontiguousarray(vectors[:: item_count // _TRAINING_ROWS + 1]))
    for block in iterate_array_blocks(vectors, _BLOCK_ROWS):
        index.add(np.ascontiguousarray(block))

    with (directory / FAISS_INDEX_FILE).open("wb") as file:
        faiss.write_index(index, faiss.PyCallbackIOWriter(file.write))
