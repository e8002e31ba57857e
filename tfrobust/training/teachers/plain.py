"""Models without a defence, which a report compares with and which calibrate the student."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from scipy import special
from sklearn import exceptions, linear_model

from tfrobust.data import Augmentation, Splits
from tfrobust.data.indexed_array import CHUNK_VALUE_COUNT, IndexedArray
from tfrobust.data.labels import has_rare_class, split_stratified
from tfrobust.networks.outputs import call_model
from tfrobust.threats import Ball
from tfrobust.training.validation import compute_logits
from tfrobust.utils.rng import StatelessRng

DISTORTION_LABEL_WEIGHT = 100
_DISTORTION_COUNT, _PRIOR_STEPS = 4, 20


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlainModel:
    """A classifier of the student's inputs, from the same labels.

    Attributes:
        name: A noun phrase for the report.
        model: Anything that `tfrobust.evaluate` takes.
        estimate_probabilities: Returns the best available (examples, classes) probabilities, which
            need not be those of `model`.
        label_weight: The number of held-out labels that those estimates are worth.
        max_example_count: The most test examples that it classifies; None for all.
        max_attacked_count: The most that are attacked.
    """

    name: str
    model: object
    estimate_probabilities: Callable[[IndexedArray], np.ndarray]
    label_weight: float
    max_example_count: int | None = None
    max_attacked_count: int = 200


@contextlib.contextmanager
def ignore_fit_warnings() -> Iterator[None]:
    """Silences what scikit-learn says of few labels and few iterations."""
    with warnings.catch_warnings(action="ignore", category=exceptions.ConvergenceWarning):
        warnings.filterwarnings("ignore", "The number of unique classes")
        yield


def fit_linear_model(splits: Splits, ball: Ball) -> Callable[[tf.Tensor], tf.Tensor]:
    """Returns the logits function of a logistic regression on the flattened labeled inputs."""
    labels, feature_count = splits.labeled.y, int(np.prod(splits.inputs.shape[1:]))
    count = max(CHUNK_VALUE_COUNT // feature_count, len(splits.classes))
    indices, _ = split_stratified(labels, np.arange(len(labels)), count, np.random.default_rng(0))
    x = ball.convert_inputs(splits.labeled.x[indices]).numpy().reshape(len(indices), -1)
    mean, deviation = x.mean(0), np.float32(x.std() or 1)
    with ignore_fit_warnings():
        regression = linear_model.LogisticRegression(C=0.1, max_iter=50)
        regression.fit((x - mean) / deviation, labels[indices])
    kernel = np.asarray(regression.coef_.T / deviation, np.float32)
    bias = np.asarray(regression.intercept_, np.float32)
    if len(bias) == 1:
        kernel, bias = np.pad(kernel, [(0, 0), (1, 0)]), np.pad(bias, (1, 0))
    return lambda x: tf.matmul(tf.reshape(x, [-1, feature_count]) - mean, kernel) + bias


def average_distorted_predictions(
    model: Callable[..., Any], ball: Ball, distortion: Augmentation, splits: Splits, x: IndexedArray
) -> np.ndarray:
    """Returns the mean probabilities over distortions of `x`.

    A network fits its few labels, so its confidence on a clean input overstates its accuracy. Where
    a class is rare, training has repeated it, so the mean is rescaled to the labels' frequencies.
    """

    def predict_distorted(seed: int) -> np.ndarray:
        def compute_outputs(batch: tf.Tensor) -> tf.Tensor:
            return call_model(
                model, distortion(batch, StatelessRng(tf.constant([seed, 0]), len(batch)))
            )

        return special.softmax(compute_logits(compute_outputs, ball, x), 1)

    probabilities = np.mean(list(map(predict_distorted, range(_DISTORTION_COUNT))), 0, float)
    counts = np.bincount(splits.labeled.y, minlength=len(splits.classes))
    for _ in range(_PRIOR_STEPS if has_rare_class(splits.labeled.y) else 0):
        probabilities = (probabilities + 1e-12) * counts / (probabilities + 1e-12).sum(0)
        probabilities /= probabilities.sum(1, keepdims=True)
    return probabilities
