"""FGSM, PGD and the Wasserstein attack: configurations of the gradient ascent."""

import dataclasses

import tensorflow as tf

from tfrobust import losses
from tfrobust.attacks.base import Attack, BestCandidate, Problem, maximize_loss
from tfrobust.threats import ascent
from tfrobust.utils import rowwise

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

        start = region.sample_start(problem.rng)
        step_length = tf.sqrt(2 * region.radius * _MAX_PATH_PENALTY) / tf.cast(
            problem.steps, tf.float32
        )

        def run_ascent(index: tf.Tensor, best: BestCandidate) -> BestCandidate:
            def compute_loss_and_phi(delta: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
                logits = problem.compute_logits(delta)
                cross_entropy = losses.compute_cross_entropy(logits, labels)
                loss = tf.where(index == 0, cross_entropy, losses.compute_log_odds(logits, labels))
                return loss, cross_entropy - region.compute_penalty(delta)

            def take_step(
                t: tf.Tensor, current: ascent.ValueAndGradient, best: BestCandidate
            ) -> tuple[tf.Tensor, BestCandidate]:
                delta, _, gradient, phi = current
                free = tf.where(region.compute_headroom(delta, gradient) > 0, gradient, 0.0)
                # The fourth root gives a part of the step to features behind saturated units.
                direction = rowwise.normalize_l2(tf.sign(free) * tf.sqrt(tf.sqrt(tf.abs(free))))
                next_delta = tf.where(
                    index == 2,
                    region.clip_to_bounds(delta + step_length * direction),
                    region.take_step(t, delta, gradient, 1.0),
                )
                return next_delta, best.update_best(phi, delta)

            return ascent.run_ascent(
                compute_loss_and_phi, start, problem.steps + 1, take_step, best
            )[1]

        return ascent.run_loop(run_ascent, BestCandidate.create_initial(start), 3).delta
