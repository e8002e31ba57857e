"""Model files of any registered format."""

import dataclasses
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tfrobust.networks import model_code, storage
from tfrobust.registries import MODEL_FORMATS
from tfrobust.utils import files, paths
from tfrobust.utils.errors import InputError

# In an ONNX export: the network's input, after the encoding of the served inputs.
ONNX_FEATURES_NAME = "tfrobust/features"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelFormat:
    """One kind of model file, as an entry of `registries.MODEL_FORMATS`.

    Attributes:
        description: A noun phrase for messages, such as "a pickle".
        load_model: Maps the path and `--trust_model_code` to a model that a `Classifier` accepts.
        runs_code: Whether loading any such file can run its code, so that it always needs trust.
    """

    description: str
    matches_path: Callable[[Path], bool]
    load_model: Callable[[Path, bool], Any]
    runs_code: bool


def import_extra(package: str, extra: str | None, subject: object) -> Any:
    """Imports an optional package that `subject` needs. `extra` is the extra that installs it."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        command = f'pip install ".[{extra}]" in a clone' if extra else f"pip install {package}"
        raise InputError(f"{subject} needs {package} ({error}). Run {command}.") from error


def compute_file_digest(path: Path) -> str:
    """Returns the SHA-256 of a file, or of a SavedModel's graph, variables and assets."""
    patterns = ("saved_model.pb*", "variables/*", "assets/*")
    members = [path] if path.is_file() else sorted(p for x in patterns for p in path.glob(x))
    return files.hash_files(*members)


def load_any_model(path: Path, trust_model_code: bool = False) -> Any:
    """Loads `path` by the first of `MODEL_FORMATS` that matches it."""
    path = paths.find_model(path)
    if (model_format := next((f for f in MODEL_FORMATS if f.matches_path(path)), None)) is None:
        advice = f" Pass {path / 'model.keras'}." if (path / "model.keras").exists() else ""
        descriptions = ", or ".join(known.description for known in MODEL_FORMATS)
        raise InputError(f"{path} is not {descriptions}.{advice}")
    if model_format.runs_code and not trust_model_code:
        raise model_code.create_trust_error(path, model_format.description)
    try:
        return model_format.load_model(path, trust_model_code)
    except InputError:
        raise
    except Exception as error:  # The file's own code can raise any exception.
        raise InputError(f"Cannot load {path}: {storage.summarize_error(error)}") from error
