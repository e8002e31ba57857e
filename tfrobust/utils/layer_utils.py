"""Inspection of a model's layers, and temporary changes to them."""

import contextlib
import types
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from tfrobust.utils import hardware

_PERCEPTRON_LAYERS = (
    layers.Activation,
    layers.Dense,
    layers.Dropout,
    layers.Flatten,
    layers.InputLayer,
    layers.Normalization,
    layers.ReLU,
    layers.Rescaling,
)


def get_leaf_layers(model: keras.Layer) -> list[keras.Layer]:
    """Returns the layers of a model, with nested models flattened."""
    if not isinstance(model, keras.Model):
        return [model]
    return [leaf for layer in model.layers for leaf in get_leaf_layers(layer)]


def get_batch_norm_layers(network: keras.Model) -> list[layers.BatchNormalization]:
    return [
        layer for layer in get_leaf_layers(network) if isinstance(layer, layers.BatchNormalization)
    ]


def has_synchronized_layers(network: keras.Model) -> bool:
    return any(getattr(layer, "synchronized", False) for layer in get_leaf_layers(network))


def is_perceptron(network: keras.Model) -> bool:
    """Whether the network has only stock dense and elementwise layers."""

    def is_stock(layer: keras.Layer) -> bool:
        activation = getattr(layer, "activation", keras.activations.linear)
        return type(layer) in _PERCEPTRON_LAYERS and activation.__module__.startswith(
            ("keras.", __name__)
        )

    return hasattr(network, "input_shape") and all(map(is_stock, get_leaf_layers(network)))


class _SingleReplicaModel(keras.Model):
    """Keras disables XLA under several replicas; tfrobust compiles each replica's part itself."""

    distribute_strategy = types.SimpleNamespace(num_replicas_in_sync=1)


def supports_xla(model: Callable[..., Any], sample: np.ndarray | None = None) -> bool:
    """Whether Keras permits XLA for `model`, and one forward and backward pass can be lowered.

    `sample`, a few float inputs, is needed where `model` has no static `input_shape`.
    """
    # Keras's setter checks all nested layers, op determinism and Apple GPUs, and warns.
    container = _SingleReplicaModel(name="container")
    container.model = model
    with warnings.catch_warnings(action="ignore"):
        container.jit_compile = True
    shape = getattr(model, "input_shape", None) if sample is None else sample.shape
    if not container.jit_compile or not isinstance(shape, tuple) or None in shape[1:]:
        return False

    def compute_gradient(x: tf.Tensor) -> tf.Tensor:
        with keras.StatelessScope(), tf.GradientTape() as tape:
            tape.watch(x)
            outputs = model(x)
        return tape.gradient(outputs, x, unconnected_gradients="zero")

    return hardware.compiles_with_xla(compute_gradient, tf.zeros([2, *shape[1:]]))


def _compute_silu(x: tf.Tensor) -> tf.Tensor:
    return x * tf.sigmoid(x)


@contextlib.contextmanager
def override_attribute(
    target_layers: Iterable[keras.Layer], name: str, transform: Callable[[Any], Any]
) -> Iterator[None]:
    """Temporarily sets the attribute `name` of each layer to `transform(its value)`."""
    with contextlib.ExitStack() as stack:
        for layer in target_layers:
            stack.callback(setattr, layer, name, getattr(layer, name))
            setattr(layer, name, transform(getattr(layer, name)))
        yield


def use_plain_silu(network: keras.Model) -> contextlib.AbstractContextManager[None]:
    """Replaces `tf.nn.silu`, whose custom gradient leaks every graph that it is traced in."""
    target_layers = [
        x
        for x in get_leaf_layers(network)
        if getattr(x, "activation", None) is keras.activations.silu
    ]
    return override_attribute(target_layers, "activation", lambda _: _compute_silu)
