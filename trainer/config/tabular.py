"""The settings that describe tabular data and its features."""

import zoneinfo
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import AfterValidator, Field, model_validator

from ...sharding.planner import MAX_DIM
from ..ids import MAX_KEYS
from .base import DataConfig, Locations, Names, OneOrMany, OnResume, Section

Mapping = Literal["vocabulary", "hash", "identity"]
TokenizerName = Literal["whitespace", "words", "characters", "chinese"]
TOKENIZERS = get_args(TokenizerName)
Transform = Literal["log", "standard", "buckets", "none"]


TimePart = Literal["hour", "weekday"]
Width = Annotated[int, Field(ge=1, le=MAX_DIM)] | Literal["auto"]
LossName = Literal["binary", "soft", "regression"]
MAX_VECTOR = 16_384


def _validate_time_zone(name: str) -> str:
    if name != "UTC" and name not in zoneinfo.available_timezones():
        raise ValueError("not a time zone")
    return name


class Feature(Section):
    """The settings of one column, under `data.features.<column>`."""

    mapping: Mapping = Field(
        "vocabulary",
        description="This selects how the column's keys are [mapped to ids](tabular-data.md#ids).",
    )
    size: int | None = Field(
        None,
        ge=1,
        le=MAX_KEYS,
        description=(
            "The column's table has this many ids. It is required with `mapping=hash` or "
            "`mapping=identity`, and not allowed otherwise."
        ),
    )
    min_count: int | None = Field(
        None, ge=1, description="This overrides `data.min_count` for the column."
    )
    max_ids: Annotated[int | None, OnResume.FREE] = Field(
        None, ge=2, description="This overrides `data.max_ids` for the column."
    )
    table: str | None = Field(
        None,
        description=(
            "The column uses the table of this name, which other columns can use too. The default "
            "is the column's name, or `words` for a column in `data.text`."
        ),
    )
    separator: str | None = Field(
        None, min_length=1, description="Each cell is split at this string into a list of keys."
    )
    tokenizer: TokenizerName | None = Field(
        None,
        description=(
            "This [tokenizer](words.md#text) splits each cell into words: `whitespace`, `words`, "
            "`characters` or `chinese`. For a column in `data.text`, the default is inferred from "
            "its first rows."
        ),
    )
    lowercase: bool = Field(
        False, description="If true, the column's text is lowercased before it is tokenized."
    )
    weight_separator: str | None = Field(
        None,
        min_length=1,
        description="This string separates each key from its weight, as `:` does in `news:0.7`.",
    )
    weights: str | None = Field(
        None, description="This other column holds a weight for each of the column's keys."
    )
    max_length: int | None = Field(
        None, ge=1, description="Each list is truncated to its last `max_length` keys."
    )
    pooling: Literal["mean", "sum"] = Field(
        "mean", description="The vector of a list is the `mean` or the `sum` of its keys' rows."
    )
    transform: Transform | None = Field(
        None, description="This makes the column numeric, and overrides `data.transform` for it."
    )
    dim: Width | None = Field(
        None,
        description=(
            "The column's table has this dimension. `auto` [derives it](tabular-data.md#features) "
            "from the table's size. By default, `data.dim` determines it."
        ),
    )
    vector: int | None = Field(
        None,
        ge=1,
        le=MAX_VECTOR,
        description="The column holds a dense vector of this many numbers.",
    )
    time_parts: Annotated[list[TimePart], OneOrMany] = Field(
        [],
        description=(
            "The column holds times, and these parts of them become features: `hour`, `weekday` or "
            "both."
        ),
    )
    timezone: Annotated[str, AfterValidator(_validate_time_zone)] = Field(
        "UTC",
        description="The `time_parts` are computed in this IANA time zone, such as `Asia/Tokyo`.",
    )
    buckets: int = Field(
        32,
        ge=2,
        le=4096,
        description=(
            "The `buckets` transform divides the column's values into at most this many quantile "
            "buckets."
        ),
    )

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if (self.mapping == "vocabulary") != (self.size is None):
            raise ValueError("size goes with mapping=hash or mapping=identity, and both need it")
        if self.weights and self.weight_separator:
            raise ValueError("give weights or weight_separator, not both")
        column_types = [value for value in (self.vector, self.time_parts, self.transform) if value]
        if len(column_types) > 1:
            raise ValueError("give only one of vector, time_parts and transform")
        return self


