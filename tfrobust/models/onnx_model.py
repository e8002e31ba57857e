"""ONNX files and sessions. ONNX Runtime gives every verdict, and a translation the gradients."""

import hashlib
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from tfrobust.models.base import Capabilities, NumpyClassifier, map_batches
from tfrobust.models.formats import ONNX_FEATURES_NAME, ModelFormat, import_extra
from tfrobust.networks.storage import Provenance, attach_provenance, summarize_error
from tfrobust.utils.errors import InputError, format_names

_SCORE_NAMES = ("logits", "probabilities", "scores", "output_probability")
_DTYPES = {"float": "f4", "float16": "f2", "double": "f8", "int64": "i8", "int32": "i4"}
_TOLERANCES = {"f2": 0.05}  # of the largest output; 0.001 for any other dtype


def _get_dtype(spec: Any) -> str:
    return _DTYPES.get(spec.type.removeprefix("tensor(").removesuffix(")"), "O")


def _select_output(session: Any) -> str:
    outputs = session.get_outputs()
    names = [spec.name for spec in outputs if "float" in spec.type or "double" in spec.type]
    names = [name for name in _SCORE_NAMES if name in names][:1] or names
    if len(names) != 1:
        raise InputError(
            f"The ONNX model must have one float output, or one named {' or '.join(_SCORE_NAMES)}; "
            f"it has {format_names(spec.name for spec in outputs)}."
        )
    return names[0]


def _run_session(session: Any, inputs: Mapping[str, np.ndarray]) -> np.ndarray:
    (scores,) = session.run([_select_output(session)], inputs)
    if isinstance(scores, list):  # scikit-learn's converter returns a dictionary for each row.
        scores = [list(row.values()) for row in scores]
    return np.asarray(scores, np.float32).reshape(len(scores), -1)


def _read_metadata(session: Any) -> dict[str, Any]:
    """Returns what `tfrobust export` has stored."""
    meta = session.get_modelmeta()
    items = meta.custom_metadata_map.items() if meta.producer_name == "tfrobust" else ()
    return {name: json.loads(text) for name, text in items}


class OnnxModel:
    """A session with one numeric input, and its graph if that is known.

    Attributes:
        input_shape: With the channels of an image last, whatever the session's layout.
    """

    def __init__(self, session: Any, graph: Any) -> None:
        self.session, self.graph, specs = session, graph, session.get_inputs()
        if len(specs) != 1 or not _get_dtype(specs[0]).startswith("f"):
            inputs = format_names(f"{spec.name} ({spec.type})" for spec in specs)
            raise InputError(
                f"The ONNX model must take one float tensor; it takes {inputs}. For a table's "
                "columns, pass its file as --model."
            )
        shape = [size if isinstance(size, int) and size > 0 else None for size in specs[0].shape]
        self.fixed_size = shape[0] if shape else None
        is_last = bool(_read_metadata(session)) or (len(shape) == 4 and (shape[3] or 5) <= 4)
        self.is_channels_first = len(shape) == 4 and not is_last
        self.input_shape = (
            (None, *shape[2:], shape[1]) if self.is_channels_first else (None, *shape[1:])
        )


class OnnxTable:
    """A session with an input for each column of a table, with scikit-learn's interface."""

    def __init__(self, session: Any) -> None:
        self._session, self._specs = session, session.get_inputs()
        self.feature_names_in_ = np.array([spec.name for spec in self._specs], object)
        if classes := _read_metadata(session).get("classes"):
            self.classes_ = np.array(classes)

    def predict_proba(self, frame: pd.DataFrame) -> np.ndarray:
        inputs = {}
        for spec in self._specs:
            cells, dtype = frame[spec.name], _get_dtype(spec)
            cells = cells.astype("string").fillna("") if dtype == "O" else cells
            inputs[spec.name] = cells.to_numpy(dtype).reshape(-1, *[1] * (len(spec.shape) - 1))
        return _run_session(self._session, inputs)


