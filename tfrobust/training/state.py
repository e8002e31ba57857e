"""The training state other than the network's and the optimizer's variables."""

from typing import Any

import keras
import tensorflow as tf

from tfrobust.utils import hardware

_CLASS_FRACTION_DECAY = 0.98


class TrainingState:
    """The step count, the pseudo-labels' moving class fractions and the EMA weights."""

    def __init__(self, averaging: float) -> None:
        self.averaging = averaging
        self.averages: list[tuple[keras.Variable, tf.Variable]] = []
        self.variables: list[tf.Variable] = []

    def build(self, network: keras.Model, classes: int) -> None:
        if self.variables:
            return
        self._network = network
        self.step = tf.Variable(0, dtype=tf.int64, trainable=False, name="step")
        self.class_fractions = tf.Variable(
            tf.zeros(classes), trainable=False, name="class_fractions"
        )
        self.averages = [
            (weight, tf.Variable(weight.numpy(), trainable=False, name=f"average/{weight.path}"))
            for weight in network.weights
            if self.averaging and weight.dtype == "float32"
        ]
        self.variables = [self.step, self.class_fractions, *(pair[1] for pair in self.averages)]

    def finish_step(self, updates: list[Any], fractions: tf.Tensor | None) -> None:
        """Ends a step, given the new non-trainable weights and the pseudo-labels' fractions."""
        tf.distribute.get_replica_context().merge_call(self._apply_updates, (updates, fractions))

    def _apply_updates(
        self, strategy: tf.distribute.Strategy, updates: list[Any], fractions: Any
    ) -> None:
        def update_average(variable: tf.Variable, value: tf.Tensor, decay: Any) -> None:
            variable.assign_add((1 - decay) * (value - variable))

        def update_ema(variable: tf.Variable, value: tf.Variable, step: tf.Variable) -> None:
            # The decay warms up, which reduces the bias towards the initial weights.
            t = tf.cast(step, tf.float32)
            update_average(variable, value, tf.minimum(self.averaging, (1 + t) / (10 + t)))

        update, reduce_to = strategy.extended.update, strategy.extended.reduce_to
        for weight, value in zip(self._network.non_trainable_weights, updates, strict=True):
            if value is not None:
                value = reduce_to("MEAN", value, weight.value)
                update(weight.value, lambda variable, value: variable.assign(value), (value,))
        if fractions is not None:
            fractions = reduce_to("MEAN", fractions, self.class_fractions)
            update(self.class_fractions, update_average, (fractions, _CLASS_FRACTION_DECAY))
        for weight, variable in self.averages:
            update(variable, update_ema, (weight.value, self.step))
        update(self.step, lambda step: step.assign_add(1))


class RunningMeans:
    """The logs' means over an epoch. Keras's metrics would need their names before the trace."""

    def __init__(self) -> None:
        self._sums: dict[str, tf.Tensor] = {}
        self._steps, self._on_gpu = 0, hardware.has_gpu()

    def add_logs(self, logs: dict[str, tf.Tensor]) -> None:
        if not self._on_gpu:  # Eager ops would slow a small step; on a GPU they avoid a sync.
            logs = {name: float(value) for name, value in logs.items()}
        self._sums = {name: self._sums.get(name, 0.0) + value for name, value in logs.items()}
        self._steps += 1

    def compute_means(self) -> dict[str, tf.Tensor]:
        return {name: total / self._steps for name, total in self._sums.items()}
