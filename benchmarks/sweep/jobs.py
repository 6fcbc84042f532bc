"""Timing one model's commands, and its peer's. Each is a whole process, including start-up."""

import argparse
import json
import os
import shutil
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import Measurement, measure_command, run_shardvec
from benchmarks.inputs import CLICK_MODELS, WORD_MODELS, BenchmarkInput, create_input
from shardvec.launch.worker import STOPPED
from shardvec.trainer.models.registry import load_model
from shardvec.trainer.runs.run_directory import RunDirectory

JOBS = ["prepare", "start", "save", "resume", "train", "evaluate", "predict", "export", "neighbors"]
_WORD_PEER_JOBS = ["train", "evaluate", "export", "neighbors"]
_OTHER_PEER_JOBS = ["train", "evaluate", "predict"]
_MODELS_WITHOUT_PEER = ["sequence", "mmoe", "ple"]
_SCORE_METRICS = ["spearman", "auc", "recall@20", "accuracy"]
_MIN_TIMEOUT_SECONDS = 45


@dataclass
class ModelResult:
    """One model at one scale. Each dict has the jobs' seconds, the peak "GB" and the "score"."""

    shardvec: dict[str, float]
    peer: dict[str, float] = field(default_factory=dict)
    timed_out_jobs: set[str] = field(default_factory=set)  # of the peer


class _Peer(NamedTuple):
    module: str  # in `benchmarks.sweep.peers`
    python: str = sys.executable

    def run_job(self, job: str, directory: Path, timeout: float | None = None) -> Measurement:
        arguments = ["-m", "benchmarks.sweep.peers", self.module, job, directory]
        return measure_command(*arguments, python=self.python, timeout=timeout)


def measure_model(
    kind: str, scale: float, directory: Path, options: argparse.Namespace
) -> ModelResult:
    # A child's peak memory starts at its parent's, so another process generates the input.
    with ProcessPoolExecutor(1) as executor:
        inputs = executor.submit(create_input, kind, scale, directory).result()
    os.sync()  # otherwise the first job would wait for the input to be written to disk

    settings = [f"data.train={inputs.train}", f"run_dir={directory / 'run'}", *inputs.settings]
    if kind in [*WORD_MODELS, "sequence"]:
        settings.append("train.epochs=1")
    result = ModelResult(_measure_shardvec(kind, settings, inputs, directory))

    if peer := _select_peer(kind, options):
        peer_directory = options.glove if kind == "glove" else options.fuxictr
        job_spec = {
            "config": load_model(kind, settings).config.model_dump(mode="json"),
            "held_out": str(inputs.held_out.absolute()),
            "query_key": inputs.query_key,
            "peer_directory": str(peer_directory.absolute()) if peer_directory else None,
        }
        (directory / "job.json").write_text(json.dumps(job_spec))
        _add_peer_figures(result, peer, directory, options.timeout_factor)
    return result


def _measure_shardvec(
    kind: str, settings: list[str], inputs: BenchmarkInput, directory: Path
) -> dict[str, float]:
    run = RunDirectory(directory / "run")
    measurements = {"prepare": run_shardvec("prepare", kind, *settings)}
    start_seconds, save_seconds = _measure_single_step(kind, settings, run, step=1)
    resume_seconds, _ = _measure_single_step(kind, settings, run, step=2)

    shutil.rmtree(run.path)  # so that training starts from the raw files, as the peer's does
    measurements["train"] = run_shardvec("train", kind, *settings)
    measurements["evaluate"] = run_shardvec("evaluate", run.path, inputs.held_out)
    if kind in WORD_MODELS:
        export_arguments = [directory / "shardvec.bin", "--format=word2vec-bin"]
    else:
        predictions = directory / "shardvec.csv"
        measurements["predict"] = run_shardvec("predict", run.path, inputs.held_out, predictions)
        export_arguments = [directory / "shardvec.npy", *inputs.table_options]
    measurements["export"] = run_shardvec("export", run.path, *export_arguments)
    measurements["neighbors"] = run_shardvec(
        "neighbors", run.path, inputs.query_key, *inputs.table_options
    )

    return {
        "start": start_seconds,
        "save": save_seconds,
        "resume": resume_seconds,
        **{job: measurement.seconds for job, measurement in measurements.items()},
        "GB": max(measurement.peak_gb for measurement in measurements.values()),
        "score": _parse_score(measurements["evaluate"].output),
    }


def _measure_single_step(
    kind: str, settings: list[str], run: RunDirectory, step: int
) -> tuple[float, float]:
    """Train until `step`. Return the seconds until it is done, and from then until the exit."""
    started = time.time()
    training = run_shardvec("train", kind, *settings, f"train.stop_at_step={step}", status=STOPPED)
    # The metrics are written just before the checkpoint is saved.
    step_seconds = run.metrics.stat().st_mtime - started
    return step_seconds, training.seconds - step_seconds


def _select_peer(kind: str, options: argparse.Namespace) -> _Peer | None:
    """Return None if the model has no peer, or if the option that locates its peer is unset."""
    if kind in _MODELS_WITHOUT_PEER:
        return None
    if kind in CLICK_MODELS:
        return _Peer("clicks", options.fuxictr_python) if options.fuxictr else None
    if kind == "glove" and not options.glove:
        return None
    return _Peer("words" if kind in WORD_MODELS else kind)


def _add_peer_figures(
    result: ModelResult, peer: _Peer, directory: Path, timeout_factor: float
) -> None:
    """Run the peer's jobs in order. After a timeout, only a word model's peer can continue."""
    is_word_peer = peer.module == "words"
    for job in _WORD_PEER_JOBS if is_word_peer else _OTHER_PEER_JOBS:
        timeout = max(timeout_factor * result.shardvec[job], _MIN_TIMEOUT_SECONDS)
        measurement = peer.run_job(job, directory, timeout)
        result.peer[job] = min(measurement.seconds, timeout)

        if measurement.seconds >= timeout:
            result.timed_out_jobs.add(job)
            if not is_word_peer:
                break
            peer.run_job("adopt", directory)  # its later jobs use Shardvec's vectors
        elif job == "train":
            result.peer["GB"] = measurement.peak_gb
        elif job == "evaluate" and not result.timed_out_jobs:
            result.peer["score"] = _parse_score(measurement.output)


def _parse_score(output: str) -> float:
    """Return the main metric from an evaluation's output, whose last line is a JSON object."""
    metrics = json.loads(output.splitlines()[-1])
    return next(metrics[name] for name in _SCORE_METRICS if name in metrics)
