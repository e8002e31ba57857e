"""Greedy random search, which needs no gradients."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfrobust import losses
from tfrobust.attacks.base import Attack, BestCandidate, Problem
from tfrobust.threats import ascent
from tfrobust.threats.regions import LinfRegion
from tfrobust.utils import hardware, rowwise
from tfrobust.utils.rng import StatelessRng

Proposal = Callable[[tf.Tensor, tf.Tensor, StatelessRng], tf.Tensor]  # (t, δ, rng) -> δ


def run_random_search(problem: Problem, start: tf.Tensor, propose_delta: Proposal) -> tf.Tensor:
    """Evaluates `start` and then `steps` proposals, and accepts each that increases the margin."""
    model, batch_size = problem.incremental_model, tf.shape(start)[0]

    def run_query(t: tf.Tensor, state: tuple[BestCandidate, Any]) -> tuple[BestCandidate, Any]:
        best, activations = state
        delta = tf.cond(
            t == 0, lambda: start, lambda: propose_delta(t - 1, best.delta, problem.rng.fold_in(t))
        )
        x = problem.region.add_perturbation(delta)
        if problem.has_static_shapes:
            margins = losses.compute_margin(problem.logits_fn(x), problem.labels)
            return best.update_best(margins, delta), ()
        # Skips the forward pass for an unchanged perturbation, and after a success.
        changes = tf.abs(delta - best.delta)
        query_mask = (t == 0) | ((rowwise.sum_features(changes) > 0) & (best.margin <= 0))
        indices = tf.cast(hardware.get_padded_indices(query_mask), tf.int32)
        if model is None:
            logits = problem.logits_fn(tf.gather(x, indices))
        else:
            pixel_mask = (t == 0) | (tf.reduce_sum(tf.reduce_sum(changes, 0), -1) > 0)
            logits, update_activations = model.compute_logits(x, indices, pixel_mask, activations)
        margins = losses.compute_margin(logits, tf.gather(problem.labels, indices))
        margins = tf.scatter_nd(indices[:, None], margins, [batch_size])
        margins = tf.where(query_mask, margins, tf.float32.min)
        if model is not None:
            activations = update_activations(tf.gather(margins > best.margin, indices))
        return best.update_best(margins, delta), activations

    activations = () if model is None else model.create_activations(batch_size)
    state = BestCandidate.create_initial(start), activations
    best, _ = ascent.run_loop(run_query, state, problem.steps + 1, lambda s: s[0].is_finished())
    return best.delta


@dataclasses.dataclass(frozen=True)
class FeatureSearch(Attack):
    """For non-image inputs: resamples a random subset of the features, of decreasing size."""

    uses_gradients = False

    def find_perturbation(self, problem: Problem) -> tf.Tensor:
        region, shape = problem.region, problem.region.x.shape[1:]
        min_fraction = min(1.5 / math.prod(shape), 0.5)

        def propose_delta(t: tf.Tensor, delta: tf.Tensor, rng: StatelessRng) -> tf.Tensor:
            progress = tf.cast(t / problem.steps, tf.float32)
            feature_mask = (
                rng.fold_in("features").uniform(shape) < 0.5 * (2 * min_fraction) ** progress
            )
            noise = rng.normal(shape)
            if isinstance(region, LinfRegion):
                # Mostly corners, with some interior points for models that are far from linear.
                return region.project(tf.where(feature_mask, 4 * region.radius * noise, delta))
            step = (
                region.radius
                * 0.05**progress
                * rowwise.normalize_l2(tf.where(feature_mask, noise, 0.0))
            )
            return region.project(2 * (delta + step))

        return run_random_search(
            problem, region.sample_start(problem.rng.fold_in("start")), propose_delta
        )
