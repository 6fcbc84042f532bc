"""The pause and the memory for saving a large table, compared with torch.distributed.checkpoint."""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks.harness import print_figures, run_shardvec, run_torchrun
from benchmarks.zipf_data import build_identity_settings, create_zipf_log
from shardvec.launch.worker import exit_immediately, get_rendezvous, run_as_rank

_DIM = 128
_BYTES_PER_ROW = 4 * (_DIM + 1)  # float32 weights, and one value of row-wise Adagrad's state
_RANK_COUNT = 2
_TIMEOUT_SECONDS = 600


def measure_save_times(table_size: int, directory: Path) -> None:
    """Save a table with both libraries. This runs on each rank, and rank 0 prints JSON."""
    # The parent process avoids these imports, since a child's peak memory starts at its parent's.
    import torch.distributed.checkpoint as dcp

    from shardvec.sharding.checkpoint.directory import CheckpointDirectory
    from shardvec.sharding.checkpoint.saver import CheckpointSaver
    from shardvec.sharding.checkpoint.writer import CheckpointContents
    from shardvec.sharding.comm.world import World
    from shardvec.sharding.planner import StorageSpec, TableSpec
    from shardvec.sharding.tables.sharded import ShardedTables

    world = World.from_rendezvous(get_rendezvous(), "cpu", _TIMEOUT_SECONDS)
    storage = StorageSpec(_DIM, "rowwise_adagrad")
    tables = ShardedTables(world, [TableSpec("t", table_size, 1)], storage, seed=0)
    saver = CheckpointSaver(
        tables, CheckpointDirectory(directory / "shardvec"), keep=1, overlap=True
    )
    local_tensors = {
        f"{name}{world.rank}": tensor for name, tensor in tables.shards["t"].tensors.items()
    }
    while not saver.poll_readiness():  # as the training loop does between steps
        time.sleep(0.1)

    def measure_slowest_rank(action: Callable[[], object]) -> float:
        world.all_gather_objects(None)  # a barrier
        started = time.monotonic()
        action()
        return max(world.all_gather_objects(time.monotonic() - started))

    actions: dict[str, Callable[[], object]] = {
        "pause_s": lambda: saver.save_checkpoint(CheckpointContents(1, {})),
        "background_s": saver.wait_for_save,
        "synchronous_dcp_s": lambda: dcp.save(local_tensors, checkpoint_id=directory / "dcp"),
    }
    seconds = {name: measure_slowest_rank(action) for name, action in actions.items()}
    if world.is_rank_zero:
        print(json.dumps(seconds), flush=True)


def benchmark_saving(gigabytes: float, directory: Path) -> None:
    arguments = [f"--gigabytes={gigabytes}", f"--rank-of={directory}"]
    saving = run_torchrun(_RANK_COUNT, "-m", "benchmarks.checkpoints", *arguments)
    print_figures("saving", **json.loads(saving.output))


def benchmark_memory(table_size: int, gigabytes: float, directory: Path) -> None:
    """Report the peak memory of jobs that save after every step, and of an export."""
    log = directory / "log.parquet"
    run_dir = directory / "run"
    pq.write_table(create_zipf_log(10_000, table_size, table_count=1), log)
    settings = [
        f"data.train={log}",
        f"run_dir={run_dir}",
        "data.label=label",
        f"model.dim={_DIM}",
        *build_identity_settings(table_size, table_count=1),
        "train.batch_size=5000",
        "checkpoint.every_seconds=0",
        "checkpoint.keep=1",
    ]

    # The second job resumes the first, so its peak includes loading a checkpoint.
    shard_gb = gigabytes / _RANK_COUNT
    for epochs, overlap in [(1, True), (2, False)]:
        overrides = [f"train.epochs={epochs}", f"checkpoint.overlap={overlap}"]
        training = run_shardvec("train", "dlrm", *settings, *overrides, f"--nproc={_RANK_COUNT}")
        print_figures(
            f"overlap {overlap}",
            rank_peak_gb=training.peak_gb,
            peak_to_shard_ratio=training.peak_gb / shard_gb,
        )

    export = run_shardvec("export", run_dir, directory / "table.npy")
    print_figures("export", seconds=export.seconds, peak_gb=export.peak_gb)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=8, help="the size of the table")
    # `benchmark_saving` passes this to the ranks that it starts.
    parser.add_argument("--rank-of", dest="rank_directory", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    table_size = int(options.gigabytes * 1e9 / _BYTES_PER_ROW)

    if options.rank_directory:
        with run_as_rank():
            measure_save_times(table_size, options.rank_directory)
        exit_immediately(0)

    with tempfile.TemporaryDirectory() as directory:
        benchmark_saving(options.gigabytes, Path(directory))
    with tempfile.TemporaryDirectory() as directory:
        benchmark_memory(table_size, options.gigabytes, Path(directory))


if __name__ == "__main__":
    main()
