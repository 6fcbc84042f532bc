"""Whether the time of a training step depends on the size of the table."""

import argparse
import tempfile
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks.dlrm import BATCH_SIZE
from benchmarks.harness import print_figures, read_summary, run_shardvec
from benchmarks.zipf_data import build_identity_settings, create_zipf_log


def benchmark_table(table_size: int, step_count: int, directory: Path) -> None:
    log = directory / "log.parquet"
    run_dir = directory / "run"
    pq.write_table(create_zipf_log(step_count * BATCH_SIZE, table_size, table_count=1), log)
    settings = [
        f"data.train={log}",
        f"run_dir={run_dir}",
        "data.label=label",
        "model.dim=8",
        *build_identity_settings(table_size, table_count=1),
    ]

    training = run_shardvec("train", "dlrm", *settings, "--nproc=2")
    summary = read_summary(run_dir)
    print_figures(
        f"{table_size:,} rows",
        step_ms=1000 * summary["train_seconds"] / summary["step"],
        whole_s=training.seconds,
        peak_gb=training.peak_gb,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table-rows", type=int, nargs="+", default=[20_000_000, 200_000_000])
    parser.add_argument("--steps", type=int, default=300)
    options = parser.parse_args()
    for table_size in options.table_rows:
        with tempfile.TemporaryDirectory() as directory:
            benchmark_table(table_size, options.steps, Path(directory))


if __name__ == "__main__":
    main()
