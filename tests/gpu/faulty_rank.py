"""Run on every rank: `tests.train_jobs`, with the fault named by the first argument on rank 1."""

import os
import runpy
import sys

import torch

from shardvec.sharding.comm import cuda_graphs, exchange

start_all_to_all = exchange.start_all_to_all
capture_graph = cuda_graphs.capture_graph


def corrupt_vectors(is_affected):
    """Reverse the vectors that this rank receives in the all-to-alls for which `is_affected()`."""

    def start_corrupted_all_to_all(values, *arguments):
        wait_for_result = start_all_to_all(values, *arguments)
        if values.is_floating_point() and is_affected():
            return lambda: wait_for_result().flip(0)
        return wait_for_result

    exchange.start_all_to_all = start_corrupted_all_to_all


def corrupt_graphs():
    active_graphs = []

    def capture_corrupted_graph(function, device):
        def run_function():
            active_graphs.append(function)
            function()
            active_graphs.pop()

        return capture_graph(run_function, device)

    cuda_graphs.capture_graph = capture_corrupted_graph
    corrupt_vectors(lambda: bool(active_graphs))


def fail_capture(successful_capture_count):
    captures = []

    def capture_or_fail(function, device):
        captures.append(function)
        if len(captures) > successful_capture_count:
            raise RuntimeError("operation not permitted when stream is capturing")
        return capture_graph(function, device)

    cuda_graphs.capture_graph = capture_or_fail


def is_in_backward_pass():
    return torch._C._current_graph_task_id() != -1


FAULTS = {
    "rows": lambda: corrupt_vectors(lambda: not is_in_backward_pass()),
    "gradients": lambda: corrupt_vectors(is_in_backward_pass),
    "graph-replay": corrupt_graphs,
    "self-test-capture": lambda: fail_capture(0),
    "step-capture": lambda: fail_capture(1),
}

if __name__ == "__main__":
    inject_fault = FAULTS[sys.argv.pop(1)]
    if os.environ["RANK"] == "1":
        inject_fault()
    runpy.run_module("tests.train_jobs", run_name="__main__")
