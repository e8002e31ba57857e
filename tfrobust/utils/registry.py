"""A list of plug-ins, whose built-in entries are imported on first use."""

import importlib
from collections.abc import Iterator
from typing import Generic, TypeVar

Entry = TypeVar("Entry")


class Registry(Generic[Entry]):
    """Iterates over the registered entries, the latest first, and then over the built-in ones.

    Args:
        builtin_names: Each built-in entry as `MODULE:NAME`, in order of precedence.
    """

    def __init__(self, *builtin_names: str) -> None:
        self._builtin_names = builtin_names
        self._entries: list[Entry] = []

    def register(self, entry: Entry) -> Entry:
        """Adds `entry`, and returns it, so that this can decorate a class."""
        self._entries.insert(0, entry)
        return entry

    def unregister(self, entry: Entry) -> None:
        self._entries.remove(entry)

    def __iter__(self) -> Iterator[Entry]:
        yield from self._entries
        for module, _, name in (text.partition(":") for text in self._builtin_names):
            yield getattr(importlib.import_module(module), name)
