"""The teacher of self-training: a relative of FixMatch (Sohn et al. 2020, arXiv 2001.07685)."""

import dataclasses
from typing import Any

import tensorflow as tf

from tfrobust import losses
from tfrobust.data.augmentation import Augmentation
from tfrobust.methods.base import Method
from tfrobust.methods.batch import Batch, Network, Term


@dataclasses.dataclass(frozen=True)
class Consistency(Method):
    """Trains on distorted unlabeled inputs, with the EMA weights' predictions as pseudo-labels.

    Pseudo-labels below `threshold` confidence are masked. They are not aligned to the labeled
    class distribution, from which the unlabeled one may differ.
    """

    distortion: Augmentation
    threshold: float = 0.9

    uses_unlabeled = True

    def find_adversarial_inputs(self, network: Network, batch: Batch) -> Any:
        logits = network.call_with_ema_weights(batch.select_unlabeled(batch.x))
        distorted = self.distortion(batch.x, batch.rng.fold_in("distortion"))
        views = tf.concat([batch.select_labeled(batch.x), batch.select_unlabeled(distorted)], 0)
        return views, tf.nn.softmax(logits)

    def compute_loss_terms(self, network: Network, batch: Batch, result: Any) -> dict[str, Term]:
        views, probabilities = result
        labels = tf.concat([batch.y, losses.predict_classes(probabilities)], 0)
        loss = losses.compute_cross_entropy(network.call_training(views), labels)
        confident_mask = tf.cast(tf.reduce_max(probabilities, -1) >= self.threshold, tf.float32)
        return {
            "labeled": batch.average_labeled(batch.select_labeled(loss)),
            "unlabeled": batch.average_unlabeled(confident_mask * batch.select_unlabeled(loss)),
            "confident_share": batch.average_unlabeled(confident_mask, 0.0),
            **batch.log_pseudo_labels(probabilities),
        }
