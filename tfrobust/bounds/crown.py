"""Backward linear relaxation: CROWN (Zhang et al. 2018, arXiv 1811.00866). Runs eagerly."""

import math

import numpy as np
import tensorflow as tf

from tfrobust.bounds.graph import Graph
from tfrobust.bounds.intervals import RELATIVE_ERROR, Interval, propagate_intervals
from tfrobust.bounds.operations import Activation, Affine, Line, MaxPool, Weighted
from tfrobust.threats.regions import BallRegion, L2Region
from tfrobust.utils.rowwise import solve_water_filling

MAX_TENSOR_SIZE = 2**22  # elements of one coefficient tensor
_ELEMENTWISE_COST = 40  # multiply-accumulates that take as long as one element of a node
_ROW_MULTIPLE = 8  # oneDNN caches memory for each shape, so row counts are rounded up.


def _flatten(x: tf.Tensor) -> tf.Tensor:
    return x if x.ndim == 2 else tf.reshape(x, [len(x), -1])


def _dot(coefficients: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """Contracts (examples or 1, rows, size) with (examples or 1, ...) to (examples, rows)."""
    if len(coefficients) == 1:  # One matrix product is much faster than a broadcast batch.
        return tf.matmul(_flatten(values), tf.squeeze(coefficients, 0), transpose_b=True)
    return tf.squeeze(tf.matmul(coefficients, tf.expand_dims(_flatten(values), 2)), 2)


def _minimize_on_region(coefficients: tf.Tensor, region: BallRegion) -> tf.Tensor:
    """Returns the minimum of coefficients·x over the region, for each example and row."""
    slopes = coefficients * _flatten(tf.broadcast_to(region.scale, region.x.shape))[:, None]
    below = _flatten(tf.minimum(-region.delta_min, region.radius))[:, None]
    above = _flatten(tf.minimum(region.delta_max, region.radius))[:, None]
    limits, slopes = tf.where(slopes > 0, below, above), tf.abs(slopes)
    decrease = tf.reduce_sum(slopes * limits, -1)
    if isinstance(region, L2Region):
        # Lagrangian dual of the norm constraint, with multiplier 1 / step: an upper bound on the
        # decrease for every step > 0, and equal to it at the water-filling solution.
        squared_radius = tf.broadcast_to(tf.reshape(region.radius, [-1, 1]) ** 2, decrease.shape)
        weights, caps = tf.square(slopes), tf.square(tf.math.divide_no_nan(limits, slopes))
        weights, caps = (tf.reshape(x, [-1, slopes.shape[-1]]) for x in (weights, caps))
        squared_step = solve_water_filling(
            weights, caps, tf.reshape(squared_radius, [-1]), rounds=6
        )
        step = tf.reshape(tf.sqrt(squared_step), decrease.shape)
        delta = tf.minimum(step[..., None] * slopes, limits)
        slack = squared_radius - tf.reduce_sum(tf.square(delta), -1)
        dual = tf.reduce_sum(slopes * delta, -1) + slack / (2 * step)
        decrease = tf.where((step > 0) & (dual < decrease), dual, decrease)
    return _dot(coefficients, region.x) - decrease * (1 + 16 * RELATIVE_ERROR)


def _find_refinable_nodes(graph: Graph) -> dict[int, Activation]:
    """Returns the activations' inputs, except those after one layer, whose intervals are tight."""
    depths, found = [0], {}
    for operation, inputs in graph[1:]:
        depth = max(depths[index] for index in inputs)
        if isinstance(operation, Activation) and depth > 1:
            found[inputs[0]] = operation
        depths.append(depth + (isinstance(operation, Weighted) or len(inputs) > 1))
    return found


def estimate_costs(graph: Graph, intervals: list[Interval], refine: bool) -> np.ndarray:
    """Returns the multiply-accumulates of `compute_crown_margins` for each example, at most."""
    row_costs = np.cumsum(
        [
            interval.size * (_ELEMENTWISE_COST + getattr(node.operation, "fan_in", 0))
            for node, interval in zip(graph, intervals, strict=True)
        ],
        dtype=float,
    )
    costs = np.full(len(intervals[0].lower), intervals[-1].size * row_costs[-1])
    for index, activation in _find_refinable_nodes(graph).items() if refine else ():
        is_nonlinear = activation.is_nonlinear(intervals[index].lower, intervals[index].upper)
        costs += 2 * row_costs[index] * _flatten(is_nonlinear).numpy().sum(1)
    return costs


class _BackwardPass:
    """Bounds linear functions of any node over one batch's region."""

    def __init__(self, graph: Graph, region: BallRegion) -> None:
        self._graph, self._region = graph, region
        self._refinable = _find_refinable_nodes(graph)
        self._relaxations: dict[int, tuple[Line, Line]] = {}
        self._biases: dict[int, tf.Tensor] = {}

    def get_max_rows(self, intervals: list[Interval]) -> int:
        row_size = len(self._region.x) * max(interval.size for interval in intervals)
        return max(MAX_TENSOR_SIZE // row_size // _ROW_MULTIPLE, 1) * _ROW_MULTIPLE

    def refine_interval(self, intervals: list[Interval]) -> Interval:
        """Tightens the last of `intervals` where the activation after it is not linear."""
        interval = intervals[-1]
        activation = self._refinable.get(len(intervals) - 1)
        if activation is None:
            return interval
        mask = _flatten(activation.is_nonlinear(interval.lower, interval.upper)).numpy()
        count = math.ceil(mask.sum(1).max() / _ROW_MULTIPLE) * _ROW_MULTIPLE
        neurons = np.argsort(~mask, axis=1, kind="stable")[:, :count]
        if (neurons == neurons[0]).all():  # Up to an activation, the examples then share the work.
            neurons = neurons[:1]
        # Both are lower bounds: of the neuron, and of its negation.
        bounds = {1.0: _flatten(interval.lower).numpy(), -1.0: -_flatten(interval.upper).numpy()}
        max_rows, examples = self.get_max_rows(intervals), np.arange(len(mask))[:, None]
        for start in range(0, neurons.shape[1], max_rows):
            chunk = neurons[:, start : start + max_rows]
            for sign, bound in bounds.items():
                refined = self.minimize(sign * tf.one_hot(chunk, interval.size), intervals)
                bound[examples, chunk] = np.maximum(bound[examples, chunk], refined)
        lower, upper = (tf.reshape(s * bound, interval.lower.shape) for s, bound in bounds.items())
        return Interval.from_endpoints(lower, upper)

    def minimize(self, coefficients: tf.Tensor, intervals: list[Interval]) -> np.ndarray:
        """Returns lower bounds on coefficients·z, where z is the node of the last of `intervals`.

        `coefficients` is (examples or 1, rows, size of z). The result is -inf after an overflow.
        """
        pending, bound = {len(intervals) - 1: coefficients}, 0.0
        for index in reversed(range(len(intervals))):
            coefficients = pending.pop(index, None)
            if coefficients is None:
                continue
            bound -= RELATIVE_ERROR * _dot(tf.abs(coefficients), intervals[index].magnitude)
            if index == 0:
                bound += _minimize_on_region(coefficients, self._region)
                break
            parts, intercept = self._substitute(index, coefficients, intervals)
            bound += intercept
            for source, part in zip(self._graph[index].inputs, parts, strict=True):
                part = tf.reshape(part, [-1, coefficients.shape[1], intervals[source].size])
                pending[source] = pending[source] + part if source in pending else part
        return np.where(np.isfinite(bound), bound, -np.inf)

    def _substitute(
        self, index: int, coefficients: tf.Tensor, intervals: list[Interval]
    ) -> tuple[list[tf.Tensor], tf.Tensor]:
        """Bounds coefficients·node from below by coefficients on its inputs, and an intercept."""
        operation, sources = self._graph[index]
        inputs, output = [intervals[source] for source in sources], intervals[index]
        if isinstance(operation, Affine):
            shapes = [interval.shape for interval in inputs]
            if index not in self._biases:
                self._biases[index] = operation.apply(*(tf.zeros([2, *s]) for s in shapes))[:1]
            parts = operation.apply_transpose(tf.reshape(coefficients, [-1, *output.shape]), shapes)
            return parts, _dot(coefficients, self._biases[index])
        positive = tf.nn.relu(coefficients)
        negative = coefficients - positive  # This propagates NaN, even if relu does not.
        if isinstance(operation, MaxPool):
            # A maximum is at least any one of its inputs, and at most its own upper bound.
            lower = tf.repeat(inputs[0].lower, coefficients.shape[1], 0)
            positive = tf.broadcast_to(positive, [len(output.lower), *positive.shape[1:]])
            part = operation.route_to_argmax(tf.reshape(positive, [-1, *output.shape]), lower)
            return [part], _dot(negative, output.upper)
        assert operation is not None
        if index not in self._relaxations:
            endpoints = _flatten(inputs[0].lower), _flatten(inputs[0].upper)
            self._relaxations[index] = operation.compute_relaxation(*endpoints)
        below, above = self._relaxations[index]
        part = positive * tf.expand_dims(below.slope, 1) + negative * tf.expand_dims(above.slope, 1)
        return [part], _dot(positive, below.intercept) + _dot(negative, above.intercept)


def compute_crown_margins(
    graph: Graph, region: BallRegion, labels: np.ndarray, refine: bool
) -> np.ndarray:
    """Returns lower bounds on logit[label] - logit[class], of the shape (examples, classes).

    Args:
        graph: Ends in logits.
        region: The allowed inputs.
        labels: Class indices.
        refine: Whether hidden nodes are bounded by CROWN too, or only by intervals (CROWN-IBP).
    """
    backward = _BackwardPass(graph, region)
    intervals = propagate_intervals(
        graph, region, RELATIVE_ERROR, backward.refine_interval if refine else None
    )
    class_count, max_rows = intervals[-1].size, backward.get_max_rows(intervals)
    margins = []
    for start in range(0, class_count, max_rows):
        others = tf.one_hot(range(start, min(start + max_rows, class_count)), class_count)
        coefficients = tf.one_hot(labels, class_count)[:, None] - others
        margins.append(backward.minimize(coefficients, intervals))
    return np.concatenate(margins, 1)
