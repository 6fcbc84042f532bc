"""The settings that every model has. Each family of models extends these classes."""

import codecs
import os
import re
from collections.abc import Mapping
from enum import Enum, auto
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from ...sharding.io.s3_path import S3Path, resolve_path
from ...sharding.planner import MAX_DIM
from .read_only import make_read_only

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


class OnResume(Enum):
    """Field metadata: whether a setting may differ from the checkpoint's when a run resumes."""

    FIXED = auto()  # it must not change; the rule of every field that states none
    ADJUSTABLE = auto()  # a change is logged and applies to the remaining steps
    # A change is not checked. The setting says where or how long the run executes, takes effect
    # in the next increment, or matters only through the prepared data, whose digest is compared.
    FREE = auto()


class Provenance(NamedTuple):
    """The values of a config that are neither shipped defaults nor field defaults."""

    user_keys: frozenset[str]  # dotted keys that the user set
    derived_defaults: Mapping[str, Any]  # by dotted key; see `resolve_config`


def _wrap_in_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _normalize_encoding(name: str) -> str:
    try:
        return codecs.lookup(name).name
    except LookupError as error:
        raise ValueError(error) from None


def _require_local_path(path: Path) -> Path:
    if isinstance(path, S3Path):
        raise ValueError("it must be on a file system; checkpoint.mirror keeps a run in S3")
    return path


def _require_s3_path(path: Path) -> Path:
    if not isinstance(path, S3Path):
        raise ValueError("it must start with s3://")
    return path


def parse_duration_seconds(duration: str) -> float:
    """Parse a positive duration such as `30d` into seconds."""
    match = re.fullmatch(r"(\d+\.?\d*) ?([smhdw])", duration)
    if not match or not float(match[1]):
        raise ValueError("expected a number and s, m, h, d or w, such as 30d")
    return float(match[1]) * _SECONDS_PER_UNIT[match[2]]


def _validate_duration(text: str) -> str:
    parse_duration_seconds(text)
    return text


OneOrMany = BeforeValidator(_wrap_in_list)
# Paths are made absolute, so that a stored config does not depend on the working directory.
Location = Annotated[Path, AfterValidator(resolve_path)]
LocalDirectory = Annotated[Location, AfterValidator(_require_local_path)]
S3Directory = Annotated[Location, AfterValidator(_require_s3_path)]
Locations = Annotated[list[Location], OneOrMany, Field(min_length=1)]
Names = Annotated[list[str], OneOrMany]
Encoding = Annotated[str, AfterValidator(_normalize_encoding)]
Duration = Annotated[str, AfterValidator(_validate_duration)]