class Split(Section):
    """How validation data is held out from the training files."""

    valid: float = Field(
        1,
        gt=0,
        le=1,
        description=(
            "This fraction of `data.train` is [held out](tabular-data.md#splits-and-order) as "
            "validation data. It must be below 1, except with `data.split.by=last`."
        ),
    )
    by: Literal["random", "time", "order", "last"] = Field(
        "random",
        description=(
            "This selects the rows to hold out: a `random` sample, the latest by `time`, the last "
            "in file `order`, or the `last` event of each user in a `sequence` model's [event "
            "log](retrieval.md#event-logs)."
        ),
    )
    time: str | None = Field(
        None,
        description=(
            "With `data.split.by=time`, rows are ordered by this column of numbers or dates. By "
            "default, it is `data.time`."
        ),
    )
    time_format: str | None = Field(
        None,
        description=(
            "`data.split.time` is parsed with this `strptime` format. By default, the format is "
            "inferred."
        ),
    )

    @model_validator(mode="after")
    def _check_combination(self) -> Self:
        if (self.by == "time") != (self.time is not None):
            raise ValueError("by=time and time=COLUMN go together")
        if self.valid == 1 and self.by != "last":
            raise ValueError("valid must be a share that is less than 1")
        return self


def _normalize_delimiter(delimiter: str) -> str:
    delimiter = {"tab": "\t", "\\t": "\t", "space": " "}.get(delimiter, delimiter)
    if len(delimiter.encode()) != 1 or delimiter in '"\r\n':
        raise ValueError("expected one ASCII character, tab or space")
    return delimiter


class FileSettings(DataConfig):
    """The `data` settings that control how input files are parsed."""

    DEFAULT_FORMAT: ClassVar[str] = "csv"  # for files whose suffix names no format

    format: Annotated[
        Literal["auto", "csv", "parquet", "jsonl", "libfm", "criteo", "lines"], OnResume.FREE
    ] = Field(
        "auto",
        description=(
            "The input files have this [format](tabular-data.md#files). `auto` detects it from "
            "each file's suffix or contents, and `csv` covers any delimiter."
        ),
    )
    delimiter: Annotated[
        Annotated[str, AfterValidator(_normalize_delimiter)] | None, OnResume.FREE
    ] = Field(
        None,
        description=(
            "This ASCII character, `tab` or `space` separates the cells of a `csv` file. By "
            "default, it is detected."
        ),
    )
    quotes: Annotated[bool | None, OnResume.FREE] = Field(
        None,
        description=(
            "If true, quotes in a `csv` file always enclose cells. If false, they are ordinary "
            "text. By default, they enclose cells wherever that gives well-formed rows."
        ),
    )
    columns: Names | None = Field(
        None, description="These are the column names of a `csv` file that has no header."
    )
    decimal: Annotated[Literal[".", ","] | None, OnResume.FREE] = Field(
        None,
        description=(
            "Numbers have this decimal mark, `.` or `,`. By default, it is inferred, and an "
            "ambiguous file is an error."
        ),
    )
    max_bad_rows: Annotated[int, OnResume.FREE] = Field(
        0, ge=0, description="Up to this many malformed rows are skipped. One more is an error."
    )


