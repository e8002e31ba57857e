"""The network for training on interval bounds. It is made of stock Keras layers."""

from collections.abc import Iterable

import keras
import numpy as np
from keras import KerasTensor, layers

from tfrobust.networks.preprocessing import add_preprocessing, mask_constant_features

_MAX_THRESHOLD_COUNT = 8
_THRESHOLD_GAIN = 10.0  # the change of a sigmoid's argument when a pixel moves by the radius


def _compute_thresholds(epsilon: float, low: float, high: float) -> np.ndarray:
    """Returns thresholds about 2·epsilon apart, and at least that far from `low` and `high`.

    Where the range is under 4·epsilon, the one threshold is its midpoint. There is none if
    `epsilon` is so small that more than `_MAX_THRESHOLD_COUNT` would be needed.
    """
    if not high - low < (2 * _MAX_THRESHOLD_COUNT + 3) * epsilon:
        return np.zeros(0)
    count = max(round((high - low) / (2 * epsilon)) - 1, 1)
    edges = np.linspace(low + epsilon, high - epsilon, count + 1)
    return (edges[:-1] + edges[1:]) / 2


def _add_thermometer_code(x: KerasTensor, thresholds: np.ndarray, epsilon: float) -> KerasTensor:
    """Replaces each channel by a steep sigmoid at each threshold.

    A pixel's interval has almost no width at the thresholds that it does not contain, and
    intervals pass through monotonic functions exactly. Unlike a step, a sigmoid keeps a gradient
    within `epsilon` of its threshold, which attacks need.
    """
    means = np.repeat(thresholds, x.shape[-1])
    variances = np.full(len(means), (epsilon / _THRESHOLD_GAIN) ** 2)
    if len(thresholds) > 1:
        x = layers.Concatenate()([x] * len(thresholds))
    x = layers.Normalization(mean=means.tolist(), variance=variances.tolist())(x)
    return layers.Activation("sigmoid")(x)


def _add_block(x: KerasTensor, width: int, size: int = 0, stride: int = 1) -> KerasTensor:
    """Adds a convolution, or a dense layer if `size` is 0, with BatchNorm and ReLU."""
    # This deviation keeps the intervals' width constant (Shi et al. 2021, arXiv 2103.17268).
    fan_in = x.shape[-1] * max(size, 1) ** 2
    initializer = keras.initializers.RandomNormal(stddev=float(np.sqrt(2 * np.pi)) / fan_in)
    options = {"use_bias": False, "kernel_initializer": initializer}
    if size:
        x = layers.Conv2D(width, size, stride, "same", **options)(x)
    else:
        x = layers.Dense(width, **options)(x)
    return layers.ReLU()(layers.BatchNormalization(momentum=0.9, epsilon=1e-5)(x))


def build_certified_network(
    sample: np.ndarray,
    classes: int,
    linf_epsilon: float = 0.0,
    pixel_bounds: tuple[float, float] = (0.0, 1.0),
    training_batches: Iterable[np.ndarray] = (),
    preprocessing: str = "standard",
) -> keras.Model:
    """Returns an untrained network for `methods.Certified`: a convnet, or a perceptron for rows.

    Args:
        sample: Float training inputs, which give the shape and fit the normalization.
        classes: The number of logits.
        linf_epsilon: The L∞ radius on images, or 0 for any other threat. From about 1/19 of the
            pixels' range, a thermometer code replaces the normalization.
        pixel_bounds: The range of the pixels.
        training_batches: All training rows. The network ignores features that are constant in them.
        preprocessing: `standard` or `tanh`, unless a thermometer code applies.
    """
    inputs = keras.Input(sample.shape[1:])
    is_image = sample.ndim == 4 and min(sample.shape[1:3]) >= 5
    thresholds = _compute_thresholds(linf_epsilon * is_image, *pixel_bounds)
    if len(thresholds):
        x = _add_thermometer_code(inputs, thresholds, linf_epsilon)
    else:
        x = add_preprocessing(
            mask_constant_features(inputs, training_batches), preprocessing, sample
        )
    if is_image:
        x = _add_block(x, 32, 4, 2) if max(x.shape[1:3]) > 16 else _add_block(x, 32, 3)
        x = _add_block(x, 64, 4, 2)
        while max(x.shape[1:3]) > 8:
            x = _add_block(x, 64, 4, 2)
        x = layers.Flatten()(x)
    else:
        x = _add_block(layers.Flatten()(x), 256)
    logits = layers.Dense(classes)(_add_block(x, 256))
    return keras.Model(inputs, logits, name="certified")
