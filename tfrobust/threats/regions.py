"""The geometry of a threat around one batch.

A perturbation δ is measured in the threat's own units: the perturbed input is x + scale · δ.
Bounds, frozen features and one-sided features become box constraints on δ, which every update
satisfies. δ is continuous, so that small steps add up; integer features are rounded where it is
applied, with a straight-through gradient.
"""

import abc
import copy
from collections.abc import Callable
from typing import Any, Self

import tensorflow as tf

from tfrobust.utils import rowwise
from tfrobust.utils.rng import StatelessRng

_ROUNDING_TOLERANCE = 2e-6  # relative; less than that of `Ball.contains`
_BISECTION_STEPS, _BISECTION_PASSES = 12, 3


def round_down(values: tf.Tensor) -> tf.Tensor:
    """`floor`, except that a float32 rounding error below an integer gives that integer."""
    return tf.floor(tf.maximum(values, values * (1 + _ROUNDING_TOLERANCE)))


def _iterate(function: Callable[..., Any], state: Any, count: int) -> Any:
    return tf.while_loop(lambda *_: True, function, state, maximum_iterations=count)


def find_missing_values(x: tf.Tensor, missing_marks: tf.Tensor) -> tf.Tensor:
    """Returns where the next feature of the row is a mark that is set."""
    return tf.pad((missing_marks & (x > 0))[:, 1:], [(0, 0), (0, 1)])


class Region(abc.ABC):
    """The perturbations allowed around `x`. `radius` is a scalar or has one value an example.

    The other arguments are those of `Threat.get_region_arrays`.
    """

    def __init__(
        self,
        x: tf.Tensor,
        radius: tf.Tensor,
        low: tf.Tensor,
        high: tf.Tensor,
        scale: tf.Tensor,
        *,
        integer: tf.Tensor | None = None,
        increase_only: tf.Tensor | None = None,
        decrease_only: tf.Tensor | None = None,
        missing_marks: tf.Tensor | None = None,
    ) -> None:
        self.x, self.scale, self.integer = x, scale, integer
        self.radius = rowwise.expand_like(radius, x)
        low, high = tf.minimum(low, x), tf.maximum(high, x)
        if increase_only is not None:
            low = tf.where(increase_only, x, low)
        if decrease_only is not None:
            high = tf.where(decrease_only, x, high)
        if missing_marks is not None:
            missing_mask = find_missing_values(x, missing_marks)
            low, high = tf.where(missing_mask, x, low), tf.where(missing_mask, x, high)
        if integer is not None:
            max_decrease, max_increase = (
                round_down(self._cap_change(headroom)) for headroom in (x - low, high - x)
            )
            low = tf.where(integer, tf.maximum(x - max_decrease, low), low)
            high = tf.where(integer, tf.minimum(x + max_increase, high), high)
        self.low, self.high = low, high
        masks = integer, increase_only, decrease_only, missing_marks
        self._has_constraints = any(mask is not None for mask in masks)
        self.delta_min = tf.math.divide_no_nan(low - x, scale)
        self.delta_max = tf.math.divide_no_nan(high - x, scale)

    def _cap_change(self, change: tf.Tensor) -> tf.Tensor:
        """Limits one feature's absolute change, in input units, to what the radius allows."""
        return change

    def repeat(self, count: int) -> Self:
        """Returns the region around `tf.repeat(x, count, 0)`. The radius must be a scalar."""
        region = copy.copy(self)
        for name, value in vars(self).items():
            if name != "radius" and tf.is_tensor(value) and value.shape.rank == self.x.shape.rank:
                setattr(region, name, tf.repeat(value, count, 0))
        return region

    def compute_change(self, delta: tf.Tensor) -> tf.Tensor:
        """Returns scale · δ, with the integer features rounded. It has no useful gradient."""
        change = self.scale * delta
        return change if self.integer is None else tf.where(self.integer, tf.round(change), change)

    def add_unrounded_perturbation(self, delta: tf.Tensor) -> tf.Tensor:
        """For noise and finite differences, whose results need not be valid inputs."""
        return self.x + self.scale * delta

    def add_perturbation(self, delta: tf.Tensor) -> tf.Tensor:
        if self.integer is None:
            return self.add_unrounded_perturbation(delta)
        constant = tf.stop_gradient(delta)
        return self.x + self.compute_change(constant) + self.scale * (delta - constant)

    def apply_perturbation(self, delta: tf.Tensor) -> tf.Tensor:
        """`add_perturbation`, with rounding errors clipped to the bounds. Not for gradients."""
        return tf.minimum(tf.maximum(self.add_perturbation(delta), self.low), self.high)

    def clip_to_bounds(self, delta: tf.Tensor) -> tf.Tensor:
        return tf.minimum(tf.maximum(delta, self.delta_min), self.delta_max)

    def compute_headroom(self, delta: tf.Tensor, direction: tf.Tensor) -> tf.Tensor:
        """Returns each feature's distance from `delta` to its bound on the side of `direction`."""
        return tf.where(direction > 0, self.delta_max - delta, delta - self.delta_min)

    @abc.abstractmethod
    def sample_start(self, rng: StatelessRng) -> tf.Tensor:
        """Returns the initial δ of an ascent."""

    @abc.abstractmethod
    def take_step(
        self, t: tf.Tensor, delta: tf.Tensor, gradient: tf.Tensor, step_size: float | tf.Tensor
    ) -> tf.Tensor:
        """Returns δ after step `t` of an ascent. `step_size` is a fraction of a ball's radius."""


