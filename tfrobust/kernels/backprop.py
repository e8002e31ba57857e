"""A faster input gradient for convolutions on few channels, which every attack step needs."""

import numpy as np
import tensorflow as tf

CONV2D_GRADIENT = "TfrobustConv2D"
CONV2D_ATTRIBUTES = ("strides", "padding", "explicit_paddings", "data_format", "dilations")
_BLOCK_SIZE, _MIN_IMAGE_SIZE = 4, 16


def _compute_gradient_by_blocks(op: tf.Operation, upstream: tf.Tensor, stride: int) -> tf.Tensor:
    """Computes the input gradient as a convolution, with a block of pixels as output channels.

    oneDNN vectorizes over channels, so on one to three it mostly multiplies zero padding.
    """
    x, kernel = op.inputs
    size, _, channels, filters = kernel.shape
    block = _BLOCK_SIZE if channels == 1 else stride
    block_stride, overlap = block // stride, (size - 1) // stride
    taps = np.arange(block) - stride * (np.arange(block_stride + overlap)[:, None] - overlap)
    taps = np.where((taps >= 0) & (taps < size), taps, size)  # The tap after the last is zero.
    kernel = tf.pad(kernel, [(0, 1), (0, 1), (0, 0), (0, 0)])
    kernel = tf.transpose(tf.gather(tf.gather(kernel, taps), taps, axis=2), [0, 2, 5, 1, 3, 4])
    kernel = tf.reshape(kernel, [len(taps), len(taps), filters, -1])
    input_size, output_size = np.array(x.shape[1:3]), np.array(op.outputs[0].shape[1:3])
    top, left = start = np.maximum((output_size - 1) * stride + size - input_size, 0) // 2
    bottom, right = end = start + input_size
    padding = [(overlap, int(count)) for count in block_stride * -(-end // block) - output_size]
    blocks = tf.nn.conv2d(upstream, kernel, block_stride, [(0, 0), *padding, (0, 0)])
    return tf.nn.depth_to_space(blocks, block)[:, top:bottom, left:right]


def _supports_blocks(op: tf.Operation) -> bool:
    x, kernel = (tensor.shape for tensor in op.inputs)
    stride = op.get_attr("strides")[1]
    return (
        (op.get_attr("data_format"), op.get_attr("dilations")) == (b"NHWC", [1, 1, 1, 1])
        and op.get_attr("padding") != b"EXPLICIT"
        and op.get_attr("strides") in ([1, 1, 1, 1], [1, 2, 2, 1])
        and x[1:].is_fully_defined()
        and kernel.is_fully_defined()
        and min(x[1:3]) >= _MIN_IMAGE_SIZE
        and kernel[0] == kernel[1] > stride
        and kernel[2] == x[3] <= stride**2
    )


@tf.RegisterGradient(CONV2D_GRADIENT)
def _compute_conv2d_gradients(op: tf.Operation, upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    x, kernel = op.inputs
    options = {"out_backprop": upstream} | {name: op.get_attr(name) for name in CONV2D_ATTRIBUTES}
    if _supports_blocks(op):
        dx = _compute_gradient_by_blocks(op, upstream, options["strides"][1])
    else:
        dx = tf.raw_ops.Conv2DBackpropInput(input_sizes=tf.shape(x), filter=kernel, **options)
    # The kernel's gradient is pruned from the graph, unless the kernel depends on the input.
    return dx, tf.raw_ops.Conv2DBackpropFilter(input=x, filter_sizes=tf.shape(kernel), **options)
