"""A text classifier: an encoder and a softmax. With `mean`, it is fastText's supervised model."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Annotated, ClassVar, Literal

import torch
from pydantic import Field, ValidationInfo, field_validator
from torch import nn

from ...sharding.checkpoint.reader import Checkpoint
from ...sharding.comm.communicator import Communicator
from ...sharding.errors import UserError
from ...sharding.planner import TableSpec
from ..arrays import map_arrays
from ..config.base import Names, OnResume
from ..config.dense import DenseConfig, DenseTraining, TowerOptions
from ..config.tabular import ColumnRoles, TabularData
from ..data.prepared import DataSummary, PreparationContext
from ..export.vectors import CheckpointVectors
from ..features.ngrams import CHAR_NGRAMS, WORD_NGRAMS
from ..features.schema import Schema
from ..modules.input_spec import InputSpec
from ..modules.inputs import Inputs
from ..modules.tower import build_tower, create_tower_input_spec
from ..runs.state import RunState
from ..serving.description import RESULT_VOCABULARY, get_vocabulary_paths
from ..serving.writer import copy_vocabulary
from ..tasks.classification.sharded import CLASSES, ShardedClassifier
from ..tasks.dense.model import DenseDefinition
from ..tasks.dense.serving import ServingSpec
from ..tasks.dense.sharded import ModelContext
from ..tasks.model import JoinRanks

MAX_CLASSES = 100_000
# In more data, words are frequent enough to learn from, and characters cost ten times the work.
_MAX_CHAR_NGRAM_DATA_BYTES = 16e6
Length = Annotated[int, Field(ge=1, le=32)]


class LabeledText(TabularData):
    DEFAULT_FORMAT: ClassVar[str] = "lines"

    label: str = Field(
        "label", description="This column holds each row's class, or a list of its classes."
    )
    label_separator: str | None = Field(
        None,
        min_length=1,
        description="Each cell of `data.label` is split at this string into several classes.",
    )
    text: Names = Field(
        ["text"], description="These columns are split into words, which all use the table `words`."
    )
    weight: str | None = Field(
        None, description="This column holds each row's weight in the loss and the metrics."
    )
    word_ngrams: int = Field(
        1,
        ge=1,
        le=8,
        description="Word n-grams of up to this length are added as features, and 1 disables them.",
    )
    char_ngrams: tuple[Length, Length] | Literal["auto", "none"] = Field(
        "none",
        description=(
            "Character n-grams with lengths in this range, such as `[2,5]`, are added as features, "
            "and `none` disables them. `auto` is `[2,5]` if the input files total at most 16 MB, "
            "and `none` otherwise."
        ),
    )
    ngram_buckets: int | None = Field(
        None,
        ge=1,
        le=2**30,
        description=(
            "Word n-grams and character n-grams are each hashed into a table with this many rows. "
            "The default is one row per 4 bytes of input, clamped to the range from 2^12 to 2^21."
        ),
    )

    def get_column_roles(self) -> ColumnRoles:
        return ColumnRoles(
            weight=self.weight,
            keys={CLASSES: self.label},
            texts=self.text,
            features=[],
            key_separator=self.label_separator or "",
        )

    def get_ngram_lengths(self, data_bytes: int) -> dict[str, tuple[int, int]]:
        parts = {WORD_NGRAMS: (2, self.word_ngrams)} if self.word_ngrams > 1 else {}
        if isinstance(self.char_ngrams, tuple):
            parts[CHAR_NGRAMS] = min(self.char_ngrams), max(self.char_ngrams)
        elif self.char_ngrams == "auto" and data_bytes <= _MAX_CHAR_NGRAM_DATA_BYTES:
            parts[CHAR_NGRAMS] = 2, 5
        return parts

    def get_ngram_row_count(self, data_bytes: int) -> int:
        return self.ngram_buckets or min(max(data_bytes // 4, 1 << 12), 1 << 21)

    def get_unused_prediction_columns(self, tower: str | None = None) -> list[str]:
        return [self.label]


class Training(DenseTraining):
    dense_lr: Annotated[float, OnResume.ADJUSTABLE] = Field(
        0.003, gt=0, description="The dense layers are updated at this learning rate."
    )


class Config(DenseConfig):
    data: LabeledText
    model: TowerOptions
    train: Training

    @field_validator("train")
    @classmethod
    def _apply_dense_lr_default(cls, train: Training, info: ValidationInfo) -> Training:
        """The `mean` encoder trains on larger batches, so it needs a higher learning rate."""
        options = info.data.get("model")  # absent if that section is invalid
        if options and options.encoder == "mean" and "dense_lr" not in train.model_fields_set:
            return train.model_copy(update={"dense_lr": 0.01})
        return train


class Classifier(nn.Module):
    def __init__(self, options: TowerOptions, inputs: InputSpec, class_count: int) -> None:
        super().__init__()
        self._is_multi_label = bool(inputs.schema.key_lists and inputs.schema.key_lists.has_several)
        self.tower = build_tower(options, inputs)
        self.head = nn.Linear(options.dim, class_count)

    def forward(self, inputs: Inputs) -> torch.Tensor:
        """Return [batch, classes] log-probabilities: independent ones for multi-label data."""
        logits = self.head(self.tower(inputs)).float()
        if self._is_multi_label:
            return nn.functional.logsigmoid(logits - math.log(logits.shape[1]))
        return logits.log_softmax(1)


class _Probabilities(nn.Sequential):
    def forward(self, inputs: Inputs) -> torch.Tensor:
        return self[0](inputs).exp()


class ClassifierDefinition(DenseDefinition):
    config: Config

    def get_base_batch_size(self, example_count: int) -> int:
        return min(example_count // 128, 4096 if self.config.model.encoder == "mean" else 256)

    def prepare_data(self, context: PreparationContext) -> DataSummary:
        data = super().prepare_data(context)
        label_lists = data.features.key_lists
        if label_lists and not label_lists.has_several:
            arrays = map_arrays(context.directory / "train")
            ends = arrays[f"{data.features.active_keys[CLASSES].array}-ends"]
            has_more_labels_than_rows = bool(ends[-1] > len(ends))
            label_lists.has_several = bool(label_lists.separator) or has_more_labels_than_rows
        return data

    def get_table_specs(self, schema: Schema) -> list[TableSpec]:
        """N-grams start at zero, so that one that training never saw contributes nothing."""
        specs = super().get_table_specs(schema)
        return [
            replace(spec, init_range=0) if spec.name in (WORD_NGRAMS, CHAR_NGRAMS) else spec
            for spec in specs
        ]

    def open_vectors(self, checkpoint: Checkpoint) -> CheckpointVectors | None:
        return (
            CheckpointVectors(checkpoint, "words")
            if "words" in checkpoint.manifest.tables
            else None
        )

    def build_serving_spec(
        self, checkpoint: Checkpoint, layers: nn.Module, join: JoinRanks
    ) -> ServingSpec:
        data = RunState.from_checkpoint(checkpoint).data

        def write_classes(directory: Path, communicator: Communicator) -> None:
            copy_vocabulary(
                checkpoint,
                CLASSES,
                get_vocabulary_paths(directory, RESULT_VOCABULARY),
                communicator,
            )

        inputs = create_tower_input_spec(self.config.model, data.features)
        return ServingSpec(_Probabilities(layers), inputs, {"results": "classes"}, write_classes)

    def build_dense_layers(self, data: DataSummary, directory: Path) -> nn.Module:
        options = self.config.model
        class_count = data.open_feature_set(directory).id_maps[CLASSES].size
        if not 2 <= class_count <= MAX_CLASSES:
            raise UserError(
                f"data.label has {class_count:,} classes. It needs 2 to {MAX_CLASSES:,}."
            )
        return Classifier(options, create_tower_input_spec(options, data.features), class_count)

    def list_input_specs(self, data: DataSummary) -> list[InputSpec]:
        return [create_tower_input_spec(self.config.model, data.features)]

    def build_sharded_model(self, context: ModelContext) -> ShardedClassifier:
        return ShardedClassifier(
            context, create_tower_input_spec(self.config.model, context.data.features)
        )
