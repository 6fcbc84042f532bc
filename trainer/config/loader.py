"""Loading a config: the model's shipped defaults, then the user's YAML, then overrides."""

import re
from collections.abc import Callable, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, ClassVar

import yaml

from ...sharding.errors import UserError, suggest_alternative
from .base import Config, Provenance
from .resolution import validate_config
from .trees import Tree, flatten_tree, merge_trees, nest_value

MAX_YAML_BYTES = 1 << 20


class _TextLoader(yaml.SafeLoader):
    """A YAML loader that reads every scalar except null as a string.

    The config classes convert the types, so columns named `007` or `no` retain their names.
    """

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]


_TextLoader.add_implicit_resolver(
    "tag:yaml.org,2002:null", re.compile("^(~|null|)$"), ["~", "n", ""]
)
_TextLoader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile("^<<$"), ["<"])


def list_shipped_configs() -> dict[str, Path]:
    """Return the YAML file of each model kind."""
    paths = sorted(Path(str(resources.files("shardvec.configs"))).glob("*.yaml"))
    return {path.stem: path for path in paths}


def read_settings(source: str) -> Tree:
    """Read the settings in `source`, which is a YAML file or the name of a shipped config."""
    if Path(source).is_file():
        return _read_yaml_file(Path(source))
    shipped = list_shipped_configs()
    if source in shipped:
        return {"model": {"kind": source}}
    raise UserError(
        f"No config file or shipped config {source!r}. {suggest_alternative(source, shipped)}"
    )


def build_config(
    settings: Tree,
    overrides: Sequence[str],
    get_config_class: Callable[[str], type[Config]],
    is_stored: bool,
) -> Config:
    """Validate the user's settings, and record which keys they set.

    Args:
        settings: The contents of the user's YAML file, or the config in a checkpoint.
        overrides: `key=value` arguments, which take precedence over `settings`.
        get_config_class: Returns the config class of a `model.kind`.
        is_stored: Whether `settings` come from a checkpoint. They then get no shipped defaults:
            for a key that is newer than the checkpoint, the field's default keeps its behavior.
    """
    for override in overrides:
        settings = merge_trees(settings, _parse_override(override))
    user_keys = frozenset(key for key, value in flatten_tree(settings).items() if value is not None)

    shipped = list_shipped_configs()
    model_section = settings.get("model")
    kind = model_section.get("kind") if isinstance(model_section, dict) else None
    if not isinstance(kind, str) or kind not in shipped:
        message = "model.kind is required." if kind is None else f"Unknown model.kind {kind!r}."
        raise UserError(f"{message} {suggest_alternative(str(kind), shipped)}")

    if not is_stored:
        settings = merge_trees(_read_yaml_file(shipped[kind]), settings)
    return validate_config(get_config_class(kind), settings, Provenance(user_keys, {}))


def dump_yaml(config: Config) -> str:
    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def _read_yaml_file(path: Path) -> Tree:
    if path.stat().st_size > MAX_YAML_BYTES:
        raise UserError(f"{path} is too large to be a config. Give data as data.train={path}.")
    tree = _parse_yaml(path.read_bytes(), str(path))
    if not isinstance(tree, dict):
        raise UserError(f"{path} is not a config: it should hold `key: value` lines.")
    return tree


def _parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _TextLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{origin} is not valid YAML: {error}") from None


def _parse_override(override: str) -> Tree:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise UserError(f"An override is key=value, such as model.dim=64; got {override!r}.")
    # Other values are taken verbatim: as YAML, a path could lose a " #2" or fail on a leading "*".
    is_yaml = text in ("", "null") or text[0] + text[-1] in ("[]", "{}", '""', "''")
    return nest_value(key, _parse_yaml(text, override) if is_yaml else text)
