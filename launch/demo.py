"""`shardvec demo`: trains word vectors and a click model within a minute, and prints results."""

import json
from pathlib import Path

from ..trainer.engine import training
from ..trainer.export.neighbors import find_neighbors
from ..trainer.models.registry import load_model, open_vectors
from ..trainer.runs.run_directory import RunDirectory
from .demo_data import write_docstring_corpus, write_synthetic_clicks
from .worker import join_world

_WORD_OVERRIDES = ["data.min_count=30", "model.dim=64", "train.epochs=10"]
_CLICK_OVERRIDES = ["data.label=click", "data.split.valid=0.1"]
_QUERY_WORDS = ["integer", "matrix", "gpu", "directory", "error", "graph"]
_NEIGHBOR_COUNT = 6


def run_demo(directory: Path) -> None:
    """Write the data and both runs to `directory`. Return early if training is stopped."""
    directory.mkdir(parents=True, exist_ok=True)
    corpus_path = directory / "docstrings.txt"
    click_log_path = directory / "synthetic-clicks.csv"
    word_model = load_model(
        "sgns", [f"data.train={corpus_path}", f"run_dir={directory / 'words'}", *_WORD_OVERRIDES]
    )
    click_model = load_model(
        "deepfm",
        [f"data.train={click_log_path}", f"run_dir={directory / 'clicks'}", *_CLICK_OVERRIDES],
    )
    world = join_world(word_model.config.train)

    print("Word vectors, from the docstrings of Python and its scientific packages", flush=True)
    write_docstring_corpus(corpus_path)
    is_finished = training.train(word_model, world)
    if not is_finished:
        return

    print("\nA click model, on a synthetic log", flush=True)
    write_synthetic_clicks(click_log_path)
    is_finished = training.train(click_model, world)
    if not is_finished:
        return

    _print_nearest_words(word_model.config.run_dir)
    _print_validation_auc(click_model.config.run_dir)
    print("\nNext: shardvec train sgns data.train=YOUR_TEXT run_dir=runs/words")


def _print_nearest_words(run_dir: Path) -> None:
    print("\nNearest words:")
    with open_vectors(run_dir, None) as vectors:
        for query in _QUERY_WORDS:
            words = [word for word, _ in find_neighbors(vectors, query, _NEIGHBOR_COUNT)]
            print(f"  {query:10} {', '.join(words)}")


def _print_validation_auc(run_dir: Path) -> None:
    summary = json.loads(RunDirectory(run_dir).summary.read_bytes())
    print(f"\nValidation AUC on the synthetic log: {summary['metrics']['auc']:.3f}")
