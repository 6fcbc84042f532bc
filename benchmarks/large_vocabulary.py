"""Whether preparation's memory is bounded, and a step's time independent of the vocabulary size.

It compares two synthetic corpora, of which one has ten times the words and vocabulary size.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.harness import print_figures, run_shardvec
from benchmarks.zipf_data import write_zipf_corpus
from shardvec import Embeddings
from shardvec.launch.worker import STOPPED
from shardvec.trainer.runs.run_directory import RunDirectory

_STEP_COUNT = 50
_WORDS_PER_VOCABULARY_ENTRY = 12


def benchmark_corpus(word_count: int, directory: Path) -> None:
    corpus = directory / "text"
    run = RunDirectory(directory / "run")
    write_zipf_corpus(corpus, word_count, word_count // _WORDS_PER_VOCABULARY_ENTRY)

    settings = [f"data.train={corpus}", f"run_dir={run.path}", "data.min_count=1"]
    preparation = run_shardvec("prepare", "sgns", *settings)
    settings += ["train.batch_size=100000", f"train.stop_at_step={_STEP_COUNT}"]
    training = run_shardvec("train", "sgns", *settings, "--nproc=2", status=STOPPED)

    print_figures(
        f"{word_count:,} words, {len(Embeddings(run.path)):,} distinct",
        prepare_s=preparation.seconds,
        prepare_gb=preparation.peak_gb,
        train_gb=training.peak_gb,
        words_per_s=run.read_metrics()[-1]["examples_per_second"],
        inspect_s=run_shardvec("inspect", run.path).seconds,
        neighbors_s=run_shardvec("neighbors", run.path, "7").seconds,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--words", type=int, default=170_000_000, help="in the larger corpus")
    options = parser.parse_args()
    for word_count in (options.words // 10, options.words):
        with tempfile.TemporaryDirectory() as directory:
            benchmark_corpus(word_count, Path(directory))


if __name__ == "__main__":
    main()
