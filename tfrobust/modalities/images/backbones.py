"""The first stages of a pretrained ResNet in timm's format, as a student of stock Keras layers."""

import math
from collections.abc import Mapping
from pathlib import Path

import keras
import numpy as np
import safetensors
from keras import KerasTensor, layers

from tfrobust.methods.self_training import FEATURE_COUNT, FEATURE_LAYER_NAME
from tfrobust.modalities.images import hub
from tfrobust.utils.errors import InputError
from tfrobust.utils.fields import PathLike

NETWORK_NAME = "backbone"
DEFAULT_BACKBONE, DEFAULT_REVISION = (
    "timm/resnet18.a1_in1k",
    "491b427b45c94c7fb0e78b5474cc919aff584bbf",
)
_BLOCK_COUNTS = (1, 1, 1)  # that are kept of each stage
_MAX_SIDE = 80  # A larger image is averaged down, so that the cost does not grow with it.
_KERNEL_GAIN = 2.0  # Each kernel's RMS over He's. Muon's steps have the same size in all.
_BATCH_NORM_NAMES = ("weight", "bias", "running_mean", "running_var")

Weights = Mapping[str, np.ndarray]


def _read_config(name: str, directory: Path) -> dict:
    config = hub.read_json(directory / "config.json")
    architecture = str(config.get("architecture"))
    if not architecture.removeprefix("wide_").removeprefix("resnet").isdecimal():
        raise InputError(
            f"--backbone={name} has the architecture {architecture}. It must be a plain ResNet in "
            f"timm's format, such as {DEFAULT_BACKBONE}. Pass any other network as --network."
        )
    return config


def _add_convolution(
    x: KerasTensor, weights: Weights, names: tuple[str, str], stride: int = 1
) -> KerasTensor:
    """Adds a convolution and its BatchNorm, rescaled so that their function is unchanged."""
    kernel = weights[f"{names[0]}.weight"].transpose(2, 3, 1, 0)
    gamma, beta, mean, variance = (weights[f"{names[1]}.{name}"] for name in _BATCH_NORM_NAMES)
    size, gain = len(kernel), _KERNEL_GAIN * math.sqrt(2 / kernel[..., 0].size) / kernel.std()
    if stride > 1 and size > 1:  # Keras's "same" would pad the other side.
        x = layers.ZeroPadding2D(size // 2)(x)
    padding = "same" if stride == 1 else "valid"
    convolution = layers.Conv2D(kernel.shape[3], size, stride, padding, use_bias=False)
    normalization = layers.BatchNormalization(momentum=0.9, epsilon=1e-5)
    x = normalization(convolution(x))
    convolution.set_weights([gain * kernel])
    normalization.set_weights([gamma, beta, gain * mean, gain**2 * variance])
    return x


def _add_block(x: KerasTensor, weights: Weights, prefix: str, stride: int) -> KerasTensor:
    """Adds a basic block, or a bottleneck, whose stride is in its second convolution."""
    count, residual = 3 if f"{prefix}.conv3.weight" in weights else 2, x
    for number in range(1, count + 1):
        names = f"{prefix}.conv{number}", f"{prefix}.bn{number}"
        residual = _add_convolution(residual, weights, names, stride if number == count - 1 else 1)
        residual = layers.ReLU()(residual) if number < count else residual
    if f"{prefix}.downsample.0.weight" in weights:
        x = _add_convolution(
            x, weights, (f"{prefix}.downsample.0", f"{prefix}.downsample.1"), stride
        )
    return layers.ReLU()(layers.Add()([x, residual]))


def _add_body(x: KerasTensor, weights: Weights) -> KerasTensor:
    if (factor := -(-max(x.shape[1:3]) // _MAX_SIDE)) > 1:
        x = layers.AveragePooling2D(factor, padding="same")(x)
    x = layers.ReLU()(_add_convolution(x, weights, ("conv1", "bn1"), 2))
    x = layers.MaxPooling2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for stage, block_count in enumerate(_BLOCK_COUNTS, 1):
        for index in range(block_count):
            x = _add_block(x, weights, f"layer{stage}.{index}", 2 if stage > 1 and not index else 1)
    return layers.GlobalAveragePooling2D()(x)


def build_backbone_network(
    source: PathLike, input_shape: tuple[int, ...], pixel_bounds: tuple[float, float], classes: int
) -> keras.Model:
    """Returns a network from images within `pixel_bounds` to logits, with an untrained last layer.

    That layer has further outputs, on which `SelfTraining` fits the teacher's features.
    """
    low, high = pixel_bounds
    if input_shape[2] not in (1, 3) or not np.isfinite(high - low):
        raise InputError(
            "--backbone takes images of 1 or 3 channels with finite --bounds; got the shape "
            f"{input_shape} and the bounds {pixel_bounds}. Pass --backbone=none."
        )
    name = DEFAULT_BACKBONE if source == "auto" else str(source)
    revision = DEFAULT_REVISION if name == DEFAULT_BACKBONE else None
    directory = hub.find_model("backbone", name, revision, _read_config)
    config = _read_config(name, directory)
    try:
        mean, std = (np.array(config["pretrained_cfg"][key]) for key in ("mean", "std"))
        inputs = keras.Input(input_shape)
        x = layers.Concatenate()([inputs] * 3) if input_shape[2] == 1 else inputs
        mean, variance = low + (high - low) * mean, ((high - low) * std) ** 2
        x = layers.Normalization(mean=mean.tolist(), variance=variance.tolist())(x)
        x = _add_body(x, hub.read_weights(directory))
    except (OSError, KeyError, ValueError, safetensors.SafetensorError) as error:
        raise InputError(
            f"--backbone={name} needs timm's config.json and a matching model.safetensors in "
            f"{directory}; got {type(error).__name__}: {error}"
        ) from error
    outputs = layers.Dense(classes + FEATURE_COUNT, name=FEATURE_LAYER_NAME)(x)
    # Unlike a slice, these layers have bounds.
    logits = layers.Cropping1D((0, FEATURE_COUNT))(layers.Reshape((-1, 1))(outputs))
    return keras.Model(inputs, layers.Flatten()(logits), name=NETWORK_NAME)
