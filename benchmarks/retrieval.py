"""`two_tower` and its Matryoshka prefixes on Gowalla, compared with implicit's ALS and BPR."""

import argparse
import gzip
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits

from benchmarks.harness import print_figures, read_summary, run_shardvec
from shardvec import Embeddings

_DIM = 64
_PREFIX_DIM = 16
_TOP_K = 20
_USERS_PER_BLOCK = 2048


def read_lightgcn_pairs(path: Path) -> np.ndarray:
    """Return (user, item) rows from a gzipped file in which a line is a user and their items."""
    pairs = []
    with gzip.open(path, "rt") as file:
        for line in file:
            user, *items = line.split()
            pairs += [(user, item) for item in items]
    return np.array(pairs, int)


def build_interaction_matrix(pairs: np.ndarray, shape: tuple[int, int]) -> csr_matrix:
    return csr_matrix((np.ones(len(pairs), np.float32), pairs.T), shape)


def compute_recall(
    user_vectors: np.ndarray, item_vectors: np.ndarray, seen: csr_matrix, relevant: csr_matrix
) -> float:
    """Return the mean recall@20 of the users who have test items, without Shardvec's code.

    Args:
        user_vectors: Of shape [users, dim].
        item_vectors: Of shape [items, dim].
        seen: The training pairs, of shape [users, items], which are never retrieved.
        relevant: The test pairs, of the same shape.
    """
    recalls = []
    for start in range(0, len(user_vectors), _USERS_PER_BLOCK):
        block = slice(start, start + _USERS_PER_BLOCK)
        scores = user_vectors[block] @ item_vectors.T
        scores[seen[block].nonzero()] = -np.inf
        top_items = scores.argpartition(-_TOP_K)[:, -_TOP_K:]

        block_relevant = relevant[block]
        hit_counts = block_relevant[np.arange(len(scores))[:, None], top_items].sum(1).A1
        relevant_counts = block_relevant.sum(1).A1
        has_test_items = relevant_counts > 0
        recalls.append(hit_counts[has_test_items] / relevant_counts[has_test_items])
    return float(np.concatenate(recalls).mean())


def normalize_prefixes(vectors: np.ndarray, dim: int) -> np.ndarray:
    """Return the first `dim` components of each row, scaled to unit length."""
    prefixes = vectors[:, :dim]
    return prefixes / np.linalg.norm(prefixes, axis=1, keepdims=True)


def create_peers() -> Iterator[tuple[str, Any]]:
    """Yield the name of each of implicit's models, and the untrained model."""
    from implicit.cpu.als import AlternatingLeastSquares
    from implicit.cpu.bpr import BayesianPersonalizedRanking

    for iterations in (3, 6, 15):
        als = AlternatingLeastSquares(_DIM, regularization=60, alpha=60, iterations=iterations)
        yield f"ALS, {iterations} iterations", als
    bpr = BayesianPersonalizedRanking(
        _DIM, learning_rate=0.05, regularization=0.003, iterations=300
    )
    yield "BPR, 300 iterations", bpr


def benchmark_peers(seen: csr_matrix, relevant: csr_matrix) -> None:
    for name, peer in create_peers():
        started = time.monotonic()
        with threadpool_limits(1, "blas"):  # as implicit recommends, since it runs its own threads
            peer.fit(seen, show_progress=False)
        seconds = time.monotonic() - started
        recall = compute_recall(peer.user_factors, peer.item_factors, seen, relevant)
        print_figures(name, train_s=seconds, recall=recall)


def benchmark_two_tower(
    train_pairs: np.ndarray, seen: csr_matrix, relevant: csr_matrix, overrides: list[str]
) -> None:
    with tempfile.TemporaryDirectory() as directory:
        log = Path(directory, "log.parquet")
        run_dir = Path(directory, "run")
        pq.write_table(pa.table({"user": train_pairs[:, 0], "item": train_pairs[:, 1]}), log)
        settings = [f"data.train={log}", "data.user=user", "data.item=item", f"run_dir={run_dir}"]
        training = run_shardvec("train", "two_tower", *settings, *overrides)

        user_count, item_count = seen.shape
        user_vectors = Embeddings(run_dir, "user")[range(user_count)]
        item_vectors = Embeddings(run_dir, "item")[range(item_count)]
        figures = {"train_s": read_summary(run_dir)["train_seconds"], "whole_s": training.seconds}
        for dim in (_DIM, _PREFIX_DIM):
            user_prefixes = normalize_prefixes(user_vectors, dim)
            item_prefixes = normalize_prefixes(item_vectors, dim)
            figures[f"recall_{dim}"] = compute_recall(user_prefixes, item_prefixes, seen, relevant)
        print_figures("two_tower", **figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="with LightGCN's train.txt.gz and test.txt.gz")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()

    train_pairs = read_lightgcn_pairs(options.directory / "train.txt.gz")
    test_pairs = read_lightgcn_pairs(options.directory / "test.txt.gz")
    user_count, item_count = train_pairs.max(axis=0) + 1
    seen = build_interaction_matrix(train_pairs, (user_count, item_count))
    relevant = build_interaction_matrix(test_pairs, (user_count, item_count))

    if not options.no_peers:
        benchmark_peers(seen, relevant)
    benchmark_two_tower(train_pairs, seen, relevant, options.settings)


if __name__ == "__main__":
    main()
