"""The models that read sequences of items or words, each compared with its baseline."""

import argparse
import tempfile
import time
from collections import Counter, defaultdict
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import evaluate_run, print_figures, read_summary, run_shardvec
from shardvec import Embeddings

_RECALL_CUTOFFS = (10, 20)
_FASTTEXT_SETTINGS = [
    {},
    {"epoch": 25},
    {"epoch": 25, "lr": 0.5, "wordNgrams": 2},
    {"epoch": 50, "lr": 1, "wordNgrams": 2, "minn": 2, "maxn": 5},
]
_CLASSIFIER_SEED_COUNT = 3
_HELD_OUT_INTERVAL = 50  # in paragraphs
_MIN_PARAGRAPH_WORDS = 40

type _Item = int | str
type _TextPair = dict[str, str]


def train_model(kind: str, directory: Path, *settings: str) -> Path:
    """Return the directory of the trained run."""
    run_dir = directory / kind
    run_shardvec("train", kind, f"run_dir={run_dir}", *settings)
    return run_dir


def report_run(run_dir: Path, test_file: Path) -> None:
    metrics = evaluate_run(run_dir, test_file)
    print_figures(run_dir.name, train_s=read_summary(run_dir)["train_seconds"], **metrics)


def report_next_item_baselines(item_lists: list[list[_Item]]) -> None:
    """Predict each list's last item by popularity, and by a first-order Markov chain."""
    item_counts = Counter[_Item]()
    successor_counts = defaultdict(Counter[_Item])
    for items in item_lists:
        item_counts.update(items[:-1])
        for item, successor in pairwise(items[:-1]):
            successor_counts[item][successor] += 1

    popular_items = _list_most_common(item_counts)
    # The most frequent successors come first, and popular items fill the remaining positions.
    markov_rankings = {
        item: list(dict.fromkeys(_list_most_common(counts) + popular_items))
        for item, counts in successor_counts.items()
    }

    for name, rankings in [("popularity", {}), ("Markov", markov_rankings)]:
        recalls = {}
        for cutoff in _RECALL_CUTOFFS:
            hits = [
                items[-1] in rankings.get(items[-2], popular_items)[:cutoff] for items in item_lists
            ]
            recalls[f"recall@{cutoff}"] = float(np.mean(hits))
        print_figures(name, **recalls)


def _list_most_common(counts: Counter[_Item]) -> list[_Item]:
    return [item for item, _ in counts.most_common(max(_RECALL_CUTOFFS))]


def benchmark_next_items(options: argparse.Namespace, directory: Path) -> None:
    """The input is a Parquet file with lists in `--column`. Each list's last item is held out."""
    column = pq.read_table(options.files[0])[options.column]
    item_lists = [items for items in column.to_pylist() if len(items) > 2]
    train_file = directory / "train.parquet"
    test_file = directory / "test.parquet"
    pq.write_table(pa.table({"text": [items[:-1] for items in item_lists]}), train_file)
    pq.write_table(pa.table({"text": item_lists}), test_file)

    report_next_item_baselines(item_lists)
    run_dir = train_model("sequence", directory, f"data.train={train_file}", *options.settings)
    report_run(run_dir, test_file)


def benchmark_events(options: argparse.Namespace, directory: Path) -> None:
    """The input is a Parquet log of `user`, `item` and `time`.

    Each user's last event is the test example, and the one before it the validation example.
    """
    rows = pd.read_parquet(options.files[0]).sort_values("time", kind="stable")
    is_last = ~rows.duplicated("user", keep="last")
    train_file = directory / "train.parquet"
    test_file = directory / "test.parquet"
    rows[~is_last].to_parquet(train_file)
    rows[is_last].to_parquet(test_file)

    columns = ["data.user=user", "data.item=item", "data.time=time", "data.split.by=last"]
    for seed in range(options.seeds):
        settings = [f"data.train={train_file}", *columns, f"seed={seed}", *options.settings]
        report_run(train_model("sequence", directory / str(seed), *settings), test_file)


