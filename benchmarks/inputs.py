"""Learnable synthetic data for every shipped config.

Keys follow Zipf's law. Each row has a topic, and a fraction of its keys belong to that topic.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from benchmarks.zipf_data import sample_zipf

WORD_MODELS = ["sgns", "cbow", "fasttext", "glove"]
CLICK_MODELS = ["dlrm", "dcnv2", "deepfm", "finalmlp", "din", "mmoe", "ple"]
# Training rows at scale 1: 17 M words, and about as many clicks, pairs, list items and labeled
# texts as KuaiRand, Gowalla and AG News have.
BASE_ROW_COUNTS = {
    **dict.fromkeys(WORD_MODELS, 340_000),
    **dict.fromkeys(CLICK_MODELS, 230_000),
    "two_tower": 810_000,
    "sequence": 32_000,
    "classifier": 120_000,
}

_WORD_PAIR_COUNT = 1000
_RETRIEVAL_QUERY_COUNT = 5000  # few, because each is scored against the whole catalog
_HELD_OUT_DIVISOR = 5
_ID_COLUMNS = ["user", "item", *(f"c{index}" for index in range(12))]
_HISTORY_LENGTH = 6
_KEY_MULTIPLIER = 7919  # a written key is its frequency rank times this prime
_VOCABULARY_GROWTH_EXPONENT = 0.6  # Heaps' law
_ROWS_PER_BLOCK = 200_000

type _Columns = dict[str, np.ndarray | pa.Array]


class BenchmarkInput(NamedTuple):
    train: Path
    held_out: Path
    settings: list[str]  # that describe the files' columns
    table_options: list[str]  # that select a table for `export` and `neighbors`
    query_key: str = str(_KEY_MULTIPLIER)  # a frequent key of that table


def create_input(kind: str, scale: float, directory: Path) -> BenchmarkInput:
    """Write a training file and a held-out file for a model of this kind.

    `scale` multiplies `BASE_ROW_COUNTS[kind]`. The number of distinct keys grows with it too.
    """
    row_count = int(BASE_ROW_COUNTS[kind] * scale)
    generator = _RowGenerator(scale)
    suffix = "csv" if kind in [*CLICK_MODELS, "two_tower"] else "txt"
    train = directory / f"train.{suffix}"
    held_out = directory / f"held-out.{suffix}"

    if kind in WORD_MODELS:
        _write_rows(train, row_count, generator.generate_text)
        _write_rows(held_out, _WORD_PAIR_COUNT, generator.generate_word_pairs)
        return BenchmarkInput(train, held_out, [], [])

    if kind == "two_tower":
        _write_rows(train, row_count, generator.generate_user_item_pairs)
        _write_rows(held_out, _RETRIEVAL_QUERY_COUNT, generator.generate_user_item_pairs)
        settings = ["data.user=user", "data.item=item"]
        return BenchmarkInput(train, held_out, settings, ["--table=item"])

    if kind == "sequence":
        _write_rows(train, row_count, generator.generate_item_lists)
        _write_rows(held_out, _RETRIEVAL_QUERY_COUNT, generator.generate_item_lists)
        return BenchmarkInput(train, held_out, [], ["--table=words"])

    if kind == "classifier":
        _write_rows(train, row_count, generator.generate_labeled_texts)
        _write_rows(held_out, row_count // _HELD_OUT_DIVISOR, generator.generate_labeled_texts)
        return BenchmarkInput(train, held_out, [], ["--table=words"])

    _write_rows(train, row_count, generator.generate_clicks)
    _write_rows(held_out, row_count // _HELD_OUT_DIVISOR, generator.generate_clicks)
    return BenchmarkInput(train, held_out, _build_click_settings(kind), ["--table=item"])


def _build_click_settings(kind: str) -> list[str]:
    settings = [
        "data.label=click",
        f"data.categorical=[{','.join(_ID_COLUMNS)},past]",
        "data.numeric=[price]",
        "data.features.past.separator=|",
    ]
    if kind == "din":
        settings += [
            "model.history=past",
            "model.candidate=item",
            f"model.history_length={_HISTORY_LENGTH}",
            "data.features.past.table=item",
        ]
    return settings


class _RowGenerator:
    """Generates blocks of rows from one random stream. Plain text is a column with no name."""

    def __init__(self, scale: float) -> None:
        self._scale = scale
        self._random = np.random.default_rng(2027)

    def generate_text(self, row_count: int) -> _Columns:
        _, keys = self._sample_rows(
            row_count, topic_count=64, keys_per_row=50, topic_fraction=0.5, base_key_count=200_000
        )
        return {"": _join_keys(keys, " ")}

    def generate_word_pairs(self, row_count: int) -> _Columns:
        """Each row has two words of `generate_text`, and their offset as a similarity score.

        An offset of 64 means that they have the same topic, and 32 that they do not.
        """
        first_words = self._random.integers(300, 1300, row_count)
        offsets = self._random.choice([32, 64], row_count)
        pairs = _join_keys(np.stack([first_words, first_words + offsets], axis=1), " ")
        return {"": pc.binary_join_element_wise(pairs, offsets.astype(str), " ")}

    def generate_clicks(self, row_count: int) -> _Columns:
        """A click depends on the item, and on whether the user and the item have the same topic."""
        topic_count = 8
        _, keys = self._sample_rows(
            row_count,
            topic_count=topic_count,
            keys_per_row=len(_ID_COLUMNS) + _HISTORY_LENGTH,
            topic_fraction=0.5,
            base_key_count=20_000,
        )
        users = keys[:, 0]
        items = keys[:, 1]
        topic_bonus = np.where(users % topic_count == items % topic_count, 1.5, 0)
        logits = items % 3 + topic_bonus - 2.5

        columns = {name: keys[:, index] * _KEY_MULTIPLIER for index, name in enumerate(_ID_COLUMNS)}
        return columns | {
            "past": _join_keys(keys[:, len(_ID_COLUMNS) :], "|"),
            "price": self._random.lognormal(size=row_count).round(2),
            "click": (self._random.logistic(size=row_count) < logits).astype(int),
        }

    def generate_user_item_pairs(self, row_count: int) -> _Columns:
        """Each user has two topics, and each row uses one of them."""
        topic_count = 100
        user_count = 30_000 * self._scale
        users = (user_count * self._random.random(row_count) ** 1.5).astype(int)
        topics = users // self._random.choice([1, topic_count + 1], row_count) % topic_count
        items = self._sample_keys(
            topics, topic_count, keys_per_row=1, topic_fraction=0.9, base_key_count=50_000
        )
        return {"user": users, "item": items[:, 0] * _KEY_MULTIPLIER}

    def generate_item_lists(self, row_count: int) -> _Columns:
        _, keys = self._sample_rows(
            row_count, topic_count=64, keys_per_row=25, topic_fraction=0.8, base_key_count=10_000
        )
        return {"": _join_keys(keys, " ")}

    def generate_labeled_texts(self, row_count: int) -> _Columns:
        """Rows are in fastText's format, and their label is their topic."""
        topics, keys = self._sample_rows(
            row_count, topic_count=8, keys_per_row=40, topic_fraction=0.15, base_key_count=80_000
        )
        texts = _join_keys(keys, " ")
        return {"": pc.binary_join_element_wise("__label__", topics.astype(str), " ", texts, "")}

    def _sample_rows(
        self,
        row_count: int,
        topic_count: int,
        keys_per_row: int,
        topic_fraction: float,
        base_key_count: int,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a uniformly drawn topic for each row, and the rows' keys; see `_sample_keys`."""
        topics = self._random.integers(topic_count, size=row_count)
        keys = self._sample_keys(topics, topic_count, keys_per_row, topic_fraction, base_key_count)
        return topics, keys

    def _sample_keys(
        self,
        topics: np.ndarray,
        topic_count: int,
        keys_per_row: int,
        topic_fraction: float,
        base_key_count: int,
    ) -> np.ndarray:
        """Return keys of shape [len(topics), keys_per_row].

        Args:
            topics: Each row's topic.
            topic_count: A key's topic is the key modulo this number.
            keys_per_row: The number of keys in a row.
            topic_fraction: The probability that a key is replaced by one of its row's topic.
            base_key_count: The number of possible keys at scale 1.
        """
        shape = (len(topics), keys_per_row)
        key_count = base_key_count * self._scale**_VOCABULARY_GROWTH_EXPONENT
        keys = sample_zipf(self._random, key_count, shape)
        topic_keys = keys // topic_count * topic_count + topics[:, None]
        return np.where(self._random.random(shape) < topic_fraction, topic_keys, keys)


def _join_keys(keys: np.ndarray, separator: str) -> pa.Array:
    """Format each row of a matrix of keys as one string."""
    lists = pa.FixedSizeListArray.from_arrays(keys.ravel() * _KEY_MULTIPLIER, keys.shape[1])
    return pc.binary_join(lists.cast(pa.list_(pa.string())), separator)


def _write_rows(path: Path, row_count: int, generate_block: Callable[[int], _Columns]) -> None:
    with path.open("wb") as file:
        for start in range(0, row_count, _ROWS_PER_BLOCK):
            has_header = path.suffix == ".csv" and start == 0
            options = pa.csv.WriteOptions(include_header=has_header, quoting_style="none")
            block_size = min(row_count - start, _ROWS_PER_BLOCK)
            pa.csv.write_csv(pa.table(generate_block(block_size)), file, options)
