"""Robust self-training on a teacher's soft labels (after Carmon et al. 2019, arXiv 1905.13736)."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from tfrobust import losses
from tfrobust.methods.base import ATTACK_STEPS_HELP, Method
from tfrobust.methods.batch import Batch, Network, Term
from tfrobust.methods.trades import BETA_HELP, Trades
from tfrobust.networks.outputs import OutputFormat, call_model
from tfrobust.networks.snapshot import Snapshot
from tfrobust.threats import ascent
from tfrobust.utils.errors import InputError
from tfrobust.utils.fields import define_option

# Of the two-step attack, as fractions of the radius. With two steps of equal size, a network can
# learn to withstand those alone, and lose all robustness at a large radius.
_START_SCALE, _STEP_SIZES = 0.5, (1.43, 0.65)
# A network with a layer of this name has that many outputs there, after those of the classes.
FEATURE_LAYER_NAME, FEATURE_COUNT = "logits_and_features", 64
_FEATURE_WEIGHT = 2.0


@dataclasses.dataclass(frozen=True)
class TeacherMethod(Method):
    """A method that trains on the true labels and on a fixed teacher's.

    `teacher` is any classifier. It is not called, and may be None, where `mix` was given
    `teacher_logits`. `tfrobust.train` trains one first.
    """

    _: dataclasses.KW_ONLY
    teacher: Callable[..., Any] | None = dataclasses.field(default=None, repr=False)
    _teacher_format: OutputFormat | None = dataclasses.field(default=None, repr=False)
    temperature: float = define_option(
        0.5, "Divides the teacher's logits: lower gives harder labels.", low=1e-3, search="0.2:2"
    )

    uses_unlabeled = True
    stages = ("teacher", "student")

    @property
    def runs_user_code(self) -> bool:
        return super().runs_user_code or not self.suits_cpu_xla

    @property
    def suits_cpu_xla(self) -> bool:
        return self.teacher is None or isinstance(self.teacher, Snapshot)

    def adapt_to_data(self, sample: np.ndarray, classes: int) -> Self:
        if self.teacher is None:
            return self
        return dataclasses.replace(self, _teacher_format=OutputFormat.infer(self.teacher, sample))

    def compute_teacher_logits(self, batch: Batch) -> tf.Tensor:
        """Returns the teacher's logits for the unlabeled examples."""
        logits = batch.teacher_logits
        if logits is None and self.teacher is not None and self._teacher_format:
            outputs = call_model(self.teacher, batch.select_unlabeled(batch.x))
            logits = self._teacher_format.to_logits(outputs)
        if logits is None:
            raise InputError(
                f"{type(self).__name__} needs teacher=, a model, or mix(teacher_logits=). "
                "tfrobust.train trains a teacher itself."
            )
        if logits.shape[1] != batch.classes:
            raise InputError(
                f"The teacher has {logits.shape[1]} classes and the network has {batch.classes}; "
                "they must be equal."
            )
        return logits

    def compute_targets(self, batch: Batch) -> tf.Tensor:
        """Returns a distribution over the classes for each example: its label, or the teacher's."""
        targets = tf.one_hot(batch.y, batch.classes)
        if batch.global_sizes[1]:
            soft_labels = tf.nn.softmax(self.compute_teacher_logits(batch) / self.temperature)
            targets = tf.concat([targets, soft_labels], 0)
        return targets


@dataclasses.dataclass(frozen=True)
class SelfTraining(TeacherMethod, Trades):
    """PGD training, or with β > 0 TRADES, on the true labels and on a fixed teacher's.

    With β = 0, a network that has outputs for them also learns the teacher's features.
    """

    _: dataclasses.KW_ONLY
    attack_steps: int = define_option(3, ATTACK_STEPS_HELP, low=1)
    beta: float = define_option(0.0, BETA_HELP, low=0)
    overshoot: float = define_option(
        1.1, "The training radius, as a multiple of --epsilon.", low=0, search="0.9:1.5"
    )

    init_noise_scale = 0.3

    def find_adversarial_inputs(self, network: Network, batch: Batch) -> Any:
        targets = self.compute_targets(batch)
        batch = dataclasses.replace(
            batch, epsilon_multiplier=self.overshoot * batch.epsilon_multiplier
        )
        attack = self.maximize_divergence if self.beta else self.run_pgd_attack
        has_default_steps = self.attack_steps == len(_STEP_SIZES) and self.step_size is None
        if has_default_steps and not self.beta and self.threat.is_continuous:
            attack = self._run_two_step_attack
        return attack(network, batch, losses.predict_classes(targets)), targets

    def _run_two_step_attack(self, network: Network, batch: Batch, labels: tf.Tensor) -> tf.Tensor:
        region = self.threat.create_region(batch.x, self.get_epsilon_multiplier(batch, labels))
        delta, _ = ascent.run_ascent(
            lambda d: (losses.compute_log_odds(network(region.add_perturbation(d)), labels), ()),
            _START_SCALE * region.sample_start(batch.rng.fold_in("start")),
            len(_STEP_SIZES),
            lambda t, current, _: (
                region.take_step(t, current.delta, current.gradient, tf.gather(_STEP_SIZES, t)),
                (),
            ),
        )
        return region.apply_perturbation(delta)

    def compute_loss_terms(self, network: Network, batch: Batch, result: Any) -> dict[str, Term]:
        x_adv, targets = result
        logs = batch.log_pseudo_labels(batch.select_unlabeled(targets))
        if self.beta:
            return super().compute_loss_terms(network, batch, result) | logs
        if batch.teacher_features is None:
            logits = network.call_training(x_adv)
        else:
            outputs = network.apply_training(lambda model, _: _call_feature_layer(model, x_adv))
            logits, features = outputs[:, : batch.classes], outputs[:, batch.classes :]
            features = tf.math.l2_normalize(batch.select_unlabeled(features), 1)
            distances = 1 - tf.reduce_sum(features * batch.teacher_features, 1)
            logs["features"] = batch.average_unlabeled(distances, _FEATURE_WEIGHT)
        loss = losses.compute_cross_entropy(logits, targets)
        return {"adversarial": batch.average_all(loss), **logs}


def _call_feature_layer(model: keras.Model, x: tf.Tensor) -> tf.Tensor:
    truncated = keras.Model(model.input, model.get_layer(FEATURE_LAYER_NAME).output)
    return call_model(truncated, x, training=True)
