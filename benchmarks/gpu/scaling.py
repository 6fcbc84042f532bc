"""Scaling over one host's GPUs, beside stock TorchRec. Each GPU has 8,192 examples a step."""

import argparse
import tempfile
from pathlib import Path

import torch

from benchmarks.gpu import clicks
from benchmarks.harness import print_figures, run_torchrun
from shardvec.launch.worker import (
    exit_immediately,
    get_rendezvous,
    is_under_torchrun,
    run_as_rank,
    tune_process,
)
from shardvec.sharding.comm.world import World

MLPERF = "mlperf"


def create_job(name: str, scratch: Path) -> tuple[str, list[str]]:
    """Return the model's kind and settings. The first call writes its data."""
    if name == MLPERF:
        return "dcnv2", clicks.create_mlperf_settings(scratch)
    return name, clicks.create_criteo_settings(name, scratch)


def run_rank(options: argparse.Namespace) -> None:
    world = World.from_rendezvous(get_rendezvous(), options.device, timeout_seconds=600)
    for name in options.models:
        kind, settings = create_job(name, options.scratch)
        batch_size = f"train.batch_size={clicks.BATCH_SIZE * world.size}"
        model, data = clicks.prepare_model(kind, world, *settings, batch_size)
        figures = clicks.measure_shardvec(model, data, world)
        figures |= clicks.measure_stock(model, data, world)
        if world.is_rank_zero:
            print_figures(f"{name} on {world.size} GPU(s)", **figures)


def main() -> None:
    names = [*clicks.CRITEO_MODELS, MLPERF]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, nargs="+", help="default: of 1 2 4 8, those that exist")
    parser.add_argument("--models", nargs="+", choices=names, default=names)
    parser.add_argument("--scratch", type=Path, help="a directory that keeps the prepared data")
    parser.add_argument("--device", default="cuda", help=argparse.SUPPRESS)
    options = parser.parse_args()
    tune_process()
    if is_under_torchrun():
        with run_as_rank():
            run_rank(options)
        exit_immediately(0)

    gpu_counts = options.gpus or [n for n in (1, 2, 4, 8) if n <= torch.cuda.device_count()]
    if not gpu_counts:
        parser.error("PyTorch sees no GPU")
    with tempfile.TemporaryDirectory() as temporary_directory:
        scratch = options.scratch or Path(temporary_directory)
        for name in options.models:
            create_job(name, scratch)
        torch.cuda.empty_cache()
        arguments = [f"--scratch={scratch}", f"--device={options.device}", "--models"]
        for gpu_count in gpu_counts:
            result = run_torchrun(gpu_count, "-m", __spec__.name, *arguments, *options.models)
            print(result.output, end="", flush=True)


if __name__ == "__main__":
    main()
