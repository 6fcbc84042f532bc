"""Deciding whether a checkpoint can continue under the given config and data."""

import logging
from typing import Any

from ....sharding.errors import UserError
from ...config.base import Config, OnResume
from ...config.resolution import get_resume_rule, resolve_config
from ...config.trees import flatten_tree
from ...data.prepared import DataSummary
from ...models.registry import build_model
from ...runs.state import RunState

log = logging.getLogger(__name__)


def get_resumed_defaults(config: Config, saved: RunState) -> dict[str, Any]:
    """Return the derived defaults that make `config` continue the run as it was trained.

    Raises:
        UserError: With these defaults, `config` differs from the checkpoint's in a fixed setting.
    """
    if saved.increments and not config.data.incremental:
        raise _build_error(config, "it trains in increments, which takes data.incremental=true")
    saved_kind = saved.config["model"]["kind"]
    if saved_kind != config.model.kind:
        raise _build_error(config, _describe_change("model.kind", saved_kind, config.model.kind))

    defaults = dict(saved.chosen)
    if "increments" not in saved.model_fields_set:  # stored by a release with other defaults
        defaults |= _get_legacy_defaults(type(config), saved)

    changes = _find_changes(resolve_config(config, defaults), saved)
    forbidden = [
        description
        for key, description in changes.items()
        if get_resume_rule(type(config), key) is OnResume.FIXED
    ]
    if forbidden:
        raise _build_error(config, "; ".join(forbidden))
    return defaults


def check_can_continue(config: Config, data: DataSummary, saved: RunState) -> None:
    """Check the prepared data and the run's progress, and log the adjusted settings."""
    position = saved.position
    saved_size = saved.data.examples["train"]
    epoch_size = data.examples["train"]
    adjustments = list(_find_changes(config, saved).values())

    if saved.data.digests["train"] != data.digests["train"]:
        reason = f"its training data differs ({saved_size:,} examples then, {epoch_size:,} now)"
        raise _build_error(config, reason)
    if position.examples > config.train.epochs * epoch_size:
        raise _build_error(config, f"it is already past train.epochs={config.train.epochs}")
    if adjustments and position.is_finished(config.train, epoch_size):
        reason = f"it has finished, so it is too late that {'; '.join(adjustments)}"
        raise _build_error(config, reason)

    if config.train.should_stop_early(position.validations_since_best):
        log.info(
            "This run stopped improving. To train on, set train.epochs and train.patience=null"
        )
    for adjustment in adjustments:
        log.info("From here on, %s", adjustment)


def _flatten_saved_config(saved: RunState) -> dict[str, Any]:
    """The config classes supply the defaults of settings that are newer than the checkpoint."""
    return flatten_tree(build_model(saved.config).config.model_dump(mode="json"))


def _get_legacy_defaults(schema: type[Config], saved: RunState) -> dict[str, Any]:
    """Return the stored values of the `section.name` settings that affect the result."""
    defaults = {}
    for key, value in _flatten_saved_config(saved).items():
        if key.count(".") != 1 or key == "model.kind" or key.startswith("warm_start."):
            continue
        is_duration = key in ("train.epochs", "train.patience")
        if is_duration or get_resume_rule(schema, key) is not OnResume.FREE:
            defaults[key] = value
    return defaults


def _find_changes(config: Config, saved: RunState) -> dict[str, str]:
    """Describe, by key, each setting that differs from the checkpoint's and is not free."""
    saved_values = _flatten_saved_config(saved)
    values = flatten_tree(config.model_dump(mode="json"))
    changes = {}
    for key in saved_values | values:
        is_changed = (saved_values.get(key) or None) != (values.get(key) or None)
        if is_changed and get_resume_rule(type(config), key) is not OnResume.FREE:
            changes[key] = _describe_change(key, saved_values.get(key), values.get(key))
    return changes


def _describe_change(key: str, saved_value: object, value: object) -> str:
    return f"{key} was {saved_value} and is now {value}"


def _build_error(config: Config, reason: str) -> UserError:
    return UserError(
        f"Cannot resume the run in {config.run_dir}: {reason}. Undo the change, or choose a new "
        "run_dir; warm_start.source can start it from this run's tables."
    )
