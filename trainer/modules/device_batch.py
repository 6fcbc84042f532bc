"""Uploading a feature batch and splitting it into steps.

Loading several steps at once amortizes the Python overhead of reading and uploading.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from ...sharding.comm.streams import SideStream
from ..data.batches import FeatureBatch

DeviceFeatureBatch = FeatureBatch[torch.Tensor]


class _Boundary(NamedTuple):
    """The number of steps, examples, fields and ids that precede a step."""

    steps: int
    examples: int
    fields: int
    ids: int

    @property
    def offsets(self) -> int:
        """The number of rebased offsets: one per field, and a last one per step."""
        return self.fields + self.steps


def upload_and_split(
    stream: SideStream, batch: FeatureBatch[np.ndarray], step_sizes: Sequence[int]
) -> Iterator[DeviceFeatureBatch]:
    """Upload `batch` immediately, and lazily split it into steps of `step_sizes` examples."""
    example_offsets = np.cumsum([0, *step_sizes])
    field_offsets = example_offsets * batch.field_count
    id_offsets = field_offsets if batch.offsets is None else batch.offsets[field_offsets]
    offsets = np.stack([example_offsets, field_offsets, id_offsets], axis=1)
    boundaries = [_Boundary(step, *row) for step, row in enumerate(offsets.tolist())]
    if batch.offsets is not None:
        batch = batch._replace(offsets=_rebase_offsets(stream, batch.offsets, boundaries))
    device_batch = _upload_batch(stream, batch)
    return (_slice_batch(device_batch, start, stop) for start, stop in pairwise(boundaries))


def _rebase_offsets(
    stream: SideStream, offsets: np.ndarray, boundaries: list[_Boundary]
) -> np.ndarray:
    """Concatenate the steps' offsets, each from 0. On the device, they are then only views.

    The loader stream reads them to route a step, and would not wait for a kernel that made them.
    """
    rebased = stream.allocate_host_array(boundaries[-1].offsets, np.int64)
    for start, stop in pairwise(boundaries):
        step_offsets = offsets[start.fields : stop.fields + 1]
        np.subtract(step_offsets, start.ids, out=rebased[start.offsets : stop.offsets])
    return rebased


def _upload_batch(stream: SideStream, batch: FeatureBatch[np.ndarray]) -> DeviceFeatureBatch:
    members = batch._asdict()
    arrays = {name: value for name, value in members.items() if isinstance(value, np.ndarray)}
    members.update(zip(arrays, stream.upload(list(arrays.values())), strict=True))
    return FeatureBatch(**members)


def _slice_batch(
    batch: DeviceFeatureBatch, start: _Boundary, stop: _Boundary
) -> DeviceFeatureBatch:
    """Return the step between two boundaries, with its indices relative to its first id."""
    examples = slice(start.examples, stop.examples)
    ids = slice(start.ids, stop.ids)

    history_indices = None
    if batch.history_indices is not None:
        history_indices = (batch.history_indices[examples] - start.ids).clamp_min(0)

    return FeatureBatch(
        addresses=batch.addresses[ids],
        weights=_slice_optional(batch.weights, ids),
        inverse_counts=_slice_optional(batch.inverse_counts, ids),
        is_trained=_slice_optional(batch.is_trained, ids),
        offsets=_slice_optional(batch.offsets, slice(start.offsets, stop.offsets)),
        scales=_slice_optional(batch.scales, examples),
        numeric=batch.numeric[examples].contiguous(),
        history_indices=history_indices,
        field_count=batch.field_count,
    )


def _slice_optional(values: torch.Tensor | None, selection: slice) -> torch.Tensor | None:
    return None if values is None else values[selection]
