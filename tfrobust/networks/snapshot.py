"""Copies of a network's weights. Not every model can be cloned."""

import contextlib
from collections.abc import Iterator

import keras
import tensorflow as tf

from tfrobust.networks.outputs import call_model
from tfrobust.networks.storage import attach_provenance, get_provenance


class Snapshot:
    """Calls `network` with the weights that it had at construction."""

    def __init__(self, network: keras.Model) -> None:
        self._network = network
        self._weights = [(w, tf.Variable(w.numpy(), trainable=False)) for w in network.weights]

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        with keras.StatelessScope(self._weights):
            return call_model(self._network, x)


@contextlib.contextmanager
def preserve_weights(model: keras.Model) -> Iterator[None]:
    """Restores `model`'s weights on exit, and with them its provenance."""
    weights, provenance = model.get_weights(), get_provenance(model)
    try:
        yield
    finally:
        model.set_weights(weights)
        attach_provenance(model, provenance)