class Section(BaseModel):
    """A group of settings. It is immutable, including the lists and dicts in it."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True
    )

    def model_post_init(self, context: Any, /) -> None:
        values = vars(self)
        for name, value in values.items():
            values[name] = make_read_only(value)


class DataConfig(Section):
    """The `data` settings that every model has."""

    # Settings that are left out of the prepared data's cache key. The input files enter the key
    # through their paths, sizes and modification times.
    NOT_PREPARED: ClassVar[set[str]] = {"train", "valid", "cache", "incremental"}

    train: Annotated[Locations, OnResume.FREE] = Field(
        description=(
            "The training data is read from this file, directory or glob pattern, or a list of "
            "them."
        )
    )
    encoding: Annotated[Encoding, OnResume.FREE] = Field(
        "utf-8", description="Text files are decoded with this character encoding."
    )
    cache: Annotated[LocalDirectory | None, OnResume.FREE] = Field(
        None,
        description=(
            "Prepared data is cached in this directory, which several runs can use. By default, it "
            "is `prepared` in `run_dir`."
        ),
    )
    incremental: Annotated[bool, OnResume.FREE] = Field(
        False,
        description=(
            "If true, repeating the command [trains on the files that have arrived](increments.md) "
            "since the previous job."
        ),
    )
    expire_after: Annotated[Duration | None, OnResume.FREE] = Field(
        None,
        description=(
            "A key [expires](increments.md#ids) when it has not occurred for this duration, such "
            "as `30d`. The time is read from the data. The units are `s`, `m`, `h`, `d` and `w`."
        ),
    )
    expire_after_increments: Annotated[int | None, OnResume.FREE] = Field(
        None, ge=1, description="A key expires when it has not occurred in this many increments."
    )
    max_ids: Annotated[int | None, OnResume.FREE] = Field(
        None,
        ge=2,
        description=(
            "Each vocabulary is limited to this many ids. The least frequent keys are evicted "
            "first."
        ),
    )


class ModelConfig(Section):
    """The `model` settings that every model has."""

    kind: str = Field(
        description="This selects the model, and the shipped config that supplies its defaults."
    )
    dim: int = Field(ge=1, le=MAX_DIM, description="Each embedding vector has this many values.")


class TrainConfig(Section):
    """The `train` settings that every model has."""

    epochs: Annotated[int, OnResume.FREE] = Field(
        ge=1,
        description=(
            "Training makes this many passes over the data. Raise it to continue a finished run."
        ),
    )
    lr: Annotated[float, OnResume.ADJUSTABLE] = Field(
        gt=0, description="The embedding tables are updated at this learning rate."
    )
    batch_size: Annotated[int | None, OnResume.ADJUSTABLE] = Field(
        None,
        ge=1,
        description=(
            "A step processes this many examples, summed over all ranks. The default is derived "
            "from the sizes of the data and the job, by one rule for [models with dense "
            "layers](clicks.md#batch-size) and another for [word models](words.md#step-size). For "
            "`glove`, it is a set of blocks of the co-occurrence matrix that have no row in "
            "common."
        ),
    )
    threads: Annotated[int | None, OnResume.FREE] = Field(
        None,
        ge=1,
        description=(
            "Each rank uses this many CPU threads. By default, the available cores are divided "
            "evenly among the host's ranks."
        ),
    )
    device: Annotated[Literal["auto", "cpu", "cuda"], OnResume.FREE] = Field(
        "auto",
        description=(
            "Training runs on this type of device. `auto` selects `cuda` if a GPU is available, "
            "and `cpu` otherwise."
        ),
    )
    gpu_memory_gb: Annotated[float | None, OnResume.FREE] = Field(
        None,
        gt=0,
        description=(
            "A rank's tables use at most this much GPU memory, in units of 10^9 bytes. Larger "
            "tables stay in host memory, with a cache on the GPU. By default, the limit is the "
            "free memory minus what a step needs."
        ),
    )
    timeout_seconds: Annotated[float, OnResume.FREE] = Field(
        600,
        ge=1,
        description=(
            "The job fails if a rank waits this long for another rank that does not respond."
        ),
    )
    trace_steps: Annotated[int, OnResume.FREE] = Field(
        0,
        ge=0,
        le=1000,
        description="This many steps are recorded in a [profiler trace](monitoring.md#traces).",
    )
    stop_at_step: Annotated[int | None, OnResume.FREE] = Field(
        None,
        ge=1,
        description=(
            "The job saves a checkpoint and stops after this step, as if it had been interrupted."
        ),
    )

    def get_threads_per_rank(self, ranks_on_host: int) -> int:
        return self.threads or max(1, len(os.sched_getaffinity(0)) // ranks_on_host)

    @property
    def gpu_bytes(self) -> float | None:
        return self.gpu_memory_gb and self.gpu_memory_gb * 1e9

    def should_stop_early(self, validations_since_best: int) -> bool:
        return False


class CheckpointConfig(Section):
    """When checkpoints are saved, how many are retained, and where they are mirrored."""

    every_seconds: Annotated[float, OnResume.FREE] = Field(
        600, ge=0, description="A checkpoint is saved at this interval."
    )
    keep: Annotated[int, OnResume.FREE] = Field(
        2,
        ge=1,
        description=(
            "This many of the latest checkpoints are retained, in addition to the best one."
        ),
    )
    keep_increments: Annotated[int, OnResume.FREE] = Field(
        3,
        ge=0,
        description=(
            "The results of this many previous increments are retained, for [`shardvec "
            "rollback`](increments.md#going-back)."
        ),
    )
    overlap: Annotated[bool, OnResume.FREE] = Field(
        True,
        description=(
            "If true, a checkpoint is written from an in-memory copy of the tables while training "
            "continues. Otherwise, training waits for the write."
        ),
    )
    mirror: Annotated[S3Directory | None, OnResume.FREE] = Field(
        None,
        description=(
            "Each checkpoint is copied to this `s3://` prefix, from which a lost `run_dir` is "
            "[restored](clusters.md#object-storage)."
        ),
    )


class WarmStartConfig(Section):
    """The trained weights from which a new run is initialized."""

    source: Annotated[Location | None, OnResume.FREE] = Field(
        None,
        description=(
            "The run is [initialized](checkpoints.md#warm-starts) from this run directory, mirror, "
            "vector file or TorchRec checkpoint."
        ),
    )
    table: str = Field(
        "words", description="If `warm_start.source` is a vector file, it initializes this table."
    )
    vectors: Annotated[dict[str, Location], OnResume.FREE] = Field(
        {},
        description=(
            "This maps table names to vector files, as in `{user: users.parquet}`. It is an "
            "alternative to `warm_start.source`."
        ),
    )
    rename: dict[str, str] = Field(
        {},
        description="This maps the table names in a TorchRec checkpoint to this run's table names.",
    )
    freeze: Annotated[Names, OnResume.ADJUSTABLE] = Field(
        [], description="Training does not update the tables in this list."
    )

    @model_validator(mode="after")
    def _check_single_source(self) -> Self:
        if bool(self.source) == bool(self.vectors):
            raise ValueError("give either source or vectors")
        return self


class Config(Section):
    """All settings of a run. Each model kind has a subclass."""

    run_dir: Annotated[LocalDirectory, OnResume.FREE] = Field(
        description=(
            "Checkpoints and logs are written to this directory. Repeating the command "
            "[resumes](checkpoints.md) the run in it."
        )
    )
    seed: int = Field(
        0,
        ge=0,
        lt=2**32,
        description=(
            "This random seed determines the initial weights, the order of the data and all "
            "sampling."
        ),
    )
    data: DataConfig
    model: ModelConfig
    train: TrainConfig
    checkpoint: CheckpointConfig = CheckpointConfig()
    warm_start: WarmStartConfig | None = None

    _provenance: Provenance = Provenance(frozenset(), {})

    def model_post_init(self, context: Any, /) -> None:
        super().model_post_init(context)
        if isinstance(context, Provenance):
            self._provenance = context

    @property
    def user_keys(self) -> frozenset[str]:
        return self._provenance.user_keys

    @property
    def derived_defaults(self) -> dict[str, Any]:
        """The values that `resolve_config` applied. Checkpoints store them for resuming."""
        return dict(self._provenance.derived_defaults)

    def is_set_by_user(self, key: str) -> bool:
        """Whether the user set the dotted `key`, or any setting below it."""
        return any(name == key or name.startswith(f"{key}.") for name in self.user_keys)

    @property
    def frozen_tables(self) -> list[str]:
        return self.warm_start.freeze if self.warm_start else []
