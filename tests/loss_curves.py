"""The losses of the first training steps of every shipped config.

`python -m tests.loss_curves` regenerates the stored curves. Run it only for a change that is meant
to alter training.
"""

import json
import tempfile
from dataclasses import replace
from itertools import islice

import torch

from shardvec.sharding.comm.rendezvous import Rendezvous
from shardvec.sharding.comm.world import World
from shardvec.trainer.engine.loop import schedule_steps
from shardvec.trainer.models.registry import load_model
from shardvec.trainer.runs.state import TrainingProgress
from tests.support import FIXTURES, ROOT

STORED_CURVES_PATH = ROOT / "tests/fixtures/loss-curves.json"
STEP_COUNT = 40

_CLICK_OVERRIDES = [
    f"data.train={FIXTURES}/log.csv",
    "data.label=click",
    "data.features.tags.separator=|",
]
_MULTI_TASK_OVERRIDES = [*_CLICK_OVERRIDES, "data.heads.click.weight=2"]
_WINDOW_OVERRIDES = [f"data.train={FIXTURES}/prose.txt", "data.sample=0", "train.batch_size=200"]
_OVERRIDES_BY_KIND = {
    "sgns": _WINDOW_OVERRIDES,
    "cbow": _WINDOW_OVERRIDES,
    "fasttext": [*_WINDOW_OVERRIDES, "model.subwords.buckets=500"],
    "glove": [f"data.train={FIXTURES}/prose.txt"],
    "dlrm": _CLICK_OVERRIDES,
    "dcnv2": _CLICK_OVERRIDES,
    "deepfm": _CLICK_OVERRIDES,
    "finalmlp": _CLICK_OVERRIDES,
    "mmoe": _MULTI_TASK_OVERRIDES,
    "ple": _MULTI_TASK_OVERRIDES,
    "din": [*_CLICK_OVERRIDES, "model.history=tags", "model.candidate=site"],
    "custom": [*_CLICK_OVERRIDES, f"model.module={ROOT}/tests/custom_model.py:Linear"],
    "two_tower": [f"data.train={FIXTURES}/pairs.csv", "data.user=user", "data.item=item"],
    # Dropout's random draws depend on the build of torch.
    "sequence": [f"data.train={FIXTURES}/walks.jsonl", "data.column=items", "model.dropout=0"],
    "classifier": [f"data.train={FIXTURES}/labelled.txt"],
}

# A curve's name is a model kind and any further overrides. With this suffix, the single rank uses
# the row exchange of a multi-rank job.
_EXCHANGE_SUFFIX = " exchanged"
CURVE_NAMES = [
    *_OVERRIDES_BY_KIND,
    "sgns model.loss=hs",
    "cbow model.loss=hs",
    "fasttext model.architecture=cbow",
    "sgns exchanged",
    "cbow model.loss=hs exchanged",
    "fasttext exchanged",
    "glove exchanged",
]


def compute_loss_curve(world, curve_name):
    """Return the losses of the first `STEP_COUNT` steps, rounded to 6 significant digits."""
    kind, *overrides = curve_name.removesuffix(_EXCHANGE_SUFFIX).split()
    overrides += [*_OVERRIDES_BY_KIND[kind], "train.threads=1", f"train.epochs={STEP_COUNT}"]
    world = replace(world, uses_exchange=curve_name.endswith(_EXCHANGE_SUFFIX))
    torch.set_num_threads(1)

    with tempfile.TemporaryDirectory() as run_dir:
        model = load_model(kind, [*overrides, f"run_dir={run_dir}"])
        data = model.load_or_prepare_data()
        task = model.create_task(world, data)
        task.initialize_from_data()

        epoch_size = data.summary.examples["train"]
        steps = schedule_steps(task, epoch_size, STEP_COUNT, TrainingProgress())
        step_losses = task.train(islice(steps, STEP_COUNT))
        return [float(f"{float(loss.total):.6g}") for _, loss in step_losses]


def store_loss_curves():
    """Write all curves as one JSON object, with a line for each curve."""
    world = World.from_rendezvous(Rendezvous.from_environment(), "cpu", timeout_seconds=60)
    lines = [
        f"{json.dumps(name)}: {json.dumps(compute_loss_curve(world, name))}" for name in CURVE_NAMES
    ]
    STORED_CURVES_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    store_loss_curves()
