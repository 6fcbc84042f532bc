"""Profiler traces."""

import json


def test_trace_has_the_requested_number_of_steps(monitored_run):
    events = json.loads((monitored_run.logs / "trace-0.json").read_text())["traceEvents"]

    step_events = [event for event in events if event["name"].startswith("ProfilerStep")]
    assert len(step_events) == 2
