"""A window model's quality on more ranks than one machine can run.

One process trains each rank's partition of a step in turn, with Shardvec's trainer and exchange.
All simulated ranks read the rows before any of them updates one. Real ranks do the same, except
for the rare rows in their own shard.
"""

import argparse
import tempfile
from dataclasses import replace

import numpy as np
from gensim.models import KeyedVectors

from benchmarks.harness import print_figures
from benchmarks.words import add_word_arguments, evaluate_vectors
from shardvec.sharding.comm.communicator import partition_range
from shardvec.sharding.comm.rendezvous import Rendezvous
from shardvec.sharding.comm.world import World
from shardvec.sharding.tables.sharded import ShardedTables
from shardvec.trainer.engine.loop import schedule_steps
from shardvec.trainer.features.key_files import read_keys
from shardvec.trainer.models.registry import load_model
from shardvec.trainer.runs.state import TrainingProgress
from shardvec.trainer.tasks.task import Step
from shardvec.trainer.tasks.words.cpu import CpuTrainer
from shardvec.trainer.tasks.words.model import WindowDefinition
from shardvec.trainer.tasks.words.task import WindowTask

_TIMEOUT_SECONDS = 60


def simulate_training(model: WindowDefinition, world: World, rank_count: int) -> KeyedVectors:
    """Train as `rank_count` ranks would, in a `world` of one process. Return the word vectors."""
    data = model.load_or_prepare_data()
    spec = model.build_window_spec(data, rank_count)
    task = WindowTask(spec, replace(world, uses_exchange=True))
    trainer = CpuTrainer(spec, task.tables)

    epochs = model.config.train.epochs
    for step in schedule_steps(task, len(spec.corpus), epochs, TrainingProgress()):
        _simulate_step(trainer, step, rank_count)

    words = read_keys(data.get_key_file("words")).to_pylist()
    return _read_word_vectors(task.tables, words)


def _simulate_step(trainer: CpuTrainer, step: Step, rank_count: int) -> None:
    results = [
        trainer.train_partition(step, partition_range(step.examples, rank, rank_count))
        for rank in range(rank_count)
    ]
    for _, push_deltas in results:
        push_deltas()


def _read_word_vectors(tables: ShardedTables, words: list[str]) -> KeyedVectors:
    addresses = tables.compute_addresses("words", np.arange(len(words)))
    vectors = KeyedVectors(tables.dim)
    vectors.add_vectors(words, tables.local_weight[addresses, : tables.dim].numpy())
    return vectors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_word_arguments(parser)
    options = parser.parse_args()
    world = World.from_rendezvous(Rendezvous.from_environment(), "cpu", _TIMEOUT_SECONDS)

    with tempfile.TemporaryDirectory() as run_dir:
        settings = [f"data.train={options.corpus}", f"run_dir={run_dir}", "train.threads=1"]
        model = load_model(options.kind, [*settings, *options.settings])
        if not isinstance(model, WindowDefinition) or model.get_subwords():
            parser.error(f"kind={options.kind} needs real ranks: use benchmarks.words")
        for rank_count in options.ranks:
            scores = evaluate_vectors(simulate_training(model, world, rank_count), options)
            print_figures(f"{rank_count} ranks", **scores)


if __name__ == "__main__":
    main()
