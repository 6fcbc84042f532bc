"""Each lossy export is decoded as the manual describes, and its reported recall is recomputed."""

import json

import faiss
import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics.pairwise import cosine_similarity

from shardvec.trainer.export.formats import VectorTransform
from shardvec.trainer.export.matrix import InMemoryMatrix
from tests.support import export_to_path

ROW_COUNT = 600
DIM = 64
NEIGHBOR_COUNT = 10


def generate_rows():
    """Return a matrix of rank 6 plus noise, whose rows have distinct nearest neighbors."""
    random = np.random.default_rng(0)
    low_rank = random.normal(size=(ROW_COUNT, 6)) @ random.normal(size=(6, DIM))
    return (low_rank + random.normal(size=(ROW_COUNT, DIM))).astype(np.float32)


ROWS = generate_rows()
KEYS = [f"key {index}" for index in range(ROW_COUNT)]


def export_rows(path, **transform_options):
    """Export `ROWS`, and return the metrics that the export reports."""
    matrix = InMemoryMatrix(pa.array(KEYS), ROWS)
    return export_to_path(matrix, path, None, VectorTransform(**transform_options))


def find_top_neighbors(scores):
    """Return each row's best columns of the [rows, rows] `scores`, without the row itself."""
    scores = scores.astype(float)
    np.fill_diagonal(scores, -np.inf)
    return np.argsort(-scores)[:, :NEIGHBOR_COUNT]


def compute_recall(scores):
    """Return the fraction of the exact neighbors that ranking by `scores` retrieves."""
    exact = find_top_neighbors(cosine_similarity(ROWS))
    retrieved = find_top_neighbors(scores)
    hit_counts = [
        len(set(expected) & set(actual)) for expected, actual in zip(exact, retrieved, strict=True)
    ]
    return np.mean(hit_counts) / NEIGHBOR_COUNT


def assert_reported_sizes(metrics, directory, compression_ratio):
    assert metrics["exact_bytes"] == ROWS.nbytes
    assert np.load(directory / "vectors.npy").nbytes == ROWS.nbytes / compression_ratio
    assert metrics["bytes"] == sum(path.stat().st_size for path in directory.glob("*.npy"))


def assert_reported_recall(metrics, queries, decoded_rows, min_recall, tolerance=0.001):
    assert min_recall < metrics["recall@10"] <= metrics["rescored_recall@10"]
    expected = compute_recall(cosine_similarity(queries, decoded_rows))
    assert metrics["recall@10"] == pytest.approx(expected, abs=tolerance)


def test_an_fp16_export_has_the_reported_size_and_recall(tmp_path):
    metrics = export_rows(tmp_path / "vectors.npy", quantize="fp16")

    assert_reported_sizes(metrics, tmp_path, compression_ratio=2)
    assert_reported_recall(metrics, ROWS, np.load(tmp_path / "vectors.npy"), min_recall=0.99)


def test_an_int8_export_preserves_norms_and_has_the_reported_size_and_recall(tmp_path):
    metrics = export_rows(tmp_path / "vectors.npy", quantize="int8")

    scales = np.load(tmp_path / "vectors.scales.npy")
    decoded_rows = np.load(tmp_path / "vectors.npy") * scales[:, None]
    np.testing.assert_allclose(decoded_rows, ROWS, atol=0.1)
    np.testing.assert_allclose(
        np.linalg.norm(decoded_rows, axis=1), np.linalg.norm(ROWS, axis=1), rtol=1e-5
    )
    assert_reported_sizes(metrics, tmp_path, compression_ratio=4)
    assert_reported_recall(metrics, ROWS, decoded_rows, min_recall=0.98)


def test_a_binary_export_has_the_reported_size_and_recall(tmp_path):
    metrics = export_rows(tmp_path / "vectors.npy", quantize="binary")

    bits = np.unpackbits(np.load(tmp_path / "vectors.npy"), axis=1)
    center = np.load(tmp_path / "vectors.centre.npy")
    assert np.array_equal(bits, center < ROWS)
    assert_reported_sizes(metrics, tmp_path, compression_ratio=32)
    # Hamming distances have many ties, which the export may break differently.
    signs = bits - 0.5
    assert_reported_recall(metrics, signs, signs, min_recall=0.3, tolerance=0.02)


def test_a_product_quantized_export_has_the_reported_size_and_recall(tmp_path):
    metrics = export_rows(tmp_path / "vectors.npy", normalize=True, quantize="pq")

    codes = np.load(tmp_path / "vectors.npy")  # [rows, subspaces]
    codebook = np.load(tmp_path / "vectors.codebook.npy")  # [subspaces, centroids, 8]
    decoded_rows = codebook[np.arange(DIM // 8), codes].reshape(-1, DIM)
    assert_reported_sizes(metrics, tmp_path, compression_ratio=32)
    assert_reported_recall(metrics, ROWS, decoded_rows, min_recall=0.5)


def test_a_truncated_export_has_the_reported_size_and_recall(tmp_path):
    metrics = export_rows(tmp_path / "vectors.npy", dim=16, normalize=True)

    assert_reported_sizes(metrics, tmp_path, compression_ratio=4)
    assert_reported_recall(metrics, ROWS[:, :16], np.load(tmp_path / "vectors.npy"), min_recall=0.3)


@pytest.mark.parametrize("quantize", [None, "fp16", "int8", "binary", "pq"])
def test_a_search_with_faiss_has_the_reported_recall(tmp_path, quantize):
    path = tmp_path / "vectors.faiss"
    metrics = export_rows(path, quantize=quantize)

    queries = ROWS / np.linalg.norm(ROWS, axis=1, keepdims=True)
    if quantize == "binary":
        queries = np.packbits(queries > np.load(tmp_path / "vectors.centre.npy"), axis=1)
        index = faiss.read_index_binary(str(path))
    else:
        index = faiss.read_index(str(path))
    _, ranked_ids = index.search(queries, ROW_COUNT)

    ranks = ranked_ids.argsort()
    reported_recall = metrics.get("recall@10", 1)  # a lossless export reports none
    assert compute_recall(-ranks) == pytest.approx(reported_recall, abs=0.005)
    assert json.loads((tmp_path / "vectors.keys.json").read_text()) == KEYS
