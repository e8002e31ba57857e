"""FGSM, PGD and the Wasserstein attack: configurations of the gradient ascent."""

import dataclasses
from collections.abc import Callable

import tensorflow as tf

from tfrobust import losses
from tfrobust.attacks.base import Attack, Problem, maximize_loss
from tfrobust.threats import ascent
from tfrobust.utils import rowwise

Candidate = tuple[tf.Tensor, tf.Tensor]  # δ and its objective

_MAX_PATH_PENALTY = 16.0  # γ‖δ‖² at the end of a straight path of fixed steps


@dataclasses.dataclass(frozen=True)
class Fgsm(Attack):
    """One full step from the clean input (Goodfellow et al. 2015, arXiv 1412.6572)."""

    def find_perturbation(self, problem: Problem) -> tf.Tensor:
        return ascent.maximize_in_region(
            lambda x: losses.compute_log_odds(problem.logits_fn(x), problem.labels),
            problem.region,
            tf.zeros_like(problem.region.x),
            steps=1,
        )


@dataclasses.dataclass(frozen=True)
class Pgd(Attack):
    """Projected ascent on the cross-entropy from a random start (Madry et al., arXiv 1706.06083).

    Under L2 this is the projected-gradient method of the SSDRL paper.
    """

    def find_perturbation(self, problem: Problem) -> tf.Tensor:
        region, step_size = problem.region, ascent.get_pgd_step_size(problem.steps)
        return maximize_loss(
            problem,
            lambda logits: losses.compute_log_odds(logits, problem.labels),
            region.sample_start(problem.rng),
            lambda t, iterate, _: (
                region.take_step(t, iterate.delta, iterate.gradient, step_size),
                (),
            ),
        )


@dataclasses.dataclass(frozen=True)
class WassersteinAscent(Attack):
    """Maximizes cross-entropy minus γ‖δ‖² (Sinha et al. 2018, arXiv 1710.10571).

    The paper's ascent stalls on a confident model, whose cross-entropy is flat at the clean input.
    A second ascent maximizes the log-odds. Both stay at the local maximum of a model that is flat
    near the input, so a third takes steps of a fixed length. The highest objective wins.
    """

    def find_perturbation(self, problem: Problem) -> tf.Tensor:
        region, labels = problem.region, problem.labels

        def run_ascent(loss: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]) -> Candidate:
            start = region.sample_start(problem.rng)
            delta = ascent.maximize_in_region(
                lambda x: loss(problem.logits_fn(x), labels), region, start, problem.steps
            )
            cross_entropy = losses.compute_cross_entropy(problem.compute_logits(delta), labels)
            return delta, cross_entropy - region.compute_penalty(delta)

        def select_best(first: Candidate, second: Candidate) -> Candidate:
            return rowwise.select_rows(second[1] > first[1], second, first)

        def compute_log_odds_and_phi(delta: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            logits = problem.compute_logits(delta)
            phi = losses.compute_cross_entropy(logits, labels) - region.compute_penalty(delta)
            return losses.compute_log_odds(logits, labels), phi

        def take_fixed_step(
            _: tf.Tensor, current: ascent.ValueAndGradient, best: Candidate
        ) -> tuple[tf.Tensor, Candidate]:
            has_headroom = region.compute_headroom(current.delta, current.gradient) > 0
            gradient = tf.where(has_headroom, current.gradient, 0.0)
            # The fourth root gives a part of the step to features behind saturated units.
            direction = rowwise.normalize_l2(tf.sign(gradient) * tf.sqrt(tf.sqrt(tf.abs(gradient))))
            delta = region.clip_to_bounds(current.delta + step_length * direction)
            return delta, select_best(best, (current.delta, current.aux))

        path_length = tf.sqrt(2 * region.radius * _MAX_PATH_PENALTY)
        step_length = path_length / tf.cast(problem.steps, tf.float32)
        best = select_best(
            run_ascent(losses.compute_cross_entropy), run_ascent(losses.compute_log_odds)
        )
        start = region.sample_start(problem.rng)
        _, (delta, _) = ascent.run_ascent(
            compute_log_odds_and_phi, start, problem.steps, take_fixed_step, best
        )
        return delta
