"""Settings as nested dicts, before validation."""

from typing import Any

Tree = dict[str, Any]


def flatten_tree(tree: Tree, prefix: str = "") -> Tree:
    """Return the same settings under dotted keys."""
    flat: Tree = {}
    for key, value in tree.items():
        if isinstance(value, dict):
            flat |= flatten_tree(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def nest_value(key: str, value: Any) -> Tree:
    """Return a tree that holds only `value`, under the dotted `key`."""
    for name in reversed(key.split(".")):
        value = {name: value}
    return value


def merge_trees(base: Tree, changes: Tree) -> Tree:
    """Return `base` with `changes` applied recursively. An empty section changes nothing."""
    merged = dict(base)
    for key, value in changes.items():
        base_value = base.get(key)
        if isinstance(base_value, dict) and isinstance(value, dict | None):
            merged[key] = merge_trees(base_value, value or {})
        else:
            merged[key] = value
    return merged
