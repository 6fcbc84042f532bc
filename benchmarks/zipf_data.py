"""Synthetic click logs and text for measuring speed and memory. They have no signal to learn."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# The shape of Criteo's logs.
CATEGORICAL_COLUMNS = [f"c{index}" for index in range(26)]
NUMERIC_COLUMNS = [f"n{index}" for index in range(13)]
# Knuth's multiplicative hash, which scatters the frequent ids over their range.
SCATTER_MULTIPLIER = 2_654_435_761

_WORDS_PER_BLOCK = 1_000_000
_WORDS_PER_LINE = 100


def sample_zipf(
    generator: np.random.Generator, limit: float, shape: int | tuple[int, ...]
) -> np.ndarray:
    """Draw int64 values in [1, limit), with probabilities roughly proportional to 1 / value."""
    return (limit ** generator.random(shape)).astype(np.int64)


def create_zipf_log(
    row_count: int, table_size: int, table_count: int = len(CATEGORICAL_COLUMNS)
) -> pa.Table:
    """Return a log with a random `label`, the numeric columns and `table_count` id columns.

    Ids are in [0, table_size), and follow Zipf's law, as those of real logs do.
    """
    generator = np.random.default_rng(0)
    columns: dict[str, np.ndarray] = {"label": generator.integers(2, size=row_count)}
    for name in NUMERIC_COLUMNS:
        columns[name] = generator.lognormal(size=row_count).astype(np.float32)
    for name in CATEGORICAL_COLUMNS[:table_count]:
        frequency_ranks = sample_zipf(generator, table_size, row_count)
        columns[name] = frequency_ranks * SCATTER_MULTIPLIER % table_size
    return pa.table(columns)


def build_identity_settings(
    table_size: int, table_count: int = len(CATEGORICAL_COLUMNS)
) -> list[str]:
    """Return the settings that use the ids of `create_zipf_log` directly as row indices."""
    return [
        f"data.features.{name}={{mapping: identity, size: {table_size}}}"
        for name in CATEGORICAL_COLUMNS[:table_count]
    ]


def write_zipf_corpus(path: Path, word_count: int, vocabulary_size: int) -> None:
    """Write text whose words are integers. `word_count` is rounded down to whole millions."""
    generator = np.random.default_rng(0)
    line_offsets = np.arange(0, _WORDS_PER_BLOCK + 1, _WORDS_PER_LINE)
    with path.open("w") as file:
        for _ in range(word_count // _WORDS_PER_BLOCK):
            word_ids = sample_zipf(generator, vocabulary_size, _WORDS_PER_BLOCK)
            words = pa.array(word_ids).cast(pa.string())
            lines = pc.binary_join(pa.ListArray.from_arrays(line_offsets, words), " ")
            file.write("\n".join(lines.to_pylist()) + "\n")
