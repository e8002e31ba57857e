"""The common ONNX operators as TensorFlow ops, which give an ONNX graph its gradients.

Each function takes the node's inputs, with None for an absent one, and its attributes by name. An
input that is a constant is a NumPy array. An attribute that no parameter names raises `TypeError`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

# The element types of TensorProto. Every float is computed in float32.
_DTYPES = dict.fromkeys((1, 10, 11, 16), tf.float32) | {2: tf.uint8, 3: tf.int8, 9: tf.bool}
_DTYPES |= {6: tf.int32, 7: tf.int64}


def _to_list(values: Any) -> list[int]:
    return np.ravel(tf.get_static_value(values)).tolist()


def _in_channels_last(function: Callable[[tf.Tensor], tf.Tensor], x: tf.Tensor) -> tf.Tensor:
    """TensorFlow's CPU kernels need that layout. Its optimizer cancels adjacent transposes."""
    rank = len(x.shape)
    outputs = function(tf.transpose(x, [0, *range(2, rank), 1]))
    return tf.transpose(outputs, [0, rank - 1, *range(1, rank - 1)])


def _get_paddings(
    x: tf.Tensor,
    window: Sequence[int],
    strides: Sequence[int],
    pads: Sequence[int] | None,
    auto_pad: str,
    ceil_mode: int = 0,
) -> list[tuple[int, int]]:
    """Returns those of the channels-last input. `x` has its channels first."""
    rank, paddings = len(window), []
    for axis, (size, width, stride) in enumerate(zip(x.shape[2:], window, strides, strict=True)):
        before, after = (pads[axis], pads[rank + axis]) if pads else (0, 0)
        if auto_pad.startswith("SAME"):
            total = max((math.ceil(size / stride) - 1) * stride + width - size, 0)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            after = total - before
        elif ceil_mode:
            excess = -(size + before + after - width) % stride
            after += excess if after + excess < width else 0
        paddings.append((before, after))
    return [(0, 0), *paddings, (0, 0)]


def _convolve(
    x: tf.Tensor,
    kernel: np.ndarray,
    bias: np.ndarray | None = None,
    *,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
    group: int = 1,
    kernel_shape: object = None,
) -> tf.Tensor:
    strides, dilations = (values or [1] * (kernel.ndim - 2) for values in (strides, dilations))
    # On a CPU a dilated convolution has no gradient, so the kernel gets zeros in between.
    sizes = [(size - 1) * step + 1 for size, step in zip(kernel.shape[2:], dilations, strict=True)]
    weights = np.zeros([*sizes, *kernel.shape[1::-1]], np.float32)
    weights[*(slice(None, None, step) for step in dilations)] = np.moveaxis(
        kernel, [0, 1], [-1, -2]
    )
    paddings = _get_paddings(x, sizes, strides, pads, auto_pad)

    def convolve_groups(x: tf.Tensor) -> tf.Tensor:
        if len(sizes) == 2 and group == 1:
            return tf.nn.conv2d(x, weights, strides, paddings)
        x = tf.pad(x, paddings)
        if len(sizes) == 2 and group == x.shape[-1] and strides[0] == strides[1]:
            depthwise = weights.reshape(*sizes, group, -1)
            return tf.nn.depthwise_conv2d(x, depthwise, [1, *strides, 1], "VALID")
        parts = zip(tf.split(x, group, -1), np.split(weights, group, -1), strict=True)
        return tf.concat([tf.nn.convolution(*part, strides) for part in parts], -1)

    return _in_channels_last(
        lambda x: convolve_groups(x) if bias is None else tf.nn.bias_add(convolve_groups(x), bias),
        x,
    )


def _pool(
    is_max: bool,
    x: tf.Tensor,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: object = None,
    storage_order: object = None,
) -> tf.Tensor:
    strides = strides or [1] * len(kernel_shape)
    paddings = _get_paddings(x, kernel_shape, strides, pads, auto_pad, ceil_mode)

    def pool_padded(x: tf.Tensor) -> tf.Tensor:
        padded = tf.pad(x, paddings, constant_values=tf.float32.min if is_max else 0.0)
        return (tf.nn.max_pool if is_max else tf.nn.avg_pool)(
            padded, kernel_shape, strides, "VALID"
        )

    def pool(x: tf.Tensor) -> tf.Tensor:
        if is_max or count_include_pad:
            return pool_padded(x)
        return pool_padded(x) / pool_padded(tf.ones([1, *x.shape[1:]]))

    return _in_channels_last(pool, x)


