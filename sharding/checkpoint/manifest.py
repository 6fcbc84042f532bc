"""The manifest, which lists a checkpoint's tables and files. Its field names are stored keys."""

import hashlib
import json
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints

from ..errors import UserError
from ..io.files import fsync_path
from ..layout import RowLayout
from .tensor_file import compute_crc32

FORMAT_VERSION = 3
MANIFEST_FILE = "manifest.json"
MANIFEST_CHECKSUM_FILE = "manifest.crc32"
_IDENTITY_HEX_DIGITS = 16

# A name without path separators, so that a manifest cannot refer outside its directory.
FileName = Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*$")]


class DamagedCheckpointError(UserError):
    """A checkpoint file is missing, truncated or corrupt.

    Args:
        file: The damaged file.
        reason: The rest of a sentence about the file, such as "is missing".
    """

    def __init__(self, file: Path, reason: str) -> None:
        super().__init__(f"Damaged checkpoint: {file} {reason}.")
        self.file = file
        self.reason = reason

    def __reduce__(self) -> tuple[Any, ...]:
        """Support pickling, which sends the exception to other ranks."""
        return type(self), (self.file, self.reason)


class FileRecord(BaseModel):
    """The size and checksum of one file."""

    bytes: int
    crc32: int

    @classmethod
    def from_file(cls, path: Path) -> Self:
        return cls(bytes=path.stat().st_size, crc32=compute_crc32(path))


class ChunkRecord(BaseModel):
    """Rows `[start, stop)` of a table, stored in `file` as `<table>/weight` and `<table>/state`."""

    file: FileName
    start: int
    stop: int


class TableRecord(BaseModel):
    """One table. Its `chunks` are in row order and cover every row of `layout`."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    layout: RowLayout
    dim: int
    optimizer: str
    chunks: list[ChunkRecord] = Field(alias="pieces")


class Manifest(BaseModel):
    """The contents of manifest.json. `run` is the trainer's state, opaque to this layer."""

    format_version: int = FORMAT_VERSION
    step: int
    tables: dict[str, TableRecord]
    files: dict[FileName, FileRecord]
    run: dict[str, Any]

    @property
    def identity(self) -> str:
        """A hash of the manifest, which uniquely identifies the checkpoint."""
        digest = hashlib.sha256(self.model_dump_json().encode())
        return digest.hexdigest()[:_IDENTITY_HEX_DIGITS]

    def write_files(self, directory: Path) -> None:
        """Write the manifest and its checksum file to `directory`, and flush both."""
        path = directory / MANIFEST_FILE
        checksum_path = directory / MANIFEST_CHECKSUM_FILE
        path.write_text(self.model_dump_json(indent=1), encoding="utf-8")
        checksum_path.write_bytes(_compute_checksum_line(path))
        fsync_path(path)
        fsync_path(checksum_path)

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Read the manifest of the checkpoint in `directory`.

        Raises:
            DamagedCheckpointError: The manifest or its checksum is missing, or they do not match.
            UserError: The format version is newer than `FORMAT_VERSION`.
        """
        path = directory / MANIFEST_FILE
        try:
            stored_checksum_line = (directory / MANIFEST_CHECKSUM_FILE).read_bytes()
            if stored_checksum_line != _compute_checksum_line(path):
                raise DamagedCheckpointError(path, "fails its checksum")
        except FileNotFoundError as error:
            raise DamagedCheckpointError(Path(error.filename), "is missing") from None

        fields = json.loads(path.read_bytes())
        if fields["format_version"] > FORMAT_VERSION:
            raise UserError(
                f"{directory} has format version {fields['format_version']}, and this Shardvec "
                f"reads up to version {FORMAT_VERSION}. Upgrade Shardvec."
            )
        return cls.model_validate(fields)


def _compute_checksum_line(path: Path) -> bytes:
    return b"%d\n" % compute_crc32(path)
