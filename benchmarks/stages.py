"""How the stages around the training step scale with ranks, checkpoint files and data size."""

import argparse
import json
import os
import re
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import product
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from benchmarks.harness import (
    evaluate_run,
    measure_command,
    print_figures,
    read_throughput,
    run_shardvec,
)
from benchmarks.zipf_data import (
    CATEGORICAL_COLUMNS,
    NUMERIC_COLUMNS,
    build_identity_settings,
    create_zipf_log,
    write_zipf_corpus,
)
from shardvec import Embeddings
from shardvec.launch.worker import STOPPED

_ROWS_PER_BLOCK = 1 << 20
_HELD_OUT_ROW_COUNT = 1 << 17
_NUMERIC_SETTING = f"data.numeric=[{','.join(NUMERIC_COLUMNS)}]"
_USER_LOG_SETTINGS = {
    "dcnv2": ["data.label=click", "data.categorical=[user,item]"],
    "two_tower": ["data.user=user", "data.item=item"],
}
_POLL_INTERVAL_SECONDS = 0.02
_IO_BLOCK_BYTES = 512  # the unit of `ru_inblock`
_MAX_INITIAL_WEIGHT = 0.01

# The peak memory of this code is the baseline, which is subtracted from a command's.
_BASELINE_CODE = """
import shardvec.trainer.engine.training
from shardvec.sharding.compat.version_check import load_torchrec
"""
_TRAINING_BASELINE_CODE = _BASELINE_CODE + "load_torchrec()"

# The `shardvec` command, with checkpoint files of at most 256 KB.
_SMALL_FILES_CODE = """
import runpy
from shardvec.sharding.checkpoint import writer
writer.MAX_FILE_BYTES = 1 << 18
runpy.run_module("shardvec", run_name="__main__")
"""
_ROWS_PER_SMALL_FILE = 1008  # of 64 float32 weights and one value of optimizer state


def benchmark_preparation(options: argparse.Namespace, directory: Path) -> None:
    """Compare one rank on one core with two ranks that have a core each."""
    corpus = directory / "text"
    write_zipf_corpus(corpus, word_count=300_000_000, vocabulary_size=2_000_000)
    log = directory / "log.csv"
    pa.csv.write_csv(create_zipf_log(8 * _ROWS_PER_BLOCK, table_size=500_000), log)
    log_settings = [
        "data.label=label",
        f"data.categorical=[{','.join(CATEGORICAL_COLUMNS)}]",
        _NUMERIC_SETTING,
    ]

    run_dir = directory / "run"
    for kind, file, settings in [("sgns", corpus, []), ("dcnv2", log, log_settings)]:
        arguments = [kind, f"data.train={file}", *settings]
        one_rank_seconds, one_rank_digests = _measure_preparation(arguments, run_dir, 1)
        two_rank_seconds, two_rank_digests = _measure_preparation(arguments, run_dir, 2)
        assert one_rank_digests == two_rank_digests
        print_figures(
            file.name,
            gb=file.stat().st_size / 1e9,
            one_s=one_rank_seconds,
            two_s=two_rank_seconds,
            ratio=one_rank_seconds / two_rank_seconds,
        )


def _measure_preparation(
    arguments: list[str], run_dir: Path, rank_count: int
) -> tuple[float, dict[str, str]]:
    """Run `prepare` with one core per rank. Return its seconds and the prepared data's digests."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[:rank_count])
    preparation = run_shardvec("prepare", *arguments, f"run_dir={run_dir}", "--nproc", rank_count)
    os.sched_setaffinity(0, cores)

    summary = json.loads(Path(preparation.output.strip(), "prepared.json").read_bytes())
    shutil.rmtree(run_dir)
    return preparation.seconds, summary["digests"]


def benchmark_memory(options: argparse.Namespace, directory: Path) -> None:
    """Report each command's peak memory on its busiest rank, in total and beyond the imports."""
    log = directory / "log.parquet"
    held_out = directory / "held-out.parquet"
    _write_user_logs(log, held_out, options.ids)
    baseline_gb = _measure_anonymous_peak_gb("-c", _BASELINE_CODE)
    training_baseline_gb = _measure_anonymous_peak_gb("-c", _TRAINING_BASELINE_CODE)

    run_dir = directory / "run"
    warm_dir = directory / "warm"
    for kind, rank_count in product(options.kinds, [1, 4]):
        settings = [
            *_USER_LOG_SETTINGS[kind],
            "data.min_count=1",
            "model.dim=32",
            "checkpoint.overlap=false",
            "train.threads=1",
        ]
        new_run = [*settings, "train.stop_at_step=50", f"data.train={log}", f"run_dir={run_dir}"]
        warm_start = [
            *settings,
            "train.stop_at_step=1",
            f"data.train={held_out}",
            f"run_dir={warm_dir}",
            f"warm_start.source={run_dir}",
        ]
        commands = {
            "prepare": ["prepare", kind, *new_run],
            "train": ["train", kind, *new_run],
            "evaluate": ["evaluate", str(run_dir), str(held_out), "--set", "train.threads=1"],
            "train (warm start)": ["train", kind, *warm_start],
        }

        for name, command in commands.items():
            started = time.monotonic()
            peak_gb = _measure_anonymous_peak_gb("-m", "shardvec", *command, "--nproc", rank_count)
            imports_gb = training_baseline_gb if command[0] == "train" else baseline_gb
            print_figures(
                f"{kind}, {name}, {rank_count} rank(s)",
                peak_gb=peak_gb,
                beyond_gb=peak_gb - imports_gb,
                seconds=time.monotonic() - started,
            )
        shutil.rmtree(run_dir)
        shutil.rmtree(warm_dir)


