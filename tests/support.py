"""Helpers that several test files use."""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from shardvec.sharding.checkpoint.reader import Checkpoint
from shardvec.sharding.checkpoint.tensor_file import map_tensors
from shardvec.trainer.engine.evaluation import evaluate_run
from shardvec.trainer.engine.exporting import export_serving
from shardvec.trainer.engine.prediction import predict_file
from shardvec.trainer.export import formats
from shardvec.trainer.export.neighbors import find_neighbors
from shardvec.trainer.export.output import Output
from shardvec.trainer.models.registry import load_stored_model, open_vectors
from shardvec.trainer.runs.run_directory import RunDirectory
from shardvec.trainer.tasks.model import InferenceOptions

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests/fixtures/format-1"
SHARDVEC = [sys.executable, "-m", "shardvec"]
TOPICS = 30
WORDS_PER_TOPIC = 10
_SUBWORDS = ["fasttext", "data.sample=0", "model.subwords={buckets: 3000, min_n: 2, max_n: 4}"]
WORD_MODELS = [
    ["sgns", "data.sample=0", "model.loss=hs"],
    ["cbow", "data.sample=0"],
    ["cbow", "data.sample=0", "model.loss=hs"],
    _SUBWORDS,
    [*_SUBWORDS, "model.architecture=cbow", "model.loss=hs"],
    ["glove", "train.epochs=25"],
]


def run_shardvec(*arguments, status=0, **options):
    return run_command([*SHARDVEC, *arguments], status, **options)


def create_torchrun_command(rank_count, *arguments):
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={rank_count}"]
    return [sys.executable, "-m", "torch.distributed.run", *options, *map(str, arguments)]


def run_command(command, status=0, **options):
    command = [str(part) for part in command]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240, **options)
    assert result.returncode == status, result.stderr
    return result


def read_doc_example(page, language):
    """The first block in this language on a page of the manual."""
    return re.search(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1]


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def read_summary(run_dir):
    return json.loads((run_dir / "summary.json").read_text())


def read_stored_state(run_dir):
    """Every tensor of the latest checkpoint, with tables in id order."""
    with RunDirectory(run_dir).open_best_checkpoint(
        Checkpoint.verify_files, best=False
    ) as checkpoint:
        dense = map_tensors(checkpoint.path / "dense.safetensors")
        state = {name: tensor.copy() for name, tensor in dense.items()}
        for name, table in checkpoint.manifest.tables.items():
            states = {"sgd": [], "adam": ["momentum", "state"]}.get(table.optimizer, ["state"])
            for tensor in ["weight", *states]:
                state[f"{name}/{tensor}"] = checkpoint.read_rows(
                    name, np.arange(table.layout.size), tensor
                )
    return state


def assert_same_state(actual, expected, tolerance=0.0):
    """`tolerance` is relative to each tensor's largest value."""
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        margin = tolerance * np.abs(values).max()
        np.testing.assert_allclose(actual[name], values, rtol=0, atol=margin, err_msg=name)


def read_vectors_by_key(run_dir, table=None):
    with open_vectors(run_dir, table) as vectors:
        return {
            key: vector
            for keys, rows in vectors.iterate_blocks()
            for key, vector in zip(keys.to_pylist(), rows, strict=True)
        }


def write_topics(path, lines=12_000, noise_fraction=0.0):
    """Each line is about one topic, so a word's neighbors are the other words of its topic."""
    random = np.random.default_rng(0)
    topics = random.integers(TOPICS, size=(lines, 1)).repeat(8, axis=1)
    words = random.integers(WORDS_PER_TOPIC, size=topics.shape)
    is_noise = random.random(topics.shape) < noise_fraction
    topics[is_noise] = random.integers(TOPICS, size=is_noise.sum())
    rows = zip(topics, words, strict=True)
    path.write_text("".join(" ".join(map("t{}_é{}".format, *row)) + "\n" for row in rows))
    return path


def compute_topic_purity(run_dir):
    """Return the fraction of each topic's first word's neighbors that belong to that topic."""
    matches = []
    with open_vectors(run_dir, None) as vectors:
        for topic in range(TOPICS):
            neighbors = find_neighbors(vectors, f"t{topic}_é0", WORDS_PER_TOPIC - 1)
            matches += [word.startswith(f"t{topic}_") for word, _ in neighbors]
    return np.mean(matches)


def evaluate_on_file(world, run_dir, path, *settings):
    return evaluate_run(
        load_stored_model(run_dir, settings), path, InferenceOptions(), lambda _: world
    )


def predict_on_file(world, run_dir, path, output=None, settings=(), **request):
    """Returns the results by column, unless it is given an `output`."""
    with tempfile.TemporaryDirectory() as scratch:
        results = output or Path(scratch, "results.parquet")
        predict_file(
            load_stored_model(run_dir, settings),
            path,
            results,
            InferenceOptions(**request),
            lambda _: world,
        )
        return output or pq.read_table(results).to_pydict()


def export_to_path(vectors, path, *options):
    return formats.export_vectors(vectors, Output(path), *options)


def export_for_serving(run_dir, folder, world=None, older=None):
    """Returns the folder of the serving export. Only two towers need the `world`."""
    export_serving(load_stored_model(run_dir), Output(folder), older, lambda _: world)
    return folder
