"""The interface of a model under evaluation, and the kind that any TensorFlow callable has."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import keras
import numpy as np
import tensorflow as tf

from tfrobust.models.trees import Trees
from tfrobust.registries import CLASSIFIER_TYPES

# Maps weights of the outputs' shape to the float32 gradient of ⟨weights, outputs⟩.
Pullback = Callable[[np.ndarray], np.ndarray]

_MAX_BATCH_VALUE_COUNT = 2**20


@dataclasses.dataclass(frozen=True)
class Capabilities:
    """What the attacks may assume of a model. The checks still test its gradients.

    Attributes:
        gradients: `exact` for backpropagation, `estimated` for finite differences, or `none`.
        scores: `logits` if their softmax is the model's probability, `own` if the model defines
            `compute_log_probabilities`, or `none` if it returns only labels.
    """

    gradients: Literal["exact", "estimated", "none"] = "exact"
    scores: Literal["logits", "own", "none"] = "logits"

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
        diagnostics: Sentences for the report, on how the model is attacked.
    """

    capabilities = Capabilities()
    network: keras.Model | None = None
    classes: list[str] | None = None
    trees: Trees | None = None
    diagnostics: Sequence[str] = ()

    def __init__(self, model: Any, sample: np.ndarray) -> None:
        self.function: Callable[..., Any] = model

    @staticmethod
    def accepts_model(model: Any, sample: np.ndarray) -> bool:
        """Returns whether `model` is of this kind. The first kind that accepts it wraps it."""
        return True

    def adopt_classes(self, list_classes: Callable[[], Sequence[str]]) -> None:
        """Tells a model that returns only labels which classes there are."""

    def compute_fingerprint(self) -> str | None:
        """Returns a digest of the model's parameters, or None if only its outputs identify it."""
        return None

    def compute_log_probabilities(self, x: np.ndarray) -> np.ndarray:
        """Returns the model's own (N, classes) log-probabilities, if `capabilities` has those."""
        raise NotImplementedError

    def canonicalize_inputs(self, x: np.ndarray) -> np.ndarray:
        """Returns inputs that the model accepts, and scores as it scores `x`."""
        return x

    def count_overridden_predictions(self, x: np.ndarray) -> int:
        """Counts the examples whose prediction no threshold on the scores reproduces."""
        return 0


class NumpyClassifier(Classifier):
    """A model outside TensorFlow. `compute_logits` gives every verdict.

    Attributes:
        query_count: The number of inputs that `query_model` has been given.
    """

    capabilities = Capabilities(gradients="none")
    query_count = 0

    def __init__(self, model: Any, sample: np.ndarray) -> None:
        self.model, self._sample, self.function = model, sample, self._call_in_graph

    def compute_logits(self, x: np.ndarray) -> np.ndarray:
        """Maps float32 inputs (N, ...) to float32 (N, outputs), in any format of `function`."""
        raise NotImplementedError

    def linearize_model(self, x: np.ndarray) -> tuple[np.ndarray, Pullback]:
        """Returns `compute_logits` and its pullback, if `capabilities` has gradients."""
        raise NotImplementedError

    def query_model(self, x: np.ndarray) -> np.ndarray:
        self.query_count += len(x)
        return self.compute_logits(x)

    @functools.cached_property
    def _output_count(self) -> int:
        return self.query_model(self._sample).shape[1]

    def _call_in_graph(self, x: tf.Tensor) -> tf.Tensor:
        """Once a graph has asked for this call's gradient, its forward pass keeps the pullback."""
        pullbacks: list[Pullback] = []
        is_differentiated = False

        def run_forward(x: np.ndarray) -> np.ndarray:
            if not is_differentiated:
                return self.query_model(x)
            pullbacks.clear()  # It holds the activations of the previous pass.
            logits, pullback = self.linearize_model(x)
            pullbacks.append(pullback)
            return logits

        def run_backward(x: np.ndarray, weights: np.ndarray) -> np.ndarray:
            return (pullbacks.pop() if pullbacks else self.linearize_model(x)[1])(weights)

        @tf.custom_gradient
        def call_model(x: tf.Tensor) -> tuple[tf.Tensor, object]:
            def backpropagate(weights: tf.Tensor) -> tf.Tensor:
                nonlocal is_differentiated
                if not self.capabilities.has_gradients:
                    return tf.zeros_like(x)
                is_differentiated = True
                with tf.control_dependencies([logits]):
                    gradients = tf.numpy_function(run_backward, [x, weights], tf.float32)
                return tf.ensure_shape(gradients, x.shape)

            logits = tf.numpy_function(run_forward, [x], tf.float32)
            return tf.ensure_shape(logits, [x.shape[0], self._output_count]), backpropagate

        return call_model(x)


def map_batches(
    function: Callable[[np.ndarray], np.ndarray], x: np.ndarray, fixed_size: int | None = None
) -> np.ndarray:
    """Applies `function` to batches of bounded memory, or of exactly `fixed_size` examples."""
    size = fixed_size or max(_MAX_BATCH_VALUE_COUNT // math.prod(x.shape[1:]), 1)
    batches = (x[start : start + size] for start in range(0, len(x), size))
    if fixed_size:
        batches = (np.resize(batch, (size, *x.shape[1:])) for batch in batches)
    return np.concatenate(list(map(function, batches)))[: len(x)]


def create_classifier(model: object, sample: np.ndarray) -> Classifier:
    """Wraps `model` in the first of `CLASSIFIER_TYPES` that accepts it."""
    kind = next(kind for kind in CLASSIFIER_TYPES if kind.accepts_model(model, sample))
    return kind(model, sample)
