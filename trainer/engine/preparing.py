"""The `prepare` command: preparing a run's data ahead of its training."""

from ...sharding.comm.communicator import SINGLE_PROCESS, Communicator
from ...sharding.errors import UserError
from ..tasks.model import ModelDefinition
from .start.plan import StartPlan, StartPlanner


def prepare_next_job(
    model: ModelDefinition, communicator: Communicator = SINGLE_PROCESS
) -> StartPlan:
    """Prepare the data that `train` would use next. The plan's source is no longer open."""
    with StartPlanner(model, communicator).plan_next_job() as plan:
        if plan is None:
            raise UserError("No new files have arrived in data.train.")
        return plan
