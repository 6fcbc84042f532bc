"""The step times in metrics.jsonl. A known delay is injected into each phase of a step."""

import time

import numpy as np
import pytest
import torch

from shardvec.sharding.comm.world import World
from shardvec.trainer.runs.run_directory import RunDirectory
from shardvec.trainer.tasks.dense.loader import StepLoader

PHASES = ["data_ms", "exchange_ms", "compute_ms"]
LOADING_DELAY_MS = 600
ROUTING_DELAY_MS = 200
BACKWARD_DELAY_MS = 100


def inject_delay(monkeypatch, owner, function_name, delay_ms):
    function = getattr(owner, function_name)

    def call_after_delay(*arguments, **options):
        time.sleep(delay_ms / 1000)
        return function(*arguments, **options)

    monkeypatch.setattr(owner, function_name, call_after_delay)


def compute_total_ms(records, phase):
    """A record has the mean time of the steps since the previous record."""
    step_counts = np.diff([record["step"] for record in records], prepend=0)
    return step_counts @ [record[phase] for record in records]


@pytest.fixture(scope="module")
def delayed_records(train_model, click_overrides, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("delayed")
    overrides = [*click_overrides, "train.epochs=1", "train.batch_size=3000"]
    with pytest.MonkeyPatch.context() as monkeypatch:
        inject_delay(monkeypatch, StepLoader, "_compute_row_indices", LOADING_DELAY_MS)
        inject_delay(monkeypatch, World, "all_to_all_rows", ROUTING_DELAY_MS)
        inject_delay(monkeypatch, torch.autograd, "backward", BACKWARD_DELAY_MS)
        train_model("dcnv2", run_dir, *overrides, exchanges=True)
    return RunDirectory(run_dir).read_metrics()


def test_waiting_for_batches_counts_as_data_time(delayed_records):
    # Loading runs on a background thread, which may start shortly before the wait does.
    assert compute_total_ms(delayed_records, "data_ms") > LOADING_DELAY_MS / 2


def test_routing_counts_as_exchange_time(delayed_records):
    assert compute_total_ms(delayed_records, "exchange_ms") >= ROUTING_DELAY_MS


def test_backward_pass_counts_as_compute_time(delayed_records):
    assert min(record["compute_ms"] for record in delayed_records) >= BACKWARD_DELAY_MS


def test_no_time_is_counted_twice(delayed_records):
    total_ms = sum(compute_total_ms(delayed_records, phase) for phase in PHASES)

    assert total_ms <= 1000 * delayed_records[-1]["train_seconds"]


@pytest.mark.parametrize("phase", PHASES)
def test_resumed_run_records_every_phase(monitored_run, phase):
    times = [record[phase] for record in monitored_run.read_metrics()]

    assert min(times) >= 0
    assert sum(times) > 0
