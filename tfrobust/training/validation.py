"""A PGD-10 estimate of robustness, for validation during training."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfrobust import losses
from tfrobust.data.indexed_array import IndexedArray
from tfrobust.networks.outputs import OutputFormat, call_model
from tfrobust.threats import Ball, StructuredThreat, Threat, ascent
from tfrobust.utils import hardware
from tfrobust.utils.layer_utils import supports_xla
from tfrobust.utils.rng import StatelessRng

_ATTACK_STEPS = 10
_VALUES_PER_BATCH = 200_000


class ValidationMetrics(NamedTuple):
    """Per-example results. `stable` is true where PGD did not change the prediction."""

    labels: np.ndarray
    predictions: np.ndarray
    stable: np.ndarray
    loss: np.ndarray
    adversarial: np.ndarray

    @property
    def correct(self) -> np.ndarray:
        return self.predictions == self.labels

    @property
    def robust(self) -> np.ndarray:
        return self.stable & self.correct

    def compute_logs(self, sample_weight: np.ndarray | None = None) -> dict[str, float]:
        values = {"loss": self.loss, "accuracy": self.correct, "robust_accuracy": self.robust}
        return {name: float(np.average(v, weights=sample_weight)) for name, v in values.items()}


class ValidationAttack:
    """Attacks the predictions of `network`, with its current weights. It is traced once."""

    def __init__(self, network: keras.Model, threat: Threat) -> None:
        self._network, self._threat = network, threat
        self._traced_attack: Callable[..., Any] | None = None

    def run(self, x: np.ndarray, labels: np.ndarray) -> ValidationMetrics:
        """`labels` are class indices, or -1 for unlabeled."""
        x, labels = self._threat.convert_inputs(x).numpy(), np.asarray(labels, np.int32)
        if self._traced_attack is None:
            self._output = OutputFormat.infer(self._network, x[:8])
            signature = [tf.TensorSpec([None, *x.shape[1:]]), tf.TensorSpec([None], tf.int32)]
            uses_xla = hardware.has_gpu() and supports_xla(self._network, x[:8])
            self._traced_attack = tf.function(
                self._attack_batch, signature, autograph=False, jit_compile=uses_xla
            )
        batch_size = max(_VALUES_PER_BATCH // x[0].size, 8)
        batches = np.array_split(np.arange(len(x)), -(-len(x) // batch_size))
        results = [self._traced_attack(x[indices], labels[indices]) for indices in batches]
        return ValidationMetrics(labels, *map(np.concatenate, zip(*results, strict=True)))

    def _compute_logits(self, x: tf.Tensor) -> tf.Tensor:
        return self._output.to_logits(call_model(self._network, x))

    def _attack_batch(self, x: tf.Tensor, labels: tf.Tensor) -> tuple[tf.Tensor, ...]:
        threat, logits = self._threat, self._compute_logits(x)
        predictions = losses.predict_classes(logits)
        if isinstance(threat, StructuredThreat):
            x_adv = threat.find_worst_inputs(self._network, x, tf.constant(threat.radius))
        else:
            x_adv = self._run_ascent(x, predictions)
        stable = losses.predict_classes(self._compute_logits(x_adv)) == predictions
        return predictions, stable, losses.compute_cross_entropy(logits, labels), x_adv

    def _run_ascent(self, x: tf.Tensor, predictions: tf.Tensor) -> tf.Tensor:
        threat, region = self._threat, self._threat.create_region(x)
        loss = losses.compute_log_odds if isinstance(threat, Ball) else losses.compute_cross_entropy
        start = region.sample_start(StatelessRng(tf.constant([0, 0]), tf.shape(x)[0]))
        steps = _ATTACK_STEPS if threat.radius else 0
        delta = ascent.maximize_in_region(
            lambda x: loss(self._compute_logits(x), predictions), region, start, steps, 0.25
        )
        return region.apply_perturbation(delta)


def compute_logits(
    model: Callable[..., Any], threat: Threat, x: np.ndarray | IndexedArray
) -> np.ndarray:
    """Returns the outputs of a model that outputs logits."""
    size = max(_VALUES_PER_BATCH // math.prod(x.shape[1:]), 8)
    batches = (threat.convert_inputs(x[start : start + size]) for start in range(0, len(x), size))
    return np.concatenate([np.float32(call_model(model, batch)) for batch in batches])


def predict_classes(model: Callable[..., Any], threat: Threat, x: np.ndarray) -> np.ndarray:
    return compute_logits(model, threat, x).argmax(1)
