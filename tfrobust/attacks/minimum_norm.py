"""A minimum-norm attack after DDN and FMN (arXiv 1811.09600 and 2102.12827)."""

import copy
import dataclasses
import math

import tensorflow as tf

from tfrobust import losses
from tfrobust.attacks.base import Attack, BestCandidate, Problem
from tfrobust.threats import ascent
from tfrobust.utils import rowwise

_STEP_SIZES = (1.0, 0.05)  # first and last, as fractions of an example's current radius
_RADIUS_RATES = (0.25, 0.003)  # first and last relative change of that radius in one step
_MIN_MARGIN = 1e-4  # of the largest logit, so that a success survives the final check's rounding


@dataclasses.dataclass(frozen=True)
class MinimumNorm(Attack):
    """Targeted PGD whose radius, for each example, shrinks after a success and else grows.

    The radius never exceeds the region's. Returns the successful perturbation of least norm.
    """

    minimizes_norm = True

    def find_perturbation(self, problem: Problem) -> tf.Tensor:
        def compute_objective(delta: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            logits = problem.compute_logits(delta)
            return problem.compute_target_margin(logits), logits

        def take_step(
            t: tf.Tensor, iterate: ascent.ValueAndGradient, state: tuple[BestCandidate, tf.Tensor]
        ) -> tuple[tf.Tensor, tuple[BestCandidate, tf.Tensor]]:
            (best, radius), (delta, _, gradient, logits) = state, iterate
            min_margin = _MIN_MARGIN * tf.reduce_max(tf.abs(logits), 1)
            success_mask = losses.compute_margin(logits, problem.labels) > min_margin
            score = tf.where(success_mask, -problem.region.compute_norm(delta), tf.float32.min)
            decay = (1 + tf.cos(math.pi * tf.cast(t / problem.steps, tf.float32))) / 2
            step_size, rate = (b + (a - b) * decay for a, b in (_STEP_SIZES, _RADIUS_RATES))
            factor = rowwise.expand_like(tf.where(success_mask, 1 - rate, 1 + rate), delta)
            region = copy.copy(problem.region)
            region.radius = tf.minimum(factor * radius, problem.region.radius)
            next_delta = region.take_step(t, delta, gradient, step_size)
            return next_delta, (best.update_best(score, delta), region.radius)

        start = problem.region.sample_start(problem.rng)
        radius = problem.region.radius * rowwise.expand_like(tf.ones(tf.shape(start)[:1]), start)
        state = BestCandidate.create_initial(start), radius
        _, (best, _) = ascent.run_ascent(compute_objective, start, problem.steps, take_step, state)
        return best.delta