def _write_user_logs(log: Path, held_out: Path, user_count: int) -> None:
    """Write a log with a distinct user in each row, and its first rows with shuffled items."""
    generator = np.random.default_rng(0)
    schema = pa.schema({"click": pa.int8(), "user": pa.string(), "item": pa.int32()})
    with pq.ParquetWriter(log, schema) as writer:
        for start in range(0, user_count, _ROWS_PER_BLOCK):
            user_ids = pa.array(np.arange(start, start + _ROWS_PER_BLOCK) * 7919).cast(pa.string())
            users = pc.binary_join_element_wise("user-", user_ids, "")
            clicks = generator.integers(2, size=_ROWS_PER_BLOCK)
            items = generator.integers(50_000, size=_ROWS_PER_BLOCK)
            writer.write_table(pa.table([clicks, users, items], schema=schema))

    rows = pq.ParquetFile(log).read_row_group(0)[:_HELD_OUT_ROW_COUNT]
    shuffled_items = generator.permutation(rows["item"])
    rows = rows.set_column(schema.get_field_index("item"), "item", [shuffled_items])
    pq.write_table(rows, held_out)


def _measure_anonymous_peak_gb(*arguments: object) -> float:
    """Run Python, and return the peak anonymous memory of that process or of any one child.

    Mapped files are excluded, because the kernel can evict their pages.
    """
    command = [sys.executable, *map(str, arguments)]
    peak_kib = 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as job:
        while job.poll() is None:
            with suppress(OSError):  # a process may exit at any time
                children = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
                for pid in [job.pid, *map(int, children)]:
                    peak_kib = max(peak_kib, _read_anonymous_kib(pid))
            time.sleep(_POLL_INTERVAL_SECONDS)
    assert job.returncode in (0, STOPPED), f"{command} failed with exit status {job.returncode}"
    return peak_kib * 1024 / 1e9


def _read_anonymous_kib(pid: int) -> int:
    match = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(match[1]) if match else 0  # a zombie has no such line


