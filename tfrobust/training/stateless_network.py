"""Calls of the network within one step, none of which writes to a variable."""

from collections.abc import Callable

import keras
import tensorflow as tf

from tfrobust.methods.batch import Result
from tfrobust.networks.outputs import OutputFormat, call_model
from tfrobust.utils.layer_utils import has_synchronized_layers
from tfrobust.utils.rng import StatelessRng


class StatelessNetwork:
    """Implements `methods.Network`, and collects the state updates of training passes.

    Attributes:
        updates: New values of non-trainable weights, such as BatchNorm's statistics.
        penalty: The sum of the losses that the layers add, regularizers among them.
    """

    def __init__(
        self,
        network: keras.Model,
        output: OutputFormat,
        averages: list[tuple[keras.Variable, tf.Variable]],
        rng: StatelessRng,
    ) -> None:
        self._network, self._output, self._averages = network, output, averages
        self.updates: list[tf.Tensor | None] = [None] * len(network.non_trainable_weights)
        self.penalty: tf.Tensor | float = 0.0
        weights = set(map(id, network.weights))
        # The other variables are the states of Dropout's and other layers' seed generators.
        generators = [v for v in network.variables if id(v) not in weights and v.shape == (2,)]
        self._seeds = [
            (state, tf.cast(rng.fold_in(index).seed & 0x3FFFFFFF, state.dtype))
            for index, state in enumerate(generators)
        ]

    def _compute_logits(self, x: tf.Tensor, training: bool) -> tf.Tensor:
        if self._is_skipped(x, training):
            if not training:
                return tf.zeros([0, self._output.classes])
            # BatchNorm fails on an empty batch. Unused rows keep the replicas' graphs alike.
            return self._compute_logits(tf.zeros([2, *x.shape[1:]]), training)[:0]
        return self._output.to_logits(call_model(self._network, x, training))

    def _is_skipped(self, x: tf.Tensor, training: bool) -> bool:
        return x.shape[0] == 0 and not (training and has_synchronized_layers(self._network))

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        with keras.StatelessScope(self._seeds):
            return self._compute_logits(x, training=False)

    def call_without_updates(self, x: tf.Tensor) -> tf.Tensor:
        with keras.StatelessScope(self._seeds):
            return self._compute_logits(x, training=True)

    def call_with_ema_weights(self, x: tf.Tensor) -> tf.Tensor:
        with keras.StatelessScope([*self._seeds, *self._averages]):
            return self._compute_logits(x, training=False)

    def apply_training(self, function: Callable[[keras.Model, OutputFormat], Result]) -> Result:
        # Within the scope, Keras reads a regularized weight from the mapping alone.
        regularized = [(w, w) for w in self._network.trainable_weights if w.regularizer]
        with keras.StatelessScope([*self._seeds, *regularized], collect_losses=True) as scope:
            result = function(self._network, self._output)
            self.penalty = sum(tf.cast(loss, tf.float32) for loss in self._network.losses)
        self.updates = list(map(scope.get_current_value, self._network.non_trainable_weights))
        return result

    def call_training(self, x: tf.Tensor) -> tf.Tensor:
        logits = self.apply_training(lambda *_: self._compute_logits(x, training=True))
        if self._is_skipped(x, training=True):
            pairs = zip(self._network.non_trainable_weights, self.updates, strict=True)
            self.updates = [None if new is None else tf.identity(old) for old, new in pairs]
        return logits