@dataclass(frozen=True)
class ColumnRoles:
    """The roles that a model assigns to columns, from which preparation builds the `Schema`."""

    labels: dict[str, LossName | None] = field(default_factory=dict)  # None infers the loss
    weight: str | None = None
    user: str | None = None
    keys: dict[str, str] = field(default_factory=dict)
    texts: list[str] = field(default_factory=list)
    # Features in addition to those that the settings list. If this is None and the settings list
    # none, every column without another role is a feature.
    features: list[str] | None = None
    time: str | None = None
    key_separator: str | None = None  # set if keys are lists; "" if text is never split

    @property
    def required_columns(self) -> list[str]:
        """The columns that every input file must have."""
        return [*self.labels, *self.keys.values(), *self.texts]


class TabularData(FileSettings):
    """The `data` settings of every model with dense layers. A subclass adds its column roles."""

    valid: Annotated[Locations | None, OnResume.FREE] = Field(
        None,
        description=(
            "Validation data is read from this file, directory or glob pattern, or a list of them. "
            "It is an alternative to `data.split`."
        ),
    )
    split: Split | None = None
    time: str | None = Field(
        None,
        description=(
            "This column holds each row's date or timestamp. It is used to split by time, to "
            "expire keys, and to order an event log."
        ),
    )
    time_format: Annotated[str | None, OnResume.FREE] = Field(
        None,
        description=(
            "Times are parsed with this `strptime` format. By default, it is inferred, and "
            "ambiguous dates are an error."
        ),
    )
    categorical: Names | None = Field(
        None,
        description=(
            "These columns are categorical features. If neither this nor `data.numeric` is set, "
            "both are [inferred](tabular-data.md#features)."
        ),
    )
    numeric: Names | None = Field(None, description="These columns are numeric features.")
    ignore: Names = Field([], description="These columns are excluded when features are inferred.")
    features: dict[str, Feature] = Field(
        {}, description="This maps a column's name to its settings."
    )
    text: Names = Field(
        [], description="These columns are split into words, which all use the table `words`."
    )
    lowercase: bool = Field(False, description="If true, the columns of text are lowercased.")
    min_count: int = Field(
        ge=1,
        description=(
            "A key needs this many occurrences in the training data to get an id. Rarer keys use "
            "the row for unknown keys."
        ),
    )
    dim: Literal["model", "auto"] = Field(
        "model",
        description=(
            "With `model`, tables have the dimension `model.dim`. With `auto`, each table's "
            "dimension is [derived from its size](tabular-data.md#features)."
        ),
    )
    transform: Transform = Field(
        description="This [transform](tabular-data.md#numbers) is applied to numeric features."
    )

    @model_validator(mode="before")
    @classmethod
    def _inherit_split_time(cls, settings: Any) -> Any:
        """A split by time uses `data.time` unless it names a column."""
        split = settings.get("split") if isinstance(settings, dict) else None
        if isinstance(split, dict) and split.get("by") == "time" and not split.get("time"):
            inherited = {name: settings.get(name) for name in ("time", "time_format")}
            return settings | {"split": split | inherited}
        return settings

    @model_validator(mode="after")
    def _check_validation_source(self) -> Self:
        if self.row_split and self.row_split.by == "last":
            raise ValueError("split.by=last is for a sequence model's event log")
        if self.valid and self.split:
            raise ValueError("give valid or split, not both")
        return self

    @property
    def has_validation(self) -> bool:
        return bool(self.valid or self.split)

    @property
    def row_split(self) -> Split | None:
        """The split that preparation applies to rows. None if the model applies `split` itself."""
        return self.split

    def get_column_roles(self) -> ColumnRoles:
        raise NotImplementedError

    def get_ngram_lengths(self, data_bytes: int) -> dict[str, tuple[int, int]]:
        """Return the shortest and longest length of each kind of n-gram that texts produce."""
        return {}

    def get_ngram_row_count(self, data_bytes: int) -> int:
        raise NotImplementedError

    def get_optional_prediction_columns(self) -> list[str]:
        """Return the columns that the input of `predict` may lack."""
        return []

    def get_unused_prediction_columns(self, tower: str | None = None) -> list[str]:
        """Return the columns that `predict` does not read, besides labels and weights."""
        return []
