"""Whether the rare keys of a large vocabulary are learned as well on several ranks as on one.

The corpus has small clusters of rare keys that occur only together. The figure is the fraction of
a key's nearest neighbors that are in its cluster.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import print_figures, run_shardvec
from benchmarks.zipf_data import sample_zipf
from shardvec import Embeddings

_CLUSTER_SIZE = 5
_OCCURRENCES_PER_KEY = 8
_FILLER_VOCABULARY_SIZE = 100_000
_QUERY_COUNT = 300


def write_cluster_corpus(path: Path, key_count: int) -> None:
    """A line has one cluster's keys, each followed by a filler word that is drawn by Zipf's law."""
    generator = np.random.default_rng(0)
    cluster_count = key_count // _CLUSTER_SIZE
    line_clusters = generator.permutation(cluster_count * _OCCURRENCES_PER_KEY) % cluster_count
    with path.open("w") as file:
        for cluster in line_clusters:
            fillers = sample_zipf(generator, _FILLER_VOCABULARY_SIZE, _CLUSTER_SIZE)
            members = generator.permutation(_CLUSTER_SIZE)
            pairs = zip(members, fillers, strict=True)
            line = " ".join(f"k{cluster}_{member} {filler}" for member, filler in pairs)
            file.write(line + "\n")


def compute_cluster_recall(run_dir: Path) -> float:
    with Embeddings(run_dir) as vectors:
        hits = [
            key.startswith(f"k{cluster}_")
            for cluster in range(_QUERY_COUNT)
            for key, _ in vectors.neighbors(f"k{cluster}_0", _CLUSTER_SIZE - 1)
        ]
    return float(np.mean(hits))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=1_000_000)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 8])
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as directory:
        corpus = Path(directory, "text")
        write_cluster_corpus(corpus, options.keys)
        for rank_count in options.ranks:
            run_dir = Path(directory, str(rank_count))
            settings = [f"data.train={corpus}", f"data.cache={directory}", f"run_dir={run_dir}"]
            run_shardvec("train", "sgns", *settings, "--nproc", rank_count)
            print_figures(f"{rank_count} rank(s)", cluster_recall=compute_cluster_recall(run_dir))


if __name__ == "__main__":
    main()
