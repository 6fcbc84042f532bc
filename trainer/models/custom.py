"""A user-defined click model: an `nn.Module` that `model.module` names."""

import inspect
import json
import logging
import pkgutil
import runpy
import shutil
import tempfile
from contextlib import ExitStack, suppress
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, field_validator
from torch import nn

from ...sharding.checkpoint.reader import Checkpoint
from ...sharding.errors import UserError, suggest_alternative
from ...sharding.io.files import create_scratch_directory
from ..config.base import OnResume
from ..config.dense import ClickConfig, DenseOptions
from ..data.batches import History
from ..modules.inputs import Shape
from ..tasks.capabilities import HasUserCode
from ..tasks.ranking.model import ClickDefinition

log = logging.getLogger(__name__)

STORED_MODULE = "module.py"


class Options(DenseOptions):
    module: Annotated[str, OnResume.FREE] = Field(
        description=(
            "This names your [`nn.Module` subclass](adding-a-model.md), as `file.py:Class` or "
            "`package.module:Class`."
        )
    )
    args: dict[str, Any] = Field(
        {},
        description=(
            "These keyword arguments are passed to the class's constructor, after the `Shape`."
        ),
    )
    history: str | None = Field(
        None, description="The module receives the items of this list column as `Inputs.history`."
    )
    history_length: int = Field(
        50,
        ge=1,
        le=4096,
        description="`Inputs.history` holds at most this many of the list's last items.",
    )

    @field_validator("module")
    @classmethod
    def _make_path_absolute(cls, module: str) -> str:
        location, colon, name = module.rpartition(":")
        if not colon:
            raise ValueError("expected file.py:Class or package.module:Class")
        return f"{Path(location).absolute()}:{name}" if location.endswith(".py") else module


class Config(ClickConfig):
    model: Options


class CustomDefinition(ClickDefinition, HasUserCode):
    IS_STATIC = False  # a CUDA graph would skip whatever its Python code decides
    config: Config

    def get_history(self) -> History | None:
        options = self.config.model
        return History(options.history, options.history_length) if options.history else None

    def supports_cpu_bf16(self) -> bool:
        return False

    def build_network(self, shape: Shape, directory: Path) -> nn.Module:
        options = self.config.model
        location, _, class_name = options.module.rpartition(":")
        try:
            namespace = self._load_module(directory)
        except (ImportError, OSError, ValueError) as error:
            raise UserError(f"model.module: cannot load {location}: {error}") from error
        if class_name not in namespace:
            hint = suggest_alternative(class_name, namespace)
            raise UserError(f"model.module: {location} has no {class_name}. {hint}")

        network_class = namespace[class_name]
        arguments = _parse_json_strings(options.args)
        try:
            inspect.signature(network_class).bind(shape, **arguments)
        except TypeError as error:
            raise UserError(f"model.args do not fit {class_name}(shape, ...): {error}.") from None
        return network_class(shape, **arguments)

    def get_code_files(self) -> tuple[Path, ...]:
        return (self._snapshot_path,) if self._snapshot_path.exists() else ()

    def restore_code(self, checkpoint: Checkpoint) -> None:
        stored = checkpoint.path / STORED_MODULE
        source = self._find_source_file()
        if not stored.exists():
            return
        if source is None:
            shutil.copyfile(stored, self._snapshot_path)
        elif source.read_bytes() != stored.read_bytes():
            log.info("%s has changed. Steps from here on use the new code", source)

    @property
    def _location(self) -> str:
        """The path of a .py file, or the dotted name of a module."""
        return self.config.model.module.rpartition(":")[0]

    @cached_property
    def _snapshot_path(self) -> Path:
        """A copy of the module as it was loaded, which edits during training do not affect."""
        self._exit_stack = ExitStack()  # keeps the directory for as long as this object lives
        directory = self._exit_stack.enter_context(
            create_scratch_directory(Path(tempfile.gettempdir()))
        )
        return directory / STORED_MODULE

    def _find_source_file(self) -> Path | None:
        path = Path(self._location)
        if not self._location.endswith(".py"):
            try:
                spec = find_spec(self._location)
            except (ImportError, ValueError):
                return None
            if spec:
                path = Path(spec.origin or "")
        return path if path.suffix == ".py" and path.is_file() else None

    def _load_module(self, directory: Path) -> dict[str, Any]:
        """Return the module's globals. A checkpoint's `directory` has the code that it ran."""
        location = self._location
        is_file = location.endswith(".py")
        source = self._find_source_file()
        stored = directory / STORED_MODULE
        if not stored.exists():
            stored = self._snapshot_path

        if not stored.exists():
            if source:
                shutil.copyfile(source, self._snapshot_path)
            return runpy.run_path(location) if is_file else vars(pkgutil.resolve_name(location))
        if is_file:
            return runpy.run_path(str(stored))
        # The copy runs under the module's own name, so that its relative imports work.
        is_package = source is not None and source.name == "__init__.py"
        run_name = f"{location}.__init__" if is_package else location
        return runpy.run_path(str(stored), run_name=run_name)


def _parse_json_strings(value: Any) -> Any:
    """Configs are read as text and typed by their fields, and `model.args` have no fields."""
    if isinstance(value, dict):
        return {key: _parse_json_strings(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_parse_json_strings(item) for item in value]
    if isinstance(value, str):
        with suppress(ValueError):
            return json.loads(value)
    return value