def benchmark_paging(options: argparse.Namespace, directory: Path) -> None:
    """Train an epoch in a cgroup whose memory limit is a quarter of the prepared data's size."""
    table_size = 1000
    log_directory = directory / "log"
    log_directory.mkdir()
    first_file = log_directory / "0.parquet"
    pq.write_table(create_zipf_log(_ROWS_PER_BLOCK, table_size), first_file)
    for index in range(1, options.rows // _ROWS_PER_BLOCK):
        shutil.copyfile(first_file, log_directory / f"{index}.parquet")

    run_dir = directory / "run"
    settings = [
        f"data.train={log_directory}",
        f"run_dir={run_dir}",
        "data.label=label",
        *build_identity_settings(table_size),
        _NUMERIC_SETTING,
        "data.transform=log",
        "model.dim=4",
        "model.hidden=[8]",
        "model.cross_layers=1",
        "model.cross_rank=4",
        "train.batch_size=16384",
    ]
    prepared_directory = Path(run_shardvec("prepare", "dcnv2", *settings).output.strip())
    prepared_files = list((prepared_directory / "train").iterdir())
    for path in prepared_files:
        _evict_from_page_cache(path)
    data_bytes = sum(path.stat().st_size for path in prepared_files)

    command = [sys.executable, "-m", "shardvec", "train", "dcnv2", *settings]
    read_bytes = _run_in_cgroup(command, options.cgroup, memory_limit_bytes=data_bytes // 4)
    print_figures(
        "paging",
        data_gb=data_bytes / 1e9,
        times_read=read_bytes / data_bytes,
        rows_per_s=read_throughput(run_dir),
    )


def _evict_from_page_cache(path: Path) -> None:
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _run_in_cgroup(command: list[str], cgroup: Path, memory_limit_bytes: int) -> int:
    """Run `command` under a memory limit, and return the bytes that it read from disk."""
    candidates = [cgroup / "memory.max", cgroup / "memory.limit_in_bytes"]  # cgroup v2 and v1
    (limit_file,) = (path for path in candidates if path.exists())
    limit_file.write_text(str(memory_limit_bytes))

    def join_cgroup() -> None:
        (cgroup / "cgroup.procs").write_text("0")  # 0 stands for the writing process

    blocks_before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock
    subprocess.run(command, check=True, capture_output=True, preexec_fn=join_cgroup)
    blocks_after = resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock
    return _IO_BLOCK_BYTES * (blocks_after - blocks_before)


def benchmark_many_files(options: argparse.Namespace, directory: Path) -> None:
    """Export checkpoints that consist of thousands of small files."""
    log = directory / "log.parquet"
    pq.write_table(create_zipf_log(4096, table_size=1000, table_count=1), log)
    for file_count in (1000, 10_000):
        run_dir = directory / str(file_count)
        settings = [
            f"data.train={log}",
            f"run_dir={run_dir}",
            "data.label=label",
            *build_identity_settings(file_count * _ROWS_PER_SMALL_FILE, table_count=1),
            "data.transform=log",
            "model.dim=64",
        ]
        measure_command("-c", _SMALL_FILES_CODE, "train", "dcnv2", *settings)
        export = run_shardvec("export", run_dir, directory / f"{file_count}.parquet")
        print_figures(f"{file_count:,} files", export_s=export.seconds, peak_gb=export.peak_gb)


def benchmark_huge_table(options: argparse.Namespace, directory: Path) -> None:
    """Train, resume and export a table of over 2^31 values. Only the trained rows may change."""
    table_size = 17_000_000
    id_stride = 4150  # spreads the trained ids over the whole table
    ids = np.arange(4096) * id_stride
    labels = np.arange(len(ids)) % 2
    log = directory / "log.parquet"
    pq.write_table(pa.table({"label": np.tile(labels, 8), "c0": np.tile(ids, 8)}), log)

    run_dir = directory / "run"
    export_file = directory / "v.npy"
    settings = [
        f"data.train={log}",
        f"run_dir={run_dir}",
        "data.label=label",
        *build_identity_settings(table_size, table_count=1),
        "model.dim=128",
        "checkpoint.keep=1",
        "checkpoint.overlap=false",
    ]
    training = run_shardvec("train", "dcnv2", *settings, "train.stop_at_step=64", status=STOPPED)
    resumption = run_shardvec("train", "dcnv2", *settings)
    export = run_shardvec("export", run_dir, export_file, "--nproc=2")

    matrix = np.load(export_file, mmap_mode="r")
    trained_rows = matrix[ids]
    untrained_rows = matrix[ids + 1]
    with Embeddings(run_dir) as vectors:
        assert np.array_equal(vectors[ids], trained_rows)
    assert np.abs(untrained_rows).max() <= _MAX_INITIAL_WEIGHT
    assert np.abs(trained_rows).max(axis=1).min() > _MAX_INITIAL_WEIGHT

    print_figures(
        "huge table",
        values=matrix.size,
        auc=evaluate_run(run_dir, log)["auc"],
        train_s=training.seconds,
        resume_s=resumption.seconds,
        export_s=export.seconds,
    )


PARTS = {
    "preparing": benchmark_preparation,
    "memory": benchmark_memory,
    "paging": benchmark_paging,
    "pieces": benchmark_many_files,
    "huge_table": benchmark_huge_table,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--ids", type=int, default=50_000_000, help="for `memory`: distinct users")
    parser.add_argument("--kinds", nargs="+", default=["dcnv2", "two_tower"], help="for `memory`")
    parser.add_argument("--rows", type=int, default=40_000_000, help="for `paging`")
    parser.add_argument(
        "--cgroup", type=Path, help="for `paging`: an empty cgroup, whose memory limit is set"
    )
    options = parser.parse_args()
    for part in options.parts:
        with tempfile.TemporaryDirectory() as directory:
            PARTS[part](options, Path(directory))


if __name__ == "__main__":
    main()
