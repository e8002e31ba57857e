"""Auto-PGD (Croce and Hein 2020, arXiv 2003.01690): a step rule for the ascent."""

import dataclasses
import functools
from typing import NamedTuple

import tensorflow as tf

from tfrobust import losses
from tfrobust.attacks.base import Attack, Problem, maximize_loss
from tfrobust.attacks.edits import EditSearch
from tfrobust.threats import ascent
from tfrobust.utils import rowwise

_MIN_CHECKPOINT_INTERVAL = 3  # With less, a short run's step size would decay to zero.


class _ApgdState(NamedTuple):
    previous_delta: tf.Tensor
    best: tuple[tf.Tensor, tf.Tensor, tf.Tensor]  # the highest loss, with its δ and gradient
    step_size: tf.Tensor
    previous_loss: tf.Tensor
    increase_count: tf.Tensor  # steps since the last checkpoint that increased the loss
    checkpoint_loss: tf.Tensor  # the highest loss at the last checkpoint
    was_halved: tf.Tensor  # at the last checkpoint
    next_checkpoint: tf.Tensor
    interval: tf.Tensor


def _scale_steps(steps: tf.Tensor, percent: int, min_steps: int) -> tf.Tensor:
    return tf.maximum(steps * percent // 100, min_steps)


def _take_step(
    problem: Problem, t: tf.Tensor, iterate: ascent.ValueAndGradient, state: _ApgdState
) -> tuple[tf.Tensor, _ApgdState]:
    """A momentum step. A checkpoint without progress halves the step size and restores `best`."""
    loss, region = iterate.value, problem.region
    current = (loss, iterate.delta, iterate.gradient)
    best = rowwise.select_rows(loss > state.best[0], current, state.best)
    increase_count = state.increase_count + tf.cast(
        (loss > state.previous_loss) & (t > 0), tf.int32
    )
    is_checkpoint = t == state.next_checkpoint
    oscillates = 4 * increase_count <= 3 * state.interval
    halve = is_checkpoint & (oscillates | (~state.was_halved & (best[0] <= state.checkpoint_loss)))
    step_size = tf.where(halve, state.step_size / 2, state.step_size)
    delta, gradient = rowwise.select_rows(halve, best[1:], current[1:])

    stepped = region.take_step(t, delta, gradient, rowwise.expand_like(step_size, delta))
    momentum = tf.where(t > 0, 0.25, 0.0)
    next_delta = region.project(stepped + momentum * (2 * delta - state.previous_delta - stepped))

    interval = tf.maximum(
        state.interval - _scale_steps(problem.steps, 3, 1),
        _scale_steps(problem.steps, 6, _MIN_CHECKPOINT_INTERVAL),
    )
    return next_delta, _ApgdState(
        previous_delta=delta,
        best=best,
        step_size=step_size,
        previous_loss=loss,
        increase_count=tf.where(is_checkpoint, 0, increase_count),
        checkpoint_loss=tf.where(is_checkpoint | (t == 0), best[0], state.checkpoint_loss),
        was_halved=tf.where(is_checkpoint, halve, state.was_halved),
        next_checkpoint=tf.where(is_checkpoint, t + interval, state.next_checkpoint),
        interval=tf.where(is_checkpoint, interval, state.interval),
    )


@dataclasses.dataclass(frozen=True)
class Apgd(Attack):
    """APGD on the cross-entropy (`ce`), or towards a target on the `dlr` loss or the `margin`."""

    loss: str = "ce"

    def get_edit_attack(self) -> EditSearch:
        return EditSearch("ce" if self.loss == "ce" else "margin")

    def _compute_loss(self, problem: Problem, logits: tf.Tensor) -> tf.Tensor:
        if self.loss == "ce":
            return losses.compute_log_odds(logits, problem.labels)
        margin = problem.compute_target_margin(logits)
        if self.loss == "margin":
            return margin
        order = tf.math.top_k(tf.stop_gradient(logits), 4).indices
        first, third, fourth = (losses.gather_logits(logits, order[:, rank]) for rank in (0, 2, 3))
        return margin / (first - (third + fourth) / 2 + 1e-18)

    def find_perturbation(self, problem: Problem) -> tf.Tensor:
        start = problem.region.sample_start(problem.rng)
        min_loss = tf.fill(tf.shape(start)[:1], tf.float32.min)
        interval = _scale_steps(problem.steps, 22, _MIN_CHECKPOINT_INTERVAL)
        state = _ApgdState(
            previous_delta=start,
            best=(min_loss, start, tf.zeros_like(start)),
            step_size=2 * tf.ones_like(min_loss),
            previous_loss=min_loss,
            increase_count=tf.zeros_like(min_loss, tf.int32),
            checkpoint_loss=min_loss,
            was_halved=tf.ones_like(min_loss, tf.bool),
            next_checkpoint=interval,
            interval=interval,
        )
        loss_fn = functools.partial(self._compute_loss, problem)
        return maximize_loss(problem, loss_fn, start, functools.partial(_take_step, problem), state)
