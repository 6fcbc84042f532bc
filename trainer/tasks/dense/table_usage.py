"""Measuring how a step uses each table of lists, in order to choose that table's exchange."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ....sharding.traffic import TableUsage
from ...arrays import expand_ranges
from ...data.prepared import PreparedDataset
from ...features.schema import IdArrays
from ...modules.input_spec import InputSpec


def measure_list_usage(
    data: PreparedDataset, input_specs: Sequence[InputSpec], local_batch_size: int
) -> dict[str, TableUsage]:
    """Count the ids in a sample of one rank's step. Every rank gets the same result.

    Args:
        data: The prepared data, whose training rows are sampled at even intervals.
        input_specs: The features that the model's networks read.
        local_batch_size: The number of examples per rank and step.

    Returns:
        The usage of each table that has a list feature and whose rows are needed only as sums.
    """
    features = [feature for spec in input_specs for feature in spec.schema.active_ids]
    list_tables = {feature.table for feature in features if feature.is_list}
    list_tables -= {spec.history_table for spec in input_specs}

    arrays = data.map_split_arrays("train")
    last_row = data.summary.examples["train"] - 1
    rows = np.linspace(0, last_row, max(local_batch_size, 1)).astype(np.int64)
    samples_by_table = defaultdict(list)
    for feature in features:
        if feature.table in list_tables:
            samples_by_table[feature.table].append(_read_ids(feature.get_arrays(arrays), rows))

    usages = {}
    for table, samples in samples_by_table.items():
        ids = np.concatenate(samples)
        usages[table] = TableUsage(len(np.unique(ids)), len(ids), len(samples) * len(rows))
    return usages


def _read_ids(feature: IdArrays, rows: np.ndarray) -> np.ndarray:
    if feature.ends is None:
        return feature.ids[rows]
    starts = np.where(rows > 0, feature.ends[rows - 1], 0)
    return feature.ids[expand_ranges(starts, feature.ends[rows])]
