"""A Keras network rebuilt from native PyTorch layers, with the same weights."""

import keras
import numpy as np
import torch
from keras import layers
from torch import nn

_ACTIVATIONS = {"linear": nn.Identity, "relu": nn.ReLU, "elu": nn.ELU, "silu": nn.SiLU}


class _Flatten(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.movedim(1, -1).flatten(1)


class _Add(nn.Module):
    def forward(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return a + b


class _Affine(nn.Module):
    def __init__(self, layer: keras.Layer) -> None:
        super().__init__()
        zero = np.zeros((1, *layer.input.shape[1:]), np.float32)
        offset, one = (torch.tensor(layer(x).numpy()).movedim(-1, 1) for x in (zero, zero + 1))
        self.register_buffer("offset", offset)
        self.register_buffer("scale", one - offset)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.scale + self.offset


def _convert_activation(layer: keras.Layer) -> nn.Module:
    return _ACTIVATIONS[layer.get_config()["activation"]]()


def _copy_weights(module: nn.Module, layer: keras.Layer, axes: tuple[int, ...]) -> list[nn.Module]:
    kernel, *bias = map(torch.tensor, layer.get_weights())
    module.load_state_dict(
        dict(zip(("weight", "bias"), (kernel.permute(axes), *bias), strict=False))
    )
    return [module, _convert_activation(layer)]


def _convert_convolution(layer: layers.Conv2D, exact: bool) -> list[nn.Module]:
    (size, _, inputs, outputs), stride = layer.kernel.shape, layer.strides[0]
    total_padding = max((layer.output.shape[1] - 1) * stride + size - layer.input.shape[1], 0)
    # Keras puts an odd row of padding at the end, which costs PyTorch a copy.
    extra_padding = [nn.ZeroPad2d((0, 1, 0, 1))] if total_padding % 2 and exact else []
    padding = total_padding // 2 if exact else -(-total_padding // 2)
    convolution = nn.Conv2d(inputs, outputs, size, stride, padding, bias=layer.use_bias)
    return extra_padding + _copy_weights(convolution, layer, (3, 2, 0, 1))


def _convert_batch_norm(layer: layers.BatchNormalization) -> nn.Module:
    norm = nn.BatchNorm2d(layer.input.shape[-1], layer.epsilon, 1 - layer.momentum)
    names = ("weight", "bias", "running_mean", "running_var")
    norm.load_state_dict(dict(zip(names, map(torch.tensor, layer.get_weights()), strict=True)))
    return norm


def _convert_layer(layer: keras.Layer, exact: bool) -> nn.Module:
    match layer:
        case layers.Conv2D():
            return nn.Sequential(*_convert_convolution(layer, exact))
        case layers.Dense():
            return nn.Sequential(*_copy_weights(nn.Linear(*layer.kernel.shape), layer, (1, 0)))
        case layers.BatchNormalization():
            return _convert_batch_norm(layer)
        case layers.Activation():
            return _convert_activation(layer)
        case layers.MaxPooling2D():
            return nn.MaxPool2d(layer.pool_size)
        case layers.GlobalAveragePooling2D():
            return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
        case layers.Flatten():
            return _Flatten()
        case layers.Add():
            return _Add()
        case layers.Rescaling() | layers.Normalization():
            return _Affine(layer)
        case layers.Dropout():
            return nn.Dropout(layer.rate)
    raise ValueError(f"No PyTorch equivalent of the layer {layer.name!r} ({type(layer).__name__}).")


class TorchModel(nn.Module):
    """The function of `model`, for inputs with channels first.

    Without `exact` it pads as a PyTorch user would: the same arithmetic, on shifted pixels.
    """

    def __init__(self, model: keras.Model, exact: bool = True) -> None:
        super().__init__()
        stack = [layer for layer in model.layers if not isinstance(layer, layers.InputLayer)]
        output_indices = {id(layer.output): 1 + index for index, layer in enumerate(stack)}
        self.sources = [
            [output_indices.get(id(x), 0) for x in keras.tree.flatten(s.input)] for s in stack
        ]
        self.stack = nn.ModuleList(_convert_layer(layer, exact) for layer in stack)
        self.to(DEVICE, memory_format=torch.channels_last).eval()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        values = [x]
        for module, sources in zip(self.stack, self.sources, strict=True):
            values.append(module(*[values[index] for index in sources]))
        return values[-1]


DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def to_tensor(x: np.ndarray) -> torch.Tensor:
    """Channels first by shape, and last in memory."""
    return torch.tensor(x, device=DEVICE).movedim(-1, 1)
