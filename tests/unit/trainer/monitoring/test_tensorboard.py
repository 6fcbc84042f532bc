"""The TensorBoard event files, as TensorBoard's own reader sees them."""

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


@pytest.fixture(scope="module")
def events(monitored_run):
    return EventAccumulator(str(monitored_run.tensorboard)).Reload()


def test_resumed_run_has_one_event_per_record(monitored_run, events):
    expected_steps = [record["step"] for record in monitored_run.read_metrics()]

    assert [event.step for event in events.Scalars("loss")] == expected_steps


def test_event_has_the_value_of_its_record(monitored_run, events):
    expected_auc = monitored_run.read_metrics()[-1]["auc"]

    assert events.Scalars("auc")[-1].value == pytest.approx(expected_auc)
