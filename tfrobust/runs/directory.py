"""A run directory: its lock, and the rule that a run replaces only files that it wrote."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import filelock
import numpy as np

from tfrobust.runs import checkpoints
from tfrobust.runs.record import INPUT_FLAGS, RunRecord
from tfrobust.utils.errors import InputError, format_names
from tfrobust.utils.fields import PathLike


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

    def find_files(self, patterns: Iterable[str]) -> list[Path]:
        return [path for pattern in patterns for path in self.path.glob(pattern)]

    def delete_files(self, patterns: Iterable[str]) -> None:
        """Deletes the matching files, and the subdirectories that this leaves empty."""
        for path in self.find_files(patterns):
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


def _validate_ownership(run: RunDirectory, record: RunRecord, overwrite: bool) -> RunRecord | None:
    """Returns the stored record, if `record`'s run may take over the directory."""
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
        if run.is_finished:
            return stored
    owned = run.find_files(stored.list_output_patterns()) if stored else []
    foreign = set(run.find_files(record.list_output_patterns())) - set(owned)
    foreign |= {path for path in run.find_files([".lock"]) if path.stat().st_size}
    if foreign:
        names = sorted(str(path.relative_to(run.path)) for path in foreign)
        raise InputError(
            f"{run.path} holds {format_names(names)}, which no run wrote there and this one would "
            "replace. Choose another --run_dir."
        )
    paths_to_delete = {os.path.realpath(path) for path in [*owned, run.path]} if overwrite else ()
    for name in (*INPUT_FLAGS, "network", "teacher"):
        if (
            stored
            and name in record.flags
            and os.path.realpath(record.flags[name]) in paths_to_delete
        ):
            raise InputError(
                f"--overwrite would delete the run that holds --{name}. Choose another --run_dir."
            )
    return stored


@contextlib.contextmanager
def lock_run_directory(
    run_dir: PathLike | None, record: RunRecord, overwrite: bool, is_chief: bool
) -> Iterator[RunDirectory]:
    """Locks `run_dir`, or a default directory, for the run that `record` describes."""
    path = _find_default_path(record) if run_dir is None else Path(run_dir).expanduser()
    run = RunDirectory(path, is_chief)
    with contextlib.ExitStack() as stack:
        try:
            if is_chief:
                _validate_ownership(run, record, overwrite)  # Before the lock file is created.
                path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(filelock.FileLock(path / ".lock", timeout=0))
                if (stored := _validate_ownership(run, record, overwrite)) and overwrite:
                    run.delete_files(stored.list_output_patterns())
                elif stored:
                    record = dataclasses.replace(record, release=stored.release)
                if not run.is_finished:
                    record.save(path)
        except filelock.Timeout:
            raise InputError(
                f"Another process is using {path}. Wait for it, or choose another --run_dir."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot write to --run_dir={path}: {error}.") from None
        yield run


def join_run_directory(run_dir: PathLike | None, record: RunRecord) -> RunDirectory:
    """Returns the directory that another process has locked for this same run."""
    path = Path(run_dir or "").expanduser()
    if (stored := RunRecord.load(path)) is None:
        raise InputError("A worker needs its chief's --run_dir, on a shared file system.")
    if differences := stored.list_differences(record):
        raise InputError(f"This worker differs from its chief: {format_names(differences, 6)}.")
    return RunDirectory(path)
