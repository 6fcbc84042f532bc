"""`shardvec inspect`: prints a run's progress and tables, and verifies its checkpoints."""

from collections.abc import Iterator

from ..sharding.checkpoint.manifest import DamagedCheckpointError
from ..sharding.checkpoint.reader import Checkpoint
from ..trainer.monitoring.logs import format_metrics
from ..trainer.runs.run_directory import RunDirectory
from ..trainer.runs.state import RunState

_MAX_LISTED_INCREMENTS = 10


def print_run_state(run: RunDirectory, *, list_files: bool) -> RunState:
    """Print the progress and the tables of the latest checkpoint, and return its state.

    Args:
        run: The run to describe.
        list_files: Whether to list each table's shard files, with their rows and checksums.
    """
    # The checkpoint is opened unverified, so that a damaged one can be described too.
    with run.open_best_checkpoint(lambda _: None, best=False) as checkpoint:
        state = RunState.from_checkpoint(checkpoint)
        lines = [*_describe_progress(run, state), *_describe_tables(checkpoint, list_files)]
    print("\n".join(lines))
    return state


def verify_checkpoints(run: RunDirectory, best_step: int | None) -> bool:
    """Print each checkpoint's size or damage, and return whether all of them are intact.

    Args:
        run: The run whose checkpoints are read in full and compared with their checksums.
        best_step: The step of the checkpoint to mark as the best.
    """
    print("checkpoints:")
    is_intact = True
    for step in run.checkpoints.list_steps():
        directory = run.checkpoints.get_step_path(step)
        try:
            checkpoint = Checkpoint(directory)
            checkpoint.verify_files()
        except DamagedCheckpointError as error:
            # A running job may have deleted the checkpoint since it was listed.
            if directory.exists():
                print(f"  {directory.name}: DAMAGED: {error.file.name} {error.reason}")
                is_intact = False
            continue

        files = checkpoint.manifest.files.values()
        megabytes = sum(file.bytes for file in files) / 1e6
        suffix = ", best" if step == best_step else ""
        print(f"  {directory.name}: {len(files)} files, {megabytes:,.1f} MB, checksums ok{suffix}")
    return is_intact


def _describe_progress(run: RunDirectory, state: RunState) -> Iterator[str]:
    progress = state.position
    epoch = progress.examples / state.data.examples["train"]
    status = "finished" if run.summary.exists() else "not finished"
    yield (
        f"{state.config['model']['kind']}, {status}: "
        f"epoch {epoch:.2f} of {state.config['train']['epochs']}, step {progress.step:,}, "
        f"{progress.examples:,} examples, {progress.train_seconds:,.1f} s"
    )

    yield from _describe_increments(run, state)

    if progress.best_metrics:
        metrics = ", ".join(f"{name} {value:.4f}" for name, value in progress.best_metrics.items())
        yield f"best, at step {progress.best_step:,}: {metrics}"


def _describe_increments(run: RunDirectory, state: RunState) -> Iterator[str]:
    """Yield a line for each recent increment. "kept" marks those that still have a checkpoint."""
    checkpoint_steps = run.checkpoints.list_steps()
    numbered_increments = list(enumerate(state.increments, start=1))
    for number, increment in numbered_increments[-_MAX_LISTED_INCREMENTS:]:
        suffix = ", kept" if increment.result_step in checkpoint_steps else ""
        metrics = format_metrics(increment.metrics)
        description = f"{increment.name}, {increment.examples:,} examples  {metrics}"
        yield f"increment {number}{suffix}: {description}".rstrip()


def _describe_tables(checkpoint: Checkpoint, list_files: bool) -> Iterator[str]:
    yield "tables:"
    for name, table in checkpoint.manifest.tables.items():
        shape = f"{table.layout.size:,} x {table.dim}"
        yield f"  {name}: {shape}, {table.optimizer}, in {len(table.chunks)} shard file(s)"
        if list_files:
            for shard in table.chunks:
                row_range = f"{shard.start:,} to {shard.stop:,}"
                checksum = checkpoint.manifest.files[shard.file].crc32
                yield f"    rows {row_range}: {shard.file}, crc32 {checksum:08x}"
