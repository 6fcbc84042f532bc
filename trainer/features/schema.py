"""The features of a run: their settings, and the statistics fitted on the training split.

These models are stored as JSON in checkpoints and serving exports, so their field names are part
of those formats. An `array` field is not stored: it names the feature's prepared array.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator

from ..arrays import Arrays
from ..config.tabular import Feature, LossName, Mapping
from .key_normalization import KeyNormalizer

CONSTANT = "constant"  # the `part` of a feature that has the same id in every row

_MAX_SAMPLE_SIZE = 1 << 20  # values from which a statistic is fitted
_MAX_VECTOR_SAMPLE_SIZE = 16 * _MAX_SAMPLE_SIZE
_VECTOR_SQUARED_NORM = 16  # the mean for a transformed vector, whatever its width
_ID_ARRAY_SUFFIXES = "", "-ends", "-weights"  # in the order of `IdArrays`


class Table(BaseModel):
    """An embedding table. After its `size` ids come a row for unknown ids and one for missing."""

    mapping: Mapping | Literal["buckets"]
    size: int = 0
    dim: int | None = None  # None for the model's
    array: str = Field("", exclude=True)  # how often each id occurs in the training split

    @property
    def row_count(self) -> int:
        return self.size + 2


class IdArrays(NamedTuple):
    """The prepared rows of an id feature."""

    ids: np.ndarray
    ends: np.ndarray | None  # for a list feature, the end of each row's list in `ids`
    weights: np.ndarray | None  # for a weighted feature, one for each id


class KeyFeature(NamedTuple):
    """A column that identifies an entity of the row, such as its user, its item or its class."""

    name: str  # of its vocabulary
    column: str
    array: str

    @property
    def hashes_array(self) -> str:
        """The array of the keys' hashes, which distinguish keys that are not in the vocabulary."""
        return f"{self.array}-hashes"


class KeyLists(BaseModel):
    """The settings of key features of which a row can have several, as in multi-label data."""

    separator: str | None = None
    has_several: bool = False  # whether any training row has more than one


class Head(BaseModel):
    """A label. Its output starts at `mean`, and in a regression is in units of `scale`."""

    column: str
    loss: LossName = "binary"
    mean: float | None = None
    scale: float = 1
    array: str = Field("", exclude=True)

    def fit_statistics(self, values: np.ndarray) -> None:
        sample = _sample_values(values).astype(float)
        self.mean = float(sample.mean()) if len(sample) else 0.5
        self.scale = 1.0
        if len(sample) and self.loss == "regression":
            self.scale = float(sample.std() or 1)


