"""Pseudo-Label (Lee 2013), as the SSDRL paper runs it: no ramp and no threshold."""

import dataclasses

import tensorflow as tf

from tfrobust import losses
from tfrobust.methods.base import Method
from tfrobust.methods.batch import Batch, Network, Term
from tfrobust.threats import Linf, Threat


@dataclasses.dataclass(frozen=True)
class PseudoLabel(Method):
    """L = mean over labeled of CE(f(x), y) + mean over unlabeled of CE(f(x), argmax f(x))."""

    threat: Threat = dataclasses.field(default_factory=lambda: Linf(0.0))

    uses_unlabeled = True

    def compute_loss_terms(self, network: Network, batch: Batch, result: None) -> dict[str, Term]:
        logits = network.call_training(batch.x)
        pseudo_labels = losses.predict_classes(batch.select_unlabeled(logits))
        loss = losses.compute_cross_entropy(logits, tf.concat([batch.y, pseudo_labels], 0))
        return {
            "labeled": batch.average_labeled(batch.select_labeled(loss)),
            "unlabeled": batch.average_unlabeled(batch.select_unlabeled(loss)),
            **batch.log_pseudo_labels(losses.encode_one_hot(pseudo_labels, logits)),
        }
