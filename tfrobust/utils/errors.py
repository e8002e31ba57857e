"""The two exception types, and helpers for their messages."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Invalid options or data. The message names the cause and the fix."""


class RunError(RuntimeError):
    """A run that started and could not finish."""


def format_names(names: Iterable[object], max_count: int = 12) -> str:
    """Joins the first `max_count` names, and counts the rest."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - max_count} more" if len(texts) > max_count else ""
    return ", ".join(texts[:max_count]) + rest


def suggest_name(name: str, known_names: Iterable[str]) -> str:
    """Returns a sentence with the closest of `known_names`, or else with all of them."""
    choices = list(known_names)
    matches = difflib.get_close_matches(name, choices, n=1)
    return f"Did you mean {matches[0]!r}?" if matches else f"Choose from: {format_names(choices)}."
