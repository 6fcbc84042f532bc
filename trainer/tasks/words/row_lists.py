"""Mappings from words to rows: one row per word, or a list of subword rows or tree nodes."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch.nn import functional


class RowLists(NamedTuple):
    """Variable-length lists of slots. List i is `slots[bounds[i] : bounds[i + 1]]`."""

    bounds: torch.Tensor  # int64 [lists + 1]
    slots: torch.Tensor  # int32
    codes: torch.Tensor  # int64 [lists]; for output rows, bit k is the label of the list's slot k

    def select_lists(self, indices: torch.Tensor) -> Self:
        starts = self.bounds[indices]
        lengths = self.bounds[indices + 1] - self.bounds[indices]
        bounds = compute_bounds(lengths)
        shifts = (starts - bounds[:-1]).repeat_interleave(lengths)
        slots = self.slots[shifts + torch.arange(len(shifts), device=shifts.device)]
        return type(self)(bounds, slots, self.codes[indices])

    def get_spaced_slots(self, indices: torch.Tensor, count: int) -> torch.Tensor:
        """Return [*indices.shape, count]: evenly spaced slots of each selected list."""
        starts = self.bounds[indices][..., None]
        stops = self.bounds[indices + 1][..., None]
        steps = torch.arange(count, device=starts.device)
        return self.slots[starts + steps * (stops - starts) // count]

    def get_leading_slots(self, indices: torch.Tensor, count: int) -> torch.Tensor:
        """Return [*indices.shape, count]: the start of each list, padded with its first slot."""
        starts = self.bounds[indices][..., None]
        stops = self.bounds[indices + 1][..., None]
        positions = starts + torch.arange(count, device=starts.device)
        return self.slots[positions.where(positions < stops, starts)]

    def prepend_slots(self, first_slots: torch.Tensor) -> Self:
        """Return a copy with `first_slots[i]` inserted at the start of list i."""
        bounds = self.bounds + torch.arange(len(self.bounds), device=first_slots.device)
        is_first = first_slots.new_zeros(len(self.slots) + len(first_slots), dtype=torch.bool)
        is_first[bounds[:-1]] = True
        slots = first_slots.new_empty(len(is_first)).masked_scatter_(~is_first, self.slots)
        slots.index_copy_(0, bounds[:-1], first_slots)
        return type(self)(bounds, slots, self.codes)


class WordRows(NamedTuple):
    """The rows of a sequence of words."""

    indices: torch.Tensor  # int32 [words]: each word's slot or, with `lists`, the index of its list
    lists: RowLists | None = None

    @classmethod
    def from_ids(cls, ids: torch.Tensor) -> Self:
        """Assign slot i to the word `ids[i]`."""
        return cls(torch.arange(len(ids), dtype=torch.int32, device=ids.device))

    @classmethod
    def from_lists(cls, lists: RowLists) -> Self:
        """Assign list i to word i."""
        return cls(torch.arange(len(lists.codes), device=lists.codes.device).int(), lists)

    def select_words(self, words: torch.Tensor) -> Self:
        """Return the rows of `words`, which are indices into this sequence."""
        if words.is_cpu:
            # torch would start its own threads inside each of the trainer's threads.
            indices = torch.from_numpy(self.indices.numpy().take(words.numpy()))
        else:
            indices = self.indices[words]
        return self._replace(indices=indices)

    def remap_slots(self, new_slots: torch.Tensor) -> Self:
        """Return a copy in which each slot n is replaced by `new_slots[n]`."""
        if self.lists is None:
            return self._replace(indices=new_slots.index_select(0, self.indices))
        lists = self.lists._replace(slots=new_slots.index_select(0, self.lists.slots))
        return self._replace(lists=lists)


def compute_bounds(lengths: torch.Tensor) -> torch.Tensor:
    """Return the offsets of consecutive lists of these lengths, from 0 to their sum."""
    return functional.pad(lengths.cumsum(0), [1, 0])


def as_signed_tensor(array: np.ndarray) -> torch.Tensor:
    """View an integer array as a signed tensor, since few torch operators accept unsigned types.

    All values must fit the signed type.
    """
    return torch.from_numpy(array.view(f"i{array.itemsize}"))
