"""Click models on GPUs, beside stock TorchRec."""

import argparse
import gc
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.click_logs import MLPERF_LIST_LENGTHS, MLPERF_TABLE_SIZES, create_click_log
from benchmarks.gpu.timing import RunningJob, measure_step_seconds
from benchmarks.harness import print_figures
from shardvec.sharding.comm.world import World
from shardvec.sharding.compat import version_check
from shardvec.trainer.data.prepared import PreparedDataset
from shardvec.trainer.models.registry import load_model
from shardvec.trainer.tasks.model import ModelDefinition

BATCH_SIZE = 8192
CRITEO_ROW_COUNT = 1 << 21
CRITEO_TABLE_SIZES = [500_000] * 26
MLPERF_ROW_COUNT = 1 << 19
_CROSSES = ["model.cross_layers=3", "model.cross_rank=512", "model.stacked=true"]
CRITEO_MODELS = {
    "dlrm": ["model.dim=64", "model.bottom=[512,256]", "model.hidden=[512,256]"],
    "dcnv2": ["model.dim=64", "model.bottom=[512,256,64]", "model.hidden=[512,256]", *_CROSSES],
}
MLPERF_MODEL = [
    "model.dim=128",
    "model.bottom=[512,256,128]",
    "model.hidden=[1024,1024,512,256]",
    *_CROSSES,
    "train.l2=0",
    "train.lr=0.005",
    "train.dense_lr=0.0005",
]


def create_criteo_settings(kind: str, scratch: Path) -> list[str]:
    lengths = [1] * len(CRITEO_TABLE_SIZES)
    log = create_click_log(scratch / "clicks", CRITEO_ROW_COUNT, CRITEO_TABLE_SIZES, lengths)
    return [*log, *CRITEO_MODELS[kind], "train.dense_lr=0.001", f"train.batch_size={BATCH_SIZE}"]


def create_mlperf_settings(scratch: Path) -> list[str]:
    directory = scratch / "mlperf"
    log = create_click_log(directory, MLPERF_ROW_COUNT, MLPERF_TABLE_SIZES, MLPERF_LIST_LENGTHS)
    return [*log, *MLPERF_MODEL, f"train.batch_size={BATCH_SIZE}"]


def prepare_model(
    kind: str, world: World, *settings: str
) -> tuple[ModelDefinition, PreparedDataset]:
    model = load_model(kind, settings)
    return model, model.load_or_prepare_data(communicator=world)


def measure_shardvec(
    model: ModelDefinition, data: PreparedDataset, world: World, profile_name: str | None = None
) -> dict[str, float]:
    """Return the AUC after one epoch, and the speed from there on."""
    job = RunningJob(model, world, data)
    batch_size = model.config.train.batch_size
    steps_per_epoch = data.summary.examples["train"] // batch_size
    job.run_steps(steps_per_epoch)
    auc = job.task.validate().metrics["auc"]
    job.run_steps(4 * steps_per_epoch)  # uses up the steps that were loaded during validation
    seconds = job.run_steps(4 * steps_per_epoch)
    if profile_name:
        job.report_kernels(profile_name, seconds)
    return {"samples_per_s": batch_size / seconds, "auc": auc}


def measure_stock(model: ModelDefinition, data: PreparedDataset, world: World) -> dict[str, float]:
    """Return the AUC after one epoch, and the speed in its last three quarters."""
    version_check.load_torchrec()
    from benchmarks.gpu.stock import StockTrainer

    gc.collect()
    torch.cuda.empty_cache()
    trainer = StockTrainer(model.config, data, world)
    batch_size = model.config.train.batch_size
    steps_per_epoch = data.summary.examples["train"] // batch_size
    steps = trainer.train()
    warmup_step_count = steps_per_epoch // 4
    measure_step_seconds(world, steps, warmup_step_count)
    seconds = measure_step_seconds(world, steps, steps_per_epoch - warmup_step_count)
    return {"stock_samples_per_s": batch_size / seconds, "stock_auc": trainer.compute_auc()}


def compare_with_stock(
    name: str, model: ModelDefinition, data: PreparedDataset, world: World
) -> None:
    figures = measure_shardvec(model, data, world, profile_name=name)
    print_figures(name, **figures, **measure_stock(model, data, world))


def report_exchange(name: str, model: ModelDefinition, data: PreparedDataset, world: World) -> None:
    job = RunningJob(model, replace(world, uses_exchange=True), data)
    job.run_steps(32)
    job.report_exchange(name, 128)


def benchmark_click_models(world: World, options: argparse.Namespace) -> None:
    for kind in CRITEO_MODELS:
        settings = create_criteo_settings(kind, options.scratch)
        for batch_size in (BATCH_SIZE, 65_536):
            model, data = prepare_model(kind, world, *settings, f"train.batch_size={batch_size}")
            compare_with_stock(f"{kind}, batch {batch_size:,}", model, data, world)
        model, data = prepare_model(kind, world, *settings, "train.compile=false")
        print_figures(f"{kind}, not compiled", **measure_shardvec(model, data, world))
        report_exchange(kind, *prepare_model(kind, world, *settings), world)


def benchmark_cached_tables(world: World, options: argparse.Namespace) -> None:
    table_gb = sum(CRITEO_TABLE_SIZES) * (64 + 1) * 4 / 1e9
    settings = create_criteo_settings("dcnv2", options.scratch)
    for name, budget in [("all", ""), ("a quarter", table_gb / 4)]:
        model, data = prepare_model("dcnv2", world, *settings, f"train.gpu_memory_gb={budget}")
        print_figures(
            f"dcnv2, {name} of the tables on the GPU", **measure_shardvec(model, data, world)
        )


def benchmark_mlperf(world: World, options: argparse.Namespace) -> None:
    model, data = prepare_model("dcnv2", world, *create_mlperf_settings(options.scratch))
    compare_with_stock("MLPerf's shape", model, data, world)
    report_exchange("MLPerf's shape", model, data, world)
