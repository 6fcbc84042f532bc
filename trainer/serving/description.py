"""The metadata of a serving export, and the names of its files."""

import hashlib
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ValidationError

from ...sharding.errors import UserError
from ..features.schema import Schema

FORMAT_VERSION = 3

DESCRIPTION_FILE = "model.json"
ONNX_FILE = "dense.onnx"
CATALOG_FILE = "catalogue.npy"  # the items' vectors
FAISS_INDEX_FILE = "catalogue.faiss"
POPULARITY_FILE = "popular.npy"  # the items' popularity, from 0 to 1
SEEN_ITEMS_FILE = "seen.safetensors"  # the items that each user had in training
CHECKSUMS_FILE = "checksums.json"  # in a delta, the CRC-32 of each other file

# The names of the vocabularies that belong to no table.
RESULT_VOCABULARY = "results"  # the classes or items that `Scorer.top` returns
USER_VOCABULARY = "users"

_IDENTITY_LENGTH = 16  # hexadecimal digits


class BaseReference(BaseModel):
    """The state that a delta applies to."""

    identity: str
    path: str  # relative to the delta's parent directory; empty if the base was a checkpoint


class Description(BaseModel):
    """The contents of model.json."""

    format_version: int = FORMAT_VERSION
    identity: str = ""  # of the checkpoint that was exported
    features: Schema
    dim: int
    history: tuple[str, int] | tuple[str, int, bool] | None  # the fields of a `History`
    results: Literal["scores", "classes", "items", "next items"] = "scores"
    labels: list[str] = []  # the name of each column of scores
    excludes_seen: bool = False  # whether a user's seen items are excluded from the results
    popularity_weight: float = 0  # for a new user with known features
    base: BaseReference | None = None  # set in a delta

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        try:
            text = (directory / DESCRIPTION_FILE).read_bytes()
            version = _FormatVersion.model_validate_json(text).format_version
            if version > FORMAT_VERSION:
                raise UserError(
                    f"{directory} was exported by a newer Shardvec, in format {version}. "
                    "Upgrade Shardvec."
                )
            description = cls.model_validate_json(text)
        except (FileNotFoundError, NotADirectoryError):
            raise UserError(
                f"{directory} is not a serving export: it has no {DESCRIPTION_FILE}."
            ) from None
        except ValidationError:
            raise UserError(
                f"{directory} is damaged: its {DESCRIPTION_FILE} cannot be read."
            ) from None

        if not description.identity:  # formats 1 and 2 store none
            digest = hashlib.sha256(text + (directory / ONNX_FILE).read_bytes())
            description.identity = digest.hexdigest()[:_IDENTITY_LENGTH]
        return description


class _FormatVersion(BaseModel):
    """The one field that can be read from the model.json of any format."""

    format_version: int


def get_table_path(directory: Path, table_index: int) -> Path:
    return directory / f"table-{table_index}.npy"


def get_changes_path(directory: Path, table_index: int) -> Path:
    """Return the file that a delta has in place of a table and its keys."""
    return directory / f"changes-{table_index}.parquet"


def get_vocabulary_paths(directory: Path, name: int | str) -> tuple[Path, Path]:
    """Return the paths of a vocabulary's keys and of their hash index.

    The index is stored so that opening an export need not read the keys. `name` is the index of a
    table, RESULT_VOCABULARY or USER_VOCABULARY.
    """
    return directory / f"keys-{name}.safetensors", directory / f"index-{name}.safetensors"
