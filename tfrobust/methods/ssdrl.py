"""SSDRL and F-SSDRL (Najafi et al. 2019, arXiv 1905.13021): equations 3 and 4, Algorithm 1."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfrobust import losses
from tfrobust.methods.batch import Batch, Network, Term
from tfrobust.methods.wrm import Transport, Wrm
from tfrobust.utils import hardware
from tfrobust.utils.errors import InputError
from tfrobust.utils.fields import define_option

_SKIPPED_PHI = 1e9  # the φ of a skipped label, whose softmin weight is zero


class _SearchResult(NamedTuple):
    transport: Transport  # the labeled examples, and then pairs of an unlabeled one and a label
    labels: tf.Tensor  # a row for each unlabeled example, its likeliest label first
    pairs: tf.Tensor  # each perturbed pair's row and column in `labels`
    included_mask: tf.Tensor  # like `labels`: false where the label is skipped

    def scatter_pairs(self, batch: Batch, values: tf.Tensor) -> tf.Tensor:
        return tf.scatter_nd(self.pairs, batch.select_unlabeled(values), self.labels.shape)


@dataclasses.dataclass(frozen=True)
class Ssdrl(Wrm):
    """L = mean over labeled of φ(x, y) + mean over unlabeled of softmin over y of φ(x, y)."""

    softmin_lambda: float = define_option(
        -1.0,
        "SSDRL's λ. Negative is optimistic (-inf takes the best label), 0 averages, positive is "
        "pessimistic.",
        infinite=True,
        search="-30:3",
    )
    stream_weights: str = define_option(
        "equal",
        "How the labeled and unlabeled means are weighted: 1:1 as in the authors' code, or by the "
        "data set's labeled fraction as in equation 3.",
        choices=("equal", "supervision_ratio"),
    )
    skip_below: float = define_option(
        0.002,
        "Skip a label whose weight in the softmin is bounded below this; 0 tries every label.",
        low=0,
        high=1,
    )

    uses_unlabeled = True

    @property
    def _skips_labels(self) -> bool:
        return self.skip_below > 0 and (
            tf.is_tensor(self.softmin_lambda) or self.softmin_lambda < 0
        )

    @property
    def suits_cpu_xla(self) -> bool:
        return not self._skips_labels  # Skipping labels, which needs dynamic shapes, is faster.

    def get_candidate_count(self, classes: int) -> int:
        return classes

    def find_adversarial_inputs(self, network: Network, batch: Batch) -> _SearchResult:
        x_unlabeled, k = batch.select_unlabeled(batch.x), self.get_candidate_count(batch.classes)
        log_p, labels = tf.math.top_k(tf.nn.log_softmax(network(x_unlabeled)), k)
        row_count, labeled_count = x_unlabeled.shape[0], batch.y.shape[0]
        pairs = tf.constant(np.indices((k, row_count))[::-1].reshape(2, -1).T, tf.int64)
        included_mask = tf.ones_like(labels, tf.bool)

        def perturb_pairs(pairs: tf.Tensor, labeled_count: int) -> Transport:
            x = tf.concat([batch.x[:labeled_count], tf.gather(x_unlabeled, pairs[:, 0])], 0)
            y = tf.concat([batch.y[:labeled_count], tf.gather_nd(labels, pairs)], 0)
            return self.compute_transport(network, batch, x, y)

        if not (self._skips_labels and batch.allows_dynamic_shapes and row_count):
            return _SearchResult(perturb_pairs(pairs, labeled_count), labels, pairs, included_mask)
        top_pairs, other_pairs = pairs[:row_count], pairs[row_count:]
        top_transport = perturb_pairs(top_pairs, labeled_count)
        unlabeled_transport = Transport(*map(batch.select_unlabeled, top_transport))
        top_phi = unlabeled_transport.compute_phi(network(unlabeled_transport.x))
        # δ = 0 is feasible, so φ ≥ -log p, and a weight is at most exp(λ(-log p - top_phi)).
        negative_lambda = tf.minimum(losses.clip_lambda(self.softmin_lambda), 0.0)
        max_log_weights = negative_lambda * (-log_p[:, 1:] - top_phi[:, None])
        relevant_mask = max_log_weights >= math.log(self.skip_below)
        indices = hardware.get_padded_indices(tf.gather_nd(relevant_mask, other_pairs - [0, 1]))
        other_pairs = tf.gather(other_pairs, indices)
        columns = zip(top_transport, perturb_pairs(other_pairs, 0), strict=True)
        transport = Transport(*(tf.concat(column, 0) for column in columns))
        pairs = tf.concat([top_pairs, other_pairs], 0)
        included_mask = tf.concat([included_mask[:, :1], relevant_mask], 1)
        return _SearchResult(transport, labels, pairs, included_mask)

    def _get_stream_weights(self, batch: Batch) -> tuple[float | tf.Tensor, float | tf.Tensor]:
        if self.stream_weights == "equal":
            return 1.0, 1.0
        if batch.labeled_fraction is None:
            raise InputError(
                "stream_weights='supervision_ratio' needs the sizes of both data sets. State them "
                "with dataset.apply(tf.data.experimental.assert_cardinality(size))."
            )
        return batch.labeled_fraction, 1 - batch.labeled_fraction

    def compute_loss_terms(self, network: Network, batch: Batch, result: Any) -> dict[str, Term]:
        logits, cost = network.call_training(result.transport.x), result.transport.cost
        phi = result.transport.compute_phi(logits)
        pair_phi = tf.where(result.included_mask, result.scatter_pairs(batch, phi), _SKIPPED_PHI)
        finite_lambda = losses.clip_lambda(self.softmin_lambda)
        label_weights = tf.stop_gradient(tf.nn.softmax(finite_lambda * pair_phi))
        unlabeled_cost = tf.reduce_sum(label_weights * result.scatter_pairs(batch, cost), 1)
        cost = tf.concat([batch.select_labeled(cost), unlabeled_cost], 0)
        softmin = losses.compute_softmin(pair_phi, self.softmin_lambda)
        one_hot_labels = losses.encode_one_hot(result.labels, logits)
        labeled_weight, unlabeled_weight = self._get_stream_weights(batch)
        return {
            "labeled": batch.average_labeled(batch.select_labeled(phi), labeled_weight),
            "unlabeled": batch.average_unlabeled(softmin, unlabeled_weight),
            "transport_cost": batch.average_all(cost, 0.0),
            **batch.log_pseudo_labels(tf.reduce_sum(label_weights[..., None] * one_hot_labels, 1)),
        }


@dataclasses.dataclass(frozen=True)
class FastSsdrl(Ssdrl):
    """SSDRL over each unlabeled example's `top_k` likeliest labels only."""

    top_k: int = define_option(
        1, "F-SSDRL's k: the labels tried for each unlabeled example.", low=1
    )

    @property
    def _skips_labels(self) -> bool:
        return self.top_k > 1 and super()._skips_labels

    def get_candidate_count(self, classes: int) -> int:
        if self.top_k > classes:
            raise InputError(f"top_k must be at most the class count {classes}; got {self.top_k}.")
        return self.top_k
