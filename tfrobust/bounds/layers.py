"""Converts stock Keras layers, as they behave in inference mode, to operations.

Types are compared exactly, because a subclass may compute anything.
"""

import functools
from collections.abc import Callable

import keras
import tensorflow as tf
from keras import activations, layers, ops

from tfrobust.bounds.operations import (
    Activation,
    Affine,
    BatchNorm,
    MaxPool,
    Operation,
    Scale,
    Weighted,
)


class Softmax:
    """Marks a softmax over the last axis, which is supported only as a model's last step."""


Step = Operation | Softmax | None  # None marks a step that is not supported.

RELU = Activation(tf.nn.relu, (0.0,))
SIGMOID = Activation(tf.sigmoid, max_curvature=0.1)
_ACTIVATIONS: dict[Callable[..., tf.Tensor], Step] = {
    activations.relu: RELU,
    activations.relu6: Activation(activations.relu6, (0.0, 6.0)),
    activations.leaky_relu: Activation(activations.leaky_relu, (0.0,)),
    activations.sigmoid: SIGMOID,
    activations.tanh: Activation(tf.tanh, max_curvature=0.77),
    activations.elu: Activation(activations.elu, max_curvature=1.0),
    activations.softplus: Activation(activations.softplus, max_curvature=0.25),
    activations.silu: Activation(lambda x: x * tf.sigmoid(x), max_curvature=0.5, argmin=-1.2784645),
    activations.gelu: Activation(activations.gelu, max_curvature=0.8, argmin=-0.7517915),
    activations.softmax: Softmax(),
    activations.log_softmax: Softmax(),
}


def _convert_activation(layer: keras.Layer) -> list[Step]:
    if layer.activation is activations.linear:
        return []
    return [next((step for f, step in _ACTIVATIONS.items() if f is layer.activation), None)]


def _convert_relu(layer: layers.ReLU) -> list[Step]:
    if layer.threshold:
        return [None]  # It is discontinuous.
    if layer.max_value is None:
        return [Activation(layer.call, (0.0,)) if layer.negative_slope else RELU]
    return [Activation(layer.call, (0.0, float(layer.max_value)))]


def _convert_weighted(
    layer: keras.Layer,
    contract: Callable[[tf.Tensor, tf.Tensor], tf.Tensor],
    transpose: Callable[[tf.Tensor, list[int]], tf.Tensor] | None = None,
) -> list[Step]:
    if getattr(layer, "lora_enabled", False):
        return [None]
    kernel = tf.convert_to_tensor(layer.kernel)
    is_channels_first = getattr(layer, "data_format", None) == "channels_first"
    spatial_axes = (1,) * (len(kernel.shape) - 2) if is_channels_first else ()

    def apply(x: tf.Tensor) -> tf.Tensor:
        y = contract(x, kernel)
        if layer.bias is None:
            return y
        return y + tf.reshape(tf.convert_to_tensor(layer.bias), [*layer.bias.shape, *spatial_axes])

    return [Weighted(apply, contract, kernel, transpose), *_convert_activation(layer)]


def _convert_dense(layer: layers.Dense) -> list[Step]:
    def transpose(y: tf.Tensor, input_shape: list[int]) -> tf.Tensor:
        return tf.matmul(y, tf.convert_to_tensor(layer.kernel), transpose_b=True)

    return _convert_weighted(layer, tf.matmul, transpose)


def _convert_convolution(layer: layers.Conv1D | layers.Conv2D) -> list[Step]:
    def transpose(y: tf.Tensor, input_shape: list[int]) -> tf.Tensor:
        kernel = tf.convert_to_tensor(layer.kernel)
        return tf.nn.conv2d_transpose(y, kernel, input_shape, layer.strides, layer.padding.upper())

    if layer.padding == "causal":
        return [None]
    is_plain = (layer.dilation_rate, layer.groups, layer.data_format) == (
        (1, 1),
        1,
        "channels_last",
    )
    return _convert_weighted(layer, layer.convolution_op, transpose if is_plain else None)


