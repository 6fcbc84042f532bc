"""Every benchmark for one GPU, in one process."""

import argparse
import tempfile
from pathlib import Path

import torch

from benchmarks.gpu import clicks, others, words
from shardvec.launch.worker import exit_immediately, get_rendezvous, run_as_rank
from shardvec.sharding.comm.world import World

PARTS = {
    "words": words.benchmark_reference_corpus,
    "vocabulary": words.benchmark_large_vocabulary,
    "clicks": clicks.benchmark_click_models,
    "cache": clicks.benchmark_cached_tables,
    "mlperf": clicks.benchmark_mlperf,
    "others": others.benchmark_other_models,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--corpus", type=Path, help="plain text; without it, `words` is skipped")
    parser.add_argument("--analogies", type=Path, nargs="+", default=[])
    parser.add_argument("--pairs", type=Path, nargs="+", default=[])
    parser.add_argument("--full-w2v", type=Path, help="the peer's program")
    parser.add_argument("--scratch", type=Path, help="a directory that keeps prepared data")
    options = parser.parse_args()

    def run_parts() -> None:
        world = World.from_rendezvous(get_rendezvous(), "cuda", timeout_seconds=600)
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
        with tempfile.TemporaryDirectory() as scratch:
            options.scratch = options.scratch or Path(scratch)
            for part in options.only:
                PARTS[part](world, options)

    with run_as_rank():
        run_parts()
    exit_immediately(0)


if __name__ == "__main__":
    main()