class VectorFeature(BaseModel):
    """A column with `width` numbers in each row."""

    column: str
    reading: Feature  # the user's settings
    means: list[float] = []
    scale: float = 1
    array: str = Field("", exclude=True)

    @property
    def width(self) -> int:
        return self.reading.vector or 0

    def get_rows(self, arrays: Arrays) -> np.ndarray:
        """Return the feature's prepared rows, [rows, width]."""
        return arrays[self.array].reshape(-1, self.width)

    def name_arrays(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """The inverse of `get_rows`."""
        ends = np.arange(1, len(rows) + 1) * self.width
        return {self.array: rows.ravel(), f"{self.array}-ends": ends}

    def fit_statistics(self, arrays: Arrays) -> None:
        """Fit a mean for each dimension, and one scale for all, which preserves the geometry."""
        rows = self.get_rows(arrays)
        rows = rows[:: rows.size // _MAX_VECTOR_SAMPLE_SIZE + 1]
        rows = rows[~np.isnan(rows).any(axis=1)].astype(float)

        self.means = (rows.sum(axis=0) / max(len(rows), 1)).tolist()
        self.scale = 1.0
        if len(rows):
            self.scale = float(np.sqrt(rows.var(axis=0).sum() / _VECTOR_SQUARED_NORM) or 1)

    def transform_rows(self, rows: np.ndarray) -> np.ndarray:
        """Center and scale [rows, width]. A missing vector becomes zeros."""
        return np.nan_to_num((rows - np.array(self.means, np.float32)) / np.float32(self.scale))


class IdFeature(BaseModel):
    """A column whose values are ids in `table`."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    column: str
    part: str | None = None  # what is derived from the column: a time part, n-grams or CONSTANT
    table: str
    is_list: bool
    ngrams: tuple[int, int] | None = None  # the minimum and maximum length, if `part` is n-grams
    reading: Feature  # the user's settings
    normalizer: KeyNormalizer = Field(KeyNormalizer(), alias="spelling")
    array: str = Field("", exclude=True)

    def model_post_init(self, _: object) -> None:
        """Derive the normalizer of a text feature that was stored without one."""
        if "normalizer" not in self.model_fields_set and self.reading.tokenizer:
            self.normalizer = KeyNormalizer(
                tokenizer=self.reading.tokenizer,
                casing="simple" if self.reading.lowercase else "kept",
            )

    @property
    def name(self) -> str:
        return f"{self.column}.{self.part}" if self.part else self.column

    @property
    def is_weighted(self) -> bool:
        return bool(self.reading.weights or self.reading.weight_separator)

    @property
    def is_single(self) -> bool:
        """Whether each row has exactly one id, and no weight."""
        return not self.is_list and not self.is_weighted

    def get_arrays(self, arrays: Arrays) -> IdArrays:
        """Return the feature's prepared rows."""
        return IdArrays._make(arrays.get(self.array + suffix) for suffix in _ID_ARRAY_SUFFIXES)

    def name_arrays[T](self, ids: T | None, ends: T | None, weights: T | None) -> dict[str, T]:
        """The inverse of `get_arrays`."""
        parts = zip(_ID_ARRAY_SUFFIXES, (ids, ends, weights), strict=True)
        return {self.array + suffix: part for suffix, part in parts if part is not None}


class NumberFeature(BaseModel):
    """A numeric column. It is either standardized, or mapped to the ids of quantile buckets."""

    column: str
    reading: Feature  # the user's settings
    mean: float = 0
    scale: float = 1
    edges: list[float] = []
    array: str = Field("", exclude=True)

    @property
    def is_bucketed(self) -> bool:
        return self.reading.transform == "buckets"

    def copy_statistics(self, source: "NumberFeature") -> bool:
        """Copy the statistics that another run was trained with, if its transform is the same.

        Returns:
            Whether they were copied.
        """
        if self.reading.transform != source.reading.transform:
            return False
        if self.reading.buckets != source.reading.buckets:
            return False

        self.mean = source.mean
        self.scale = source.scale
        self.edges = source.edges
        return True

    def fit_statistics(self, values: np.ndarray) -> None:
        """Fit the transform on up to a million evenly spaced values of the training split."""
        sample = _sample_values(values)
        if not len(sample) or self.reading.transform == "none":
            return

        if self.is_bucketed:
            quantiles = np.arange(1, self.reading.buckets) / self.reading.buckets
            edges = np.unique(np.quantile(sample, quantiles, method="lower"))
            self.edges = edges[edges < sample.max()].tolist()
            return

        if self.reading.transform == "log":
            sample = _compute_signed_log(sample)
        sample = sample.astype(float)
        self.mean = sample.mean()
        self.scale = sample.std() or 1.0

    def compute_bucket_ids(self, values: np.ndarray) -> np.ndarray:
        """Bucket i holds the values above `edges[i - 1]`, up to and including `edges[i]`."""
        return self.compute_bucket_bounds().searchsorted(values)

    def compute_bucket_bounds(self) -> np.ndarray:
        """Return the array in which `searchsorted` gives a value's bucket.

        NaN sorts after both infinities, and so gets the id for missing values.
        """
        return np.array([*self.edges, np.inf, np.inf], np.float32)


class Schema(BaseModel):
    """All columns that a run reads, and the tables that they index."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    heads: list[Head] = []
    weight: str | None = None  # the column of sample weights
    user: str | None = None  # the column by which per-user metrics are grouped
    ids: list[IdFeature]
    numbers: list[NumberFeature] = []
    vectors: list[VectorFeature] = []
    tables: dict[str, Table]
    keys: dict[str, str] = {}  # the column of each `KeyFeature`, by name
    key_lists: KeyLists | None = None  # set if a row can have several values of a `KeyFeature`
    time: str | None = None  # the column that orders events
    repeats: float | None = None  # the fraction of a sequence's items that occur earlier in it
    left_out: list[str] = []  # columns that are not read
    normalizer: KeyNormalizer = Field(KeyNormalizer(), alias="spelling")  # of `keys` and `user`
    decimal: str | None = None  # the decimal mark of the training data, if it showed one
    time_format: str | None = None  # of the columns with `time_parts`
    unknown_shares: dict[
        str, float
    ] = {}  # by column, the fraction of training ids too rare to keep

    # Whether a two-tower model with user features masks some users' ids in training.
    hides_some_users: bool = Field(True, exclude=True)
    # Whether a large training split may be shuffled by partition, instead of row by row.
    allows_partitioned_shuffle: bool = Field(True, exclude=True)

    @model_validator(mode="before")
    @classmethod
    def _migrate_label(cls, stored: Any) -> Any:
        """Formats 1 and 2 store one `label` in place of `heads`."""
        if isinstance(stored, dict) and stored.get("label"):
            return stored | {"heads": [{"column": stored["label"]}]}
        return stored

    def model_post_init(self, _: object) -> None:
        self._migrate_version()
        self._name_arrays()

    def _migrate_version(self) -> None:
        """Runs of format 1 must resume on the same rows, in the same order."""
        if self.normalizer.version == 1:
            self.hides_some_users = False
            self.allows_partitioned_shuffle = False

    def _name_arrays(self) -> None:
        """Name the prepared arrays. Resuming compares the names, so they must not change."""
        members_by_prefix: dict[str, Any] = {
            "id": self.ids,
            "number": self.numbers,
            "visits": self.tables.values(),
            "vector": self.vectors,
            "label": self.heads,
        }
        for prefix, members in members_by_prefix.items():
            for index, member in enumerate(members):
                member.array = f"{prefix}{index}"
        if self.has_single_binary_label:
            self.heads[0].array = "label"

    @classmethod
    def from_text_normalizer(cls, normalizer: KeyNormalizer) -> Self:
        """Create the schema of a word model."""
        text = IdFeature(
            column="text", table="words", is_list=True, reading=Feature(), normalizer=normalizer
        )
        return cls(ids=[text], tables={"words": Table(mapping="vocabulary")})

    @property
    def has_single_binary_label(self) -> bool:
        """Whether the only label is binary. Every row must then have it."""
        return [head.loss for head in self.heads] == ["binary"]

    # The `active_` properties omit the columns in `left_out`.

    @property
    def active_ids(self) -> list[IdFeature]:
        return [feature for feature in self.ids if feature.column not in self.left_out]

    @property
    def active_numbers(self) -> list[NumberFeature]:
        return [feature for feature in self.numbers if feature.column not in self.left_out]

    @property
    def active_vectors(self) -> list[VectorFeature]:
        return [feature for feature in self.vectors if feature.column not in self.left_out]

    @property
    def active_keys(self) -> dict[str, KeyFeature]:
        return {
            name: KeyFeature(name, column, f"key{index}")
            for index, (name, column) in enumerate(self.keys.items())
            if column not in self.left_out
        }

    @property
    def columns(self) -> list[str]:
        """Every column that is read."""
        names: list[str | None] = [head.column for head in self.heads]
        names += [self.weight, self.user, self.time]
        names += [feature.reading.weights for feature in self.active_ids]
        names += [feature.column for feature in self.ids]
        names += [number.column for number in self.numbers]
        names += [vector.column for vector in self.vectors]
        names += self.keys.values()
        distinct_names = dict.fromkeys(names)
        return [name for name in distinct_names if name is not None and name not in self.left_out]

    @property
    def fields(self) -> list[str]:
        """The features that become one embedding each, in the order in which models get them."""
        return list(self.field_tables)

    @property
    def field_tables(self) -> dict[str, str]:
        """The table of each field: single ids, then bucketed numbers, then lists."""
        singles = {feature.name: feature.table for feature in self.active_ids if feature.is_single}
        buckets = {
            number.column: number.column for number in self.active_numbers if number.is_bucketed
        }
        lists = {
            feature.name: feature.table for feature in self.active_ids if not feature.is_single
        }
        return singles | buckets | lists

    @property
    def dense_columns(self) -> list[str]:
        """The numeric columns that models get as numbers, and not as bucket ids."""
        return [number.column for number in self.active_numbers if not number.is_bucketed]

    @property
    def dense_width(self) -> int:
        """The number of dense inputs: the `dense_columns`, and then the vectors' values."""
        return len(self.dense_columns) + sum(vector.width for vector in self.active_vectors)

    def get_text_normalizer(self, table: str = "words") -> KeyNormalizer | None:
        """Return the normalizer of the first text feature whose words are in `table`."""
        for feature in self.ids:
            if feature.table == table and feature.normalizer.tokenizer:
                return feature.normalizer
        return None

    def get_field_widths(self, dim: int) -> list[int]:
        """Return the width of each field. `dim` is that of the tables that set none."""
        return [self.tables[table].dim or dim for table in self.field_tables.values()]

    def build_number_transform(self) -> Callable[[np.ndarray], np.ndarray]:
        """Build the function that standardizes the `dense_columns`.

        It takes float32, [columns, rows], modifies it in place and returns it. A missing value
        becomes 0.
        """
        numbers = [number for number in self.active_numbers if not number.is_bucketed]
        log_indices = np.flatnonzero([number.reading.transform == "log" for number in numbers])
        means = np.array([number.mean for number in numbers], np.float32)[:, None]
        scales = np.array([number.scale for number in numbers], np.float32)[:, None]

        def transform_numbers(values: np.ndarray) -> np.ndarray:
            if len(log_indices):
                values[log_indices] = _compute_signed_log(values[log_indices])
            values -= means
            values /= scales
            values[np.isnan(values)] = 0
            return values

        return transform_numbers

    def select_column(self, column: str) -> "Schema":
        """Return a copy that reads only `column`, and the column of its weights if it has one."""
        weight_columns = [f.reading.weights for f in self.ids if f.column == column]
        selected = [column, *weight_columns]
        return self.without_columns([name for name in self.columns if name not in selected])

    def without_columns(self, columns: list[str]) -> "Schema":
        """Return a copy that does not read `columns`."""
        return self.model_copy(update={"left_out": [*self.left_out, *columns]})

    def without_labels(self) -> "Schema":
        """Return a copy without the columns that only losses and metrics use."""
        return self.model_copy(update={"heads": [], "weight": None, "user": None})


def _sample_values(values: np.ndarray) -> np.ndarray:
    """Return evenly spaced values, without those that are missing."""
    sample = values[:: len(values) // _MAX_SAMPLE_SIZE + 1]
    return sample[~np.isnan(sample)]


def _compute_signed_log(values: np.ndarray) -> np.ndarray:
    """Return sign(x) * log(1 + |x|), with one allocation."""
    result = np.abs(values)
    np.log1p(result, out=result)
    return np.copysign(result, values, out=result)
