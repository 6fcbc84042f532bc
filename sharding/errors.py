"""Exceptions that are shown to users without a traceback, and suggestions for their messages."""

import difflib
from collections.abc import Iterable

_MAX_LISTED_CHOICES = 50
_MAX_CHOICE_LENGTH = 40


class UserError(Exception):
    """An error that the user can fix. The message names the cause and, where known, the fix."""


class NoRowsError(UserError):
    """The data has no rows to train on."""


class DivergedError(UserError):
    """The loss is not finite."""


def suggest_alternative(name: str, choices: Iterable[str], *, list_choices: bool = True) -> str:
    """Return a sentence for an error message that suggests the choice most similar to `name`.

    Args:
        name: The unrecognized name.
        choices: The valid names.
        list_choices: If no choice is similar, whether to list the choices or to return "".
    """
    choices = list(choices)
    matches = [choice for choice in choices if choice.casefold() == name.casefold()]
    if not matches:
        matches = difflib.get_close_matches(name, choices, n=1)
    if matches:
        return f"Did you mean {matches[0]!r}?"
    if not list_choices:
        return ""

    listed_choices = [_truncate_choice(choice) for choice in choices[:_MAX_LISTED_CHOICES]]
    if len(choices) > _MAX_LISTED_CHOICES:
        listed_choices.append("...")
    return f"Choose from: {', '.join(listed_choices)}."


def _truncate_choice(choice: str) -> str:
    if len(choice) > _MAX_CHOICE_LENGTH:
        return choice[:_MAX_CHOICE_LENGTH] + "..."
    return choice
