"""A word model and its peers, with the shipped settings. gensim evaluates all the vectors."""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from gensim.models import KeyedVectors

from benchmarks.harness import print_figures, read_summary, read_throughput, run_shardvec
from benchmarks.word_peers import PeerResult, train_fasttext, train_gensim, train_glove
from shardvec import Embeddings
from shardvec.trainer.config.base import Config
from shardvec.trainer.models.registry import load_model

_ANALOGY_VOCABULARY_SIZE = 30_000  # the most frequent words


def add_word_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("corpus", type=Path, help="uncompressed, tokenized text, as the peers need")
    parser.add_argument("kind")
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--analogies", type=Path, help="a file of analogy questions")
    parser.add_argument(
        "--pairs", type=Path, nargs="+", default=[], help="files of word pairs with similarities"
    )


def evaluate_vectors(vectors: KeyedVectors, options: argparse.Namespace) -> dict[str, float]:
    """Return Spearman's correlation for each file of `--pairs`, and the analogy accuracy."""
    scores = {}
    for path in options.pairs:
        _, spearman, _ = vectors.evaluate_word_pairs(path)
        scores[path.stem] = spearman.statistic
    if options.analogies:
        accuracy, _ = vectors.evaluate_word_analogies(options.analogies, _ANALOGY_VOCABULARY_SIZE)
        scores["analogy"] = accuracy
    return scores


def select_peers(options: argparse.Namespace) -> dict[str, Callable[[Config], PeerResult]]:
    if options.no_peers:
        return {}
    if options.kind == "glove":
        return {"Stanford": partial(train_glove, program_directory=options.glove)}
    if options.kind == "fasttext":
        return {"gensim": train_gensim, "fastText": train_fasttext}
    return {"gensim": train_gensim}


def benchmark_shardvec(settings: list[str], rank_count: int, options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as run_dir:
        training = run_shardvec(
            "train", options.kind, *settings, f"run_dir={run_dir}", "--nproc", rank_count
        )
        summary = read_summary(Path(run_dir))
        request_counts = summary["row_requests_by_rank"]
        print_figures(
            f"shardvec, {rank_count} rank(s)",
            examples_per_s=read_throughput(Path(run_dir)),
            train_s=summary["train_seconds"],
            whole_s=training.seconds,
            busiest_rank=max(request_counts) / max(np.mean(request_counts), 1),
            **evaluate_vectors(Embeddings(run_dir).to_gensim(), options),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_word_arguments(parser)
    parser.add_argument("--glove", type=Path, help="the directory with Stanford's GloVe programs")
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()
    settings = [f"data.train={options.corpus}", "train.device=cpu", *options.settings]

    for name, train_peer in select_peers(options).items():
        result = train_peer(load_model(options.kind, [*settings, "run_dir=unused"]).config)
        print_figures(
            name,
            train_s=result.train_seconds,
            whole_s=result.total_seconds,
            **evaluate_vectors(result.vectors, options),
        )
    for rank_count in options.ranks:
        benchmark_shardvec(settings, rank_count, options)


if __name__ == "__main__":
    main()
