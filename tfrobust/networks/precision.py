"""Half-precision arithmetic for a float32 network, without changing the network."""

import contextlib

import keras
from keras import layers

from tfrobust.utils.layer_utils import get_leaf_layers, override_attribute

_KERNEL_LAYERS = (
    layers.Dense,
    layers.Conv1D,
    layers.Conv2D,
    layers.DepthwiseConv2D,
    layers.SeparableConv2D,
)
_OTHER_LAYERS = (
    layers.Activation,
    layers.Add,
    layers.AveragePooling2D,
    layers.BatchNormalization,
    layers.Concatenate,
    layers.Dropout,
    layers.Flatten,
    layers.LeakyReLU,
    layers.MaxPooling2D,
    layers.Multiply,
    layers.ReLU,
    layers.ZeroPadding2D,
)


def use_precision(network: keras.Model, precision: str) -> contextlib.AbstractContextManager[None]:
    """Temporarily sets the compute dtype of the network's stock hidden layers to `precision`.

    Preprocessing, custom layers and the layer that gives the logits are unchanged.
    """
    leaf_layers = get_leaf_layers(network)
    kernel_indices = [
        index for index, layer in enumerate(leaf_layers) if isinstance(layer, _KERNEL_LAYERS)
    ]
    hidden = (
        leaf_layers[kernel_indices[0] : kernel_indices[-1]]
        if kernel_indices and precision != "float32"
        else []
    )
    target_layers = [
        layer
        for layer in hidden
        if isinstance(layer, _KERNEL_LAYERS + _OTHER_LAYERS)
        and layer.dtype_policy.name == "float32"
    ]
    return override_attribute(target_layers, "dtype_policy", lambda _: f"mixed_{precision}")


def use_float32(network: keras.Model) -> contextlib.AbstractContextManager[None]:
    """Temporarily computes every layer of mixed precision in float32, the dtype of its weights."""
    leaf_layers = get_leaf_layers(network) if isinstance(network, keras.Model) else []
    mixed_layers = [layer for layer in leaf_layers if layer.dtype_policy.name.startswith("mixed")]
    return override_attribute(mixed_layers, "dtype_policy", lambda _: "float32")
