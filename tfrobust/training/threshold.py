"""A detector's threshold: set on held-out training data, and stored in the output layer's bias.

The score of an input is the attacked class's logit minus the largest other one. The network
predicts that class where the score is positive, so shifting the bias applies a threshold.
"""

import dataclasses
import math
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from scipy import special

from tfrobust import losses
from tfrobust.data import Examples, Splits
from tfrobust.data.indexed_array import IndexedArray
from tfrobust.data.labels import split_stratified
from tfrobust.networks.outputs import call_model
from tfrobust.threats import Threat
from tfrobust.training.teachers.ensemble import TableEnsemble
from tfrobust.utils.errors import InputError
from tfrobust.utils.layer_utils import get_leaf_layers

_MAX_HELD_OUT_FRACTION = 0.2
# Expected counts of held-out false positives: the aim, and the least that needs no unlabeled rows.
_TARGET_ERROR_COUNT, _MIN_ERROR_COUNT = 20, 5


class Threshold(NamedTuple):
    """`value` is on the scale of the scores before the shift. `note` is for the report."""

    value: float
    note: str


def hold_out_examples(splits: Splits, false_positive_rate: float, seed: int) -> Splits:
    """Withholds up to a fifth of the labels, or of a table's larger pool, for the threshold."""
    rng, target_count = np.random.default_rng(seed), _TARGET_ERROR_COUNT / false_positive_rate
    labeled, validation = splits.labeled, splits.validation
    label_count, pool_count = (
        max(int(min(target_count, _MAX_HELD_OUT_FRACTION * (len(used) + len(held))) - len(held)), 0)
        for used, held in ((labeled, validation), (splits.pool, splits.held_out))
    )
    has_enough_labels = (label_count + len(validation)) * false_positive_rate > 2 * _MIN_ERROR_COUNT
    if splits.schema.table is not None and pool_count > label_count and not has_enough_labels:
        label_count = 0
    else:
        pool_count = 0
    kept_count = max(len(labeled) - label_count, len(splits.schema.classes))
    kept, moved = split_stratified(labeled.y, np.arange(len(labeled)), kept_count, rng)
    moved_pool, kept_pool = map(np.sort, np.split(rng.permutation(len(splits.pool)), [pool_count]))
    withheld = labeled.select(moved)
    kept_inputs = np.append(kept, len(labeled) + kept_pool)
    input_groups, label_arrays = splits.fingerprint_parts
    return dataclasses.replace(
        splits,
        labeled=labeled.select(kept),
        validation=Examples(
            validation.x + withheld.x,
            np.append(validation.y, withheld.y),
            np.append(validation.index, withheld.index),
            np.append(validation.names, withheld.names),
        ),
        pool=splits.pool.select(kept_pool),
        held_out=splits.held_out + splits.pool.select(moved_pool),
        input_paths=None if splits.input_paths is None else splits.input_paths[kept_inputs],
        fingerprint_parts=(input_groups, [*label_arrays, kept_inputs]),
    )


def _compute_scores(network: keras.Model, x: tf.Tensor, class_index: int) -> np.ndarray:
    logits = tf.cast(call_model(network, x), tf.float32)
    return -losses.compute_margin(logits, tf.fill([len(x)], class_index)).numpy()


def find_score_bias(
    network: keras.Model, sample: np.ndarray, class_index: int
) -> tuple[keras.Variable, np.ndarray]:
    """Returns the output layer's bias, and the change of it that adds 1 to every score."""
    biases = [getattr(layer, "bias", None) for layer in get_leaf_layers(network)]
    x = tf.constant(sample[:8])
    scores = _compute_scores(network, x, class_index)
    for bias in [bias for bias in biases if bias is not None][::-1]:
        value = bias.numpy()
        # A single output is the logit of class 1.
        is_single = value.size == 1
        change = np.where(is_single, 2 * class_index - 1, np.arange(value.size) == class_index)
        change = change.reshape(value.shape).astype(value.dtype)
        bias.assign(value + change)
        increase = _compute_scores(network, x, class_index) - scores
        bias.assign(value)
        if np.allclose(increase, 1, atol=0.05):
            return bias, change
    raise InputError(
        "--attacked_class stores its threshold in the bias of the output layer, and --network has "
        "none. End it with a Dense layer that has use_bias=True."
    )


