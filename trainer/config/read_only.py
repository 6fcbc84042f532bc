"""Lists and dicts that reject mutation, for the values inside a frozen config.

They subclass the built-in types, so they compare and serialize like them.
"""

from typing import Any, NoReturn


def _reject_mutation(*_arguments: object, **_keywords: object) -> NoReturn:
    raise TypeError("A config is frozen. Use resolve_config to derive a new one.")


class ReadOnlyList(list[Any]):
    append = extend = insert = remove = pop = clear = sort = reverse = _reject_mutation
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _reject_mutation

    def __reduce__(self) -> tuple[Any, ...]:
        """Support pickle and copy, which by default would call the disabled `append`."""
        return type(self), (list(self),)


class ReadOnlyDict(dict[Any, Any]):
    update = setdefault = pop = popitem = clear = _reject_mutation
    __setitem__ = __delitem__ = __ior__ = _reject_mutation

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)


def make_read_only(value: Any) -> Any:
    """Return `value` with its lists and dicts, at any depth, replaced by read-only copies."""
    if isinstance(value, list):
        return ReadOnlyList(make_read_only(item) for item in value)
    if isinstance(value, dict):
        return ReadOnlyDict({key: make_read_only(item) for key, item in value.items()})
    return value
