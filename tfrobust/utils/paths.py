"""Which option values are paths, and whether those exist."""

import os
from pathlib import Path

from tfrobust.utils.errors import InputError
from tfrobust.utils.fields import PathLike

DIGITS, TFDS_PREFIX = "digits", "tfds:"
SOURCE_FLAGS = ("data", "unlabeled", "test", "reference_data")
MODEL_FLAGS = ("model", "baseline_model", "network", "teacher")


def is_source_path(value: object) -> bool:
    """Distinguishes a file or directory from a data set's name, and from data in memory."""
    if isinstance(value, str):
        return value != DIGITS and not value.startswith(TFDS_PREFIX)
    return isinstance(value, os.PathLike)


def is_model_path(value: object) -> bool:
    """Distinguishes a file or directory from a built-in name such as `convnet`."""
    return isinstance(value, os.PathLike) or (
        isinstance(value, str) and not set(value).isdisjoint("./\\")
    )


def find_source(source: PathLike) -> Path:
    if not (path := Path(source).expanduser()).exists():
        raise InputError(
            f"There is no file or directory {source}. Give a path, digits, or tfds:NAME."
        )
    return path


def find_model(model: PathLike) -> Path:
    if not (path := Path(model).expanduser()).exists():
        raise InputError(f"There is no model file {path}. Check the path.")
    return path
