"""Conversion to logits from any output: logits, a softmax, one logit or one sigmoid."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfrobust.kernels import use_cpu_kernels
from tfrobust.utils.errors import InputError
from tfrobust.utils.layer_utils import override_attribute

_LOG_EPSILON = 1e-37


def call_model(model: Callable[..., Any], x: Any, training: bool = False) -> Any:
    """Calls a Keras model or any other callable; in a trace, with `use_cpu_kernels`."""
    with use_cpu_kernels(model):
        return model(x, training=training) if isinstance(model, keras.Layer) else model(x)


def _find_pre_activation(outputs: tf.Tensor) -> tf.Tensor | None:
    """Returns the input of a final softmax or sigmoid, from the graph being traced."""
    if not tf.is_symbolic_tensor(outputs):
        return None
    while outputs.op.type in ("Identity", "Cast"):
        outputs = outputs.op.inputs[0]
    return outputs.op.inputs[0] if outputs.op.type in ("Softmax", "Sigmoid") else None


@dataclasses.dataclass(frozen=True)
class OutputFormat:
    """The number of a classifier's outputs, and whether they are probabilities."""

    width: int
    probabilities: bool

    @classmethod
    def infer(cls, model: Callable[..., Any], x: np.ndarray) -> "OutputFormat":
        """Infers the format by calling `model` on a few float inputs."""
        try:
            outputs = call_model(model, tf.constant(x))
        except (ValueError, TypeError, tf.errors.InvalidArgumentError) as error:
            input_shape = getattr(model, "input_shape", None)
            cause = (
                f"it takes {input_shape[1:]}" if input_shape else str(error).strip().splitlines()[0]
            )
            raise InputError(
                f"The model fails on examples of the shape {x.shape[1:]}: {cause}. Give it data "
                "of its own shape (for image files, see --image_size)."
            ) from error
        if isinstance(outputs, dict | tuple):
            raise InputError("The model has several outputs. Keep only the class scores.")
        values = np.asarray(outputs).astype(np.float32)
        if values.ndim not in (1, 2) or len(values) != len(x):
            raise InputError(
                f"The model returns the shape {values.shape} for {len(x)} examples. A classifier "
                "must return one row of class scores for each example."
            )
        values = values.reshape(len(x), -1)
        width = values.shape[1]
        is_in_unit_interval = bool(np.all((values >= 0) & (values <= 1)))
        if width > 1:
            return cls(width, is_in_unit_interval and np.allclose(values.sum(1), 1, atol=0.02))
        # One logit may lie in [0, 1] by chance, but not for inputs far outside the data.
        outliers = 1e3 * (1 + np.abs(x)) * np.random.default_rng(0).normal(size=x.shape)
        outlier_outputs = [
            np.asarray(call_model(model, tf.constant(s * outliers, tf.float32))) for s in (1, -1)
        ]
        return cls(
            1,
            is_in_unit_interval
            and not np.any((np.stack(outlier_outputs) < 0) | (np.stack(outlier_outputs) > 1)),
        )

    @property
    def classes(self) -> int:
        return max(self.width, 2)

    def to_logits(self, outputs: tf.Tensor) -> tf.Tensor:
        """Returns float32 logits, one for each class."""
        # Probabilities saturate, which masks the gradient; the pre-activations do not.
        pre_activation = _find_pre_activation(outputs)
        scores = tf.cast(outputs if pre_activation is None else pre_activation, tf.float32)
        scores = tf.reshape(scores, [-1, self.width])
        if self.probabilities and pre_activation is None:
            log_complement = tf.math.log(1 - scores + _LOG_EPSILON) if self.width == 1 else 0.0
            scores = tf.math.log(scores + _LOG_EPSILON) - log_complement
        return scores if self.width > 1 else tf.concat([tf.zeros_like(scores), scores], 1)

    def predict_classes(self, outputs: Any) -> np.ndarray:
        """Returns the predicted classes, and -1 where the output is NaN."""
        scores = np.asarray(outputs).astype(np.float32).reshape(-1, self.width)
        threshold = 0.5 if self.probabilities else 0.0
        classes = scores.argmax(1) if self.width > 1 else scores[:, 0] > threshold
        return np.where(np.isnan(scores).any(1), -1, classes).astype(np.int32)


def preserve_output_activations(*models: Any) -> contextlib.AbstractContextManager[None]:
    """Restores, on exit, the activations that `convert_to_logits` removes from `models`."""
    last_layers = [m.layers[-1] for m in models if isinstance(m, keras.Model) and m.layers]
    return override_attribute(
        [x for x in last_layers if hasattr(x, "activation")],
        "activation",
        lambda activation: activation,
    )


def _drop_final_activation(model: keras.Model, x: np.ndarray) -> keras.Model:
    last_layer: Any = model.layers[-1] if model.layers else None
    if isinstance(last_layer, keras.layers.Softmax) and hasattr(model, "input_shape"):
        return keras.Model(model.inputs[0], last_layer.input)
    activation = getattr(last_layer, "activation", None)
    if activation in (keras.activations.softmax, keras.activations.sigmoid):
        expected = call_model(model, x)
        last_layer.activation = keras.activations.linear
        # In a subclassed model, the layer created last need not be the one called last.
        if not np.allclose(activation(call_model(model, x)), expected, atol=1e-4):
            last_layer.activation = activation
    return model


def convert_to_logits(model: keras.Model, x: np.ndarray) -> keras.Model:
    """Returns `model` as a network that takes examples like `x` and gives a logit for each class.

    A final softmax or sigmoid is removed from `model` in place.
    """
    if OutputFormat.infer(model, x).probabilities:
        model = _drop_final_activation(model, x)
    output = OutputFormat.infer(model, x)
    if output.width > 1 and not output.probabilities and hasattr(model, "input_shape"):
        return model
    inputs = keras.Input(x.shape[1:])
    scores = keras.layers.Reshape((output.width,), dtype="float32")(model(inputs))
    if output.width == 1:
        negative_scores = 1 - scores if output.probabilities else scores * 0
        scores = keras.ops.concatenate([negative_scores, scores], axis=1)
    return keras.Model(
        inputs, keras.ops.log(scores + _LOG_EPSILON) if output.probabilities else scores
    )
