"""A run's teacher: `teacher.keras` for a network, or `teacher.npz` for fixed logits."""

import dataclasses
from pathlib import Path

import keras
import numpy as np

from tfrobust.data import Splits
from tfrobust.runs.model_file import StoredModel, load_model, save_model
from tfrobust.utils import files
from tfrobust.utils.errors import InputError


@dataclasses.dataclass(frozen=True)
class StoredLogits:
    """Logits for the training inputs of the `Splits` that have this fingerprint."""

    logits: np.ndarray
    fingerprint: str


def save_teacher(
    directory: Path, network: keras.Model | None, logits: np.ndarray | None, splits: Splits
) -> None:
    if network is not None:
        model = StoredModel(network, splits.schema, training_index=splits.training_index)
        save_model(directory / "teacher.keras", model)
    elif logits is not None:
        with files.write_atomically(directory / "teacher.npz") as path:
            np.savez(path, logits=logits, fingerprint=splits.compute_fingerprint())


def load_logits(directory: Path) -> StoredLogits:
    with np.load(directory / "teacher.npz", allow_pickle=False) as archive:
        return StoredLogits(archive["logits"], archive["fingerprint"].item())


def load_teacher(path: Path) -> StoredModel | StoredLogits:
    """Loads a model file, or the teacher of a run directory."""
    if (path / "teacher.npz").is_file():
        return load_logits(path)
    if path.is_dir() and not (path / "teacher.keras").is_file():
        raise InputError(f"--teacher={path} holds no stored teacher. Name a .keras file instead.")
    return load_model(path / "teacher.keras" if path.is_dir() else path)
