"""Retrieval, sequence and classifier models on a GPU."""

import argparse

from benchmarks.gpu.timing import RunningJob
from benchmarks.harness import print_figures
from benchmarks.inputs import create_input
from shardvec.sharding.comm.world import World
from shardvec.trainer.models.registry import load_model

BATCH_SIZES = {"two_tower": 8192, "sequence": 1024, "classifier": 8192}


def benchmark_other_models(world: World, options: argparse.Namespace) -> None:
    for kind, batch_size in BATCH_SIZES.items():
        inputs = create_input(kind, 1, options.scratch)
        settings = [f"data.train={inputs.train}", f"run_dir={options.scratch / kind}"]
        settings += [*inputs.settings, "train.epochs=999", f"train.batch_size={batch_size}"]
        model = load_model(kind, settings)
        job = RunningJob(model, world, model.load_or_prepare_data())
        job.run_steps(64)
        seconds = job.run_steps(256)
        name = f"{kind}, batch {batch_size:,}"
        print_figures(name, step_ms=1000 * seconds)
        job.report_kernels(name, seconds)
