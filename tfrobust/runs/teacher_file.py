"""A run's teacher: `teacher.keras` for a network, or `teacher.npz` for fixed logits."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np

from tfrobust.data import Splits
from tfrobust.runs.model_file import StoredModel, load_model, save_model
from tfrobust.training.teachers import TeacherOutput
from tfrobust.utils import files
from tfrobust.utils.errors import InputError


@dataclasses.dataclass(frozen=True)
class StoredLogits:
    """A teacher's output for the training inputs of the `Splits` that have this fingerprint."""

    output: TeacherOutput
    fingerprint: str


def save_teacher(directory: Path, teacher: TeacherOutput, splits: Splits) -> None:
    if teacher.network is not None:
        model = StoredModel(teacher.network, splits.schema, training_index=splits.training_index)
        save_model(directory / "teacher.keras", model)
        return
    arrays: dict[str, Any] = {"logits": teacher.logits, "features": teacher.features}
    arrays |= {"fingerprint": splits.compute_fingerprint()}
    arrays |= {"invariances": json.dumps(teacher.invariances)}
    with files.write_atomically(directory / "teacher.npz") as path:
        np.savez(path, **{name: values for name, values in arrays.items() if values is not None})


def load_logits(directory: Path) -> StoredLogits:
    with np.load(directory / "teacher.npz", allow_pickle=False) as archive:
        output = TeacherOutput(
            logits=archive["logits"],
            features=archive.get("features"),
            invariances=json.loads(str(archive.get("invariances", "{}"))),
        )
        return StoredLogits(output, archive["fingerprint"].item())


def load_teacher(path: Path) -> StoredModel | StoredLogits:
    """Loads a model file, or the teacher of a run directory."""
    if (path / "teacher.npz").is_file():
        return load_logits(path)
    if path.is_dir() and not (path / "teacher.keras").is_file():
        raise InputError(f"--teacher={path} holds no stored teacher. Name a .keras file instead.")
    return load_model(path / "teacher.keras" if path.is_dir() else path)
