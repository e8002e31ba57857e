"""A SavedModel's serving signature as a Keras layer, through which gradients flow."""

import contextlib
import itertools
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from tfrobust.models.formats import ModelFormat, compute_file_digest
from tfrobust.utils.errors import InputError, format_names

_SCORE_NAMES = ("logits", "probabilities", "scores")
_MAX_INLINE_CONSTANT_BYTES = 4096


class _InlinedGraph:
    """A frozen signature whose ops are copied into each trace.

    A function call would hide a final softmax and any step function from the evaluator, which
    needs to see them to attack the logits and to apply BPDA.
    """

    def __init__(self, signature: Any, output_name: str) -> None:
        frozen = convert_variables_to_constants_v2(signature, lower_control_flow=False)
        (self._input_name,) = (tensor.name for tensor in frozen.inputs)
        self._output_name = frozen.outputs[
            sorted(signature.structured_outputs).index(output_name)
        ].name
        self._graph_def = frozen.graph.as_graph_def()
        # TensorFlow restores some custom gradients, such as SiLU's, with dangling references.
        bodies = (function.node_def for function in self._graph_def.library.function)
        for node in itertools.chain(self._graph_def.node, *bodies):
            node.attr.pop("_gradient_op_type", None)
        self._weights = {}  # They are captured, so that the traces share them.
        for node in self._graph_def.node:
            if node.op == "Const" and node.ByteSize() > _MAX_INLINE_CONSTANT_BYTES:
                self._weights[node.name] = tf.constant(tf.make_ndarray(node.attr["value"].tensor))
                node.op = "Placeholder"
                del node.attr["value"]
        self.call = self._import_ops
        # The gradient of a loop renames its body, so a second copy of the loop would collide.
        if any(node.op.endswith(("While", "If")) for node in self._graph_def.node):
            spec = tf.TensorSpec.from_tensor(frozen.inputs[0])
            self.call = tf.function(self._import_ops, [spec], autograph=False)

    def _import_ops(self, x: tf.Tensor) -> tf.Tensor:
        inputs = {self._input_name: x, **self._weights}
        inputs = {name: tf.identity(tensor) for name, tensor in inputs.items()}
        graph = tf.compat.v1.get_default_graph()
        op_count = len(graph.get_operations())
        (outputs,) = tf.graph_util.import_graph_def(self._graph_def, inputs, [self._output_name])
        for op in graph.get_operations()[op_count:]:  # An import bypasses any gradient tape.
            attributes = [item for name in op.node_def.attr for item in (name, op.get_attr(name))]
            tf.__internal__.record_gradient(op.type, op.inputs, tuple(attributes), op.outputs)
        return outputs


class SavedModelLayer(keras.Layer):
    """Calls a signature. `digest` stands for its graph and weights in a model's fingerprint."""

    def __init__(self, path: Path, digest: str) -> None:
        super().__init__(name="saved_model", dtype="float32")
        loaded = tf.saved_model.load(str(path))
        signature = _select_signature(loaded.signatures, path)
        self._input_name, self.signature_spec = _select_input(signature, path)
        self._output_name = _select_output(signature, path)
        self._score_shape = tuple(signature.structured_outputs[self._output_name].shape[1:])
        # A closure keeps the variables alive, and Keras from tracking them as its own.
        self._get_signature = lambda: (signature, loaded)[0]
        self._digest, self._inlined_graph = digest, None
        with contextlib.suppress(ValueError, tf.errors.OpError):  # State cannot be frozen.
            self._inlined_graph = _InlinedGraph(signature, self._output_name)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        x = tf.cast(x, self.signature_spec.dtype)
        if self._inlined_graph and not tf.executing_eagerly():
            return tf.cast(self._inlined_graph.call(x), tf.float32)
        outputs = self._get_signature()(**{self._input_name: x})
        return tf.cast(outputs[self._output_name], tf.float32)

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return (input_shape[0], *self._score_shape)

    def get_config(self) -> dict[str, str]:
        return {"digest": self._digest}


def _select_signature(signatures: Any, path: Path) -> Any:
    names = ["serving_default"] if "serving_default" in signatures else list(signatures)
    if len(names) != 1:
        raise InputError(
            f"{path} must have the signature serving_default, or only one signature; got "
            f"{format_names(names) or 'none'}. Export it with model.export(DIRECTORY)."
        )
    return signatures[names[0]]


def _select_input(signature: Any, path: Path) -> tuple[str, tf.TensorSpec]:
    specs = signature.structured_input_signature[1]
    if len(specs) == 1:
        ((name, spec),) = specs.items()
        if spec.dtype.is_floating and (spec.shape.rank or 0) > 1 and spec.shape[0] is None:
            return name, spec
    inputs = format_names(f"{name} ({s.dtype.name}, {s.shape})" for name, s in specs.items())
    raise InputError(
        f"The signature of {path} must take one float tensor of the shape (None, ...); it takes "
        f"{inputs}. Export it with such a signature, or pass the .keras file."
    )


def _select_output(signature: Any, path: Path) -> str:
    outputs = signature.structured_outputs
    names = [name for name, spec in outputs.items() if spec.dtype.is_floating]
    names = [name for name in _SCORE_NAMES if name in names][:1] or names
    if len(names) != 1:
        raise InputError(
            f"The signature of {path} must have one float output, or one named "
            f"{' or '.join(_SCORE_NAMES)}; it has {format_names(outputs)}."
        )
    return names[0]


def _get_directory(path: Path) -> Path:
    return path.parent if path.name == "saved_model.pb" else path


def load_saved_model(path: Path, trust_model_code: bool) -> keras.Model:
    layer = SavedModelLayer(_get_directory(path), compute_file_digest(_get_directory(path)))
    return keras.Sequential([keras.Input(layer.signature_spec.shape[1:]), layer])


FORMAT = ModelFormat(
    description="a SavedModel",
    matches_path=lambda path: any(_get_directory(path).glob("saved_model.pb*")),
    load_model=load_saved_model,
    runs_code=True,
)
