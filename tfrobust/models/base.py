"""The interface of a model under evaluation, and the kind that any callable has."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal

import keras
import numpy as np
import tensorflow as tf

from tfrobust.models.trees import Trees
from tfrobust.registries import CLASSIFIER_TYPES


@dataclasses.dataclass(frozen=True)
class Capabilities:
    """What the attacks may assume of a model. The checks still test its gradients.

    Attributes:
        gradients: `exact` for backpropagation, `estimated` for finite differences, or `none`.
    """

    gradients: Literal["exact", "estimated", "none"] = "exact"

    @property
    def has_gradients(self) -> bool:
        return self.gradients != "none"


class Classifier:
    """Wraps a callable from a float32 batch to class scores. Other kinds of model subclass it.

    Args:
        model: The user's object.
        sample: A few float32 inputs.

    Attributes:
        function: Maps a batch, as a tensor, to logits, probabilities, one logit or one sigmoid.
        network: The Keras model, if its layers are available to kernels and compilers.
        classes: The class names in output order, if the model has them.
        trees: The model's splits, if it consists of trees that can be read.
    """

    capabilities = Capabilities()
    network: keras.Model | None = None
    classes: list[str] | None = None
    trees: Trees | None = None

    def __init__(self, model: Any, sample: np.ndarray) -> None:
        self.function: Callable[..., Any] = model

    @staticmethod
    def accepts_model(model: object) -> bool:
        """Returns whether `model` is of this kind. The first kind that accepts it wraps it."""
        return True

    def compute_fingerprint(self) -> str | None:
        """Returns a digest of the model's parameters, or None if only its outputs identify it."""
        return None

    def canonicalize_inputs(self, x: np.ndarray) -> np.ndarray:
        """Returns inputs that the model accepts, and scores as it scores `x`."""
        return x

    def count_overridden_predictions(self, x: np.ndarray) -> int:
        """Counts the examples whose prediction no threshold on the scores reproduces."""
        return 0


class NumpyClassifier(Classifier):
    """A model outside TensorFlow. A subclass defines `compute_logits`, and may define gradients."""

    capabilities = Capabilities(gradients="none")

    def __init__(self, model: Any, sample: np.ndarray) -> None:
        self.model, self._sample, self.function = model, sample, self._call_in_graph

    def compute_logits(self, x: np.ndarray) -> np.ndarray:
        """Maps float32 inputs (N, ...) to float32 logits (N, classes)."""
        raise NotImplementedError

    def compute_gradients(self, x: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Returns the float32 gradient of ⟨weights, logits⟩, if `capabilities` has gradients."""
        raise NotImplementedError

    @functools.cached_property
    def _class_count(self) -> int:
        return self.compute_logits(self._sample).shape[1]

    def _call_in_graph(self, x: tf.Tensor) -> tf.Tensor:
        @tf.custom_gradient
        def call_model(x: tf.Tensor) -> tuple[tf.Tensor, object]:
            def backpropagate(weights: tf.Tensor) -> tf.Tensor:
                if not self.capabilities.has_gradients:
                    return tf.zeros_like(x)
                gradients = tf.numpy_function(self.compute_gradients, [x, weights], tf.float32)
                return tf.ensure_shape(gradients, x.shape)

            logits = tf.numpy_function(self.compute_logits, [x], tf.float32)
            return tf.ensure_shape(logits, [x.shape[0], self._class_count]), backpropagate

        return call_model(x)


def create_classifier(model: object, sample: np.ndarray) -> Classifier:
    """Wraps `model` in the first of `CLASSIFIER_TYPES` that accepts it."""
    return next(kind for kind in CLASSIFIER_TYPES if kind.accepts_model(model))(model, sample)
