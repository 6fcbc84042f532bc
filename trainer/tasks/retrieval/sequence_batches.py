"""Loading the training steps of a sequence model. An example is a chunk of a list of items."""

from typing import NamedTuple

import numpy as np
import torch

from ....sharding.tables.bags import Bags
from ...arrays import expand_ranges
from ...config.retrieval import SequenceOptions
from ...data.chunks import Packing, pack_chunks
from ...data.word_counts import WordCounts
from ...modules.sampled_softmax import NegativeSample, group_negatives
from ..dense.sharded import DeviceBatch, ShardedModel, StepIndices
from ..task import Step

_SAMPLING_POWER = 0.75
_RESERVED_ID_COUNT = 2  # a table's last ids stand for unknown and for missing items


class ItemTables(NamedTuple):
    """The names of the tables that embed input items and predicted items. Tied, they are equal."""

    inputs: str
    outputs: str


class SequenceBatch(NamedTuple):
    """One rank's chunks of a step, before their table rows are looked up.

    Attributes:
        bags: The single ids to look up: the input items, then the item that follows each, then
            the negatives, which have no L2 penalty.
        packing: The layout of the input items in the encoder's grid.
        sample: The negatives of the step.
        global_size: The number of input items in the step, over all ranks.
    """

    bags: Bags
    packing: Packing[torch.Tensor]
    sample: NegativeSample[torch.Tensor]
    global_size: int


class SequenceLoader:
    """Samples the negatives of steps, and computes the addresses of their rows."""

    def __init__(
        self,
        model: ShardedModel,
        options: SequenceOptions,
        table_names: ItemTables,
        chunk_bounds: np.ndarray,
        item_ids: np.ndarray,
        id_counts: np.ndarray,
    ) -> None:
        """Bind the loader to the training split.

        Args:
            model: Provides the tables and the run's settings.
            options: The `model` settings.
            table_names: The tables to address.
            chunk_bounds: [chunks, 2], the start and stop in `item_ids` of each chunk's inputs. The
                positive of an input is the item that follows it.
            item_ids: The concatenated lists.
            id_counts: The training count of each item id.
        """
        self._config = model.config
        self._world = model.world
        self._tables = model.tables
        self._options = options
        self._table_names = table_names
        self._chunk_bounds = chunk_bounds
        self._item_ids = item_ids
        self._id_counts = id_counts
        self._noise = _NoiseDistribution(id_counts)

    def load_steps(self, steps: StepIndices) -> list[DeviceBatch[SequenceBatch]]:
        """Load this rank's partition of `steps`, which have the chunk indices of all ranks."""
        return [self._load_step(step, chunks) for step, chunks in steps]

    def _load_step(self, step: Step, chunks: np.ndarray) -> DeviceBatch[SequenceBatch]:
        starts, stops = self._chunk_bounds[self._world.get_local_slice(chunks)].T
        indices = expand_ranges(starts, stops)
        inputs = self._item_ids[indices]
        positives = self._item_ids[indices + 1]
        packing = pack_chunks(stops - starts, can_share_rows=self._options.encoder == "transformer")

        # All ranks draw the same negatives, which form one group.
        rng = np.random.default_rng([self._config.seed, step.number])
        drawn_ids, probabilities = self._noise.draw_ids(rng.random(self._options.negatives))
        sample = group_negatives(positives, drawn_ids, self._options.negatives * probabilities)

        stream = self._tables.side_stream
        lookups = self._describe_lookups(inputs, positives, negatives=sample.ids[0])
        addresses, inverse_counts, is_trained, *device_packing = stream.upload([*lookups, *packing])
        global_size = int(np.diff(self._chunk_bounds[chunks]).sum())
        bags = Bags(
            addresses,
            inverse_counts=inverse_counts if self._config.train.l2 else None,
            is_trained=is_trained if self._config.frozen_tables else None,
        )
        batch = SequenceBatch(
            bags=bags,
            packing=Packing(*device_packing),
            sample=sample.to_device(stream),
            global_size=global_size,
        )
        return DeviceBatch([[bags]], batch, scale=global_size, weight=len(inputs))

    def _describe_lookups(
        self, inputs: np.ndarray, positives: np.ndarray, negatives: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the `addresses`, `inverse_counts` and `is_trained` of the step's `Bags`."""
        segments = [
            (self._table_names.inputs, inputs),
            (self._table_names.outputs, positives),
            (self._table_names.outputs, negatives),
        ]
        addresses = [
            self._tables.compute_addresses(table, ids.astype(np.int64)) for table, ids in segments
        ]

        counts = self._id_counts[np.append(inputs, positives)].clip(min=1)
        inverse_counts = np.pad(1 / counts, (0, len(negatives)))

        is_segment_trained = [table not in self._config.frozen_tables for table, _ in segments]
        is_trained = np.repeat(is_segment_trained, [len(ids) for _, ids in segments])
        return np.concatenate(addresses), inverse_counts, is_trained


class _NoiseDistribution:
    """The distribution of negatives: proportional to count ** `_SAMPLING_POWER`.

    Ids are ordered by count, so it is stored compactly as runs of ids with equal counts.
    """

    def __init__(self, id_counts: np.ndarray) -> None:
        # The reserved ids are not ordered by count, so each gets a run of length 1.
        runs = WordCounts.from_counts(id_counts[:-_RESERVED_ID_COUNT])
        self._run_lengths = np.append(runs.run_lengths, np.ones(_RESERVED_ID_COUNT, int))
        run_counts = np.append(runs.counts, id_counts[-_RESERVED_ID_COUNT:])

        # For each run, the probability of one of its ids.
        self._probabilities = run_counts.astype(float) ** _SAMPLING_POWER
        self._probabilities /= self._probabilities @ self._run_lengths
        self._cumulative_mass = (self._probabilities * self._run_lengths).cumsum()
        self._run_stops = self._run_lengths.cumsum()

    def draw_ids(self, uniform: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the ids at the quantiles `uniform`, in [0, 1), and their probabilities."""
        mass = uniform * self._cumulative_mass[-1]
        runs = self._cumulative_mass.searchsorted(mass, "right")
        probabilities = self._probabilities[runs]
        from_stop = np.ceil((self._cumulative_mass[runs] - mass) / probabilities).astype(int)
        return self._run_stops[runs] - from_stop.clip(1, self._run_lengths[runs]), probabilities