class OnnxClassifier(NumpyClassifier):
    """A wrong translation can only weaken an attack, and one that differs on load is not used."""

    def __init__(self, model: Any, sample: np.ndarray) -> None:
        if not isinstance(model, OnnxModel):
            # A session keeps its source in private attributes. Without them it has no gradients.
            source = getattr(model, "_model_path", None) or getattr(model, "_model_bytes", None)
            model = OnnxModel(model, source and _read_model(source).graph)
        super().__init__(model, sample)
        self.classes = _read_metadata(model.session).get("classes")
        (self._spec,) = model.session.get_inputs()
        try:
            expected = self.compute_logits(sample)
        except InputError:
            raise
        except Exception as error:  # ONNX Runtime's errors share no narrower base class.
            raise InputError(
                f"The ONNX model takes examples of the shape {model.input_shape[1:]}, and fails on "
                f"{sample.shape[1:]}: {summarize_error(error)}\nGive it channels-last data of its "
                "own size (for image files, see --image_size)."
            ) from error
        if reason := self._translate_graph(sample, expected):
            self.diagnostics = [f"The attacks use no gradients, because {reason}."]

    @staticmethod
    def accepts_model(model: Any, sample: np.ndarray) -> bool:
        session_type = getattr(sys.modules.get("onnxruntime"), "InferenceSession", OnnxModel)
        return isinstance(model, OnnxModel | session_type)

    def _to_layout(self, x: Any, transpose: Any = np.transpose) -> Any:
        return transpose(x, [0, 3, 1, 2]) if self.model.is_channels_first else x

    def compute_logits(self, x: np.ndarray) -> np.ndarray:
        def run_batch(batch: np.ndarray) -> np.ndarray:
            batch = np.ascontiguousarray(self._to_layout(batch), _get_dtype(self._spec))
            return _run_session(self.model.session, {self._spec.name: batch})

        return map_batches(run_batch, x, self.model.fixed_size)

    def _translate_graph(self, sample: np.ndarray, expected: np.ndarray) -> str | None:
        """Replaces `function` by the translation. Returns the reason if that is not possible."""
        from tfrobust.models.onnx_graph import TranslatedGraph, TranslationError  # They need onnx.

        if self.model.graph is None:
            return "the session does not hold its graph"
        size, shape = self.model.fixed_size, sample.shape[1:]
        batches = [
            self._to_layout(np.resize(sample, (n, *shape))) for n in ([size] if size else [2, 3])
        ]

        def call_graph(x: tf.Tensor) -> tf.Tensor:
            if size is None:
                return graph(self._to_layout(x, tf.transpose))
            count = tf.shape(x)[0]
            padded = tf.pad(x, [(0, -count % size)] + [(0, 0)] * len(shape))
            stacked = tf.reshape(padded, [-1, size, *shape])
            outputs = tf.vectorized_map(
                lambda x: graph(self._to_layout(x, tf.transpose)), stacked, warn=False
            )
            return tf.reshape(outputs, [-1, expected.shape[1]])[:count]

        def compute_gradient(x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            outputs = call_graph(x)
            return outputs, tf.gradients(outputs, x, unconnected_gradients="zero")

        try:
            output_name = _select_output(self.model.session)
            graph = TranslatedGraph(self.model.graph, self._spec.name, output_name, batches)
            traced = tf.function(compute_gradient, [tf.TensorSpec([None, *shape])], autograph=False)
            actual = np.reshape(traced(sample[:4])[0], expected[:4].shape)
        except TranslationError as error:
            return str(error)
        except (ValueError, TypeError, LookupError, tf.errors.OpError) as error:
            return f"the graph's translation fails with {summarize_error(error)}"
        tolerance = _TOLERANCES.get(_get_dtype(self._spec), 1e-3) * np.abs(expected).max()
        if not np.allclose(actual, expected[:4], rtol=0, atol=tolerance):
            return "the graph's translation differs from ONNX Runtime's results"
        self.function, self.capabilities = call_graph, Capabilities()
        return None


def _read_model(source: str | bytes | Path) -> Any:
    """`onnx.load` refuses external data that lies outside the file's directory."""
    onnx = import_extra("onnx", "export", "An ONNX model")
    return onnx.load_from_string(source) if isinstance(source, bytes) else onnx.load(source)


def _load_onnx(path: Path, trust_model_code: bool) -> OnnxModel | OnnxTable:
    runtime, model = import_extra("onnxruntime", "export", path), _read_model(path)
    if is_own := any(value.name == ONNX_FEATURES_NAME for value in model.graph.value_info):
        # The threat applies to the features, so the graph is cut where they begin.
        source, output_names = model, [model.graph.output[0].name]
        model = (
            sys.modules["onnx"]
            .utils.Extractor(source)
            .extract_model([ONNX_FEATURES_NAME], output_names)
        )
        model.metadata_props.extend(source.metadata_props)
        model.producer_name = source.producer_name
    options = runtime.SessionOptions()
    options.log_severity_level = 4  # Its errors are raised.
    # Between calls, spinning threads would take the cores from the attack.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    providers = [x for x in runtime.get_available_providers() if x.startswith(("CUDA", "CPU"))]
    session = runtime.InferenceSession(content := model.SerializeToString(), options, providers)
    specs = session.get_inputs()
    is_table = not is_own and all(len(x.shape) == 1 or x.shape[1:] == [1] for x in specs)
    loaded: Any = OnnxTable(session) if is_table else OnnxModel(session, model.graph)
    loaded.content_digest = hashlib.sha256(content).hexdigest()
    if is_own:
        metadata = _read_metadata(session)
        attach_provenance(loaded, Provenance(metadata.pop("schema") | metadata, {}, {}))
    return loaded


FORMAT = ModelFormat(
    description="an .onnx file",
    matches_path=lambda path: path.suffix.lower() == ".onnx" and path.is_file(),
    load_model=_load_onnx,
    runs_code=False,
)
