"""What a checkpoint records about its run, besides tensors."""

import math
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, model_validator

from ...sharding.checkpoint.reader import Checkpoint
from ..config.base import TrainConfig
from ..data.prepared import DataSummary, VocabularyChanges
from ..data.readers.file_discovery import FileFingerprint
from ..features.key_normalization import KeyNormalizer
from ..features.schema import Schema


class TrainingProgress(BaseModel):
    """How far training has progressed. No field depends on the number of ranks."""

    run_id: str = ""  # random, so that a mirror can distinguish runs
    step: int = 0
    # The step after which the current increment began. The fields below restart with it.
    first_step: int = 0
    examples: int = 0  # over all epochs: the data cursor
    train_seconds: float = 0
    epoch_loss: tuple[float, float] = (0, 0)  # the sum and the weight, over the current epoch
    best_step: int | None = None
    best_metrics: dict[str, float] = {}
    former_best_step: int | None = None  # still retained after the validation data was removed
    validations_since_best: int = 0

    def is_finished(self, train: TrainConfig, epoch_size: int) -> bool:
        has_stopped_early = train.should_stop_early(self.validations_since_best)
        return has_stopped_early or self.examples >= train.epochs * epoch_size

    def advance(self, examples: range) -> None:
        """Count a step that trained on this range of its epoch's examples."""
        self.step += 1
        self.examples += len(examples)
        if examples.start == 0:
            self.epoch_loss = (0, 0)

    def add_loss(self, total: float, weight: float) -> None:
        self.epoch_loss = (self.epoch_loss[0] + total, self.epoch_loss[1] + weight)

    def record_validation(self, metrics: dict[str, float], score_name: str) -> bool:
        """Return whether this step has the highest `metrics[score_name]` so far."""
        self.validations_since_best += 1
        if metrics[score_name] > self.best_metrics.get(score_name, -math.inf):
            self.best_step = self.step
            self.best_metrics = metrics
            self.validations_since_best = 0
        return self.best_step == self.step

    def reset_validations(self) -> None:
        self.former_best_step = self.best_step or self.former_best_step
        self.best_step = None
        self.best_metrics = {}
        self.validations_since_best = 0


class Increment(BaseModel):
    """Files that were trained on together."""

    files: list[FileFingerprint]
    digest: str  # of the prepared data
    examples: int  # in one epoch
    changes: dict[str, VocabularyChanges]  # by table
    metrics: dict[str, float] = {}  # on its rows, before they were trained on
    result_step: int | None = None  # of the checkpoint that it produced; None until it finishes
    trained_examples: int = 0
    train_seconds: float = 0

    @property
    def name(self) -> str:
        """The directory's name for a partition or for several files, else the file's name."""
        first_file = self.files[0].resolved_path if self.files else Path("?")
        if "=" in first_file.parent.name or len(self.files) > 1:
            return first_file.parent.name
        return first_file.name

    def finish(self, position: TrainingProgress) -> None:
        self.result_step = position.best_step or position.step
        self.trained_examples = position.examples
        self.train_seconds = position.train_seconds


class RunState(BaseModel):
    """The `run` section of a checkpoint's manifest."""

    config: dict[str, Any]
    data: DataSummary
    position: TrainingProgress
    chosen: dict[str, Any] = {}  # the stored name of `Config.derived_defaults`
    increments: list[Increment] = []
    # By split: the files that `data` was prepared from, without checksums. Older checkpoints
    # lack it.
    input_files: dict[str, list[FileFingerprint]] = {}

    @property
    def retained_steps(self) -> tuple[int, ...]:
        """Older checkpoints that are still needed: the best, and the last increments' results."""
        increment_count = 1 + self.config["checkpoint"].get("keep_increments", 0)
        steps = [self.position.best_step or self.position.former_best_step]
        steps += [increment.result_step for increment in self.increments[-increment_count:]]
        return tuple(step for step in steps if step)

    @model_validator(mode="before")
    @classmethod
    def _migrate_text_schema(cls, stored: Any) -> Any:
        """Word runs of releases up to 0.3 record only their tokenizer, and no schema."""
        data = stored["data"]
        if not isinstance(data, dict) or "ids" in data["details"]:
            return stored
        casing: Any = "full" if stored["config"]["data"].get("lowercase") else "kept"
        normalizer = KeyNormalizer(tokenizer=data["details"].get("tokenizer"), casing=casing)
        return stored | {"data": data | {"details": Schema.from_text_normalizer(normalizer)}}

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> Self:
        return cls.model_validate(checkpoint.manifest.run)
