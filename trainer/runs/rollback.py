"""Rolling a run back to an earlier increment."""

from .run_directory import RunDirectory
from .state import Increment, RunState


def roll_back(run: RunDirectory, number: int) -> list[Increment]:
    """Commit increment `number`'s checkpoint again as the latest step. Nothing is deleted.

    Returns:
        The increments that were undone.
    """
    run.read_state()  # raises if this is not a run, before the lock would create one
    with run.acquire_lock(), run.open_increment_checkpoint(number) as checkpoint:
        with run.open_best_checkpoint(lambda _: None, best=False) as latest:
            increments = RunState.from_checkpoint(latest).increments
            new_step = run.checkpoints.list_steps()[0] + 1

        state = RunState.from_checkpoint(checkpoint)
        state.increments = increments[:number]
        state.increments[-1].result_step = new_step
        state.position.step = new_step
        if state.position.best_step:
            state.position.best_step = new_step

        changes = {"step": new_step, "run": state.model_dump()}
        run.checkpoints.commit_linked_copy(
            checkpoint, checkpoint.manifest.model_copy(update=changes)
        )
        run.filter_metrics(lambda record: record.get("increment", 1) <= number)
        run.write_summary(state, [])
    return increments[number:]
