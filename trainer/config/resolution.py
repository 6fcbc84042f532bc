"""Resolving a config: validation, and defaults that depend on the data or on a source run.

A config never changes. A default that becomes known later, such as a batch size that suits the
prepared data, gives a new config, which is validated like the user's own settings.
"""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from ...sharding.errors import UserError, suggest_alternative
from .base import Config, OnResume, Provenance
from .read_only import make_read_only
from .trees import Tree, flatten_tree, merge_trees, nest_value

_MAX_QUOTED_CHARACTERS = 80


def resolve_config[C: Config](config: C, derived_defaults: Mapping[str, Any]) -> C:
    """Return a new config in which `derived_defaults` replace the defaults of `config`.

    Args:
        config: The user's settings, with any defaults that were derived earlier.
        derived_defaults: Values by dotted key. Keys that the user set are skipped, because an
            explicit setting always wins.

    Raises:
        UserError: A key is unknown, or the resulting config is invalid.
    """
    applied = {
        key: value for key, value in derived_defaults.items() if not config.is_set_by_user(key)
    }
    settings = config.model_dump(mode="json", exclude_unset=True)
    for key, value in applied.items():
        settings = merge_trees(settings, nest_value(key, value))

    provenance = Provenance(config.user_keys, make_read_only(config.derived_defaults | applied))
    return validate_config(type(config), settings, provenance)


def validate_config[C: Config](schema: type[C], settings: Tree, provenance: Provenance) -> C:
    """Build a frozen config, or raise a UserError with one line for each invalid setting."""
    try:
        return schema.model_validate(settings, context=provenance)
    except ValidationError as error:
        messages = [_describe_error(details, schema) for details in error.errors()]
        raise UserError("\n".join(dict.fromkeys(messages))) from None


def get_resume_rule(schema: type[Config], key: str) -> OnResume:
    """Return the rule on the field of the dotted `key`, which may name an entry of a dict field."""
    for pattern, field in list_setting_fields(schema).items():
        rules = [item for item in field.metadata if isinstance(item, OnResume)]
        if rules and (fnmatchcase(key, pattern) or fnmatchcase(key, f"{pattern}.*")):
            return rules[0]
    return OnResume.FIXED


def list_setting_fields(schema: type[BaseModel], prefix: str = "") -> dict[str, FieldInfo]:
    """Return every setting's field by dotted key. `*` stands for a name that the user chooses."""
    fields: dict[str, FieldInfo] = {}
    for name, field in schema.model_fields.items():
        section = _find_section_class(field)
        if section is None:
            fields[prefix + name] = field
        elif get_origin(field.annotation) is dict:
            fields |= list_setting_fields(section, f"{prefix}{name}.*.")
        else:
            fields |= list_setting_fields(section, f"{prefix}{name}.")
    return fields


def _find_section_class(field: FieldInfo) -> type[BaseModel] | None:
    for candidate in [field.annotation, *get_args(field.annotation)]:
        if isinstance(candidate, type) and issubclass(candidate, BaseModel):
            return candidate
    return None


def _describe_error(error: Any, schema: type[Config]) -> str:
    """Turn one of pydantic's error records into a sentence that names the setting."""
    known_keys = list_setting_fields(schema)
    key = ".".join(part for part in error["loc"] if isinstance(part, str))
    if error["type"] == "extra_forbidden":
        key = next(iter(flatten_tree({key: error["input"]})), key)
        hint = (
            "YAML needs a space after a colon."
            if ":" in key
            else suggest_alternative(key, known_keys)
        )
        return f"Unknown key {key}. {hint}"

    # For a setting with a union type, pydantic appends the member type's name to the location.
    parent_key = key.rpartition(".")[0]
    if any(fnmatchcase(parent_key, pattern) for pattern in known_keys):
        key = parent_key

    if error["type"] == "missing" or error["input"] is None:
        return f"{key} is required. Add {key}=... to the command, or set it in the config."
    message = error["msg"].removeprefix("Value error, ").rstrip(".")
    if isinstance(error["input"], dict):
        return f"{key}: {message}."
    return f"{key}: {message}; got {str(error['input'])[:_MAX_QUOTED_CHARACTERS]!r}."
