"""A run directory: its lock, and which of its files a run may replace."""

import contextlib
import dataclasses
import hashlib
import itertools
import os
import platform
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import filelock
import numpy as np

from tfrobust.runs import checkpoints
from tfrobust.runs.record import EVENTS_PATTERN, FLAGFILE_NAME, RECORD_NAME, RunRecord
from tfrobust.utils import files
from tfrobust.utils.errors import InputError, format_names
from tfrobust.utils.fields import PathLike
from tfrobust.utils.outputs import OutputGuard, active_guard

MANIFEST_NAME = "tfrobust-run.sha256"  # Not hidden, so that every copy of a run includes it.
_JOIN_TIMEOUT = 600  # seconds


@dataclasses.dataclass(frozen=True)
class RunDirectory:
    path: Path
    is_chief: bool = True  # Only the chief of a cluster writes.

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    @property
    def is_finished(self) -> bool:
        record = RunRecord.load(self.path)
        return record is not None and (self / record.list_output_patterns()[0]).exists()

    def load_checkpoint(self, stage_name: str) -> tuple[checkpoints.Progress, list[np.ndarray]]:
        return checkpoints.load_checkpoint(self / "checkpoints" / f"{stage_name}.npz")

    def save_checkpoint(
        self, stage_name: str, progress: checkpoints.Progress, variables: Sequence[object]
    ) -> None:
        if self.is_chief:
            path = self / "checkpoints" / f"{stage_name}.npz"
            checkpoints.save_checkpoint(path, progress, variables)

    def create_task_lock(self, name: str) -> filelock.BaseFileLock:
        """Returns the lock of one task among those that several processes share."""
        (self / ".locks").mkdir(exist_ok=True)
        return filelock.FileLock(self / ".locks" / hashlib.sha256(name.encode()).hexdigest()[:16])

    def find_files(self, patterns: Iterable[str]) -> list[Path]:
        return [path for pattern in patterns for path in self.path.glob(pattern)]

    def delete_files(self, patterns: Iterable[str]) -> None:
        """Deletes the matching files that are unchanged, and the subdirectories left empty."""
        guard = active_guard.get()
        for path in self.find_files(patterns):
            if guard and (path.match(EVENTS_PATTERN) or guard.is_disposable(path)):
                path.unlink(missing_ok=True)
            for parent in path.relative_to(self.path).parents[:-1]:
                with contextlib.suppress(OSError):
                    (self.path / parent).rmdir()


def _find_default_path(record: RunRecord) -> Path:
    """Returns the first of runs/COMMAND-1, -2, ... that is new or holds this run, unfinished."""

    def is_usable(path: Path) -> bool:
        with contextlib.suppress(InputError):
            if stored := RunRecord.load(path):
                return not RunDirectory(path).is_finished and not stored.list_differences(record)
        return not path.exists()

    paths = (Path("runs", f"{record.command}-{number}") for number in itertools.count(1))
    return next(filter(is_usable, paths))


def _create_guard(path: Path, record: RunRecord, manifest_suffix: str = "") -> OutputGuard:
    # A built-in name such as `digits` is no path. Only --teacher may be recorded as a relative one.
    inputs = {k: v for k, v in record.flags.items() if os.path.isabs(v) or k == "teacher"}
    return OutputGuard(path / MANIFEST_NAME, "--run_dir", inputs, manifest_suffix)


def _is_complete(run: RunDirectory, record: RunRecord) -> bool:
    """Returns whether repeating the run writes nothing. A finished sweep can be extended."""
    return run.is_finished and record.command != "sweep"


def _is_lock_file(path: Path) -> bool:
    """Without `flock`, filelock writes the holder's process id and host into its file."""
    content = path.read_bytes() if path.is_file() else b"?"
    return not content or bool(re.fullmatch(rb"\d+\n\S*\n(\S*\n)*", content))


