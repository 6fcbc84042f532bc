"""Opening a serving export, and applying deltas to it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ...sharding.checkpoint.tensor_file import compute_crc32
from ...sharding.errors import UserError
from ..features.feature_set import FeatureSet
from ..features.id_maps import IdMap, Vocabulary
from .description import CHECKSUMS_FILE, USER_VOCABULARY, Description, get_vocabulary_paths
from .tables import ServedTable


@dataclass(frozen=True)
class StoredModel:
    """One state of an exported model: a full export, with any number of deltas applied."""

    directory: Path  # of the latest export or delta, which has all files but the tables'
    description: Description
    tables: dict[str, ServedTable]

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Open a full export, or a delta together with its chain of bases."""
        delta_directories: list[Path] = []
        description = Description.from_directory(directory)
        while base := description.base:
            delta_directories.append(directory)
            base_directory = directory.resolve().parent / base.path
            is_cycle = base_directory in delta_directories
            if not base.path or is_cycle or not base_directory.is_dir():
                raise UserError(
                    f"{directory} is a delta, and its base {base.path or base.identity} is not "
                    "beside it. Open the base, and apply the delta to it."
                )
            directory = base_directory
            description = Description.from_directory(directory)

        tables = {
            name: ServedTable.from_export(directory, index, table)
            for index, (name, table) in enumerate(description.features.tables.items())
        }
        model = cls(directory, description, tables)
        for delta_directory in reversed(delta_directories):
            model = model.with_delta(delta_directory)
        return model

    def with_delta(self, directory: Path) -> Self:
        """Return the state after the delta in `directory`. This state is not modified."""
        description = Description.from_directory(directory)
        base = description.base
        if not base:
            raise UserError(f"{directory} is a full export, not a delta. Open it as a new Scorer.")
        _verify_checksums(directory)

        identity = self.description.identity
        if identity != base.identity:
            if identity == description.identity:
                reason = "has been applied already"
            else:
                reason = (
                    f"follows {base.path or 'another export'} ({base.identity}), "
                    f"and not {self.directory.name} ({identity})"
                )
            raise UserError(f"The delta {directory} {reason}. Apply each delta once, in order.")

        tables = {
            name: self.tables[name].with_delta(directory, index, table)
            for index, (name, table) in enumerate(description.features.tables.items())
        }
        return type(self)(directory, description, tables)

    def create_feature_set(self) -> FeatureSet:
        schema = self.description.features
        vocabularies: dict[str, IdMap] = {
            name: table.vocabulary for name, table in self.tables.items() if table.vocabulary
        }
        for name in schema.active_keys:  # the only key feature of a request is its user
            vocabularies[name] = self.open_vocabulary(USER_VOCABULARY)
        return FeatureSet(schema, self.directory, vocabularies)

    def open_vocabulary(self, name: str) -> Vocabulary:
        """Open RESULT_VOCABULARY or USER_VOCABULARY."""
        keys_path, index_path = get_vocabulary_paths(self.directory, name)
        return Vocabulary(keys_path, index_path)


def _verify_checksums(directory: Path) -> None:
    damaged_file = _find_damaged_file(directory)
    if damaged_file is not None:
        raise UserError(
            f"The delta {directory} is damaged: {damaged_file} is missing, or fails its checksum."
        )


def _find_damaged_file(directory: Path) -> str | None:
    try:
        checksums = json.loads((directory / CHECKSUMS_FILE).read_bytes())
    except (OSError, ValueError):
        return CHECKSUMS_FILE

    for name, checksum in checksums.items():
        try:
            if compute_crc32(directory / Path(name).name) != checksum:
                return name
        except (OSError, ValueError):
            return name
    return None
