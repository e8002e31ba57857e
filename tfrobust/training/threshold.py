"""A detector's threshold: set on held-out training data, and stored in the output layer's bias.

The score of an input is the attacked class's logit minus the largest other one. The network
predicts that class where the score is positive, so shifting the bias applies a threshold.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from scipy import stats

from tfrobust import losses
from tfrobust.data import Examples, Splits
from tfrobust.data.indexed_array import IndexedArray
from tfrobust.data.splits import withhold_examples
from tfrobust.networks.outputs import call_model
from tfrobust.threats import Threat
from tfrobust.training import negative_quantile
from tfrobust.utils.errors import InputError
from tfrobust.utils.layer_utils import get_leaf_layers

_MAX_HELD_OUT_FRACTION = 0.2
# Expected counts of held-out false positives: the aim, and the least that needs no unlabeled rows.
_TARGET_ERROR_COUNT, _MIN_ERROR_COUNT = 20, 5
_MAX_TRAINING_SAMPLE, _SHIFT_P_VALUE = 2000, 0.01


class Threshold(NamedTuple):
    """`value` is on the scale of the scores before the shift. `note` is for the report."""

    value: float
    note: str


def hold_out_examples(splits: Splits, false_positive_rate: float, seed: int) -> Splits:
    """Withholds up to a fifth of the labels, or of a table's larger pool, for the threshold."""
    target_count = _TARGET_ERROR_COUNT / false_positive_rate
    labeled, validation = splits.labeled, splits.validation
    label_count, pool_count = (
        max(int(min(target_count, _MAX_HELD_OUT_FRACTION * (len(used) + len(held))) - len(held)), 0)
        for used, held in ((labeled, validation), (splits.pool, splits.held_out))
    )
    has_enough_labels = (label_count + len(validation)) * false_positive_rate > 2 * _MIN_ERROR_COUNT
    if splits.modality.can_weight_pool and pool_count > label_count and not has_enough_labels:
        label_count = 0
    else:
        pool_count = 0
    return withhold_examples(splits, label_count, pool_count, seed)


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


def _score_inputs(
    network: keras.Model, threat: Threat, class_index: int, x: IndexedArray
) -> np.ndarray:
    scores = [
        _compute_scores(network, threat.convert_inputs(x[start : start + 256]), class_index)
        for start in range(0, len(x), 256)
    ]
    return np.concatenate([np.zeros(0), *scores])


class _Scores(NamedTuple):
    negative: np.ndarray
    positive: np.ndarray


def _extrapolate_threshold(held_out: _Scores, labeled: _Scores, rate: float) -> float:
    """Returns the lower of two conservative estimates from few `held_out` scores.

    `labeled` also has training examples. They score too well, so they may only raise an estimate.
    """
    samples = [sample for sample in (held_out.negative, labeled.negative) if len(sample)]
    value = max(negative_quantile.compute_normal_limit(sample, rate) for sample in samples)
    if all(map(len, held_out)):
        recall = negative_quantile.estimate_safe_recall(*held_out, rate)
        value = min(value, np.quantile(labeled.positive, 1 - recall, method="higher"))
    return float(
        max(value, *(np.quantile(sample, 1 - rate, method="higher") for sample in samples))
    )


def _estimate_threshold(
    score_inputs: Callable[[IndexedArray], np.ndarray],
    splits: Splits,
    class_index: int,
    rate: float,
    seed: int,
) -> tuple[float, str]:
    """Returns the threshold, and the end of a sentence that says what it was set on."""
    rng = np.random.default_rng(seed)
    select_quantile = functools.partial(negative_quantile.select_quantile, rate=rate, rng=rng)

    def score_examples(examples: Examples, max_count: int | None = None) -> _Scores:
        masks = examples.y != class_index, examples.y == class_index
        samples = (rng.permutation(np.flatnonzero(mask))[:max_count] for mask in masks)
        return _Scores(*(score_inputs(examples.x.select(indices)) for indices in samples))

    held_out = score_examples(splits.validation)
    source = f"{len(held_out.negative):,} held-out labeled examples of other classes"
    if (value := select_quantile(held_out.negative)) is not None:
        return value, f"{source}."
    training = score_examples(splits.labeled, _MAX_TRAINING_SAMPLE)
    labeled = _Scores(*map(np.append, held_out, training))
    pool_scores, pool_bound = score_inputs(splits.held_out), None
    pool_source = f"{len(pool_scores):,} held-out unlabeled examples"
    # Positives can only raise the pool's scores above those of the labeled negatives.
    if len(pool_scores) and (
        stats.mannwhitneyu(pool_scores, labeled.negative, alternative="less").pvalue
        < _SHIFT_P_VALUE
    ):
        source += " and the training labels; the unlabeled examples score lower, and were not used"
    elif not splits.modality.can_weight_pool:
        pool_bound = select_quantile(pool_scores)  # Its positives can only raise the bound.
    elif len(pool_scores):
        source += f" and {pool_source}, weighted by their estimated probability of another class"
        draws = splits.modality.sample_pool_weights(splits, class_index, seed)
        is_negative = rng.random(len(pool_scores)) < next(draws)
        weight_draws = (np.append(np.ones(len(held_out.negative)), draw) for draw in draws)
        scores = np.append(held_out.negative, pool_scores)
        if (value := select_quantile(scores, weight_draws=weight_draws)) is not None:
            return value, f"{source}."
        held_out = _Scores(
            *map(np.append, held_out, (pool_scores[is_negative], pool_scores[~is_negative]))
        )
    value = _extrapolate_threshold(held_out, labeled, rate)
    if pool_bound is not None and pool_bound < value:
        return pool_bound, f"{pool_source}, all counted as other classes."
    return value, (
        f"{source}. That rate is not guaranteed without about {3 / rate:,.0f} held-out examples of "
        "other classes, so the threshold is extrapolated. The true rate may be higher, or far "
        "lower at a cost in recall. Add labels of the other classes."
    )


def validate_threshold_data(splits: Splits, class_index: int) -> None:
    has_unlabeled_rows = splits.modality.can_weight_pool and len(splits.held_out)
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
    """Shifts the bias of `network` in place, so that its predictions keep `false_positive_rate`."""
    score_inputs = functools.partial(_score_inputs, network, threat, class_index)
    value, source = _estimate_threshold(
        score_inputs, splits, class_index, false_positive_rate, seed
    )
    value += 1e-4 * max(abs(value), 1)  # Tied scores stay below it in float32.
    sample = threat.convert_inputs(splits.labeled.x[:8]).numpy()
    bias, change = find_score_bias(network, sample, class_index)
    bias.assign(bias.numpy() - value * change)
    return Threshold(
        value,
        f"The threshold for --false_positive_rate={false_positive_rate:g} was set on {source}",
    )