def benchmark_classifier(options: argparse.Namespace, directory: Path) -> None:
    """The inputs are a training file and a test file in fastText's format."""
    import fasttext

    train_file, test_file = options.files
    for peer_settings in _FASTTEXT_SETTINGS:
        started = time.monotonic()
        peer = fasttext.train_supervised(str(train_file), verbose=0, **peer_settings)
        seconds = time.monotonic() - started
        _, precision_at_1, _ = peer.test(str(test_file))
        print_figures(f"fastText {peer_settings}", train_s=seconds, accuracy=precision_at_1)

    for seed in range(_CLASSIFIER_SEED_COUNT):
        settings = [f"data.train={train_file}", f"seed={seed}", *options.settings]
        report_run(train_model("classifier", directory / str(seed), *settings), test_file)


def split_paragraphs(paragraphs: list[str]) -> list[_TextPair]:
    """Return the first half of each long paragraph as `a`, and its second half as `b`."""
    pairs = []
    for paragraph in paragraphs:
        words = paragraph.split()
        if len(words) >= _MIN_PARAGRAPH_WORDS:
            middle = len(words) // 2
            pairs.append({"a": " ".join(words[:middle]), "b": " ".join(words[middle:])})
    return pairs


def report_mean_vector_baseline(
    word_vectors: Embeddings, train_pairs: list[_TextPair], test_pairs: list[_TextPair]
) -> None:
    """Retrieve second halves by the cosine similarity of the texts' mean word vectors."""
    matrix = word_vectors.to_numpy()
    word_ids = word_vectors.index

    def embed_texts(texts: list[str]) -> np.ndarray:
        id_lists = [[word_ids[word] for word in text.split() if word in word_ids] for text in texts]
        sums = np.array([matrix[ids].sum(axis=0) for ids in id_lists])
        return sums / np.linalg.norm(sums, axis=1, keepdims=True).clip(1e-9)

    # As in `shardvec evaluate`, the catalog includes the training documents.
    documents = embed_texts([pair["b"] for pair in test_pairs + train_pairs])
    queries = embed_texts([pair["a"] for pair in test_pairs])
    scores = queries @ documents.T
    target_ranks = (scores > scores.diagonal()[:, None]).sum(axis=1)  # counted from 0
    print_figures("mean of SGNS", **{"recall@10": (target_ranks < 10).mean()})


def benchmark_paragraph_halves(options: argparse.Namespace, directory: Path) -> None:
    """Retrieve a paragraph's second half from its first, with `two_tower` and with SGNS vectors.

    The input is a tokenized corpus with one paragraph per line. Every 50th paragraph is held out
    from both models.
    """
    paragraphs = options.files[0].read_text().splitlines()
    train_paragraphs = [
        paragraph for index, paragraph in enumerate(paragraphs) if index % _HELD_OUT_INTERVAL != 0
    ]
    train_pairs = split_paragraphs(train_paragraphs)
    test_pairs = split_paragraphs(paragraphs[::_HELD_OUT_INTERVAL])

    corpus = directory / "text"
    train_file = directory / "train.parquet"
    test_file = directory / "test.parquet"
    corpus.write_text("\n".join(train_paragraphs))
    pq.write_table(pa.Table.from_pylist(train_pairs), train_file)
    pq.write_table(pa.Table.from_pylist(test_pairs), test_file)

    word_vectors = Embeddings(train_model("sgns", directory, f"data.train={corpus}"))
    report_mean_vector_baseline(word_vectors, train_pairs, test_pairs)

    settings = [f"data.train={train_file}", "data.user=a", "data.item=b", "data.text=[a,b]"]
    report_run(train_model("two_tower", directory, *settings, *options.settings), test_file)


PARTS = {
    "next_items": benchmark_next_items,
    "events": benchmark_events,
    "classes": benchmark_classifier,
    "halves": benchmark_paragraph_halves,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--column", help="for `next_items`: the column that has the lists")
    parser.add_argument("--seeds", type=int, default=3, help="for `events`: the number of runs")
    parser.add_argument("--settings", nargs="+", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        PARTS[options.part](options, Path(directory))


if __name__ == "__main__":
    main()
