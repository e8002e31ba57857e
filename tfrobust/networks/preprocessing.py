"""Normalization as stock Keras layers, so that a radius is always in input units."""

import math
from collections.abc import Iterable

import keras
import numpy as np

from tfrobust.utils.errors import InputError

PREPROCESSING = ("standard", "tanh", "per_image", "zca", "signed", "none")
_MAX_ZCA_FEATURES = 64 * 64 * 3
_TANH_WIDTH = 1.5  # in standard deviations


def _compute_whitening_matrix(sample: np.ndarray) -> np.ndarray:
    """Returns the ZCA matrix of flattened inputs."""
    flat = sample.reshape(len(sample), -1)
    if flat.shape[1] > _MAX_ZCA_FEATURES:
        raise InputError(
            f"ZCA takes at most {_MAX_ZCA_FEATURES:,} values an example; got {flat.shape[1]:,}. "
            "Use smaller images, or --preprocessing=standard."
        )
    centered = flat - flat.mean(0)
    variances, vectors = np.linalg.eigh((centered.T @ centered).astype(np.float64) / len(flat))
    # The added constant bounds the gain along directions of zero variance.
    deviations = np.sqrt(np.maximum(variances, 0) + 1e-3 * variances.mean() + 1e-12)
    return ((vectors / deviations) @ vectors.T).astype(np.float32)


def get_unwhitening_matrix(network: keras.Model) -> np.ndarray:
    """Returns the inverse of the matrix in a network that was built with `zca`."""
    return np.linalg.inv(network.get_layer("zca").get_weights()[0].astype(float)).astype(np.float32)


def _add_zca(x: keras.KerasTensor, sample: np.ndarray) -> keras.KerasTensor:
    matrix = _compute_whitening_matrix(sample)
    # Unlike Dense, EinsumDense stays in float32 when the rest trains in half precision.
    layer = keras.layers.EinsumDense(
        "ab,bc->ac", len(matrix), bias_axes="c", trainable=False, name="zca"
    )
    whitened = layer(keras.layers.Flatten()(x))
    layer.set_weights([matrix, -sample.mean(0).ravel() @ matrix])
    return keras.layers.Reshape(sample.shape[1:])(whitened)


def mask_constant_features(
    x: keras.KerasTensor, batches: Iterable[np.ndarray]
) -> keras.KerasTensor:
    """Replaces each feature of rows that is constant over `batches` by that constant.

    The weights of such a feature learn nothing, and would respond arbitrarily to a change of it.
    The layer has no weights, and is the identity on `batches`. Images are returned unchanged.
    """
    if len(x.shape) != 2 or not (extremes := [(b.min(0), b.max(0)) for b in batches]):
        return x
    low, high = np.min(extremes, (0, 1)), np.max(extremes, (0, 1))
    if (is_varying := low < high).all():
        return x
    scale, offset = is_varying.astype(float), np.where(is_varying, 0.0, low)
    return keras.layers.Rescaling(scale.tolist(), offset.tolist())(x)


def add_preprocessing(x: keras.KerasTensor, kind: str, sample: np.ndarray) -> keras.KerasTensor:
    """Applies one of `PREPROCESSING`, fitted on `sample`, a float array of training inputs."""
    if kind in ("standard", "tanh"):
        reduced_axes = tuple(range(sample.ndim - 1))
        mean, variance = sample.mean(reduced_axes, np.float64), sample.var(reduced_axes, np.float64)
        variance = np.where(variance > 0, variance, 1.0)
        if kind == "tanh":  # Bounds the influence of an outlier, or of an edit.
            mean, variance = np.median(sample, reduced_axes), _TANH_WIDTH**2 * variance
        x = keras.layers.Normalization(mean=mean.tolist(), variance=variance.tolist())(x)
        return keras.layers.Activation("tanh")(x) if kind == "tanh" else x
    if kind == "per_image":
        return keras.layers.LayerNormalization(
            axis=list(range(1, sample.ndim)),
            epsilon=1 / math.prod(sample.shape[1:]),
            center=False,
            scale=False,
        )(x)
    if kind == "zca":
        return _add_zca(x, sample)
    return keras.layers.Rescaling(2.0, -1.0)(x) if kind == "signed" else x
