"""The `model` and `train` settings of the retrieval models."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from .base import OnResume
from .dense import DenseTraining, EncoderOptions, TowerOptions, Widths

_VALIDATION_SCORE_BUDGET = 2**29  # queries times items
_MIN_VALIDATION_QUERIES = 2000
_MAX_VALIDATION_QUERIES = 50_000
_MAX_NEGLIGIBLE_REPEAT_FRACTION = 0.01


class RetrievalTraining(DenseTraining):
    validation_queries: Annotated[int | None, OnResume.FREE] = Field(
        None,
        ge=1,
        description=(
            "Validation during training samples about this many users or lists. The default is "
            "2^29 divided by the number of items, clamped to the range from 2,000 to 50,000."
        ),
    )

    def get_validation_query_fraction(self, query_count: int, item_count: int) -> float:
        """Return the fraction of validation queries to score against all items. It may exceed 1."""
        affordable = max(_VALIDATION_SCORE_BUDGET // item_count, _MIN_VALIDATION_QUERIES)
        scored_count = self.validation_queries or min(affordable, _MAX_VALIDATION_QUERIES)
        return scored_count / max(query_count, 1)


class TwoTowerTraining(RetrievalTraining):
    replay: Annotated[float, OnResume.ADJUSTABLE] = Field(
        0,
        ge=0,
        le=100,
        description=(
            "In a warm start or an increment, this many previous pairs are replayed for each new "
            "pair. The default is then the ratio of previous pairs to new pairs, up to 8."
        ),
    )


class TwoTowerOptions(TowerOptions):
    temperature: float = Field(
        gt=0,
        description=(
            "The cosines of users and items are divided by this value to give the softmax's logits."
        ),
    )
    negatives: int = Field(
        ge=0,
        le=1 << 20,
        description=(
            "Each step draws this many items uniformly as negatives, in addition to the items of "
            "its batch."
        ),
    )
    negative_weight: float = Field(
        1,
        ge=1,
        le=2,
        description=(
            "The loss multiplies the negatives' log-sum-exp by this factor. A value above 1 "
            "spreads the vectors further apart."
        ),
    )
    item_dropout: float = Field(
        0,
        ge=0,
        lt=1,
        description=(
            "If items have features besides their id, this fraction of each step's items is "
            "encoded without the id, so that the model can score new items."
        ),
    )
    exclude_seen: Annotated[bool, OnResume.FREE] = Field(
        True,
        description=(
            "If true, results omit the items that the user interacted with in the training data."
        ),
    )
    group: int = Field(
        512,
        ge=1,
        description=(
            "A step's rows are divided into groups of at most this size, and each row uses only "
            "the negatives of its group."
        ),
    )
    graph_start: bool = Field(
        True,
        description=(
            "If true, each user and item is [initialized](retrieval.md#training) near its "
            "neighbors in the interaction graph."
        ),
    )
    prefixes: Widths = Field(
        [],
        description=(
            "For each of these lengths, the loss is also applied to that many leading values of "
            "the vectors, so that they can be truncated (Matryoshka training)."
        ),
    )
    prefix_weight: float = Field(
        0.1,
        gt=0,
        description=(
            "The loss of each length in `model.prefixes` has this weight, and that of the whole "
            "vector has weight 1."
        ),
    )

    @model_validator(mode="after")
    def _check_prefixes(self) -> Self:
        if any(length >= self.dim for length in self.prefixes):
            raise ValueError("prefixes must be shorter than dim")
        return self


class SequenceOptions(EncoderOptions):
    negatives: int = Field(
        ge=1,
        le=1 << 20,
        description="Each step draws this many negatives, which all of its predictions use.",
    )
    tied: bool = Field(
        True,
        description=(
            "If true, inputs and outputs use the same table. The default is false if "
            "`model.output_dim` differs from `model.dim`."
        ),
    )
    output_dim: int | None = Field(
        None,
        ge=1,
        le=1024,
        description="Each output vector has this many values. By default, it equals `model.dim`.",
    )
    exclude_seen: Annotated[bool | None, OnResume.FREE] = Field(
        None,
        description=(
            "If true, results omit the items that are already in the list. By default, it is true "
            "if under 1% of the training items repeat an item of the same list."
        ),
    )

    def should_exclude_seen(self, repeat_fraction: float | None) -> bool:
        """Return `exclude_seen`, or its default if it is not set.

        Args:
            repeat_fraction: The fraction of training items that repeat an item of the same list,
                or None if the run did not record it.
        """
        if self.exclude_seen is not None:
            return self.exclude_seen
        return repeat_fraction is not None and repeat_fraction < _MAX_NEGLIGIBLE_REPEAT_FRACTION

    @model_validator(mode="after")
    def _tie_tables_of_equal_width(self) -> Self:
        if self.output_dim in (None, self.dim) or not self.tied:
            return self
        if "tied" in self.model_fields_set:
            raise ValueError(
                f"tied tables cannot differ: dim is {self.dim}, output_dim {self.output_dim}"
            )
        return self.model_copy(update={"tied": False})
