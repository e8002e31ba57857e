"""Atomic writes, which leave a file complete or absent, versioned JSON, and file digests."""

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tfrobust.utils import outputs
from tfrobust.utils.errors import InputError


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yields a temporary path for a file or a directory, which replaces `path` on success.

    While a command runs, its `OutputGuard` records the new content and may refuse to replace.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as directory:
        temporary_path = Path(directory, path.name)
        yield temporary_path
        if temporary_path.is_file():
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
        if guard := outputs.active_guard.get():
            guard.record_output(path, temporary_path)  # So identical content is replaceable.
            guard.require_replaceable(path)
        if temporary_path.is_dir() and path.is_dir():
            path.replace(f"{temporary_path}.old")
        temporary_path.replace(path)


def write_text(path: Path, text: str, encoding: str = "utf-8") -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding)


def write_json(path: Path, content: object) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def hash_files(*paths: Path) -> str:
    """Returns one SHA-256 of the files at `paths`, in order. Other paths are skipped."""
    digest = hashlib.sha256()
    for path in filter(Path.is_file, paths):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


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
