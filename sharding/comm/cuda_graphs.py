"""Capturing collectives in a CUDA graph, which all ranks must either replay or not."""

import logging
from collections.abc import Callable

import torch

from .world import World

log = logging.getLogger(__name__)

Replay = Callable[[], object]


def capture_on_all_ranks(world: World, function: Callable[[], object]) -> Replay | None:
    """Capture the GPU work of `function`, without executing it. A collective.

    NCCL requires that a collective which one rank replays from a graph is replayed by all.

    Returns:
        A function that replays the work, or None on every rank if the capture failed on any.
    """
    replay = None
    try:
        replay = capture_graph(function, world.device)
    except RuntimeError as error:
        log.warning("Rank %d cannot capture a CUDA graph: %s", world.rank, error)
    (failure_count,) = world.all_reduce_scalars([replay is None])
    return None if failure_count else replay


def capture_graph(
    function: Callable[[], object], device: torch.device, stream: torch.cuda.Stream | None = None
) -> Replay:
    """Capture `function` on this rank. On a CPU, which has no graphs, replaying calls it."""
    if device.type != "cuda":
        return function
    graph = torch.cuda.CUDAGraph()
    # The outer context restores the current stream, which a failed capture does not.
    # Loader threads keep using the GPU meanwhile, which the default error mode forbids.
    with (
        torch.cuda.stream(torch.cuda.current_stream()),
        torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"),
    ):
        function()
    return graph.replay
