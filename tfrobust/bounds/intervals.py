"""Interval bound propagation (Gowal et al. 2018, arXiv 1810.12715). It is differentiable."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self, TypeGuard

import tensorflow as tf

from tfrobust.bounds.graph import Graph
from tfrobust.bounds.operations import Affine, Operation, Scale, Weighted
from tfrobust.threats.regions import BallRegion, L2Region

# The allowance for float32 rounding at each node of a proof: 16 times the unit roundoff.
RELATIVE_ERROR = 2.0**-20


class Interval(NamedTuple):
    """Elementwise bounds on a batch, in both forms. A trace prunes the form that is not read."""

    lower: tf.Tensor
    upper: tf.Tensor
    center: tf.Tensor
    radius: tf.Tensor

    @classmethod
    def from_endpoints(cls, lower: tf.Tensor, upper: tf.Tensor) -> Self:
        center = (lower + upper) * 0.5
        return cls(lower, upper, center, upper - center)

    @classmethod
    def from_center(cls, center: tf.Tensor, radius: tf.Tensor) -> Self:
        return cls(center - radius, center + radius, center, radius)

    @property
    def shape(self) -> tf.TensorShape:
        """The shape of one example."""
        return self.center.shape[1:]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def magnitude(self) -> tf.Tensor:
        return tf.abs(self.center) + self.radius

    def widen(self, relative_error: float) -> Self:
        if not relative_error:
            return self
        return self.from_center(self.center, self.radius + relative_error * self.magnitude)


def _propagate_interval(operation: Operation, inputs: list[Interval]) -> Interval:
    if not isinstance(operation, Affine):
        return Interval.from_endpoints(*operation.compute_range(inputs[0].lower, inputs[0].upper))
    center = operation.apply(*(interval.center for interval in inputs))
    radius = operation.apply_absolute(*(interval.radius for interval in inputs))
    if radius.shape != center.shape:  # An offset has broadcast the center.
        radius = tf.broadcast_to(radius, center.shape)
    return Interval.from_center(center, radius)


def _keeps_axes(operation: Operation, before: Interval, after: Interval) -> TypeGuard[Affine]:
    """Whether `operation` maps an axis-aligned ellipsoid to another one."""
    if isinstance(operation, Scale) and after.size != before.size:
        return False  # Broadcasting copies coordinates, which are then dependent.
    return isinstance(operation, Affine) and operation.is_diagonal


def _compute_input_interval(region: BallRegion) -> Interval:
    lower = tf.maximum(region.delta_min, -region.radius)
    upper = tf.minimum(region.delta_max, region.radius)
    return Interval.from_endpoints(*(region.x + region.scale * delta for delta in (lower, upper)))


def propagate_intervals(
    graph: Graph,
    region: BallRegion,
    relative_error: float = 0.0,
    refine: Callable[[list[Interval]], Interval] | None = None,
) -> list[Interval]:
    """Returns an interval for each node of `graph` that holds all its values on `region`.

    Args:
        graph: The network.
        region: An L∞ or L2 ball around a batch of static shape.
        relative_error: Widens each interval by this fraction of its magnitude.
        refine: Given the intervals so far, returns a tighter replacement for the last one.
    """
    intervals = [_compute_input_interval(region).widen(relative_error)]
    # Up to the first weighted layer, an L2 ball stays an axis-aligned ellipsoid: a center, known
    # to within rounding, and semi-axes.
    ellipsoids: dict[int, tuple[Interval, tf.Tensor]] = {}
    if isinstance(region, L2Region):
        center = Interval.from_endpoints(region.x, region.x).widen(relative_error)
        ellipsoids[0] = center, tf.broadcast_to(region.radius * region.scale, region.x.shape)
    for index, (operation, inputs) in enumerate(graph[1:], 1):
        interval = _propagate_interval(operation, [intervals[source] for source in inputs])
        if inputs[0] in ellipsoids:
            center, semi_axes = ellipsoids[inputs[0]]
            if isinstance(operation, Weighted):
                center = _propagate_interval(operation, [center])
                radius = operation.compute_row_norms(semi_axes) * (1 + 16 * relative_error)
                interval = Interval.from_endpoints(
                    tf.maximum(interval.lower, center.lower - radius),
                    tf.minimum(interval.upper, center.upper + radius),
                )
            elif _keeps_axes(operation, center, interval):
                center = _propagate_interval(operation, [center]).widen(relative_error)
                ellipsoids[index] = center, operation.apply_absolute(semi_axes)
        intervals.append(interval.widen(relative_error))
        if refine:
            intervals[-1] = refine(intervals)
    return intervals


def compute_interval_margins(
    graph: Graph, intervals: list[Interval], labels: tf.Tensor
) -> tf.Tensor:
    """Returns lower bounds on logit[label] - logit[class], of the shape (examples, classes).

    A last dense layer is folded into the differences, which cancels what its units share.
    """
    operation, inputs = graph[-1]
    logits, features = intervals[-1], intervals[inputs[0]]
    one_hot = tf.one_hot(labels, logits.size)
    if isinstance(operation, Weighted) and operation.contract is tf.matmul:
        weights = tf.transpose(operation.kernel)
        differences = (one_hot @ weights)[:, None] - weights
        radius = tf.linalg.matvec(tf.abs(differences), features.radius)
    else:
        radius = tf.reduce_sum(one_hot * logits.radius, 1, keepdims=True) + logits.radius
    margins = tf.reduce_sum(one_hot * logits.center, 1, keepdims=True) - logits.center - radius
    return margins * (1 - one_hot)
