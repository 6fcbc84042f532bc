"""Running a whole step as one CUDA graph: lookups, exchange, dense layers and both optimizers."""

import logging
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import _pytree as pytree

from ....sharding.comm.cuda_graphs import Replay, capture_on_all_ranks
from ....sharding.tables.sharded import ShardedTables

log = logging.getLogger(__name__)

# Steps with one signature that run eagerly before a capture. Libraries initialize during them.
_WARMUP_STEP_COUNT = 3

# Identifies a step's tensor shapes and Python values, on all ranks together.
Signature = tuple[int, ...]


class _CapturedStep(NamedTuple):
    signature: Signature
    replay: Replay
    inputs: list[torch.Tensor]  # the tensors that the graph reads
    served_row_count: int  # what the capture added to the tables' counter, and a replay cannot


class StepGraph[InputT]:
    """Runs a step eagerly, or replays it once its signature has repeated.

    Decisions depend only on signatures, which cover all ranks, so every rank replays the same
    steps. Whatever the step reads from the host, other than its input, must be constant.
    """

    def __init__(self, run_step: Callable[[InputT], torch.Tensor], tables: ShardedTables) -> None:
        """`run_step` takes a tree of tensors and Python values, and returns the detached loss."""
        self._run_step = run_step
        self._tables = tables
        self._signature_ids: dict[Hashable, int] = {}
        self._last_signature: Signature | None = None
        self._repeat_count = 0
        self._can_capture = True
        self._captured: _CapturedStep | None = None
        self.replay_count = 0

    def compute_signatures(self, step_inputs: Sequence[InputT]) -> list[Signature]:
        """Return the signatures of several steps. A collective on the host."""
        world = self._tables.world
        ids = np.zeros((len(step_inputs), world.size))
        ids[:, world.rank] = [self._get_signature_id(step_input) for step_input in step_inputs]
        all_ids = np.reshape(world.all_reduce_scalars(ids.ravel().tolist()), ids.shape).astype(int)
        return [tuple(row) for row in all_ids.tolist()]

    def run(self, step_input: InputT, signature: Signature) -> torch.Tensor:
        """Train on one step, and return its loss, which the next call may overwrite."""
        if signature == self._last_signature:
            self._repeat_count += 1
        else:
            self._last_signature = signature
            self._repeat_count = 1

        is_captured = self._captured is not None and self._captured.signature == signature
        if not is_captured and self._can_capture and self._repeat_count > _WARMUP_STEP_COUNT:
            self._capture(step_input, signature)
        if self._captured is None or self._captured.signature != signature:
            return self._run_step(step_input)

        torch._foreach_copy_(self._captured.inputs, _get_tensors(step_input))
        self._captured.replay()
        self._tables.served_row_count += self._captured.served_row_count
        if not self.replay_count:
            log.info("Steps replay as one CUDA graph")
        self.replay_count += 1
        return self._loss

    def _capture(self, step_input: InputT, signature: Signature) -> None:
        self._captured = None  # frees the previous graph's memory
        static_input = pytree.tree_map_only(torch.Tensor, torch.clone, step_input)

        def run_static_step() -> None:
            self._loss = self._run_step(static_input)

        count_before = self._tables.count_served_rows()
        replay = capture_on_all_ranks(self._tables.world, run_static_step)
        served_row_count = self._tables.count_served_rows() - count_before
        self._tables.served_row_count -= served_row_count
        if replay is None:  # a capture executes nothing, so the step can still run eagerly
            log.warning("Steps run eagerly, since a rank could not capture them as a CUDA graph.")
            self._can_capture = False
        else:
            inputs = _get_tensors(static_input)
            self._captured = _CapturedStep(signature, replay, inputs, served_row_count)

    def _get_signature_id(self, step_input: InputT) -> int:
        key = tuple(
            (leaf.shape, leaf.dtype) if isinstance(leaf, torch.Tensor) else leaf
            for leaf in pytree.tree_leaves(step_input)
        )
        return self._signature_ids.setdefault(key, len(self._signature_ids))


def _get_tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
