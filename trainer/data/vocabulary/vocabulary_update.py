"""The vocabularies of all tables for one increment.

A table that has a source vocabulary, an eviction limit or event times goes through a `TableUpdate`:
its known keys are looked up, and only the others are merged and sorted. For any other table, the
merged keys are the vocabulary. One `MergedVocabularies` serves all tables.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from ....sharding.checkpoint.tensor_file import map_tensors
from ...arrays import Arrays
from ...features.id_maps import get_index_path
from ...features.key_files import get_pending_counts_path
from ..parallel.chunk import Chunk
from ..prepared import PreparationContext, SourceVocabulary, VocabularyChanges
from .hash_files import write_pending_keys
from .merging import MergedVocabularies, VocabularySpec
from .table_update import KeyUsage, TableUpdate, VocabularyRules

# Measures the use of the keys that a chunk has for a table.
UsageFunction = Callable[[Chunk, str], KeyUsage]


class UpdatedVocabularies:
    """The vocabularies that result from a source run's keys and the keys of some chunks.

    In a vocabulary of V ids, a key without an id maps to V, and a missing value to V + 1.

    Attributes:
        sizes: The number of ids in each table's vocabulary, including vacant ids.
        changes: The change to each table's vocabulary.
    """

    def __init__(
        self,
        context: PreparationContext,
        chunks: Sequence[Chunk],
        rules: Mapping[str, VocabularyRules],
        measure_usage: UsageFunction,
        latest_time: float | None,
    ) -> None:
        """Write the files of all vocabularies. This is a collective call.

        Args:
            context: Distributes the work over the ranks.
            chunks: The chunks of all splits.
            rules: The rules for each table.
            measure_usage: Gives the counts and times of a chunk's keys.
            latest_time: The latest event time in seconds, or None if the data has no times.
        """
        self._context = context
        self._updates = {
            table: TableUpdate(context, table, table_rules, chunks, latest_time)
            for table, table_rules in rules.items()
            if table_rules.source or table_rules.eviction.has_limits or latest_time is not None
        }

        specs = {table: self._create_spec(table, rules[table]) for table in rules}
        # A bound method would form a reference cycle, which keeps files mapped past their removal.
        read_entries = partial(_read_unknown_keys, self._updates, measure_usage)
        self._merged = MergedVocabularies(context, chunks, specs, read_entries)

        self.sizes = dict(self._merged.sizes)
        self.changes: dict[str, VocabularyChanges] = {}
        for table, table_rules in rules.items():
            if table in self._updates:
                update = self._updates[table]
                read_new_ids = partial(self._merged.read_ids, table=table)
                self.changes[table] = update.finish_update(read_new_ids)
                self.sizes[table] = update.size
            else:
                size = self.sizes[table]
                self.changes[table] = VocabularyChanges(
                    ids=size, admitted=size, expired=0, unknown=1
                )

            if not context.is_resumed:
                self._write_pending_keys(table, table_rules, specs[table])

    def read_ids(self, chunk: Chunk, table: str) -> np.ndarray:
        """Return the uint32 id of each key that `chunk` has for `table`."""
        merged_ids = self._merged.read_ids(chunk, table)
        if table in self._updates:
            return self._updates[table].read_final_ids(chunk, merged_ids)
        return merged_ids

    def _create_spec(self, table: str, rules: VocabularyRules) -> VocabularySpec:
        pending_keys = _map_pending_keys(self._context, rules.source)
        if table not in self._updates:
            key_file = self._context.directory / rules.file_name
            return VocabularySpec(key_file, rules.min_count, pending_keys)

        # A resumed run admits no new key.
        min_count = math.inf if self._context.is_resumed else rules.min_count
        key_file = self._updates[table].new_key_file
        return VocabularySpec(key_file, min_count, pending_keys, requires_index=True)

    def _write_pending_keys(self, table: str, rules: VocabularyRules, spec: VocabularySpec) -> None:
        admitted_index = (
            map_tensors(get_index_path(spec.key_file)) if table in self._updates else {}
        )
        write_pending_keys(
            self._context,
            path=get_pending_counts_path(self._context.directory / rules.file_name),
            source_pending=spec.pending_keys,
            rare_keys=map_tensors(self._merged.get_rare_keys_path(table)),
            admitted_index=admitted_index,
            id_count=self.changes[table].ids,
        )


def _read_unknown_keys(
    updates: Mapping[str, TableUpdate], measure_usage: UsageFunction, chunk: Chunk, table: str
) -> tuple[pa.Array, np.ndarray]:
    """Return the chunk's keys that the source vocabulary lacks, and their counts."""
    keys = chunk.read_keys(table)
    usage = measure_usage(chunk, table)
    if table not in updates:
        return keys, usage.counts

    is_unknown = updates[table].look_up_keys(chunk, usage)
    return keys.filter(is_unknown), usage.counts[is_unknown]


def _map_pending_keys(context: PreparationContext, source: SourceVocabulary | None) -> Arrays:
    """Return the source's pending keys, or an empty mapping if there are none to continue."""
    if source is None or context.is_resumed:
        return {}
    path = get_pending_counts_path(source.key_file)
    return map_tensors(path) if path.exists() else {}
