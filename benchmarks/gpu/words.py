"""Word models on a GPU."""

import argparse
import os
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from triton.testing import do_bench

from benchmarks.gpu.timing import RunningJob
from benchmarks.harness import print_figures, read_summary
from shardvec.sharding.comm.world import World
from shardvec.trainer.config.base import Config
from shardvec.trainer.data.prepared import DataSummary, PreparedDataset
from shardvec.trainer.data.readers.word2vec import read_word2vec
from shardvec.trainer.engine import training
from shardvec.trainer.features.key_files import write_keys
from shardvec.trainer.features.key_normalization import KeyNormalizer
from shardvec.trainer.features.schema import Schema
from shardvec.trainer.metrics.words import WordVectorEvaluator
from shardvec.trainer.models.registry import load_model, open_vectors
from shardvec.trainer.runs.run_directory import RunDirectory
from shardvec.trainer.tasks.model import ModelDefinition
from shardvec.trainer.tasks.words.evaluation import evaluate_word_vectors

OTHER_MODELS = ["sgns model.loss=hs", "cbow", "cbow model.loss=hs", "fasttext", "glove"]
ANALOGY_VOCABULARY_SIZE = 30_000


def score_vectors(
    words: list[str], vectors: np.ndarray, options: argparse.Namespace
) -> dict[str, float]:
    """Return the main metric for each evaluation file. `words` are in order of frequency."""
    limits = dict.fromkeys(options.pairs) | dict.fromkeys(
        options.analogies, ANALOGY_VOCABULARY_SIZE
    )
    scores = {}
    for path, limit in limits.items():
        metrics = evaluate_word_vectors(WordVectorEvaluator(words[:limit], vectors[:limit]), path)
        scores[path.stem] = next(iter(metrics.values()))
    return scores


def train_model(
    name: str, world: World, options: argparse.Namespace
) -> tuple[ModelDefinition, float]:
    """Train a whole run. Its speed omits the first epoch, in which the kernels are compiled."""
    kind, *settings = name.split()
    run = options.scratch / "run"
    shutil.rmtree(run, ignore_errors=True)
    paths = [f"data.train={options.corpus}", f"run_dir={run}", f"data.cache={options.scratch}"]
    model = load_model(kind, [*paths, *settings])
    training.train(model, world)

    first, *_, last = [
        record for record in RunDirectory(run).read_metrics() if record["epoch"] >= 1
    ]
    seconds = last["train_seconds"] - first["train_seconds"]
    speed = (last["examples"] - first["examples"]) / seconds
    with open_vectors(run, None) as vectors:
        ids = np.arange(len(vectors))
        scores = score_vectors(
            vectors.get_keys(ids).to_pylist(), vectors.read_vectors(ids), options
        )
    if world.uses_exchange:
        name += ", exchange forced on"
    print_figures(name, examples_per_s=speed, train_s=read_summary(run)["train_seconds"], **scores)
    return model, speed


def benchmark_reference_corpus(world: World, options: argparse.Namespace) -> None:
    if not options.corpus:
        return
    runs = [train_model(f"sgns seed={seed}", world, options) for seed in range(3)]
    model = runs[0][0]
    report_bandwidth(model, np.mean([speed for _, speed in runs]))
    train_model("sgns", replace(world, uses_exchange=True), options)
    if options.full_w2v:
        # Its windows have a fixed radius, which its authors set to the mean of word2vec's.
        window = model.config.model.window
        run_full_w2v(model.config, window, options)
        run_full_w2v(model.config, (window + 1) // 2, options)
    for name in OTHER_MODELS:
        train_model(name, world, options)


def report_bandwidth(model: ModelDefinition, words_per_second: float) -> None:
    """Compare with the lower bound, in which a tile reads and writes each of its rows once."""
    source = torch.rand(1 << 28, device="cuda")
    bandwidth = 2 * source.nbytes / do_bench(source.clone, return_mode="median") * 1000
    workload = model.estimate_workload(model.load_or_prepare_data(), 1)
    bytes_per_word = (
        2 * workload.lookup_count * workload.storage.weight_row_bytes / workload.batch_size
    )
    fraction = words_per_second * bytes_per_word / bandwidth
    print_figures("memory", bytes_per_s=bandwidth, bytes_per_word=bytes_per_word, fraction=fraction)


def run_full_w2v(config: Config, window: int, options: argparse.Namespace) -> None:
    output = options.scratch / "peer.bin"
    flags = {
        "train": options.corpus,
        "output": output,
        "binary": 1,
        "size": config.model.dim,
        "debug": 0,
        "window": window,
        "negative": config.model.negatives,
        "sample": config.data.sample,
        "alpha": config.train.lr,
        "iter": config.train.epochs,
        "min-count": config.data.min_count,
        "threads": len(os.sched_getaffinity(0)),
    }
    command = [options.full_w2v]
    for flag, value in flags.items():
        command += [f"-{flag}", str(value)]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    speed = float(re.findall(r"Words Per Second: (\S+)", printed)[0])
    words, vectors = zip(*read_word2vec(output, config.model.dim), strict=True)
    scores = score_vectors(list(words), np.array(vectors), options)
    print_figures(f"FULL-W2V, window {window}", examples_per_s=speed, **scores)


def benchmark_large_vocabulary(world: World, options: argparse.Namespace) -> None:
    data = create_zipf_corpus(options.scratch / "zipf", vocabulary_size=10_000_000, length=1 << 26)
    settings = ["data.train=unused", "run_dir=unused", "train.epochs=99"]
    for batch_size in (1 << 19, 1 << 21):
        model = load_model("sgns", [*settings, f"train.batch_size={batch_size}"])
        name = f"sgns, 10 M-word vocabulary, {batch_size:,} words a step"
        job = RunningJob(model, world, data)
        job.run_steps(32)
        seconds = job.run_steps(64)
        print_figures(name, step_ms=1000 * seconds, words_per_s=batch_size / seconds)
        job.report_kernels(name, seconds)
        job = RunningJob(model, replace(world, uses_exchange=True), data)
        job.run_steps(32)
        job.report_exchange(name, 64)


def create_zipf_corpus(directory: Path, vocabulary_size: int, length: int) -> PreparedDataset:
    """Write prepared text in which the r-th word has a frequency proportional to 1 / r."""
    (directory / "train").mkdir(parents=True, exist_ok=True)
    log_size = np.log(vocabulary_size + 1)
    quantiles = torch.rand(length, dtype=torch.float64, device="cuda")
    ids = quantiles.mul_(log_size).exp_().int().sub_(1)
    ids.cpu().numpy().tofile(directory / "train/tokens.uint32")

    counts = np.ceil(length * np.diff(np.log(np.arange(1, vocabulary_size + 2))) / log_size)
    keys = pa.array(np.arange(vocabulary_size)).cast(pa.string())
    write_keys(directory / "keys", [pa.record_batch({"key": keys, "count": counts})])
    data_summary = DataSummary(
        examples={"train": length},
        key_files={"words": "keys"},
        features=Schema.from_text_normalizer(KeyNormalizer()),
    )
    (directory / "prepared.json").write_text(data_summary.model_dump_json())
    return PreparedDataset(directory)