class BallRegion(Region):
    """A norm ball, intersected with the bounds."""

    def _cap_change(self, change: tf.Tensor) -> tf.Tensor:
        return tf.minimum(change, self.radius * self.scale)

    @staticmethod
    @abc.abstractmethod
    def compute_norm(delta: tf.Tensor) -> tf.Tensor: ...

    @abc.abstractmethod
    def project(self, delta: tf.Tensor) -> tf.Tensor:
        """Returns the nearest allowed perturbation."""

    @abc.abstractmethod
    def maximize_linear(self, gradient: tf.Tensor) -> tf.Tensor:
        """Returns the δ that maximizes ⟨gradient, δ⟩; under L2, then clipped to the bounds."""


class ContinuousRegion(BallRegion):
    """A ball in which an ascent takes small steps."""

    @staticmethod
    @abc.abstractmethod
    def get_steepest_direction(gradient: tf.Tensor) -> tf.Tensor:
        """Returns the vector of norm one along which a linear function grows fastest."""

    def maximize_linear(self, gradient: tf.Tensor) -> tf.Tensor:
        return self.clip_to_bounds(self.radius * self.get_steepest_direction(gradient))

    def take_step(
        self, t: tf.Tensor, delta: tf.Tensor, gradient: tf.Tensor, step_size: float | tf.Tensor
    ) -> tf.Tensor:
        return self.project(delta + step_size * self.radius * self.get_steepest_direction(gradient))


class LinfRegion(ContinuousRegion):
    @staticmethod
    def compute_norm(delta: tf.Tensor) -> tf.Tensor:
        return tf.reduce_max(tf.abs(delta), rowwise.get_feature_axes(delta))

    @staticmethod
    def get_steepest_direction(gradient: tf.Tensor) -> tf.Tensor:
        return tf.sign(gradient)

    def project(self, delta: tf.Tensor) -> tf.Tensor:
        return self.clip_to_bounds(tf.minimum(tf.maximum(delta, -self.radius), self.radius))

    def sample_start(self, rng: StatelessRng) -> tf.Tensor:
        return self.clip_to_bounds(self.radius * rng.uniform(self.x.shape[1:], -1.0, 1.0))


