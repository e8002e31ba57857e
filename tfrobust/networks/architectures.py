"""The built-in networks. All are made of stock Keras layers and return logits."""

import functools
import re
from collections.abc import Callable, Iterable

import keras
import numpy as np
from keras import KerasTensor, layers

from tfrobust.networks.photo import build_photo_body
from tfrobust.networks.preprocessing import add_preprocessing, mask_constant_features
from tfrobust.utils.errors import InputError, suggest_name

Body = Callable[[KerasTensor], KerasTensor]

_create_batch_norm = functools.partial(layers.BatchNormalization, momentum=0.9, epsilon=1e-5)
_create_conv = functools.partial(
    layers.Conv2D, padding="same", use_bias=False, kernel_initializer="he_normal"
)


def _build_mlp(x: KerasTensor) -> KerasTensor:
    x = layers.Flatten()(x)
    for _ in range(2):
        x = layers.Dense(256, "silu")(x)
    return x


def _build_convnet(x: KerasTensor) -> KerasTensor:
    """Strided convolutions down to at most 8×8, then one dense layer: fast on a CPU."""
    image_size = max(x.shape[1:3])
    size, stride = (4, 2) if image_size > 16 else (3, 1)
    x = layers.Conv2D(32, size, stride, "same", activation="relu")(x)
    x = layers.Conv2D(64, 4, 2, "same", activation="relu")(x)
    while max(x.shape[1:3]) > 8:
        x = layers.Conv2D(min(2 * x.shape[-1], 256), 4, 2, "same", activation="relu")(x)
    return layers.Dense(256, "relu")(layers.Flatten()(x))


def _build_ssdrl_mnist(x: KerasTensor) -> KerasTensor:
    for filters in (64, 128, 256):
        x = layers.Conv2D(filters, 4, 2, "same", activation="elu")(x)
    return layers.GlobalAveragePooling2D()(x)


def _build_conv_large(x: KerasTensor) -> KerasTensor:
    """The network of Miyato et al. 2018 (arXiv 1704.03976)."""

    def add_block(x: KerasTensor, filters: int, size: int, padding: str = "same") -> KerasTensor:
        return layers.LeakyReLU(0.1)(
            _create_batch_norm()(_create_conv(filters, size, padding=padding)(x))
        )

    if min(x.shape[1:3]) < 12:
        raise InputError("conv_large needs images of at least 12×12. Use --network=convnet.")
    for filters in (128, 256):
        for _ in range(3):
            x = add_block(x, filters, 3)
        x = layers.Dropout(0.5)(layers.MaxPooling2D()(x))
    x = add_block(add_block(add_block(x, 512, 3, "valid"), 256, 1), 128, 1)
    return layers.GlobalAveragePooling2D()(x)


def _add_pre_activation_block(
    x: KerasTensor, filters: int, stride: int, activation: str
) -> KerasTensor:
    activated = layers.Activation(activation)(_create_batch_norm()(x))
    if stride > 1 or x.shape[-1] != filters:
        x = _create_conv(filters, 1, stride)(activated)
    residual = layers.Activation(activation)(
        _create_batch_norm()(_create_conv(filters, 3, stride)(activated))
    )
    return layers.Add()([x, _create_conv(filters, 3)(residual)])


def _add_post_activation_block(
    x: KerasTensor, filters: int, stride: int, activation: str
) -> KerasTensor:
    residual = layers.Activation(activation)(
        _create_batch_norm()(_create_conv(filters, 3, stride)(x))
    )
    if stride > 1 or x.shape[-1] != filters:
        x = _create_batch_norm()(_create_conv(filters, 1, stride)(x))
    return layers.Activation(activation)(
        layers.Add()([x, _create_batch_norm()(_create_conv(filters, 3)(residual))])
    )


def _build_resnet(
    x: KerasTensor, is_wide: bool, block_count: int, width: int, activation: str
) -> KerasTensor:
    """A wide ResNet (arXiv 1605.07146), or the post-activation ResNet that PASS trains."""
    while max(x.shape[1:3]) > 48:  # These networks were designed for 32×32.
        x = layers.Activation(activation)(_create_batch_norm()(_create_conv(32, 3, 2)(x)))
    x = _create_conv(16, 3)(x)
    if not is_wide:
        x = layers.Activation(activation)(_create_batch_norm()(x))
    block = _add_pre_activation_block if is_wide else _add_post_activation_block
    for group in range(3):
        for index in range(block_count):
            x = block(x, 16 * width * 2**group, 2 if group and not index else 1, activation)
    if is_wide:
        x = layers.Activation(activation)(_create_batch_norm()(x))
    return layers.GlobalAveragePooling2D()(x)


_BODIES: dict[str, Body] = {
    "mlp": _build_mlp,
    "convnet": _build_convnet,
    "photo": build_photo_body,
    "ssdrl_mnist": _build_ssdrl_mnist,
    "conv_large": _build_conv_large,
}
NAMES = (*_BODIES, "wrn-28-10", "wrn-16-4-silu", "resnet-32-10")


def _resolve_body(name: str) -> Body:
    if name in _BODIES:
        return _BODIES[name]
    match = re.fullmatch(r"(wrn|resnet)-(\d+)-([1-9]\d*)(-silu)?", name)
    if match is None:
        raise InputError(
            f"--network={name} is neither built in nor a .keras file. {suggest_name(name, NAMES)}"
        )
    is_wide = match[1] == "wrn"
    extra_depth = 4 if is_wide else 2
    block_count, remainder = divmod(int(match[2]) - extra_depth, 6)
    if remainder or block_count < 1:
        raise InputError(
            f"--network={name}: the depth must be 6n + {extra_depth}, such as {24 + extra_depth}."
        )
    return lambda x: _build_resnet(
        x, is_wide, block_count, int(match[3]), "silu" if match[4] else "relu"
    )


def build(
    name: str,
    sample: np.ndarray,
    classes: int,
    preprocessing: str = "standard",
    training_batches: Iterable[np.ndarray] = (),
) -> keras.Model:
    """Returns an untrained network from inputs (N, ...) to logits (N, classes).

    Args:
        name: One of `NAMES`. Residual networks take any depth and width.
        sample: Training inputs, which give the shape and fit the normalization.
            uint8 images are scaled to [0, 1].
        classes: The number of logits.
        preprocessing: One of `PREPROCESSING`.
        training_batches: All training rows. The network ignores features that are constant in them.
    """
    body = _resolve_body(name)
    if name != "mlp" and sample.ndim != 4:
        raise InputError(
            f"--network={name} takes images (height, width, channels), and each example has the "
            f"shape {sample.shape[1:]}. Use --network=mlp."
        )
    if sample.dtype == np.uint8:
        sample = sample / np.float32(255)
    inputs = keras.Input(sample.shape[1:])
    x = add_preprocessing(mask_constant_features(inputs, training_batches), preprocessing, sample)
    logits = layers.Dense(classes)(body(x))
    return keras.Model(inputs, logits, name=name.replace("-", "_"))
