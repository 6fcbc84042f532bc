"""The settings of word models."""

from enum import Enum, auto
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from ...sharding.errors import suggest_alternative
from .base import Config, ModelConfig, OnResume, Section
from .tabular import TOKENIZERS, FileSettings


class WindowMode(Enum):
    """How the context words of a window predict its center word."""

    SKIP_GRAM = auto()  # each context word makes a separate prediction
    CBOW = auto()  # the mean of the context words makes one prediction


def _resolve_tokenizer(name: str) -> str:
    if name.lower().endswith(".json"):
        return str(Path(name).expanduser().absolute())
    if name not in ["auto", *TOKENIZERS]:
        raise ValueError(
            f"not a tokenizer or a .json file. {suggest_alternative(name, ['auto', *TOKENIZERS])}"
        )
    return name


class TextData(FileSettings):
    """The `data` settings of every word model."""

    min_count: int = Field(
        ge=1, description="Words with fewer occurrences than this are removed from the text."
    )
    lowercase: bool = Field(
        False,
        description="If true, the text is lowercased, and so are queries to the trained model.",
    )
    tokenizer: Annotated[str, AfterValidator(_resolve_tokenizer), OnResume.FREE] = Field(
        "auto",
        description=(
            "This [tokenizer](words.md#text) splits the text into words: `whitespace`, `words`, "
            "`characters`, `chinese`, or the path of a Hugging Face `tokenizer.json`. `auto` "
            "selects one from a sample of the text."
        ),
    )
    column: str | None = Field(
        None,
        description="If the input is tabular, the model trains on this column of texts or lists.",
    )
    separator: str | None = Field(
        None,
        min_length=1,
        description="If this is set, each text is split at this string, and each item is one word.",
    )
    phrases: bool = Field(
        False,
        description=(
            "If true, words that often occur together are joined, so that `new york` becomes "
            "`new_york`."
        ),
    )
    phrase_threshold: float = Field(
        0.5,
        gt=0,
        lt=1,
        description=(
            "With `data.phrases`, a pair of words needs at least this normalized pointwise mutual "
            "information to be joined."
        ),
    )


class SampledText(TextData):
    """The `data` settings of a word model that subsamples frequent words."""

    NOT_PREPARED = TextData.NOT_PREPARED | {"sample"}

    sample: float = Field(
        ge=0,
        lt=1,
        description=(
            "Words whose relative frequency exceeds this threshold are subsampled, and 0 disables "
            "subsampling. The default is raised to 1 / vocabulary size if that is larger."
        ),
    )


class WordOptions(ModelConfig):
    window: int = Field(
        ge=1,
        le=10_000,
        description="A context word is at most this many positions from the center word.",
    )


class WindowOptions(WordOptions):
    """The `model` settings of skip-gram, CBOW and fastText."""

    loss: Literal["ns", "hs"] = Field(
        "ns",
        description=(
            "The loss is negative sampling (`ns`), or a hierarchical softmax over a Huffman tree "
            "(`hs`)."
        ),
    )
    negatives: int = Field(
        ge=1, le=1000, description="Negative sampling uses this many negatives for each prediction."
    )
    noise_power: float = Field(
        0.75,
        ge=-1,
        le=1,
        description="Negatives are drawn in proportion to their counts raised to this power.",
    )


class Subwords(Section):
    """The character n-grams that contribute to a word's vector in fastText."""

    min_n: int = Field(3, ge=1, le=32, description="The shortest n-gram has this many characters.")
    max_n: int = Field(6, ge=1, le=32, description="The longest n-gram has this many characters.")
    buckets: int = Field(
        2_000_000,
        ge=1,
        le=2**30,
        description="The n-grams are hashed into a table with this many rows.",
    )

    @model_validator(mode="after")
    def _check_length_range(self) -> Self:
        if self.min_n > self.max_n:
            raise ValueError("min_n must not exceed max_n")
        return self


class GloveOptions(WordOptions):
    dim: int = Field(
        ge=1,
        le=1023,
        description="Each word vector has this many values. Its row has one more, for the bias.",
    )
    x_max: float = Field(
        gt=0, description="Co-occurrence counts of at least this value have weight 1 in the loss."
    )
    alpha: float = Field(
        ge=0, description="A count below `model.x_max` has the weight `(count / x_max) ** alpha`."
    )


class WordConfig(Config):
    data: TextData


class WindowConfig(WordConfig):
    data: SampledText
    model: WindowOptions


class GloveConfig(WordConfig):
    model: GloveOptions


# The last value of a row is its bias. Adagrad's sums of squared gradients are stored as tables too,
# so that they are exchanged together with their rows.
GLOVE_TABLES = ["words", "contexts", "word_squares", "context_squares"]
