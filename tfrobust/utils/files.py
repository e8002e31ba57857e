"""Atomic writes, which leave a file complete or absent, and versioned JSON."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tfrobust.utils.errors import InputError


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yields a temporary path with the same suffix, which replaces `path` on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".partial-{path.name}")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str, encoding: str = "utf-8") -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding)


def write_json(path: Path, content: object) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def parse_versioned_json(text: str | bytes, max_version: int, name: object) -> dict[str, Any]:
    """Parses a JSON object that tfrobust stored, and refuses one from a later release."""
    try:
        content = json.loads(text)
        is_supported = content["format_version"] <= max_version
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{name} is damaged, or tfrobust did not write it.") from None
    if not is_supported:
        raise InputError(
            f"{name} has format version {content['format_version']}, and this release reads up to "
            f"{max_version}. Upgrade tfrobust."
        )
    return content