def select_threshold(scores: np.ndarray, weights: np.ndarray, false_positive_rate: float) -> float:
    """Returns a threshold that the score of a new negative exceeds at `false_positive_rate`.

    `weights` are the examples' probabilities of being negative. With weights of 0 and 1, this is
    the split-conformal quantile: at most floor(rate · (n + 1)) - 1 of n negatives score higher.
    """
    order = np.argsort(-scores)
    max_weight = max(false_positive_rate * (weights.sum() + 1) - 1, 0)
    index = np.searchsorted(np.cumsum(weights[order]), max_weight + 1e-9, "right")
    threshold = float(scores[order[min(index, len(order) - 1)]])
    return threshold + 1e-4 * max(abs(threshold), 1)  # Tied scores stay below it in float32.


def _estimate_negative_probabilities(splits: Splits, class_index: int, seed: int) -> np.ndarray:
    """Returns, for each row of `splits.held_out`, the calibrated probability of another class."""
    labeled, class_count = splits.labeled, len(splits.schema.classes)
    ensemble = TableEnsemble(labeled.x, labeled.y, splits.pool, class_count, seed)
    probabilities = np.stack(list(ensemble.predict_probabilities(splits.held_out).values()))
    logits = ensemble.fit_calibration().compute_logits(probabilities)
    return 1 - special.softmax(logits, 1)[:, class_index]


def validate_threshold_data(splits: Splits, class_index: int) -> None:
    has_unlabeled_rows = splits.schema.table is not None and len(splits.held_out)
    if not has_unlabeled_rows and np.all(splits.validation.y == class_index):
        raise InputError(
            "--attacked_class needs held-out examples of the other classes to set its threshold, "
            f"and {len(splits.labeled)} labels leave none. Add labels."
        )


def apply_threshold(
    network: keras.Model,
    splits: Splits,
    threat: Threat,
    class_index: int,
    false_positive_rate: float,
    seed: int,
) -> Threshold:
    """Shifts the bias of `network` in place, so that its predictions have `false_positive_rate`.

    Where the held-out labels are too few, a table's held-out unlabeled rows count too, each by its
    probability of being negative.
    """
    x: IndexedArray = splits.validation.x
    weights = (splits.validation.y != class_index).astype(float)
    source = f"{weights.sum():,.0f} held-out labeled examples of other classes"
    has_few_labels = weights.sum() * false_positive_rate < _MIN_ERROR_COUNT
    if has_few_labels and splits.schema.table is not None and len(splits.held_out):
        x += splits.held_out
        weights = np.append(weights, _estimate_negative_probabilities(splits, class_index, seed))
        source += (
            f" and {len(splits.held_out):,} held-out unlabeled rows, weighted by their estimated "
            "probability of another class"
        )
    chunks = map(threat.convert_inputs, x.iter_chunks())
    scores = np.concatenate(
        [
            _compute_scores(network, chunk[start : start + 256], class_index)
            for chunk in chunks
            for start in range(0, len(chunk), 256)
        ]
    )
    value = select_threshold(scores, weights, false_positive_rate)
    bias, change = find_score_bias(network, threat.convert_inputs(x[:8]).numpy(), class_index)
    bias.assign(bias.numpy() - value * change)
    note = f"The threshold for --false_positive_rate={false_positive_rate:g} was set on {source}."
    if (weights.sum() + 1) * false_positive_rate < 1:
        note += (
            f" That rate needs {math.ceil(1 / false_positive_rate) - 1:,} such examples; expect "
            f"about {1 / (weights.sum() + 1):.1%}."
        )
    return Threshold(value, note)
