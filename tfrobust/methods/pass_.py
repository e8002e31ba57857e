"""PASS (Zhai et al. 2019, arXiv 1906.00555): equation 2 and Algorithm 1."""

import dataclasses
from typing import Any

import tensorflow as tf

from tfrobust import losses
from tfrobust.methods.base import BallMethod
from tfrobust.methods.batch import Batch, Network, Term
from tfrobust.utils.fields import define_option


@dataclasses.dataclass(frozen=True)
class Pass(BallMethod):
    """L = mean over labeled of max CE(f(x'), y) + λ · mean over unlabeled of max CE(f(x'), ŷ).

    ŷ is the network's current prediction for the clean input.
    """

    unlabeled_weight: float = define_option(
        0.3, "PASS's λ: the weight of the unlabeled term.", low=0, search="0.05:1"
    )

    uses_unlabeled = True

    def find_adversarial_inputs(self, network: Network, batch: Batch) -> Any:
        pseudo_labels = losses.predict_classes(network(batch.select_unlabeled(batch.x)))
        labels = tf.concat([batch.y, pseudo_labels], 0)
        return self.run_pgd_attack(network, batch, labels), labels

    def compute_loss_terms(self, network: Network, batch: Batch, result: Any) -> dict[str, Term]:
        x_adv, labels = result
        logits = network.call_training(x_adv)
        loss = losses.compute_cross_entropy(logits, labels)
        one_hot_labels = losses.encode_one_hot(batch.select_unlabeled(labels), logits)
        labeled_loss, unlabeled_loss = batch.select_labeled(loss), batch.select_unlabeled(loss)
        return {
            "labeled": batch.average_labeled(labeled_loss),
            "unlabeled": batch.average_unlabeled(unlabeled_loss, self.unlabeled_weight),
            **batch.log_pseudo_labels(one_hot_labels),
        }
