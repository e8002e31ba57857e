"""The rule for every command's outputs: a file is replaced or deleted only if the same command
wrote exactly that content, and the file is not one of the command's inputs.
"""

import contextlib
import contextvars
import dataclasses
import glob
import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from tfrobust.utils.errors import InputError
from tfrobust.utils.paths import MODEL_FLAGS, SOURCE_FLAGS

# The flags of data and models, which a run identifies by their content.
INPUT_FLAGS = (*SOURCE_FLAGS, "model", "baseline_model")
_PATH_FLAGS = (*SOURCE_FLAGS, *MODEL_FLAGS, "encoder", "backbone")

active_guard: contextvars.ContextVar["OutputGuard | None"] = contextvars.ContextVar(
    "active_guard", default=None
)


def _iter_files(path: Path) -> Iterator[Path]:
    """Yields `path` if it exists, or the members of a directory. Symlinks are not followed."""
    if path.is_dir() and not path.is_symlink():
        for member in path.iterdir():
            yield from _iter_files(member)
    elif os.path.lexists(path):
        yield path


@dataclasses.dataclass(frozen=True)
class OutputGuard:
    """Applies the rule to the files under the directory of `manifest_path`.

    The manifest has a line with the SHA-256 and the relative path of every file that was written.
    A line is appended before its file is moved into place and is never removed, so a kill at any
    moment leaves every output listed. Files whose names extend the manifest's are part of it.

    Attributes:
        flag: The flag that chose the output path, for error messages.
        options: The command's option values by name, of which only the input paths are read.
        manifest_suffix: Selects the part of the manifest that this process appends to.
    """

    manifest_path: Path
    flag: str
    options: Mapping[str, object]
    manifest_suffix: str = ""

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """Makes `files.write_atomically` check and record each file that it writes."""
        token = active_guard.set(self)
        try:
            yield
        finally:
            active_guard.reset(token)

    def _create_line(self, path: Path, content_path: Path) -> bytes:
        with content_path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        name = Path(os.path.relpath(path, self.manifest_path.parent)).as_posix()
        return os.fsencode(f"{digest}  {name}\n")

    def record_output(self, path: Path, content_path: Path) -> None:
        """Lists the file or directory at `content_path` as the content of `path`."""
        members = _iter_files(content_path)
        lines = [self._create_line(path / x.relative_to(content_path), x) for x in members]
        with open(f"{self.manifest_path}{self.manifest_suffix}", "ab") as manifest:
            manifest.write(b"".join(lines))
            manifest.flush()
            os.fsync(manifest.fileno())

    def _is_listed(self, path: Path) -> bool:
        if path.is_symlink() or not path.is_file():
            return False
        line = self._create_line(path, path)
        parts = self.manifest_path.parent.glob(f"{glob.escape(self.manifest_path.name)}*")
        return any(line in part.read_bytes() for part in parts)

    def is_disposable(self, path: Path) -> bool:
        """Returns whether `path` is a regular file that is empty or listed in the manifest."""
        return (path.is_file() and path.lstat().st_size == 0) or self._is_listed(path)

    def require_not_input(self, paths: Iterable[Path]) -> None:
        """Raises `InputError` if one of `paths` is an input or lies in an input directory.

        The manifest's directory and its ancestors are exempt: an output that was directed into
        an input directory, such as predictions beside their images, is not read from there.
        """
        values = {name: self.options.get(name) for name in _PATH_FLAGS}
        inputs = {
            name: os.path.expanduser(value)
            for name, value in values.items()
            if isinstance(value, str | os.PathLike) and os.path.exists(os.path.expanduser(value))
        }
        for path in filter(Path.exists, paths):
            parents = set(path.parents) - set(self.manifest_path.parents)
            for name, input_path in inputs.items():
                if any(candidate.samefile(input_path) for candidate in (path, *parents)):
                    raise InputError(
                        f"{self.flag} would delete or replace {path}, which this command reads as "
                        f"--{name}. Choose another {self.flag}."
                    )

    def require_replaceable(self, path: Path) -> None:
        """Raises `InputError` unless `path` is absent, empty, or an unchanged earlier output."""
        self.require_not_input([path])
        for member in _iter_files(path):
            self.require_not_input([member])
            if not (self.is_disposable(path) if member == path else self._is_listed(member)):
                raise self.create_error(member)

    def create_error(self, path: Path) -> InputError:
        return InputError(
            f"{path} exists, and this command did not write it or it has changed since. Move or "
            f"delete it, or choose another {self.flag}."
        )


@contextlib.contextmanager
def guard_output(
    path: Path, command: str, options: Mapping[str, object], is_directory: bool = False
) -> Iterator[OutputGuard]:
    """Checks `--out=path` at once, and then every write. The manifest is hidden beside `path`."""
    if path.exists() and path.is_dir() != is_directory:
        raise InputError(
            f"--out={path} exists, and is not a {'directory' if is_directory else 'file'}. Choose "
            "another --out."
        )
    guard = OutputGuard(path.parent / f".{path.name}.tfrobust-{command}", "--out", options)
    guard.require_replaceable(path)
    with guard.activate():
        yield guard
