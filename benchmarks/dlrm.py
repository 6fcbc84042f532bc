"""DLRM's training speed on CPUs, compared with stock TorchRec on the same rows and layers."""

import argparse
import shutil
import tempfile
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks.harness import print_figures, read_throughput, run_shardvec, run_torchrun
from benchmarks.zipf_data import build_identity_settings, create_zipf_log

DIM = 64
BATCH_SIZE = 4096  # over all ranks


def measure_stock_throughput(rank_count: int, options: argparse.Namespace, *flags: str) -> float:
    """Return the samples per second of `benchmarks.stock_dlrm`."""
    arguments = [options.table_rows, options.steps, options.precision, *flags]
    return float(run_torchrun(rank_count, "-m", "benchmarks.stock_dlrm", *arguments).output)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table-rows", type=int, default=500_000)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--precision", default="fp32")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as directory:
        log = Path(directory, "log.parquet")
        run_dir = Path(directory, "run")
        pq.write_table(create_zipf_log(options.steps * BATCH_SIZE, options.table_rows), log)
        settings = [
            f"data.train={log}",
            f"run_dir={run_dir}",
            "data.label=label",
            f"model.dim={DIM}",
            "model.bottom=[512,256]",
            "model.hidden=[512,256]",
            f"train.batch_size={BATCH_SIZE}",
            f"train.precision={options.precision}",
            "train.device=cpu",
            *build_identity_settings(options.table_rows),
        ]

        for rank_count in options.ranks:
            stock_throughput = measure_stock_throughput(rank_count, options)
            stock_avx2_throughput = measure_stock_throughput(rank_count, options, "--helped")
            run_shardvec("train", "dlrm", *settings, "--nproc", rank_count)
            print_figures(
                f"{rank_count} rank(s)",
                samples_per_s=read_throughput(run_dir),
                stock=stock_throughput,
                stock_helped=stock_avx2_throughput,
            )
            shutil.rmtree(run_dir)


if __name__ == "__main__":
    main()