def _convert_depthwise(layer: layers.DepthwiseConv2D) -> list[Step]:
    options = layer.strides, layer.padding, layer.data_format, layer.dilation_rate
    return _convert_weighted(layer, lambda x, kernel: ops.depthwise_conv(x, kernel, *options))


def _convert_batch_norm(layer: layers.BatchNormalization) -> list[Step]:
    scale = tf.math.rsqrt(tf.convert_to_tensor(layer.moving_variance) + layer.epsilon)
    scale = scale * layer.gamma if layer.scale else scale
    trailing_axes = (layer.input_spec.ndim - 1 - layer.axis) % layer.input_spec.ndim
    scale = tf.reshape(scale, [-1] + [1] * trailing_axes)
    return [BatchNorm(functools.partial(layer.call, training=False), scale, layer)]


def _convert_normalization(layer: layers.Normalization) -> list[Step]:
    deviation = tf.maximum(tf.sqrt(tf.cast(layer.variance, tf.float32)), keras.config.epsilon())
    return [Scale(layer.call, deviation if layer.invert else 1 / deviation)]


def _convert_rescaling(layer: layers.Rescaling) -> list[Step]:
    scale = tf.cast(layer.scale, tf.float32)
    is_reshaped = scale.shape.rank and keras.config.image_data_format() == "channels_first"
    return [None if is_reshaped else Scale(layer.call, scale)]


def _convert_merge(layer: keras.Layer) -> list[Step]:
    return [Affine(lambda *inputs: layer.call(list(inputs)))]


_CONVERTERS: dict[type, Callable[..., list[Step]]] = {
    layers.Dense: _convert_dense,
    layers.EinsumDense: lambda x: _convert_weighted(x, functools.partial(tf.einsum, x.equation)),
    layers.Conv1D: _convert_convolution,
    layers.Conv2D: _convert_convolution,
    layers.DepthwiseConv2D: _convert_depthwise,
    layers.BatchNormalization: _convert_batch_norm,
    layers.Normalization: _convert_normalization,
    layers.Rescaling: _convert_rescaling,
    layers.Activation: _convert_activation,
    layers.ReLU: _convert_relu,
    layers.LeakyReLU: lambda layer: [Activation(layer.call, (0.0,))],
    layers.Softmax: lambda layer: [Softmax() if layer.axis in (-1, 1) else None],
    **dict.fromkeys((layers.Add, layers.Average, layers.Concatenate), _convert_merge),
    **dict.fromkeys(
        (layers.Dropout, layers.SpatialDropout2D, layers.GaussianNoise, layers.Identity),
        lambda layer: [],
    ),
    **dict.fromkeys(
        (
            layers.Flatten,
            layers.Reshape,
            layers.Cropping1D,
            layers.ZeroPadding1D,
            layers.ZeroPadding2D,
        ),
        lambda layer: [Affine(layer.call, is_diagonal=True)],
    ),
    **dict.fromkeys(
        (
            layers.AveragePooling1D,
            layers.AveragePooling2D,
            layers.GlobalAveragePooling1D,
            layers.GlobalAveragePooling2D,
        ),
        lambda layer: [Affine(layer.call)],
    ),
    **dict.fromkeys(
        (
            layers.MaxPooling1D,
            layers.MaxPooling2D,
            layers.GlobalMaxPooling1D,
            layers.GlobalMaxPooling2D,
        ),
        lambda layer: [MaxPool(layer.call)],
    ),
}


def convert_layer(layer: keras.Layer) -> list[Step]:
    """Returns the steps that `layer` computes, in order. They read its current weights."""
    converter = _CONVERTERS.get(type(layer))
    # The policy's name also shows quantization.
    if converter is None or layer.dtype_policy.name != "float32":
        return [None]
    return converter(layer)
