"""NAttack (Li et al. 2019, arXiv 1905.00441)."""

import dataclasses

import tensorflow as tf

from tfrobust import losses
from tfrobust.attacks.base import Attack, BestCandidate, Problem
from tfrobust.threats import ascent
from tfrobust.utils import rowwise


@dataclasses.dataclass(frozen=True)
class NAttack(Attack):
    """Optimizes the mean of a Gaussian over tanh-transformed inputs by evolution strategies."""

    population: int = 300
    sigma: float = 0.1
    rate: float = 0.02

    uses_gradients = False

    @property
    def width(self) -> int:
        return self.population

    def find_perturbation(self, problem: Problem) -> tf.Tensor:
        region, size, shape = problem.region, self.population, problem.region.x.shape[1:]
        low = tf.where(tf.math.is_finite(region.delta_min), region.delta_min, -2 * region.radius)
        high = tf.where(tf.math.is_finite(region.delta_max), region.delta_max, 2 * region.radius)
        half_range = (high - low) / 2
        center = tf.atanh(0.99 * (tf.math.divide_no_nan(-low, half_range) - 1))
        population_region = region.repeat(size)

        def run_generation(
            t: tf.Tensor, state: tuple[tf.Tensor, BestCandidate]
        ) -> tuple[tf.Tensor, BestCandidate]:
            mean, best = state
            noise = problem.rng.fold_in(t).normal([size, *shape])
            offsets = tf.tanh(mean[:, None] + self.sigma * noise) - tf.tanh(center)[:, None]
            delta = population_region.project(
                tf.reshape(half_range[:, None] * offsets, [-1, *shape])
            )
            margins = losses.compute_margin(
                problem.logits_fn(population_region.add_perturbation(delta)),
                tf.repeat(problem.labels, size),
            )
            margins = tf.reshape(margins, [-1, size])
            scores = size**0.5 * rowwise.normalize_l2(
                margins - tf.reduce_mean(margins, 1, keepdims=True)
            )
            gradient = tf.reduce_mean(tf.reshape(scores, [-1, size] + [1] * len(shape)) * noise, 1)
            best_indices = tf.range(tf.shape(margins)[0]) * size + losses.predict_classes(margins)
            best = best.update_best(tf.reduce_max(margins, 1), tf.gather(delta, best_indices))
            return mean + self.rate / self.sigma * gradient, best

        start = (center, BestCandidate.create_initial(tf.zeros_like(region.x)))
        _, best = ascent.run_loop(
            run_generation, start, problem.steps, lambda s: s[1].is_finished()
        )
        return best.delta
