"""The operations that bounds pass through: affine maps, activations and max pooling."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
import tensorflow as tf

_GRID_SEGMENTS = 8


def _apply_transpose(
    function: Callable[..., tf.Tensor], points: Sequence[tf.Tensor], coefficients: tf.Tensor
) -> list[tf.Tensor]:
    """Multiplies `coefficients` by the Jacobian of `function` at `points`."""
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(points)
        outputs = function(*points)
    return tape.gradient(outputs, points, coefficients)


@dataclasses.dataclass(frozen=True)
class Affine:
    """y = W·x + b. This base class is for W ≥ 0 and b = 0: sums, averages, padding, reshaping.

    Attributes:
        apply: Computes y from one or several input tensors.
        is_diagonal: Whether W has at most one nonzero entry in each row and each column.
    """

    apply: Callable[..., tf.Tensor]
    is_diagonal: bool = dataclasses.field(default=False, kw_only=True)

    def apply_absolute(self, *radii: tf.Tensor) -> tf.Tensor:
        """Returns |W|·radii."""
        return self.apply(*radii)

    def apply_transpose(
        self, coefficients: tf.Tensor, input_shapes: Sequence[tf.TensorShape]
    ) -> list[tf.Tensor]:
        """Returns Wᵀ·coefficients for each input. `input_shapes` exclude the batch axis."""
        zeros = [tf.zeros([len(coefficients), *shape]) for shape in input_shapes]
        return _apply_transpose(self.apply, zeros, coefficients)


@dataclasses.dataclass(frozen=True)
class Scale(Affine):
    """y = scale ⊙ x + b."""

    scale: tf.Tensor
    is_diagonal: bool = dataclasses.field(default=True, kw_only=True)

    def apply_absolute(self, *radii: tf.Tensor) -> tf.Tensor:
        return radii[0] * tf.abs(self.scale)

    def apply_transpose(
        self, coefficients: tf.Tensor, input_shapes: Sequence[tf.TensorShape]
    ) -> list[tf.Tensor]:
        if coefficients.shape[1:] != input_shapes[0]:
            return super().apply_transpose(coefficients, input_shapes)
        return [coefficients * self.scale]


@dataclasses.dataclass(frozen=True)
class BatchNorm(Scale):
    """`layer` with its moving statistics."""

    layer: keras.layers.BatchNormalization

    def fit_batch(self, x: tf.Tensor) -> Scale:
        """Returns the map that `layer` applies to `x` in training mode, and updates `layer`."""
        layer = self.layer
        if not layer.trainable:
            return self
        axes = [axis for axis in range(len(x.shape)) if axis != layer.axis % len(x.shape)]
        moments = keras.ops.moments(x, axes, synchronized=layer.synchronized)
        for moving, value in zip((layer.moving_mean, layer.moving_variance), moments, strict=True):
            moving.assign(moving * layer.momentum + value * (1 - layer.momentum))
        mean, variance = moments
        scale = tf.math.rsqrt(variance + layer.epsilon) * (layer.gamma if layer.scale else 1.0)
        offset = (layer.beta if layer.center else 0.0) - mean * scale
        scale, offset = (tf.reshape(value, self.scale.shape) for value in (scale, offset))
        return Scale(lambda x: x * scale + offset, scale)


@dataclasses.dataclass(frozen=True)
class Weighted(Affine):
    """y = contract(x, kernel) + b: a dense layer or a convolution.

    Attributes:
        transpose: Maps (coefficients, input shape) to Wᵀ·coefficients. Without it, automatic
            differentiation does, at the cost of an extra forward pass.
    """

    contract: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
    kernel: tf.Tensor
    transpose: Callable[[tf.Tensor, list[int]], tf.Tensor] | None = None

    @property
    def fan_in(self) -> int:
        return math.prod(self.kernel.shape[:-1])

    def apply_absolute(self, *radii: tf.Tensor) -> tf.Tensor:
        return self.contract(radii[0], tf.abs(self.kernel))

    def compute_row_norms(self, semi_axes: tf.Tensor) -> tf.Tensor:
        """Returns the maximum of W·(semi_axes ⊙ δ) over ‖δ‖₂ ≤ 1, for each output."""
        squares = self.contract(tf.square(semi_axes), tf.square(self.kernel))
        return tf.sqrt(tf.maximum(squares, 1e-30))  # The gradient of sqrt is infinite at 0.

    def apply_transpose(
        self, coefficients: tf.Tensor, input_shapes: Sequence[tf.TensorShape]
    ) -> list[tf.Tensor]:
        if self.transpose is None:
            return super().apply_transpose(coefficients, input_shapes)
        return [self.transpose(coefficients, [len(coefficients), *input_shapes[0]])]


class Line(NamedTuple):
    """slope ⊙ x + intercept."""

    slope: tf.Tensor
    intercept: tf.Tensor


@dataclasses.dataclass(frozen=True)
class Activation:
    """An elementwise function f that is piecewise linear or has a bounded second derivative.

    Attributes:
        breakpoints: Where a piecewise linear f changes its slope.
        max_curvature: An upper bound on |f''|; 0 for a piecewise linear f.
        argmin: f decreases up to this point and increases after it. None if f is monotonic.
    """

    apply: Callable[[tf.Tensor], tf.Tensor]
    breakpoints: tuple[float, ...] = ()
    max_curvature: float = 0.0
    argmin: float | None = None

    def compute_range(self, lower: tf.Tensor, upper: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        if self.argmin is None:
            return self.apply(lower), self.apply(upper)
        minimum = self.apply(tf.minimum(tf.maximum(lower, self.argmin), upper))
        return minimum, tf.maximum(self.apply(lower), self.apply(upper))

    def is_nonlinear(self, lower: tf.Tensor, upper: tf.Tensor) -> tf.Tensor:
        """Returns a mask of the intervals on which f is not linear."""
        if self.max_curvature:
            return lower < upper
        return tf.reduce_any([(lower < at) & (at < upper) for at in self.breakpoints], 0)

    def compute_relaxation(self, lower: tf.Tensor, upper: tf.Tensor) -> tuple[Line, Line]:
        """Returns a line below and a line above f on [lower, upper].

        Each has the slope of the tangent at the midpoint or of the chord, whichever encloses the
        smaller area. For ReLU that is CROWN's adaptive choice.
        """
        width, midpoint = upper - lower, (lower + upper) / 2
        if self.max_curvature:
            knots = [lower + width * index / _GRID_SEGMENTS for index in range(1, _GRID_SEGMENTS)]
        else:
            knots = [tf.minimum(tf.maximum(lower, at), upper) for at in self.breakpoints]
        points = tf.stack([lower, *knots, upper])
        values = self.apply(points)
        # Between knots h apart, f is within max|f''|·h²/8 of its linear interpolant.
        error = self.max_curvature * tf.square(width / _GRID_SEGMENTS) / 8
        (tangent,) = _apply_transpose(self.apply, [midpoint], tf.ones_like(midpoint))
        chord = tf.clip_by_value(tf.math.divide_no_nan(values[-1] - values[0], width), -2.0, 2.0)
        residuals = [values - slope * (points - midpoint) for slope in (tangent, chord)]

        def fit_line(sign: float) -> Line:
            by_tangent, by_chord = (tf.reduce_max(sign * residual, 0) for residual in residuals)
            use_chord = by_chord < by_tangent
            slope = tf.where(use_chord, chord, tangent)
            at_midpoint = sign * (tf.where(use_chord, by_chord, by_tangent) + error)
            return Line(slope, at_midpoint - slope * midpoint)

        return fit_line(-1.0), fit_line(1.0)


@dataclasses.dataclass(frozen=True)
class MaxPool:
    """The maximum over windows of the input."""

    apply: Callable[[tf.Tensor], tf.Tensor]

    def compute_range(self, lower: tf.Tensor, upper: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return self.apply(lower), self.apply(upper)

    def route_to_argmax(self, coefficients: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        """Moves the coefficient of each window to the index at which `x` is largest."""
        return _apply_transpose(self.apply, [x], coefficients)[0]


Operation = Affine | Activation | MaxPool
