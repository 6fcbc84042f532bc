"""Each model's sharding overhead: several ranks with a core each, and one process with all."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import measure_command, print_figures, read_throughput, run_shardvec
from benchmarks.zipf_data import build_identity_settings, create_zipf_log, write_zipf_corpus
from shardvec.trainer.runs.run_directory import RunDirectory

# A model is specified by its kind, which may be followed by settings.
WORD_MODELS = ["sgns", "cbow", "fasttext", "glove", "sgns model.loss=hs"]
CLICK_MODELS = ["dlrm", "dcnv2", "deepfm", "finalmlp"]
_COLUMN_SETTINGS = {
    "two_tower": ["data.user=c0", "data.item=c1"],
    "sequence": ["data.column=past"],
    "classifier": ["data.text=past"],
}

_ROW_COUNT = 1 << 19
_TABLE_SIZE = 500_000
_LIST_LENGTH = 4
_LIST_VOCABULARY_SIZE = 50_000
_FLOAT32_BYTES = 4
# The peak memory of this code is the baseline, which is subtracted from a rank's.
_BASELINE_CODE = """
from shardvec.sharding.compat.version_check import load_torchrec
load_torchrec()
import torchrec, numba
"""


def create_text_input(directory: Path, options: argparse.Namespace) -> list[str]:
    """Write the corpus unless it exists, and return the settings that read it."""
    corpus = options.corpus or directory / "text"
    if not corpus.exists():
        write_zipf_corpus(corpus, options.words, options.vocabulary)
    settings = [f"data.train={corpus}"]
    if not options.corpus:
        settings.append("data.min_count=1")
    return settings


def create_log_input(kind: str, directory: Path) -> list[str]:
    """Write a click log with a list column unless it exists. Return the settings that read it."""
    log = directory / "log.parquet"
    if not log.exists():
        table = create_zipf_log(_ROW_COUNT, _TABLE_SIZE)
        list_ids = np.resize(table["c0"], _LIST_LENGTH * _ROW_COUNT) % _LIST_VOCABULARY_SIZE
        lists = pa.FixedSizeListArray.from_arrays(list_ids, _LIST_LENGTH)
        pq.write_table(table.append_column("past", lists), log)
    click_settings = ["data.label=label", "data.ignore=past", *build_identity_settings(_TABLE_SIZE)]
    return [f"data.train={log}", *_COLUMN_SETTINGS.get(kind, click_settings)]


def compute_shard_gb(run_dir: Path, rank_count: int) -> float:
    """Return the mean size of a rank's embedding weights, without optimizer state."""
    with RunDirectory(run_dir).open_best_checkpoint(verify=lambda _: None) as checkpoint:
        tables = checkpoint.manifest.tables.values()
        value_count = sum(table.layout.row_count * table.dim for table in tables)
    return _FLOAT32_BYTES * value_count / rank_count / 1e9


def benchmark_model(
    model: str, baseline_gb: float, directory: Path, options: argparse.Namespace
) -> None:
    kind, *settings = model.split()
    if kind in WORD_MODELS:
        settings += create_text_input(directory, options)
    else:
        settings += create_log_input(kind, directory)
    settings += [
        f"train.epochs={options.epochs}",
        f"data.cache={options.cache or directory}",
        "checkpoint.overlap=false",
    ]
    run_shardvec("prepare", kind, *settings, f"run_dir={directory}/unused")

    throughputs = []
    for rank_count in options.ranks:
        with tempfile.TemporaryDirectory() as run_dir:
            training = run_shardvec(
                "train", kind, *settings, f"run_dir={run_dir}", "--nproc", rank_count
            )
            throughputs.append(read_throughput(Path(run_dir)))
            shard_gb = compute_shard_gb(Path(run_dir), rank_count)
            print_figures(
                f"{model}, {rank_count} rank(s)",
                examples_per_s=throughputs[-1],
                relative_speed=throughputs[-1] / throughputs[0],
                peak_gb=training.peak_gb,
                peak_to_shard_ratio=(training.peak_gb - baseline_gb) / shard_gb,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    all_models = [*WORD_MODELS, *CLICK_MODELS, *_COLUMN_SETTINGS]
    parser.add_argument("models", nargs="*", default=all_models)
    parser.add_argument("--corpus", type=Path, help="default: words drawn by Zipf's law")
    parser.add_argument("--words", type=int, default=40_000_000, help="in the default corpus")
    parser.add_argument("--vocabulary", type=int, default=5_000_000, help="of the default corpus")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--cache", type=Path, help="a directory for the prepared data")
    options = parser.parse_args()

    baseline_gb = measure_command("-c", _BASELINE_CODE).peak_gb
    with tempfile.TemporaryDirectory() as directory:
        for model in options.models:
            benchmark_model(model, baseline_gb, Path(directory), options)


if __name__ == "__main__":
    main()
