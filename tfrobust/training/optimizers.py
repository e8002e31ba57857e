"""Optimizers whose schedules run inside the compiled step."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tfrobust.training.muon import Muon

OPTIMIZERS = ("adam", "muon", "sgd")
SCHEDULES = ("cosine", "step", "linear", "trapezoid")


class _Schedule(keras.optimizers.schedules.LearningRateSchedule):
    def __init__(self, kind: str, peak_rate: float, steps: int, decay_at: Sequence[float]) -> None:
        self.kind, self.peak_rate, self.steps, self.decay_at = kind, peak_rate, steps, decay_at
        # Keras's weight decay calls a schedule for each variable, and this traces it once.
        self._traced_rate = tf.function(self._compute_rate, [tf.TensorSpec([])], autograph=False)

    def __call__(self, step: tf.Tensor) -> tf.Tensor:
        return self._traced_rate(tf.cast(step, tf.float32) / self.steps)

    def _compute_rate(self, progress: tf.Tensor) -> tf.Tensor:
        if self.kind == "step":
            return self.peak_rate * 0.1 ** sum(
                tf.cast(progress >= fraction, tf.float32) for fraction in self.decay_at
            )
        decay = tf.minimum((1 - progress) / (1 - self.decay_at[-1]), 1.0)
        if self.kind == "cosine":
            decay = (1 + tf.cos(3.14159265 * progress)) / 2
        warmup_factor = tf.minimum((progress + 1 / self.steps) / 0.03, 1.0)
        return self.peak_rate * decay * (1.0 if self.kind == "linear" else warmup_factor)


class _L2PenaltySgd(keras.optimizers.SGD):
    """SGD with the papers' weight decay, an L2 penalty; Keras's is decoupled."""

    def __init__(self, learning_rate: Any, penalty: float) -> None:
        super().__init__(learning_rate, momentum=0.9, name="sgd")
        self.penalty = penalty

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        gradient = tf.convert_to_tensor(gradient) + self.penalty * variable
        super().update_step(gradient, variable, learning_rate)


def create_optimizer(
    name: str,
    learning_rate: float,
    weight_decay: float,
    schedule: str,
    steps: int,
    decay_at: Sequence[float],
) -> keras.Optimizer:
    """Returns one of `OPTIMIZERS` on one of `SCHEDULES`.

    `cosine` warms up over 3% of the steps. `step` divides the rate by ten at each fraction in
    `decay_at`. `linear` holds it until the last of those fractions, and then decays to zero.
    `trapezoid` is `linear` with the warm-up of `cosine`.
    """
    rate = _Schedule(schedule, learning_rate, steps, decay_at)
    if name == "sgd":
        return _L2PenaltySgd(rate, weight_decay)
    optimizer_class = Muon if name == "muon" else keras.optimizers.Adam
    return optimizer_class(rate, weight_decay=weight_decay or None)
