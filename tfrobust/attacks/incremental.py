"""A forward pass that recomputes only the activations that a changed image region affects."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from tfrobust.networks.outputs import OutputFormat

_POINTWISE_LAYERS = (
    layers.Activation,
    layers.BatchNormalization,
    layers.Dropout,
    layers.ELU,
    layers.LeakyReLU,
    layers.Normalization,
    layers.ReLU,
    layers.Rescaling,
)
_WINDOW_LAYERS = (layers.Conv2D, layers.MaxPooling2D, layers.AveragePooling2D)


class Activations(NamedTuple):
    features: tf.Tensor  # the input of Flatten, as (examples · height · width, channels)
    products: tf.Tensor  # the flattened features times the first dense kernel


class _Stage(NamedTuple):
    """A layer and its geometry. Each array is (rows, columns)."""

    layer: keras.Layer
    size: np.ndarray
    strides: np.ndarray
    padding: np.ndarray  # before the first pixel
    input_size: np.ndarray


@dataclasses.dataclass(frozen=True)
class IncrementalModel:
    """A chain of convolutions, pooling and pointwise layers, then Flatten, Dense and any `head`."""

    stages: list[_Stage]
    feature_shape: tuple[int, int, int]
    dense: layers.Dense
    head: list[keras.Layer]
    output_format: OutputFormat

    def create_activations(self, batch_size: tf.Tensor | int) -> Activations:
        """Returns zeros, which an update of the whole image turns into valid activations."""
        height, width, channels = self.feature_shape
        features = tf.zeros([batch_size * height * width, channels])
        return Activations(features, tf.zeros([batch_size, self.dense.units]))

    def compute_logits(
        self, x: tf.Tensor, indices: tf.Tensor, pixel_mask: tf.Tensor, activations: Activations
    ) -> tuple[tf.Tensor, Callable[[tf.Tensor], Activations]]:
        """Evaluates `x[indices]`, which differs from the input of `activations` in `pixel_mask`.

        Returns:
            The logits, and a function from a mask over `indices` to the activations in which
            those examples are updated.
        """
        height, width, channels = self.feature_shape
        patch, start, end = self._compute_patch(x, indices, pixel_mask)
        positions = width * tf.range(start[0], end[0])[:, None] + tf.range(start[1], end[1])
        positions = tf.reshape(positions, [-1])
        feature_indices = height * width * indices[:, None] + positions
        patch = tf.reshape(patch, [tf.size(indices), -1, channels])
        difference = patch - tf.gather(activations.features, feature_indices)
        kernel = tf.gather(tf.reshape(self.dense.kernel, [height * width, -1]), positions)
        products = tf.gather(activations.products, indices) + tf.matmul(
            tf.reshape(difference, [tf.size(indices), -1]),
            tf.reshape(kernel, [-1, self.dense.units]),
        )

        def update_activations(mask: tf.Tensor) -> Activations:
            rows = tf.where(mask)[:, 0]
            return Activations(
                *(
                    tf.tensor_scatter_nd_update(
                        old, tf.gather(new_indices, rows)[..., None], tf.gather(new, rows)
                    )
                    for old, new_indices, new in zip(
                        activations, (feature_indices, indices), (patch, products), strict=True
                    )
                )
            )

        outputs = _activate(self.dense, products)
        for layer in self.head:
            outputs = layer(outputs, training=False)
        return self.output_format.to_logits(outputs), update_activations

    def _compute_patch(
        self, x: tf.Tensor, indices: tf.Tensor, pixel_mask: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Returns the features that depend on `pixel_mask`, and their range [start, end)."""
        pixels = tf.cast(tf.where(pixel_mask), tf.int32)
        # The limits make the range of an empty mask finite.
        start = tf.minimum(tf.reduce_min(pixels, 0), x.shape[1:3])
        last = tf.maximum(tf.reduce_max(pixels, 0), 0)
        window_stages = [stage for stage in self.stages if type(stage.layer) in _WINDOW_LAYERS]
        for _, size, strides, padding, _ in window_stages:
            start, last = (
                (start + (padding - size + strides)) // strides,
                (last + padding) // strides,
            )
        max_index = np.array(self.feature_shape[:2]) - 1
        start = tf.minimum(tf.maximum(start, 0), max_index)
        last = tf.minimum(tf.maximum(last, start), max_index)

        low, high, paddings = start, last + 1, []
        for _, size, strides, padding, input_size in reversed(window_stages):
            padded_low, padded_high = (
                low * strides - padding,
                high * strides + (size - strides - padding),
            )
            low, high = tf.maximum(padded_low, 0), tf.minimum(padded_high, input_size)
            paddings.append(tf.stack([low - padded_low, padded_high - high], 1))

        patch = tf.gather(x[:, low[0] : high[0], low[1] : high[1]], indices)
        for layer, _, strides, _, _ in self.stages:
            patch_padding = paddings.pop() if type(layer) in _WINDOW_LAYERS else None
            if type(layer) is layers.Conv2D:
                padded = tf.pad(patch, tf.pad(patch_padding, [(1, 1), (0, 0)]))
                patch = _activate(layer, tf.nn.conv2d(padded, layer.kernel, list(strides), "VALID"))
            else:
                patch = layer(patch, training=False)
        return patch, start, last + 1


