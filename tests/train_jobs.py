"""Run on every rank: `train_jobs.py JOBS [cuda|gpu-path]` trains a JSON list of jobs in turn.

That avoids starting the ranks once per job. With `cuda` the jobs train on GPUs, and with `gpu-path`
they run the GPU code on CPU tensors.
"""

import json
import sys
from dataclasses import replace

from shardvec.launch.worker import exit_immediately, get_rendezvous, run_as_rank
from shardvec.sharding.comm.world import World
from shardvec.trainer.engine import training
from shardvec.trainer.models.registry import load_model


def train_jobs(jobs, mode="cpu"):
    device = "cuda" if mode == "cuda" else "cpu"
    world = World.from_rendezvous(get_rendezvous(), device, timeout_seconds=120)
    world = replace(world, uses_gpu_code=mode != "cpu")
    for kind, *overrides in json.loads(jobs):
        training.train(load_model(kind, overrides), world)


if __name__ == "__main__":
    with run_as_rank():
        train_jobs(*sys.argv[1:])
    exit_immediately(0)
