"""An export from start to end: the file is written, checked, and only then moved to its path."""

import dataclasses
import importlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

import keras
import numpy as np
import tensorflow as tf
from scipy import special

from tfrobust import __version__, evaluation
from tfrobust.data.schema import Schema
from tfrobust.export import saved_model_format
from tfrobust.export.graph import ServedModel, ServingGraph, build_serving_graph
from tfrobust.networks import OutputFormat
from tfrobust.networks.storage import summarize_error
from tfrobust.threats import Linf
from tfrobust.utils import files, hardware
from tfrobust.utils.errors import InputError, RunError

_OTHER_SUFFIXES = (".h5", ".json", ".keras", ".pb", ".pt", ".tflite", ".zip")
# Logarithms are compared, since a saturated probability would hide an error in the logits.
_LOG_TOLERANCE, _MIN_PROBABILITY = 1e-3, 1e-20


class Format(Protocol):
    SUPPORTS_CUT: bool

    def get_input_names(self, names: Sequence[str]) -> list[str]: ...

    def save_graph(
        self, graph: ServingGraph, metadata: Mapping[str, object], path: Path
    ) -> None: ...

    def compute_outputs(
        self, path: Path, inputs: Mapping[str, np.ndarray]
    ) -> dict[str, np.ndarray]: ...


@dataclasses.dataclass(frozen=True)
class ExportSummary:
    """A written model.

    Attributes:
        inputs: The dtype and shape of each input, by name.
        max_difference: The largest difference from `predict`'s scores on the checked inputs.
    """

    path: Path
    inputs: dict[str, str]
    outputs: list[str]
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


def _validate_output(name: str, actual: np.ndarray, expected: np.ndarray) -> None:
    first, second = (np.log(np.maximum(values, _MIN_PROBABILITY)) for values in (actual, expected))
    if not np.allclose(first, second, rtol=_LOG_TOLERANCE, atol=_LOG_TOLERANCE):
        raise RunError(
            f"The converted model's values of {name!r} differ from those of `predict` by up to "
            f"{np.abs(actual - expected).max():.2g}, so nothing was written. The model may be "
            "random at inference, or compute in half precision."
        )


def _create_metadata(classes: list[str], threat: Mapping[str, object]) -> dict[str, object]:
    """A detector's threshold is part of its output bias, so the decision is always the argmax."""
    metadata = {"classes": classes, "decision": "argmax", "threat": threat, "version": __version__}
    return {**metadata, **({"threshold": 0.5} if len(classes) == 2 else {})}


def write_model(
    model: ServedModel, schema: Schema, threat: Mapping[str, object], path: Path
) -> ExportSummary:
    """Exports `model`. An earlier export at `path` stays unless the new one passes its check."""
    file_format, network = select_format(path), model.network
    input_shape = getattr(network, "input_shape", None)
    if not isinstance(network, keras.Model) or not isinstance(input_shape, tuple):
        raise InputError("Only a Keras model or a SavedModel with one input can be exported.")
    inputs, x = model.modality.create_serving_samples(input_shape[1:])
    with hardware.disable_tf32():
        unbounded = Linf(0.0, bounds=None)
        logits, classes = evaluation.predict_logits(network, x, unbounded, schema.classes or None)
        output_format = OutputFormat.infer(network, x)
        outputs = model.compute_outputs(
            list(map(tf.constant, inputs.values())), tf.constant(x), output_format
        )
    expected = [special.softmax(logits, 1), *map(np.asarray, list(outputs.values())[1:])]
    graph = build_serving_graph(model, output_format, file_format.SUPPORTS_CUT and bool(threat))
    names = dict(zip(inputs, file_format.get_input_names(list(inputs)), strict=True))
    graph = dataclasses.replace(graph, inputs={names[k]: x for k, x in graph.inputs.items()})
    inputs = {names[name]: values for name, values in inputs.items()}
    metadata = _create_metadata(classes, threat) | {"inputs": names}
    if graph.cut:  # With these, `evaluate` and `predict` treat the file as they treat its source.
        metadata["schema"] = schema.to_dict()
        metadata["calibration"] = model.calibration and dataclasses.asdict(model.calibration)

    with files.write_atomically(path) as partial_path:
        try:
            file_format.save_graph(graph, metadata, partial_path)
            with hardware.disable_tf32():
                actual = file_format.compute_outputs(partial_path, inputs)
        except Exception as error:  # Converters and runtimes have no common exception type.
            raise RunError(f"Cannot export to {path}: {summarize_error(error)}") from error
        for name, values in zip(graph.outputs, expected, strict=True):
            _validate_output(name, actual[name], values)
    specs = {
        name: f"{x.dtype.name} {x.shape}".replace("None", "N", 1)
        for name, x in graph.inputs.items()
    }
    difference = float(np.abs(actual[next(iter(graph.outputs))] - expected[0]).max())
    return ExportSummary(path, specs, list(graph.outputs), classes, len(x), difference)
