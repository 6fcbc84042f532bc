"""The latency of serving, as the median over distinct requests."""

import argparse
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.harness import print_figures, run_shardvec
from benchmarks.inputs import create_input
from benchmarks.zipf_data import CATEGORICAL_COLUMNS, NUMERIC_COLUMNS
from shardvec import Embeddings, Scorer
from shardvec.trainer.serving.requests import Request

_CLICK_TRAIN_ROW_COUNT = 100_000
_CLICK_HELD_OUT_ROW_COUNT = 50_000
_MAX_CLICK_REQUEST_COUNT = 2000
# These differ between the rows of a request. The other columns can be passed once, as its context.
_CANDIDATE_COLUMNS = ["c0", "c1", "c2", "c3", "n0", "n1"]
_USER_COUNT = 50_000
_ITEM_COUNT = 100_000
_TOPIC_COUNT = 200
_TEXTS_PER_REQUEST = 200

type _Row = dict[str, Any]


def measure_median_ms(handle_request: Callable, requests: Sequence) -> float:
    seconds = []
    for request in requests:
        started = time.perf_counter()
        handle_request(request)
        seconds.append(time.perf_counter() - started)
    return 1000 * float(np.median(seconds))


def train_scorer(kind: str, directory: Path, *settings: str) -> Scorer:
    """Train a run in `directory / "run"`, and load its serving export."""
    run_shardvec("train", kind, f"run_dir={directory}/run", *settings)
    run_shardvec("export", directory / "run", directory / "served", "--format=serving")
    return Scorer(directory / "served")


def generate_click_rows(row_count: int) -> pd.DataFrame:
    """Return 26 columns of hexadecimal ids and 13 of numbers, as in Criteo's logs."""
    generator = np.random.default_rng(0)
    columns: dict[str, Any] = {}
    for name in CATEGORICAL_COLUMNS:
        ids = generator.zipf(1.2, row_count) % 1_000_000 * 4099
        columns[name] = [f"{value:08x}" for value in ids]
    for name in NUMERIC_COLUMNS:
        columns[name] = generator.lognormal(size=row_count).round(2)
    return pd.DataFrame(columns)


def split_context(rows: list[_Row]) -> tuple[list[_Row], _Row]:
    """Return each row's candidate columns, and the first row's other columns as the context."""
    candidates = [{name: row[name] for name in _CANDIDATE_COLUMNS} for row in rows]
    context = {name: value for name, value in rows[0].items() if name not in _CANDIDATE_COLUMNS}
    return candidates, context


def report_click_latency(scorer: Scorer, rows: pd.DataFrame, request_size: int) -> None:
    """Time the dense network alone, and `Scorer.score` with each format of a request."""
    row_count = min(_MAX_CLICK_REQUEST_COUNT * request_size, len(rows))
    frames = [rows[start : start + request_size] for start in range(0, row_count, request_size)]
    row_requests = [frame.to_dict("records") for frame in frames]
    context_requests = [split_context(request) for request in row_requests]

    model = scorer._predictor.model
    network_inputs = model.input_builder.allocate_inputs(request_size)
    model.input_builder.fill_inputs(Request(row_requests[0]), network_inputs)

    print_figures(
        f"{request_size} row(s), ms",
        network=measure_median_ms(model.network, [network_inputs] * len(frames)),
        dicts=measure_median_ms(scorer.score, row_requests),
        with_context=measure_median_ms(lambda request: scorer.score(*request), context_requests),
        columns=measure_median_ms(scorer.score, [frame.to_dict("list") for frame in frames]),
        frame=measure_median_ms(scorer.score, frames),
    )


def benchmark_clicks(directory: Path) -> None:
    """Score held-out rows with `dcnv2`."""
    rows = generate_click_rows(_CLICK_TRAIN_ROW_COUNT + _CLICK_HELD_OUT_ROW_COUNT)
    log = directory / "log.parquet"
    rows.assign(label=rows.index % 2)[:_CLICK_TRAIN_ROW_COUNT].to_parquet(log)
    scorer = train_scorer("dcnv2", directory, f"data.train={log}", "data.label=label")
    for request_size in (1, 500):
        report_click_latency(scorer, rows[_CLICK_TRAIN_ROW_COUNT:], request_size)


def benchmark_two_tower(directory: Path) -> None:
    """Retrieve items for known and unknown users, and compare the results with `predict`'s."""
    generator = np.random.default_rng(0)
    pair_count = 1_000_000
    users = generator.integers(_USER_COUNT, size=pair_count)
    indices_in_topic = generator.integers(_ITEM_COUNT // _TOPIC_COUNT, size=pair_count)
    items = indices_in_topic * _TOPIC_COUNT + users % _TOPIC_COUNT
    log = directory / "log.parquet"
    pd.DataFrame({"user": users, "item": items}).to_parquet(log)
    settings = [f"data.train={log}", "data.user=user", "data.item=item", "train.epochs=2"]
    scorer = train_scorer("two_tower", directory, *settings)

    query_users = range(1000)
    queries = pd.DataFrame({"user": query_users})
    query_file = directory / "users.csv"
    prediction_file = directory / "predictions.parquet"
    queries.to_csv(query_file, index=False)
    run_shardvec("predict", directory / "run", query_file, prediction_file)
    served_items = [item for results in scorer.top(queries) for item, _ in results]

    print_figures(
        f"{_ITEM_COUNT:,} items",
        ms=measure_median_ms(scorer.top, [[{"user": user}] for user in query_users]),
        cold_start_ms=measure_median_ms(scorer.top, [[{"user": "new"}]] * 100),
        same_as_predict=(pd.read_parquet(prediction_file)["item"] == served_items).mean(),
    )


def benchmark_classifier(directory: Path) -> None:
    inputs = create_input("classifier", 0.1, directory)
    scorer = train_scorer("classifier", directory, f"data.train={inputs.train}")
    for word_count in (10, 40):
        requests = []
        for line in inputs.held_out.read_text().splitlines():
            _label, *words = line.split()
            requests.append([{"text": " ".join(words[:word_count])}])
        print_figures(f"{word_count} words", ms=measure_median_ms(scorer.top, requests))


def benchmark_sentences(directory: Path) -> None:
    """Compare `Embeddings.sentences` with gensim's mean of the same word vectors."""
    inputs = create_input("sgns", 0.3, directory)
    run_dir = directory / "run"
    settings = [f"data.train={inputs.train}", f"run_dir={run_dir}", "train.epochs=1"]
    run_shardvec("train", "sgns", *settings)
    vectors = Embeddings(run_dir)
    gensim_vectors = vectors.to_gensim()

    def embed_with_gensim(texts: list[str]) -> list[np.ndarray]:
        return [gensim_vectors.get_mean_vector(text.split(), pre_normalize=False) for text in texts]

    lines = inputs.train.read_text().splitlines()
    starts = range(0, 20 * _TEXTS_PER_REQUEST, _TEXTS_PER_REQUEST)
    requests = [lines[start : start + _TEXTS_PER_REQUEST] for start in starts]
    print_figures(
        f"{_TEXTS_PER_REQUEST} texts of 50 words, ms",
        shardvec=measure_median_ms(vectors.sentences, requests),
        gensim=measure_median_ms(embed_with_gensim, requests),
    )


PARTS = {
    "clicks": benchmark_clicks,
    "towers": benchmark_two_tower,
    "classes": benchmark_classifier,
    "sentences": benchmark_sentences,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    options = parser.parse_args()
    for part in options.only:
        with tempfile.TemporaryDirectory() as directory:
            PARTS[part](Path(directory))


if __name__ == "__main__":
    main()