def _activate(layer: layers.Conv2D | layers.Dense, x: tf.Tensor) -> tf.Tensor:
    return layer.activation(tf.nn.bias_add(x, layer.bias) if layer.use_bias else x)


def _get_layer_chain(model: keras.Layer) -> list[keras.Layer]:
    if not isinstance(model, keras.Model):
        return [] if isinstance(model, layers.InputLayer) else [model]
    children = model.layers if type(model) is keras.Sequential else model.operations
    return [layer for child in children for layer in _get_layer_chain(child)]


def _split_layers(
    model: keras.Model, x: np.ndarray, output_format: OutputFormat
) -> IncrementalModel | None:
    chain, stages, shape = _get_layer_chain(model), [], x.shape
    while type(chain[0]) in _POINTWISE_LAYERS + _WINDOW_LAYERS:
        layer, input_size = chain.pop(0), np.array(shape[1:3])
        shape = layer.compute_output_shape(shape)
        size = np.array(getattr(layer, "kernel_size", getattr(layer, "pool_size", (1, 1))))
        strides = np.array(getattr(layer, "strides", (1, 1)))
        padding = np.maximum((np.array(shape[1:3]) - 1) * strides + size - input_size, 0)
        if padding.any() and type(layer) is not layers.Conv2D:
            return None
        stages.append(_Stage(layer, size, strides, padding // 2, input_size))
    flatten, dense, *head = (layer for layer in chain if type(layer) is not layers.Dropout)
    has_convolution = any(type(stage.layer) is layers.Conv2D for stage in stages)
    if not has_convolution or (type(flatten), type(dense)) != (layers.Flatten, layers.Dense):
        return None
    return IncrementalModel(stages, shape[1:], dense, head, output_format)


def create_incremental_model(
    model: keras.Model, x: np.ndarray, output_format: OutputFormat
) -> IncrementalModel | None:
    """Returns None unless the incremental pass reproduces `model` near the float32 images `x`."""
    x_changed, pixel_mask = x.copy(), np.zeros(x.shape[1:3], bool)
    pixel_mask[2:5, 1:4] = True
    x_changed[:, pixel_mask] = np.random.default_rng(0).uniform(
        x.min(), x.max(), x[:, pixel_mask].shape
    )
    indices = tf.range(len(x))
    try:
        incremental = _split_layers(model, x, output_format)
        if incremental is None:
            return None
        activations = incremental.create_activations(len(x))
        for inputs, mask in ((x, np.ones_like(pixel_mask)), (x_changed, pixel_mask)):
            logits, update = incremental.compute_logits(
                tf.constant(inputs), indices, tf.constant(mask), activations
            )
            activations = update(indices >= 0)
    except (AttributeError, IndexError, TypeError, ValueError, tf.errors.OpError):
        return None  # Not a chain, or a layer has an option such as per-pixel parameters.
    expected = output_format.to_logits(model(x_changed, training=False))
    is_equal = np.allclose(logits, expected, rtol=0, atol=1e-5 * np.abs(expected).max())
    return incremental if is_equal else None
