"""Targeted FAB (Croce and Hein 2020, arXiv 1907.02044)."""

import dataclasses

import tensorflow as tf

from tfrobust import losses
from tfrobust.attacks.base import Attack, BestCandidate, Problem
from tfrobust.threats import ascent
from tfrobust.threats.regions import ContinuousRegion
from tfrobust.utils import rowwise

_MAX_BIAS, _OVERSHOOT, _BACKWARD_STEP = 0.1, 1.05, 0.9  # the paper's α_max, η and β


def project_to_hyperplane(
    region: ContinuousRegion, delta: tf.Tensor, normal: tf.Tensor, offset: tf.Tensor
) -> tf.Tensor:
    """Returns the shortest step from `delta`, within the bounds, with ⟨normal, step⟩ = offset.

    Every feature moves along the norm's steepest direction until it reaches its bound.
    """
    direction = region.get_steepest_direction(normal) * rowwise.expand_like(tf.sign(offset), normal)
    caps = tf.math.divide_no_nan(region.compute_headroom(delta, direction), tf.abs(direction))
    length = rowwise.solve_water_filling(tf.abs(normal * direction), caps, tf.abs(offset), 5)
    return direction * tf.minimum(length, caps)


@dataclasses.dataclass(frozen=True)
class Fab(Attack):
    """Projects onto the linearised decision boundary, with a bias towards the clean input."""

    supports_edits = False

    def find_perturbation(self, problem: Problem) -> tf.Tensor:
        region = problem.region
        origin = tf.zeros_like(region.x)

        def take_step(
            t: tf.Tensor, iterate: ascent.ValueAndGradient, best: BestCandidate
        ) -> tuple[tf.Tensor, BestCandidate]:
            delta, value, gradient, _ = iterate
            step = project_to_hyperplane(region, delta, gradient, -value)
            origin_offset = rowwise.sum_features(gradient * delta) - value
            origin_step = project_to_hyperplane(region, origin, gradient, origin_offset)
            length, origin_length = (region.compute_norm(s) + 1e-8 for s in (step, origin_step))
            bias = tf.minimum(length / (length + origin_length), _MAX_BIAS)
            bias = rowwise.expand_like(bias, origin)
            delta = region.clip_to_bounds(
                (1 - bias) * (delta + _OVERSHOOT * step) + bias * _OVERSHOOT * origin_step
            )
            margin = losses.compute_margin(problem.compute_logits(delta), problem.labels)
            distance = region.compute_norm(delta)
            # Outside the ball, candidates rank by distance. Inside, they rank by margin: that of
            # the nearest one may be smaller than the rounding error of the final check.
            score = tf.where(distance <= tf.reshape(region.radius, [-1]), margin, -distance)
            best = best.update_best(tf.where(margin > 0, score, tf.float32.min), delta)
            factor = rowwise.expand_like(tf.where(margin > 0, _BACKWARD_STEP, 1.0), delta)
            return factor * delta, best

        _, best = ascent.run_ascent(
            lambda delta: (problem.compute_target_margin(problem.compute_logits(delta)), ()),
            origin,
            problem.steps,
            take_step,
            BestCandidate.create_initial(origin),
            BestCandidate.is_finished,
        )
        return region.project(best.delta)
