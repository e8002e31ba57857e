"""Faster CPU implementations of the methods of stock Keras layers."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from tfrobust.kernels import winograd
from tfrobust.kernels.backprop import CONV2D_ATTRIBUTES
from tfrobust.utils import hardware


def _convolve(layer: layers.Conv2D, x: tf.Tensor, kernel: Any) -> tf.Tensor:
    is_standard = layer.strides == layer.dilation_rate == (1, 1) and layer.groups == 1
    # Half precision has too few digits for Winograd's method.
    is_supported = is_standard and layer.data_format == "channels_last" and x.dtype == tf.float32
    min_batch_size = winograd.get_min_batch_size(x, kernel, layer.padding) if is_supported else None
    kernel = tf.convert_to_tensor(kernel)
    run_stock = functools.partial(type(layer).convolution_op, layer, x, kernel)
    run_winograd = functools.partial(winograd.convolve, x, kernel, layer.padding)
    if min_batch_size is None:
        return run_stock()
    if x.shape[0] is None and min_batch_size > hardware.MIN_BATCH_SIZE:
        return tf.cond(tf.shape(x)[0] >= min_batch_size, run_winograd, run_stock)
    return run_winograd() if x.shape[0] is None or x.shape[0] >= min_batch_size else run_stock()


def _apply_moving_statistics(layer: layers.BatchNormalization, x: tf.Tensor) -> tf.Tensor:
    """Folds the scale into a preceding convolution, whose original op the graph then prunes."""
    scale = layer.gamma * tf.math.rsqrt(layer.moving_variance + layer.epsilon)
    if x.op.type == "Conv2D" and x.op.get_attr("data_format") == b"NHWC":
        options = {name: x.op.get_attr(name) for name in CONV2D_ATTRIBUTES}
        x = tf.raw_ops.Conv2D(input=x.op.inputs[0], filter=x.op.inputs[1] * scale, **options)
    else:
        x *= scale
    return tf.nn.bias_add(x, layer.beta - layer.moving_mean * scale)


def _normalize_batch(
    layer: layers.BatchNormalization, x: tf.Tensor, training: bool | None = None, mask: Any = None
) -> tf.Tensor:
    """One fused op, where Keras makes a dozen passes over the batch, all in float32."""
    is_training = bool(training and layer.trainable)
    is_standard = layer.scale and layer.center and not (layer.synchronized or layer.renorm)
    is_supported = is_standard and mask is None and len(x.shape) == 4 and layer.axis in (-1, 3)
    if not (is_supported and tf.is_symbolic_tensor(x) and layer.variable_dtype == "float32"):
        return type(layer).call(layer, x, training, mask)
    if not is_training and x.dtype == tf.float32:
        return _apply_moving_statistics(layer, x)
    y, mean, unbiased_variance, *_ = tf.raw_ops.FusedBatchNormV3(
        x=x,
        scale=layer.gamma,
        offset=layer.beta,
        mean=layer.moving_mean,
        variance=layer.moving_variance,
        epsilon=layer.epsilon,
        is_training=is_training,
    )
    if is_training:
        variance = unbiased_variance * (1 - x.shape[-1] / tf.cast(tf.size(x), tf.float32))
        for variable, statistic in ((layer.moving_mean, mean), (layer.moving_variance, variance)):
            variable.assign(variable * layer.momentum + statistic * (1 - layer.momentum))
    return y


def _standardize_channels(layer: layers.Normalization, x: tf.Tensor) -> tf.Tensor:
    """Broadcasts over the batch alone, which is far faster than over pixels of a few channels."""
    is_image = len(x.shape) == 4 and x.shape[1:].is_fully_defined()
    if not is_image or layer.invert or x.dtype != tf.float32:
        return type(layer).call(layer, x)
    deviation = tf.maximum(tf.sqrt(layer.variance), keras.config.epsilon())
    mean, scale = (tf.broadcast_to(v, [1, *x.shape[1:]]) for v in (layer.mean, 1 / deviation))
    return (x - mean) * scale


METHOD_OVERRIDES: dict[type, tuple[str, Callable[..., tf.Tensor]]] = {
    layers.Conv2D: ("convolution_op", _convolve),
    layers.BatchNormalization: ("call", _normalize_batch),
    layers.Normalization: ("call", _standardize_channels),
}
