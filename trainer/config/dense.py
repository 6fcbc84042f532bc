"""The settings that all models with dense layers have."""

from typing import Annotated, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from ...sharding.planner import Optimizer
from .base import Config, ModelConfig, OneOrMany, OnResume, Section, TrainConfig
from .tabular import ColumnRoles, LossName, TabularData

MAX_WIDTH = 65_536
Widths = Annotated[list[Annotated[int, Field(ge=1, le=MAX_WIDTH)]], OneOrMany]


class DenseOptions(ModelConfig):
    """The `model` settings of every model with dense layers."""

    init_range: float = Field(
        0.01,
        ge=0,
        description="The initial values of the tables lie between `-init_range` and `init_range`.",
    )


class MlpOptions(DenseOptions):
    """The `model` settings of a click model that contains an MLP."""

    hidden: Widths = Field(description="The MLP has one hidden layer for each of these widths.")
    batch_norm: bool = Field(
        False,
        description=(
            "If true, each hidden layer applies batch normalization, with statistics over the "
            "batch of all ranks."
        ),
    )
    dropout: float = Field(
        0, ge=0, lt=1, description="Each hidden layer's outputs are dropped with this probability."
    )


class ExpertOptions(MlpOptions):
    """The `model` settings of a mixture of experts."""

    hidden: Annotated[Widths, Field(min_length=1)] = Field(
        description="Each expert has one layer for each of these widths."
    )
    experts: int = Field(ge=1, le=64, description="This many experts are shared by all labels.")
    tower: Widths = Field(
        description="Each label's output network has one hidden layer for each of these widths."
    )


class EncoderOptions(DenseOptions):
    """The `model` settings of a model that encodes lists or texts."""

    encoder: Literal["mean", "lstm", "transformer"] = Field(
        "mean",
        description="This selects the [encoder](retrieval.md#the-encoder) of a list or a text.",
    )
    length: int = Field(
        128,
        ge=1,
        le=8192,
        description=(
            "The encoder reads at most this many items. `sequence` splits longer lists into chunks "
            "for training. Other models truncate them to their last items, unless the encoder is "
            "`mean`."
        ),
    )
    layers: int = Field(
        1, ge=1, le=64, description="An LSTM or Transformer encoder has this many layers."
    )
    heads: int = Field(
        2,
        ge=1,
        description=(
            "A Transformer encoder has this many attention heads. It must divide `model.dim`."
        ),
    )
    positions: Literal["sines", "recency"] = Field(
        "sines",
        description=(
            "A Transformer encoder represents order by adding sinusoidal position encodings "
            "(`sines`), or by biasing attention toward nearby items (`recency`)."
        ),
    )
    dropout: float = Field(
        0.1,
        ge=0,
        lt=1,
        description="An LSTM or Transformer encoder drops values with this probability.",
    )

    @model_validator(mode="after")
    def _check_heads_divide_dim(self) -> Self:
        if self.encoder == "transformer" and self.dim % self.heads:
            raise ValueError("heads must divide dim")
        return self


class TowerOptions(EncoderOptions):
    """The `model` settings of a model that maps a row's features to one vector."""

    hidden: Widths = Field(
        [],
        description=(
            "If this lists any widths, an MLP with those hidden layers reads all features, and its "
            "output is added to the sum of their vectors."
        ),
    )


class DenseTraining(TrainConfig):
    """The `train` settings of every model with dense layers."""

    epochs: Annotated[int, OnResume.FREE] = Field(
        1,
        ge=1,
        description=(
            "Training makes this many passes over the data, unless `train.patience` stops it "
            "early. Raise it to continue a finished run."
        ),
    )
    optimizer: Optimizer = Field(
        "rowwise_adagrad", description="This fused optimizer updates the embedding tables."
    )
    dense_lr: Annotated[float, OnResume.ADJUSTABLE] = Field(
        gt=0, description="The dense layers are updated at this learning rate."
    )
    dense_optimizer: Literal["adam", "sgd"] = Field(
        "adam", description="This optimizer updates the dense layers."
    )
    dense_weight_decay: float = Field(
        0,
        ge=0,
        description=(
            "The dense layers have this weight decay, which is decoupled from the gradient as in "
            "AdamW."
        ),
    )
    l2: float = Field(
        0,
        ge=0,
        description=(
            "This is the coefficient of the tables' L2 penalty: `l2 / 2` times their squared norm "
            "is added to the summed loss of each epoch."
        ),
    )
    restart_tables: bool = Field(
        False,
        description=(
            "If true, the tables are reinitialized at the start of each epoch, and only the dense "
            "layers retain what they have learned."
        ),
    )
    warmup_steps: int = Field(
        0,
        ge=0,
        description="`train.lr` and `train.dense_lr` rise linearly from zero over this many steps.",
    )
    schedule: Literal["constant", "linear", "cosine"] = Field(
        "constant",
        description=(
            "`train.lr` and `train.dense_lr` either stay `constant`, or decay to zero over the run "
            "on a `linear` or `cosine` schedule."
        ),
    )
    validations_per_epoch: Annotated[int, OnResume.FREE] = Field(
        1,
        ge=1,
        description=(
            "If there is validation data, the model is evaluated on it this many times per epoch."
        ),
    )
    patience: Annotated[int | None, OnResume.FREE] = Field(
        None,
        ge=1,
        description=(
            "Training stops after this many consecutive validations without a better score. A "
            "default applies only if you do not set `train.epochs`, and is multiplied by "
            "`train.validations_per_epoch`."
        ),
    )
    precision: Annotated[Literal["auto", "fp32", "bf16"], OnResume.FREE] = Field(
        "auto",
        description=(
            "The dense layers compute in `fp32` or `bf16`. `auto` trains in `bf16` on GPUs, and on "
            "CPUs that support it if the layers are large enough to gain from it."
        ),
    )
    table_precision: Annotated[Literal["fp32", "fp16"], OnResume.FREE] = Field(
        "fp32",
        description=(
            "The tables are held in memory as `fp32` or `fp16`. Checkpoints always store `fp32`."
        ),
    )
    compile: Annotated[bool | None, OnResume.FREE] = Field(
        None,
        description=(
            "If true, a click model's dense layers are compiled with `torch.compile` on GPUs. By "
            "default, they are compiled if all epochs together have at least 500 M examples."
        ),
    )
    cuda_graph: Annotated[Literal["auto", "step", "layers"], OnResume.FREE] = Field(
        "auto",
        description=(
            "This selects what a click model [replays as a CUDA graph](gpus.md#what-a-step-does): "
            "the whole `step`, or only the dense `layers`. `auto` is `step` on several GPUs and "
            "`layers` on one."
        ),
    )

    def uses_bf16(self, is_faster: bool) -> bool:
        return self.precision == "bf16" or (self.precision == "auto" and is_faster)

    def should_stop_early(self, validations_since_best: int) -> bool:
        return self.patience is not None and validations_since_best >= self.patience


