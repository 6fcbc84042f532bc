"""The exchange that the planner chooses for MLPerf's lists, beside exchanging every distinct row.

It runs on CPU ranks, with small dense layers. `traffic` counts what a rank passes to collectives
on 8 ranks, and `speed` times steps on 2.
"""

import argparse
import gc
import math
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist

from benchmarks.click_logs import MLPERF_LIST_LENGTHS, MLPERF_TABLE_SIZES, create_click_log
from benchmarks.harness import print_figures, run_torchrun
from shardvec.launch.worker import (
    exit_immediately,
    get_rendezvous,
    is_under_torchrun,
    run_as_rank,
    tune_process,
)
from shardvec.sharding import traffic
from shardvec.sharding.comm.world import World
from shardvec.trainer.engine.loop import schedule_steps
from shardvec.trainer.models.registry import load_model
from shardvec.trainer.runs.state import TrainingProgress

LOCAL_BATCH_SIZE = 8192
MLPERF_DIM = 128
RANK_COUNTS = {"traffic": 8, "speed": 2}
# So that the tables fit one small host, `traffic` narrows the rows and `speed` has fewer.
TRAFFIC_DIM = 8
SPEED_MAX_TABLE_SIZE = 1_000_000
STEPS_PER_LOAD = 4  # ids are sent once per load, so only whole loads are measured
DENSE_LAYERS = ["model.hidden=[16]", "model.cross_layers=0", "train.precision=fp32"]


def create_settings(part: str, directory: Path) -> list[str]:
    batch_size = LOCAL_BATCH_SIZE * RANK_COUNTS[part]
    sizes = MLPERF_TABLE_SIZES
    dim = TRAFFIC_DIM
    if part == "speed":
        sizes = [min(size, SPEED_MAX_TABLE_SIZE) for size in sizes]
        dim = MLPERF_DIM
    log = create_click_log(directory, 2 * batch_size, sizes, MLPERF_LIST_LENGTHS)
    return [*log, *DENSE_LAYERS, f"model.dim={dim}", f"train.batch_size={batch_size}"]


def start_training(world: World, settings: list[str], allows_pooling: bool) -> Iterator[object]:
    gc.collect()  # frees the previous job's tables
    model = load_model("dcnv2", settings)
    data = model.load_or_prepare_data(communicator=world)
    min_saved_bytes = traffic.MIN_SAVED_BYTES if allows_pooling else math.inf
    with patch.object(traffic, "MIN_SAVED_BYTES", min_saved_bytes):
        task = model.create_task(world, data)
    return task.train(
        schedule_steps(task, data.summary.examples["train"], 10_000, TrainingProgress())
    )


def count_traffic(world: World, steps: Iterator[object]) -> dict[str, float]:
    """Return the mean over ranks and steps. Vectors are those sent in either direction."""
    counts = Counter[str]()

    def count_tensor(tensor: torch.Tensor) -> None:
        if tensor.is_floating_point() and tensor.shape[1:] == (TRAFFIC_DIM,):
            counts["vectors"] += len(tensor)
        else:
            counts["other_bytes"] += tensor.nbytes

    with (
        patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as all_to_all,
        patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce,
    ):
        for _ in islice(steps, STEPS_PER_LOAD):
            for call in all_to_all.call_args_list:
                count_tensor(call.args[1])
            for call in all_reduce.call_args_list:
                count_tensor(call.args[0])
            all_to_all.reset_mock()
            all_reduce.reset_mock()
    totals = world.all_reduce_scalars([counts["vectors"], counts["other_bytes"]])
    vectors, other_bytes = (total / world.size / STEPS_PER_LOAD for total in totals)
    return {
        "vectors": vectors,
        "other_mb": other_bytes / 1e6,
        "mb_at_dim_128_in_fp32": (vectors * MLPERF_DIM * 4 + other_bytes) / 1e6,
        "mb_at_dim_128_in_bf16": (vectors * MLPERF_DIM * 2 + other_bytes) / 1e6,
    }


def time_steps(steps: Iterator[object]) -> dict[str, float]:
    """Return the median over three loads, after one to warm up."""
    load_seconds = []
    for _ in range(4):
        started = time.monotonic()
        list(islice(steps, STEPS_PER_LOAD))
        load_seconds.append(time.monotonic() - started)
    return {"step_s": statistics.median(load_seconds[1:]) / STEPS_PER_LOAD}


def run_rank(options: argparse.Namespace) -> None:
    world = World.from_rendezvous(get_rendezvous(), "cpu", timeout_seconds=600)
    torch.set_num_threads(1)
    settings = [*create_settings(options.part, options.directory), f"train.l2={options.l2}"]
    for name, allows_pooling in [("distinct rows", False), ("chosen per table", True)]:
        steps = start_training(world, settings, allows_pooling)
        figures = count_traffic(world, steps) if options.part == "traffic" else time_steps(steps)
        del steps
        if world.is_rank_zero:
            print_figures(name, **figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=RANK_COUNTS)
    parser.add_argument("--l2", type=float, default=0, help="train.l2; MLPerf has none")
    parser.add_argument("--directory", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    tune_process()
    if is_under_torchrun():
        with run_as_rank():
            run_rank(options)
        exit_immediately(0)

    with tempfile.TemporaryDirectory() as scratch:
        directory = Path(scratch, "log")
        create_settings(options.part, directory)
        arguments = [options.part, f"--l2={options.l2}", f"--directory={directory}"]
        result = run_torchrun(RANK_COUNTS[options.part], "-m", "benchmarks.exchange", *arguments)
        print(result.output, end="")


if __name__ == "__main__":
    main()
