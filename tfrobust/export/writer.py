"""An export from start to end: the file is written, checked, and only then moved to its path."""

import dataclasses
import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import keras
import numpy as np
from scipy import special

from tfrobust import __version__, evaluation
from tfrobust.export import saved_model_format
from tfrobust.export.graph import ServingGraph, build_serving_graph
from tfrobust.networks import OutputFormat
from tfrobust.networks.storage import summarize_error
from tfrobust.threats import Linf
from tfrobust.utils import files, hardware
from tfrobust.utils.errors import InputError, RunError

if TYPE_CHECKING:
    from tfrobust.modalities.base import Modality

_OTHER_SUFFIXES = (".h5", ".json", ".keras", ".pb", ".pt", ".tflite", ".zip")
# Logarithms are compared, since a saturated probability would hide an error in the logits.
_LOG_TOLERANCE, _MIN_PROBABILITY = 1e-3, 1e-20


class Format(Protocol):
    def save_graph(
        self, graph: ServingGraph, metadata: Mapping[str, object], path: Path
    ) -> None: ...

    def compute_probabilities(self, path: Path, inputs: Mapping[str, np.ndarray]) -> np.ndarray: ...


@dataclasses.dataclass(frozen=True)
class ExportSummary:
    """A written model.

    Attributes:
        inputs: The dtype and shape of each input, by name.
        max_difference: The largest difference from `predict`'s scores on the checked inputs.
    """

    path: Path
    inputs: dict[str, str]
    classes: list[str]
    checked_count: int
    max_difference: float


def select_format(path: Path) -> Format:
    """Returns the format that the suffix of `path` selects."""
    file_format: Format = saved_model_format
    if path.suffix.lower() in _OTHER_SUFFIXES:
        raise InputError(f"--out must be FILE.onnx, or a directory for a SavedModel; got {path}.")
    if path.suffix.lower() == ".onnx":
        try:
            file_format = importlib.import_module("tfrobust.export.onnx_format")
        except ImportError as error:
            raise InputError(
                f"ONNX export needs the extra [export] ({error}). Install tfrobust with it, as in "
                'pip install ".[export]", or pass a directory as --out for a SavedModel.'
            ) from error
    return file_format


def _validate_probabilities(actual: np.ndarray, expected: np.ndarray) -> None:
    first, second = (np.log(np.maximum(values, _MIN_PROBABILITY)) for values in (actual, expected))
    if not np.allclose(first, second, rtol=_LOG_TOLERANCE, atol=_LOG_TOLERANCE):
        raise RunError(
            "The converted model's probabilities differ from those of `predict` by up to "
            f"{np.abs(actual - expected).max():.2g}, so nothing was written. The model may be "
            "random at inference, or compute in half precision."
        )


def _create_metadata(classes: list[str], threat: Mapping[str, object]) -> dict[str, object]:
    """A detector's threshold is part of its output bias, so the decision is always the argmax."""
    metadata = {"classes": classes, "decision": "argmax", "threat": threat, "version": __version__}
    return {**metadata, **({"threshold": 0.5} if len(classes) == 2 else {})}


def write_model(
    network: keras.Model,
    modality: "Modality",
    classes: list[str],
    threat: Mapping[str, object],
    path: Path,
) -> ExportSummary:
    """Exports `network`. An earlier export at `path` stays unless the new one passes its check."""
    file_format, input_shape = select_format(path), getattr(network, "input_shape", None)
    if not isinstance(input_shape, tuple):
        raise InputError("Only a Keras model or a SavedModel with one input can be exported.")
    inputs, x = modality.create_serving_samples(input_shape[1:])
    with hardware.disable_tf32():
        unbounded = Linf(0.0, bounds=None)
        logits, classes = evaluation.predict_logits(network, x, unbounded, classes or None)
    expected = special.softmax(logits, 1)
    graph = build_serving_graph(network, modality, OutputFormat.infer(network, x))

    with files.write_atomically(path) as partial_path:
        try:
            file_format.save_graph(graph, _create_metadata(classes, threat), partial_path)
            with hardware.disable_tf32():
                actual = file_format.compute_probabilities(partial_path, inputs)
        except Exception as error:  # Converters and runtimes have no common exception type.
            raise RunError(f"Cannot export to {path}: {summarize_error(error)}") from error
        _validate_probabilities(actual, expected)
    specs = {
        name: f"{x.dtype.name} {x.shape}".replace("None", "N", 1)
        for name, x in graph.inputs.items()
    }
    return ExportSummary(path, specs, classes, len(x), float(np.abs(actual - expected).max()))