class EpochDefaults(NamedTuple):
    """The number of epochs that a model trains for if `train.epochs` is not set."""

    without_validation: int
    with_validation: int  # an upper limit, because early stopping applies
    patience: int  # in epochs


class DenseConfig(Config):
    """All settings of a model with dense layers."""

    EPOCHS: ClassVar[EpochDefaults] = EpochDefaults(
        without_validation=1, with_validation=10, patience=2
    )

    data: TabularData
    model: DenseOptions
    train: DenseTraining

    @field_validator("train")
    @classmethod
    def _apply_epoch_defaults(cls, train: DenseTraining, info: ValidationInfo) -> DenseTraining:
        """Apply `EPOCHS`, unless the user or the shipped config sets `train.epochs`.

        Models often overfit after a few epochs, which only validation can detect. With validation
        data, the default is therefore a higher limit, combined with early stopping.
        """
        data = info.data.get("data")  # absent if that section is invalid
        if data is None or "epochs" in train.model_fields_set:
            return train
        if not data.has_validation:
            return train.model_copy(update={"epochs": cls.EPOCHS.without_validation})
        patience = train.patience or cls.EPOCHS.patience * train.validations_per_epoch
        return train.model_copy(update={"epochs": cls.EPOCHS.with_validation, "patience": patience})


class HeadOptions(Section):
    """The settings of one label, under `data.heads.<label>`."""

    loss: LossName | None = Field(
        None,
        description=(
            "The label's [loss](clicks.md#labels) is `binary`, `soft` or `regression`. By default, "
            "it is inferred from the label's values."
        ),
    )
    weight: float = Field(
        1, gt=0, description="The label has this weight in the total loss and in `mean_score`."
    )
    negative_rate: float = Field(
        1, gt=0, le=1, description="A value below 1 overrides `data.negative_rate` for this label."
    )


class ClickData(TabularData):
    """The `data` settings of a click model."""

    label: str | Annotated[list[str], Field(min_length=1, max_length=64)] = Field(
        description="The model predicts this column, or each column in a list."
    )
    heads: dict[str, HeadOptions] = Field(
        {}, description="This maps a label's column name to its settings."
    )
    negative_rate: float = Field(
        1,
        gt=0,
        le=1,
        description=(
            "If the negative rows of the training data were downsampled, this is the fraction that "
            "was retained. Scores are calibrated to the original data."
        ),
    )
    weight: str | None = Field(
        None, description="This column holds each row's weight in the loss and the metrics."
    )
    user: str | None = Field(
        None, description="Rows are grouped by this column for the metric `user_auc`."
    )

    @model_validator(mode="after")
    def _check_labels(self) -> Self:
        unknown_labels = self.heads.keys() - set(self.labels)
        if unknown_labels:
            raise ValueError(f"heads has {min(unknown_labels)}, which is not in label")
        if len(set(self.labels)) < len(self.labels):
            raise ValueError("label lists a column twice")
        return self

    @property
    def labels(self) -> list[str]:
        return [self.label] if isinstance(self.label, str) else self.label

    def get_head_options(self, label: str) -> HeadOptions:
        """Return the label's options, with `data.negative_rate` unless its rate is below 1."""
        options = self.heads.get(label, HeadOptions())
        if options.negative_rate < 1:
            return options
        return options.model_copy(update={"negative_rate": self.negative_rate})

    def get_column_roles(self) -> ColumnRoles:
        labels = {label: self.get_head_options(label).loss for label in self.labels}
        return ColumnRoles(labels=labels, weight=self.weight, user=self.user, texts=self.text)


class ClickConfig(DenseConfig):
    data: ClickData
