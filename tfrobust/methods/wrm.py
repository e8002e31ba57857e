"""Wasserstein robust training (Sinha et al. 2018, arXiv 1710.10571): the SSDRL paper's DRL."""

import dataclasses
from typing import Any, NamedTuple

import tensorflow as tf

from tfrobust import losses
from tfrobust.methods.base import ATTACK_STEPS_HELP, Method
from tfrobust.methods.batch import Batch, Network, Term
from tfrobust.threats import Wasserstein, ascent
from tfrobust.utils.fields import define_option


class Transport(NamedTuple):
    """The perturbed input of each (input, label) pair, and its transport cost."""

    x: tf.Tensor
    labels: tf.Tensor
    cost: tf.Tensor
    penalty: tf.Tensor

    def compute_phi(self, logits: tf.Tensor) -> tf.Tensor:
        return losses.compute_cross_entropy(logits, self.labels) - self.penalty


@dataclasses.dataclass(frozen=True)
class Wrm(Method):
    """L = mean over labeled of φ(x, y), where φ(x, y) = max CE(f(x'), y) - γ‖x' - x‖²."""

    threat: Wasserstein
    _: dataclasses.KW_ONLY
    attack_steps: int = define_option(5, ATTACK_STEPS_HELP, low=1)

    threat_type = Wasserstein

    def compute_transport(
        self, network: Network, batch: Batch, x: tf.Tensor, labels: tf.Tensor
    ) -> Transport:
        region = self.threat.create_region(x, self.get_epsilon_multiplier(batch, labels))
        delta = region.sample_start(batch.rng)
        if tf.is_tensor(self.threat.radius) or self.threat.radius:
            delta = ascent.maximize_in_region(
                lambda x: losses.compute_cross_entropy(network(x), labels),
                region,
                delta,
                self.attack_steps,
            )
        cost, penalty = region.compute_cost(delta), region.compute_penalty(delta)
        return Transport(region.apply_perturbation(delta), labels, cost, penalty)

    def find_adversarial_inputs(self, network: Network, batch: Batch) -> Any:
        return self.compute_transport(network, batch, batch.x, batch.y)

    def compute_loss_terms(self, network: Network, batch: Batch, transport: Any) -> dict[str, Term]:
        phi = transport.compute_phi(network.call_training(transport.x))
        return {
            "labeled": batch.average_labeled(phi),
            "transport_cost": batch.average_labeled(transport.cost, 0.0),
        }