class L2Region(ContinuousRegion):
    @staticmethod
    def compute_norm(delta: tf.Tensor) -> tf.Tensor:
        return tf.sqrt(rowwise.sum_features(delta * delta))

    @staticmethod
    def get_steepest_direction(gradient: tf.Tensor) -> tf.Tensor:
        return rowwise.normalize_l2(gradient)

    def compute_change(self, delta: tf.Tensor) -> tf.Tensor:
        """Rounds t · δ, for the largest t at which the result is no longer than δ.

        Rounding δ itself could leave the ball. This is the Lagrangian solution of the integer
        problem. Each further pass fixes the features whose next integer does not fit, and gives the
        remaining length to the others.
        """
        round_change = super().compute_change
        if self.integer is None:
            return round_change(delta)
        length, radius = self.compute_norm(delta), tf.reshape(self.radius, [-1])
        length = tf.where(tf.abs(length - radius) < 0.05 * radius, radius, length)

        def run_pass(change: tf.Tensor, fixed_mask: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            def round_multiple(log_t: tf.Tensor) -> tf.Tensor:
                multiple = self.clip_to_bounds(rowwise.expand_like(2**log_t, delta) * delta)
                return tf.where(fixed_mask, change, round_change(multiple))

            def bisect(log_t: tf.Tensor, width: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
                rounded = tf.math.divide_no_nan(round_multiple(log_t + width / 2), self.scale)
                fits = self.compute_norm(rounded) <= length * (1 + _ROUNDING_TOLERANCE)
                return tf.where(fits, log_t + width / 2, log_t), width / 2

            # |round(u)| ≤ 2|u|, so any t below 1/2 fits.
            log_t, width = _iterate(bisect, (0 * length - 1.01, 8.0), _BISECTION_STEPS)
            fitting = round_multiple(log_t)
            return fitting, fixed_mask | (self.integer & (round_multiple(log_t + width) != fitting))

        start = tf.zeros_like(delta), tf.zeros_like(delta, tf.bool)
        return _iterate(run_pass, start, _BISECTION_PASSES)[0]

    def take_step(
        self, t: tf.Tensor, delta: tf.Tensor, gradient: tf.Tensor, step_size: float | tf.Tensor
    ) -> tf.Tensor:
        if self._has_constraints:  # Features that cannot move must not shorten the others' step.
            gradient = tf.where(self.compute_headroom(0.0, gradient) > 0, gradient, 0.0)
        if self.integer is not None:  # With this feedback, the iterates visit nearby integers.
            rounded = tf.math.divide_no_nan(self.compute_change(delta), self.scale)
            delta += tf.minimum(step_size, 0.5) * (delta - rounded)
        return super().take_step(t, delta, gradient, step_size)

    def project(self, delta: tf.Tensor) -> tf.Tensor:
        # Scaling and then clipping would end strictly inside the ball where a bound is active.
        squares = delta * delta
        caps = tf.math.divide_no_nan(tf.square(self.compute_headroom(0.0, delta)), squares)
        squared_factor = rowwise.solve_water_filling(
            squares, caps, tf.reshape(self.radius, [-1]) ** 2, 3
        )
        return self.clip_to_bounds(delta * tf.sqrt(tf.clip_by_value(squared_factor, 0.0, 1.0)))

    def sample_start(self, rng: StatelessRng) -> tf.Tensor:
        return self.clip_to_bounds(self.radius * rowwise.normalize_l2(rng.normal(self.x.shape[1:])))


class PenaltyRegion(Region):
    """The inner problem of the Wasserstein dual: maximize loss - γ‖δ‖². `radius` is 1 / 2γ."""

    basis: tf.Tensor | None = None  # maps δ, flattened, to a change of the input

    def add_unrounded_perturbation(self, delta: tf.Tensor) -> tf.Tensor:
        if self.basis is not None:
            flat = tf.reshape(delta, [-1, self.basis.shape[0]])
            delta = tf.reshape(flat @ self.basis, tf.shape(delta))
        return super().add_unrounded_perturbation(delta)

    def compute_cost(self, delta: tf.Tensor) -> tf.Tensor:
        if self.integer is not None:
            delta = tf.math.divide_no_nan(self.compute_change(delta), self.scale)
        return rowwise.sum_features(delta * delta)

    def compute_penalty(self, delta: tf.Tensor) -> tf.Tensor:
        """Returns γ‖δ‖², which is zero at γ = ∞ because δ is."""
        return tf.math.divide_no_nan(self.compute_cost(delta), 2 * tf.reshape(self.radius, [-1]))

    def sample_start(self, rng: StatelessRng) -> tf.Tensor:
        return tf.zeros_like(self.x)

    def take_step(
        self, t: tf.Tensor, delta: tf.Tensor, gradient: tf.Tensor, step_size: float | tf.Tensor
    ) -> tf.Tensor:
        """Keeps δ the running mean of gradient / 2γ: exact in one step on a linear loss."""
        return self.clip_to_bounds(
            delta + (self.radius * gradient - delta) / tf.cast(t + 1, tf.float32)
        )