def validate_run_directory(
    run: RunDirectory, record: RunRecord, overwrite: bool, flagfile: str | None = None
) -> RunRecord | None:
    """Returns the stored record, if `record`'s run may take over the directory. Writes nothing.

    Args:
        flagfile: The text that the run will write to `flags.cfg`.
    """
    try:
        stored = RunRecord.load(run.path)
    except InputError as error:
        raise InputError(f"{error} Choose another --run_dir.") from None
    if stored and not overwrite:
        if differences := stored.list_differences(record):
            raise InputError(
                f"{run.path} holds another run: {format_names(differences, 6)}. Choose another "
                "--run_dir, or pass --overwrite to replace it."
            )
        if _is_complete(run, record):
            return stored
    guard = _create_guard(run.path, record)
    stored_paths = set(run.find_files(stored.list_output_patterns()) if stored else [])
    if stored and overwrite:
        guard.require_not_input([*sorted(stored_paths), run.path])
    # TensorFlow writes the event files, under unique names, so they have no digests.
    exempt_paths = {path for path in stored_paths if path.match(EVENTS_PATTERN)}
    if stored and not stored.has_manifest:
        exempt_paths = {path for path in stored_paths if not path.is_symlink()}
    elif stored == record and not overwrite:
        exempt_paths |= {run / RECORD_NAME, run / FLAGFILE_NAME}  # They are not written again.
    elif (path := run / FLAGFILE_NAME).is_file() and path.read_text("utf-8", "replace") == flagfile:
        exempt_paths.add(path)
    lock_paths = [path for path in run.find_files([".lock"]) if not _is_lock_file(path)]
    for path in [*run.find_files(record.list_output_patterns()), *lock_paths]:
        if path not in stored_paths:
            raise guard.create_error(path)
        if path not in exempt_paths:
            guard.require_replaceable(path)
    return stored


def _start_run(
    run: RunDirectory, guard: OutputGuard, record: RunRecord, overwrite: bool, flagfile: str | None
) -> None:
    """Deletes the stored run if `overwrite`, and writes `run.json` and `flags.cfg`."""
    stored = validate_run_directory(run, record, overwrite, flagfile)
    if stored and not overwrite and _is_complete(run, record):
        return
    if stored and not stored.has_manifest:  # Its files are taken as unchanged.
        for path in run.find_files(stored.list_output_patterns()):
            guard.record_output(path, path)
    if stored and overwrite:
        run.delete_files(stored.list_output_patterns())
    elif stored:
        record = dataclasses.replace(record, release=stored.release)
    is_new = overwrite or record != stored
    if is_new:
        record.save(run.path)
    if flagfile is not None and (is_new or not (run / FLAGFILE_NAME).exists()):
        files.write_text(run / FLAGFILE_NAME, flagfile)


@contextlib.contextmanager
def lock_run_directory(
    run_dir: PathLike | None,
    record: RunRecord,
    overwrite: bool,
    is_chief: bool,
    flagfile: str | None = None,
) -> Iterator[RunDirectory]:
    """Locks and guards `run_dir`, or a default directory, for the run that `record` describes."""
    path = _find_default_path(record) if run_dir is None else Path(run_dir).expanduser()
    run, guard = RunDirectory(path, is_chief), _create_guard(path, record)
    with guard.activate(), contextlib.ExitStack() as stack:
        try:
            if is_chief:
                validate_run_directory(run, record, overwrite, flagfile)  # Before `.lock` exists.
                path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(path / ".lock", timeout=0))
                _start_run(run, guard, record, overwrite, flagfile)
        except filelock.Timeout:
            raise InputError(
                f"Another process is using {path}. Wait for it, or choose another --run_dir."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot write to --run_dir={path}: {error}.") from None
        yield run


@contextlib.contextmanager
def join_run_directory(
    run_dir: PathLike | None, record: RunRecord, overwrite: bool = False
) -> Iterator[RunDirectory]:
    """Yields the guarded directory of this same run, once its chief process has started it."""
    path, deadline = Path(run_dir or "").expanduser(), time.monotonic() + _JOIN_TIMEOUT

    def is_started(stored: RunRecord | None) -> bool:
        is_stale = stored and (stored.list_differences(record) or RunDirectory(path).is_finished)
        return stored is not None and not (overwrite and is_stale)

    while (
        not is_started(stored := RunRecord.load(path)) and run_dir and time.monotonic() < deadline
    ):
        time.sleep(0.5)
    if stored is None:
        raise InputError("A worker needs its chief's --run_dir, on a shared file system.")
    if differences := stored.list_differences(record):
        raise InputError(f"This worker differs from its chief: {format_names(differences, 6)}.")
    # On a network file system, appending is atomic only among the processes of one machine.
    with _create_guard(path, record, f".{platform.node()}").activate():
        yield RunDirectory(path)
