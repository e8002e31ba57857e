"""Convolutions with fewer multiplications (Lavin and Gray 2016, arXiv 1509.09308).

A convolution is a product of polynomials. So image and kernel are evaluated at some points, their
channels are mixed at each point by one matrix product, and the result is interpolated.
"""

import math
from typing import NamedTuple

import numpy as np
import tensorflow as tf

_TILE_SIZE, _POINTS = 4, (0, 1, -1, 2, -0.5)  # with infinity, those for a kernel of three taps
_MAX_UNTILED_SIZE, _MAX_KERNEL_VALUES = 32, 2**26  # pixels a side; values once transformed
_MIN_TILE_COUNT = 16  # in a batch, to amortise the transform of the kernel
# Transforming one value takes as long as about 85 multiplications on two AVX2 cores.
# The rest is a margin for processors that multiply faster.
_TRANSFORM_COST = 160


class _AxisPlan(NamedTuple):
    """A tile's outputs are `output_matrix @ (kernel_matrix @ k * input_matrix @ x)`."""

    input_matrix: np.ndarray
    kernel_matrix: np.ndarray
    output_matrix: np.ndarray
    padding: tuple[int, int]
    tile_indices: np.ndarray  # indices into the padded input, a column for each tile
    output_size: int


def _build_vandermonde_matrix(count: int) -> np.ndarray:
    return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])


def _build_dft_matrix(count: int, period: int) -> np.ndarray:
    """The roots of unity, with each complex product as three real ones."""
    rows = []
    for frequency in range(period // 2 + 1):
        angles = 2 * np.pi * frequency * np.arange(count) / period
        cos, sin = np.cos(angles), np.sin(angles)
        rows += [cos, sin, cos + sin] if 2 * frequency % period else [cos]
    return np.array(rows)


def _plan_axis(input_size: int, taps: int, margin: int) -> _AxisPlan:
    """Tiles the axis for three taps. For more, tiles lose precision, so it uses one DFT."""
    output_size = input_size + 2 * margin - taps + 1
    if taps == 3:
        output_matrix, kernel_matrix = map(_build_vandermonde_matrix, (_TILE_SIZE, taps))
        padding = margin, margin + -output_size % _TILE_SIZE
        offsets = np.arange(_TILE_SIZE + taps - 1)
        indices = offsets[:, None] + np.arange(0, output_size, _TILE_SIZE)
    else:
        output_matrix = _build_dft_matrix(output_size, input_size + margin)
        kernel_matrix = _build_dft_matrix(taps, input_size + margin)
        padding, offsets = (0, 0), margin + np.arange(input_size)
        indices = np.arange(input_size)[:, None]
    # Output i and tap j must select only the input at i + j, which determines `input_matrix`.
    i, j = np.indices((output_matrix.shape[1], taps)).reshape(2, -1)
    products = (output_matrix[:, i] * kernel_matrix[:, j]).T
    input_matrix = np.linalg.lstsq(products, (i + j)[:, None] == offsets, rcond=None)[0]
    return _AxisPlan(input_matrix, kernel_matrix, output_matrix.T, padding, indices, output_size)


def _plan_axes(x: tf.Tensor, taps: int, padding: str) -> list[_AxisPlan]:
    return [_plan_axis(size, taps, taps // 2 * (padding == "same")) for size in x.shape[1:3]]


def get_min_batch_size(x: tf.Tensor, kernel: tf.Tensor, padding: str) -> int | None:
    """Returns the batch size from which `convolve` is faster than oneDNN, if any."""
    taps, width, channels, filters = kernel.shape
    if not (x.shape[1:].is_fully_defined() and taps == width > 1 and taps % 2):
        return None
    if min(x.shape[1:3]) < taps or (taps > 3 and max(x.shape[1:3]) > _MAX_UNTILED_SIZE):
        return None
    axes = _plan_axes(x, taps, padding)
    point_count = math.prod(len(axis.input_matrix) for axis in axes)
    tile_count = math.prod(axis.tile_indices.shape[1] for axis in axes)
    direct_cost = math.prod(axis.output_size * taps for axis in axes) * channels * filters
    point_cost = channels * filters + _TRANSFORM_COST * (channels + filters)
    is_faster = tile_count * point_count * point_cost < direct_cost
    if not is_faster or point_count * channels * filters > _MAX_KERNEL_VALUES:
        return None
    return math.ceil(_MIN_TILE_COUNT / tile_count)


def _extract_tiles(x: tf.Tensor, vertical: _AxisPlan, horizontal: _AxisPlan) -> tf.Tensor:
    """Returns the axes (row in a tile, column in it, example, tile's row, its column, channel)."""
    x = tf.pad(x, [(0, 0), vertical.padding, horizontal.padding, (0, 0)])
    if vertical.tile_indices.shape[1] == horizontal.tile_indices.shape[1] == 1:
        return tf.transpose(x, [1, 2, 0, 3])  # Its gradient is cheaper than a gather's.
    _, height, width, channels = x.shape
    row_offsets = width * vertical.tile_indices[:, None, None, :, None]
    pixels = row_offsets + horizontal.tile_indices[:, None, None]
    example_offsets = height * width * tf.range(tf.shape(x)[0])[:, None, None]
    return tf.gather(tf.reshape(x, [-1, channels]), example_offsets + pixels.astype(np.int32))


def _apply_matrices(x: tf.Tensor, vertical: np.ndarray, horizontal: np.ndarray) -> tf.Tensor:
    """Multiplies the first two axes by a matrix each."""
    x = tf.constant(vertical, x.dtype) @ tf.reshape(x, [vertical.shape[1], -1])
    x = tf.reshape(x, [len(vertical), horizontal.shape[1], -1])
    return tf.constant(horizontal, x.dtype) @ x


def convolve(x: tf.Tensor, kernel: tf.Tensor, padding: str) -> tf.Tensor:
    """Equals `tf.nn.conv2d` at a stride of one, to about five digits."""
    taps, _, channels, filters = kernel.shape
    vertical, horizontal = _plan_axes(x, taps, padding)
    kernel_matrix = tf.constant(np.kron(vertical.kernel_matrix, horizontal.kernel_matrix), x.dtype)
    kernel = tf.reshape(kernel_matrix @ tf.reshape(kernel, [taps**2, -1]), [-1, channels, filters])
    image = _apply_matrices(
        _extract_tiles(x, vertical, horizontal), vertical.input_matrix, horizontal.input_matrix
    )
    products = tf.reshape(image, [kernel.shape[0], -1, channels]) @ kernel
    result = _apply_matrices(products, vertical.output_matrix, horizontal.output_matrix)

    (rows, tile_height), (columns, tile_width) = (
        (a.tile_indices.shape[1], len(a.output_matrix)) for a in (vertical, horizontal)
    )
    result = tf.reshape(result, [tile_height, tile_width, -1, rows, columns, filters])
    result = tf.transpose(result, [2, 3, 0, 4, 1, 5])
    result = tf.reshape(result, [-1, rows * tile_height, columns * tile_width, filters])
    result = tf.slice(
        result, [0, 0, 0, 0], [-1, vertical.output_size, horizontal.output_size, filters]
    )
    return tf.ensure_shape(
        result, [x.shape[0], vertical.output_size, horizontal.output_size, filters]
    )
