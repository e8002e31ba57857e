"""The whole state of a stage, in one file that is replaced atomically."""

import dataclasses
import json
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfrobust.utils import files
from tfrobust.utils.errors import InputError

FORMAT_VERSION = 1


@dataclasses.dataclass
class Progress:
    """A stage's state beside its variables. Batch order and random draws follow from `step`.

    Attributes:
        history: The scalars of each validation.
        notes: Warnings for the report.
        best_verdicts: For each validation example, whether it passed at `best_step`.
    """

    step: int = 0
    done: bool = False
    seconds: float = 0.0
    history: list[dict[str, float]] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    best_step: int = 0
    best_verdicts: list[bool] = dataclasses.field(default_factory=list)
    best_weights: list[np.ndarray] = dataclasses.field(default_factory=list)


def save_checkpoint(path: Path, progress: Progress, variables: Sequence[Any]) -> None:
    state = {name: value for name, value in vars(progress).items() if name != "best_weights"}
    arrays: dict[str, Any] = {f"variable_{i}": v.numpy() for i, v in enumerate(variables)}
    arrays |= {f"best_{i}": weight for i, weight in enumerate(progress.best_weights)}
    with files.write_atomically(path) as temporary_path:
        header = json.dumps({"format_version": FORMAT_VERSION, **state})
        np.savez(temporary_path, facts=header, **arrays)


def load_checkpoint(path: Path) -> tuple[Progress, list[np.ndarray]]:
    """Returns the stored progress and variable values, or step 0 if there is no checkpoint."""
    if not path.exists():
        return Progress(), []
    try:
        with np.load(path, allow_pickle=False) as archive:
            header = archive["facts"].item()
            values, best_weights = (
                [archive[name] for name in archive if name.startswith(prefix)]
                for prefix in ("variable_", "best_")
            )
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile):
        raise InputError(
            f"The checkpoint {path} is damaged. Delete it to train that stage again."
        ) from None
    state = files.parse_versioned_json(header, FORMAT_VERSION, path)
    del state["format_version"]
    return Progress(**state, best_weights=best_weights), values


def restore_variables(variables: Sequence[Any], values: Sequence[np.ndarray]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
