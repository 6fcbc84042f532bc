"""A program that torchrun starts on every rank, to run many tasks for the cost of one start-up.

Its argument is the output of `encode_tasks`, and rank 0 prints the tasks' results as JSON. The
tasks run under `use_small_limits`, so that small data is split as large data is.

The program also fails where NFS would: if it deletes a file that it still has mapped or open.
"""

import json
import os
import sys
from pathlib import Path

from shardvec.launch.worker import exit_immediately, join_world, run_as_rank
from shardvec.trainer.config.base import TrainConfig
from shardvec.trainer.engine import exporting, preparing, training
from shardvec.trainer.engine.evaluation import evaluate_run
from shardvec.trainer.engine.prediction import predict_file
from shardvec.trainer.export import formats
from shardvec.trainer.export.output import Output
from shardvec.trainer.models.registry import load_model, load_stored_model, open_vectors
from shardvec.trainer.tasks.model import InferenceOptions
from tests.small_limits import use_small_limits


def prepare_data(world, kind, *overrides):
    inputs = preparing.prepare_next_job(load_model(kind, overrides), world)
    return inputs.data.summary.model_dump()


def train_model(world, kind, *overrides):
    return training.train(load_model(kind, [*overrides, "train.threads=1"]), world)


def evaluate_model(world, run_dir, input_path):
    model = load_stored_model(Path(run_dir))
    return evaluate_run(model, Path(input_path), InferenceOptions(), lambda _: world)


def write_predictions(world, run_dir, input_path, output_path, with_vectors=False):
    model = load_stored_model(Path(run_dir))
    options = InferenceOptions(count=3, vectors=with_vectors)
    predict_file(model, Path(input_path), Path(output_path), options, lambda _: world)


def export_table(world, run_dir, output_path, table=None, format_name=None, quantize=None):
    output = Output.from_run(Path(output_path), Path(run_dir), world)
    transform = formats.VectorTransform(quantize=quantize)
    with open_vectors(Path(run_dir), table, world) as vectors:
        return formats.export_vectors(vectors, output, format_name, transform)


def export_tower(world, run_dir, output_path, tower):
    output = Output.from_run(Path(output_path), Path(run_dir), world)
    model = load_stored_model(Path(run_dir))
    with model.open_tower_vectors(tower, lambda _: world) as (vectors, _):
        return formats.export_vectors(vectors, output, None, formats.VectorTransform())


def export_serving(world, run_dir, output_path):
    output = Output.from_run(Path(output_path), Path(run_dir), world)
    exporting.export_serving(load_stored_model(Path(run_dir)), output, None, lambda _: world)


def encode_tasks(tasks):
    """Serialize tasks for the command line.

    Args:
        tasks: Maps the name of each result to `[function, *arguments]`. The function is one of
            this module's, and receives the `World` before the arguments. Paths become strings.
    """
    calls = {
        name: [function.__name__, *arguments] for name, (function, *arguments) in tasks.items()
    }
    return json.dumps(calls, default=str)


def run_tasks(world, encoded_tasks):
    """Run the tasks in order, and return their results by name, as a JSON object."""
    results = {}
    for name, (function_name, *arguments) in json.loads(encoded_tasks).items():
        results[name] = globals()[function_name](world, *arguments)
    return json.dumps(results)


def _is_in_use(path):
    if f" {path}\n" in Path("/proc/self/maps").read_text():
        return True
    return any(os.path.realpath(link) == path for link in Path("/proc/self/fd").iterdir())


def _record_deletions_in_use():
    """Return a list that collects each path that this process deletes while mapped or open."""
    deleted_paths = []

    def handle_audit_event(event, arguments):
        if event != "os.remove":
            return
        name, directory_descriptor = arguments
        if directory_descriptor >= 0:
            directory = Path(f"/proc/self/fd/{directory_descriptor}").resolve()
        else:
            directory = Path.cwd()
        path = str(directory / os.fsdecode(name))
        if "numba" not in path and _is_in_use(path):
            deleted_paths.append(path)

    sys.addaudithook(handle_audit_event)
    return deleted_paths


def main():
    with run_as_rank() as is_rank_zero, use_small_limits():
        deleted_in_use = _record_deletions_in_use()
        world = join_world(TrainConfig(epochs=1, lr=1, timeout_seconds=60))
        results = run_tasks(world, sys.argv[1])
        assert not deleted_in_use, deleted_in_use
        if is_rank_zero:
            print(results)
    exit_immediately(0)


if __name__ == "__main__":
    main()