def _reduce(
    function: Callable[..., tf.Tensor],
    x: tf.Tensor,
    axes: Any = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> tf.Tensor:
    axes = [] if axes is None else _to_list(axes)
    return function(x, axes or ([] if noop_with_empty_axes else None), bool(keepdims))


def _normalize(x: tf.Tensor, axes: Sequence[int], epsilon: float) -> tf.Tensor:
    centered = x - tf.reduce_mean(x, axes, True)
    return centered * tf.math.rsqrt(tf.reduce_mean(centered * centered, axes, True) + epsilon)


def _align_channels(values: Any, x: tf.Tensor) -> np.ndarray:
    return np.reshape(values, [-1] + [1] * (len(x.shape) - 2))


def _apply_batch_norm(
    x: tf.Tensor, *weights: np.ndarray, epsilon: float = 1e-5, **_: object
) -> tf.Tensor:
    scale, bias, mean, variance = (_align_channels(values, x) for values in weights)
    scale = scale / np.sqrt(variance + epsilon)
    return x * scale + (bias - mean * scale)


def _apply_instance_norm(x: tf.Tensor, scale: Any, bias: Any, epsilon: float = 1e-5) -> tf.Tensor:
    normalized = _normalize(x, list(range(2, len(x.shape))), epsilon)
    return normalized * _align_channels(scale, x) + _align_channels(bias, x)


def _apply_layer_norm(
    x: tf.Tensor, scale: Any, bias: Any = None, axis: int = -1, epsilon: float = 1e-5, **_: object
) -> tf.Tensor:
    scaled = _normalize(x, list(range(len(x.shape)))[axis:], epsilon) * scale
    return scaled if bias is None else scaled + bias


def _multiply_general(a: Any, b: Any, c: Any = None, **options: float) -> tf.Tensor:
    product = tf.matmul(a, b, bool(options.get("transA")), bool(options.get("transB")))
    return options.get("alpha", 1.0) * product + (0 if c is None else options.get("beta", 1.0) * c)


def _multiply_matrices(a: Any, b: Any) -> tf.Tensor:
    return tf.tensordot(a, b, 1) if len(b.shape) <= 2 else tf.matmul(a, b)


def _reshape(x: tf.Tensor, shape: Any, allowzero: int = 0) -> tf.Tensor:
    sizes = tf.pad(tf.shape(x, tf.int64), [[0, shape.shape[0]]])[: shape.shape[0]]
    return tf.reshape(x, shape if allowzero else tf.where(tf.equal(shape, 0), sizes, shape))


def _slice(x: tf.Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> tf.Tensor:
    slices = [slice(None)] * len(x.shape)
    for index, axis in enumerate(range(len(starts)) if axes is None else _to_list(axes)):
        start, end = (
            tf.clip_by_value(tf.cast(v[index], tf.int64), -(2**30), 2**30) for v in (starts, ends)
        )
        slices[axis] = slice(start, end, np.int64(1 if steps is None else steps[index]))
    return tf.convert_to_tensor(x)[tuple(slices)]


def _unsqueeze(x: tf.Tensor, axes: Any) -> tf.Tensor:
    rank = len(x.shape) + np.size(axes)
    return functools.reduce(tf.expand_dims, sorted(axis % rank for axis in _to_list(axes)), x)


def _gather(x: tf.Tensor, indices: Any, axis: int = 0) -> tf.Tensor:
    return tf.gather(x, tf.cast(indices, tf.int64) % tf.shape(x, tf.int64)[axis], axis=axis)


def _split(x: tf.Tensor, split: Any = None, axis: int = 0, *, num_outputs: int) -> list[tf.Tensor]:
    return tf.split(x, num_outputs if split is None else _to_list(split), axis)


def _pad(x: tf.Tensor, pads: Any, value: Any = None, mode: str = "constant") -> tf.Tensor:
    paddings = np.reshape(pads, (2, -1)).T
    return tf.pad(x, paddings, mode.upper(), 0 if value is None else np.ravel(value)[0])


def _clip(x: tf.Tensor, min: Any = None, max: Any = None) -> tf.Tensor:
    x = x if min is None else tf.maximum(x, min)
    return x if max is None else tf.minimum(x, max)


def _divide(a: Any, b: Any) -> tf.Tensor:
    return tf.truncatediv(a, b) if tf.as_dtype(a.dtype).is_integer else tf.divide(a, b)


def _apply_hard_sigmoid(x: tf.Tensor, alpha: float = 0.2, beta: float = 0.5) -> tf.Tensor:
    return tf.clip_by_value(alpha * x + beta, 0.0, 1.0)


def _apply_softmax(function: Callable[..., tf.Tensor], x: tf.Tensor, axis: int = -1) -> tf.Tensor:
    return function(x, None if axis in (-1, len(x.shape) - 1) else axis)


def _fill_shape(shape: Any, value: Any = None) -> tf.Tensor:
    return tf.fill(shape, np.float32(0) if value is None else np.ravel(value)[0])


_TF_NAMES = "Abs Add Ceil Cos Equal Erf Exp Floor Greater Less Log Mul Neg Reciprocal Relu Round"
_TF_NAMES += " Sigmoid Sign Sin Softplus Softsign Sqrt Sub Tanh"
_REDUCTIONS = {"Max": tf.reduce_max, "Mean": tf.reduce_mean, "Min": tf.reduce_min}
_REDUCTIONS |= {"Prod": tf.reduce_prod, "Sum": tf.reduce_sum}


def _call_raw_op(name: str, *inputs: Any) -> tf.Tensor:
    op = getattr(tf.raw_ops, "AddV2" if name == "Add" else name)
    return op(**dict(zip(op.__signature__.parameters, inputs, strict=False)))


OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_call_raw_op, name) for name in _TF_NAMES.split()},
    **{f"Reduce{name}": functools.partial(_reduce, f) for name, f in _REDUCTIONS.items()},
    "AveragePool": functools.partial(_pool, False),
    "BatchNormalization": _apply_batch_norm,
    "Cast": lambda x, to, **_: tf.cast(x, _DTYPES[to]),
    "Clip": _clip,
    "Concat": lambda *inputs, axis: tf.concat(inputs, axis),
    "Constant": lambda **attributes: next(iter(attributes.values())),
    "ConstantOfShape": _fill_shape,
    "Conv": _convolve,
    "Div": _divide,
    "Dropout": lambda x, *_, **__: x,
    "Elu": lambda x, alpha=1.0: tf.nn.relu(x) + alpha * tf.math.expm1(tf.minimum(x, 0.0)),
    "Expand": lambda x, shape: tf.broadcast_to(
        x, tf.broadcast_dynamic_shape(tf.shape(x, tf.int64), shape)
    ),
    "Flatten": lambda x, axis=1: tf.reshape(x, [-1, math.prod(x.shape[axis:])]),
    "Gather": _gather,
    "Gelu": lambda x, approximate="none": tf.nn.gelu(x, approximate == "tanh"),
    "Gemm": _multiply_general,
    "GlobalAveragePool": lambda x: tf.reduce_mean(x, list(range(2, len(x.shape))), True),
    "GlobalMaxPool": lambda x: tf.reduce_max(x, list(range(2, len(x.shape))), True),
    "HardSigmoid": _apply_hard_sigmoid,
    "HardSwish": lambda x: x * _apply_hard_sigmoid(x, 1 / 6),
    "Identity": lambda x: x,
    "InstanceNormalization": _apply_instance_norm,
    "IsNaN": tf.math.is_nan,
    "LayerNormalization": _apply_layer_norm,
    "LeakyRelu": lambda x, alpha=0.01: tf.nn.leaky_relu(x, alpha),
    "LogSoftmax": functools.partial(_apply_softmax, tf.nn.log_softmax),
    "MatMul": _multiply_matrices,
    "Max": lambda *inputs: functools.reduce(tf.maximum, inputs),
    "MaxPool": functools.partial(_pool, True),
    "Min": lambda *inputs: functools.reduce(tf.minimum, inputs),
    "PRelu": lambda x, slope: tf.nn.relu(x) - slope * tf.nn.relu(-x),
    "Pad": _pad,
    "Pow": lambda x, exponent: tf.pow(x, tf.cast(exponent, x.dtype)),
    "Reshape": _reshape,
    "Shape": lambda x, start=0, end=None: tf.shape(x, tf.int64)[start:end],
    "Slice": _slice,
    "Softmax": functools.partial(_apply_softmax, tf.nn.softmax),
    "Split": _split,
    "Squeeze": lambda x, axes=None: tf.squeeze(x, None if axes is None else _to_list(axes)),
    "Sum": lambda *inputs: functools.reduce(tf.add, inputs),
    "Tile": tf.tile,
    "Transpose": lambda x, perm=None: tf.transpose(x, perm),
    "Unsqueeze": _unsqueeze,
    "Where": tf.where,
}
