"""Virtual adversarial training (Miyato et al. 2018, arXiv 1704.03976)."""

import dataclasses
from typing import Any

import tensorflow as tf

from tfrobust import losses
from tfrobust.methods.base import Method
from tfrobust.methods.batch import Batch, Network, Term
from tfrobust.threats import Ball, ascent
from tfrobust.utils import rowwise
from tfrobust.utils.fields import define_option


@dataclasses.dataclass(frozen=True)
class Vat(Method):
    """L = CE(f(x), y) + α · KL(f(x) ‖ f(x + r)), with r from one power iteration and f(x) fixed."""

    threat: Ball
    alpha: float = define_option(
        1.0, "VAT's α: the weight of the divergence.", low=0, search="0.3:3"
    )
    xi: float = define_option(0.1, "VAT's ξ: the length of the finite difference.", low=1e-6)

    threat_type = Ball
    uses_unlabeled = True
    supports_half_precision = False  # The finite difference would underflow.

    def find_adversarial_inputs(self, network: Network, batch: Batch) -> Any:
        clean_logits = network.call_without_updates(batch.x)
        pseudo_labels = losses.predict_classes(batch.select_unlabeled(clean_logits))
        labels = tf.concat([batch.y, pseudo_labels], 0)
        region = self.threat.create_region(batch.x, self.get_epsilon_multiplier(batch, labels))
        noise = batch.rng.fold_in("start").normal(batch.x.shape[1:])
        # The divergence gives no direction to an edit, or to an adversary who wants a class missed.
        is_directed = not self.threat.is_continuous or self.attacked_class is not None

        def compute_objective(delta: tf.Tensor) -> tuple[tf.Tensor, tuple[()]]:
            logits = network.call_without_updates(region.add_unrounded_perturbation(delta))
            if is_directed:
                return losses.compute_log_odds(logits, labels), ()
            return losses.compute_kl_divergence(clean_logits, logits), ()

        start = self.xi * rowwise.normalize_l2(noise)
        gradient = ascent.compute_value_and_gradient(compute_objective, start).gradient
        delta = region.maximize_linear(gradient)
        return clean_logits, region.apply_perturbation(delta)

    def compute_loss_terms(self, network: Network, batch: Batch, result: Any) -> dict[str, Term]:
        clean_logits, x_adv = result
        labeled = losses.compute_cross_entropy(
            network.call_training(batch.select_labeled(batch.x)), batch.y
        )
        return {
            "labeled": batch.average_labeled(labeled),
            "stability": batch.average_all(
                losses.compute_kl_divergence(clean_logits, network.call_without_updates(x_adv)),
                self.alpha,
            ),
            **batch.log_pseudo_labels(tf.nn.softmax(batch.select_unlabeled(clean_logits))),
        }
