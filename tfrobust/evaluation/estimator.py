"""An object with scikit-learn's `predict_proba`, as a callable from tensors to logits."""

from typing import Protocol, cast, runtime_checkable

import numpy as np
import pandas as pd
import tensorflow as tf

from tfrobust.attacks.trees import Trees, read_trees
from tfrobust.data.labels import to_class_names
from tfrobust.data.tables import TableEncoder
from tfrobust.networks.foreign import Estimator
from tfrobust.utils.errors import InputError

_MIN_PROBABILITY = 1e-300
_RELATIVE_STEP = 1e-4  # of a finite difference


@runtime_checkable
class _Adapter(Protocol):
    """Calls `estimator` on the columns that the features encode."""

    estimator: Estimator
    table: TableEncoder | None

    def decode_inputs(self, x: np.ndarray) -> np.ndarray: ...


def _read_estimator_trees(estimator: Estimator) -> Trees | None:
    if not isinstance(estimator, _Adapter):
        return read_trees(estimator)
    trees, table = read_trees(estimator.estimator), estimator.table
    if trees is None or table is None:
        return trees
    return trees.map_features(np.array([index for index, _ in table.iter_columns()]))


class EstimatorModel:
    """The logits are log-probabilities. Their gradient is estimated by finite differences.

    Attributes:
        classes: The names of `classes_`, if the estimator has them.
        trees: The estimator's splits, if they can be read.
        is_smooth: Whether finite differences are informative: false for a step function.
    """

    def __init__(self, estimator: Estimator, sample: np.ndarray) -> None:
        self.estimator = estimator
        names = to_class_names(getattr(estimator, "classes_", []), keep_minus_one=True)
        self.classes = names.tolist() or None
        try:
            logits = self.compute_logits(sample)
        except (ValueError, TypeError) as error:
            raise InputError(
                f"predict_proba fails on examples of the shape {sample.shape[1:]}: {error}"
            ) from error
        self._class_count, self.trees = logits.shape[1], _read_estimator_trees(estimator)
        rows = sample.reshape(len(sample), -1).astype(float)
        spreads = np.maximum(rows.std(0), 0.01 * np.abs(rows).max(0))
        self._steps = _RELATIVE_STEP * np.where(spreads > 0, spreads, 1)
        self.is_smooth = self.trees is None and self._has_gradients(sample)

    def _has_gradients(self, sample: np.ndarray) -> bool:
        """A jump within one step changes the estimate for a longer step; a slope does not."""
        weights = np.arange(self._class_count) - (self._class_count - 1) / 2
        weights = np.tile(weights, (len(sample), 1))
        first, second = (self._estimate_gradients(sample, weights, m) for m in (1, 2))
        is_slope = (first != 0) & np.isclose(first, second, rtol=0.1, atol=0)
        return bool(is_slope.reshape(len(sample), -1).any(1).mean() >= 0.5)

    def _to_inputs(self, x: np.ndarray) -> np.ndarray:
        rows = np.asarray(x, float).reshape(len(x), -1)
        names = getattr(self.estimator, "feature_names_in_", None)
        return rows if names is None else cast(np.ndarray, pd.DataFrame(rows, columns=names))

    def _compute_log_probabilities(self, x: np.ndarray) -> np.ndarray:
        probabilities = np.asarray(self.estimator.predict_proba(self._to_inputs(x)), float)
        if probabilities.ndim != 2 or len(probabilities) != len(x) or probabilities.shape[1] < 2:
            raise InputError(
                f"predict_proba returns the shape {probabilities.shape} for {len(x)} examples. It "
                "must return one row for each example, and one column for each class."
            )
        return np.log(np.maximum(probabilities, _MIN_PROBABILITY))

    def compute_logits(self, x: np.ndarray) -> np.ndarray:
        """The largest logit is 0, so that float32 keeps the order of near ties."""
        logits = self._compute_log_probabilities(x)
        return (logits - logits.max(1, keepdims=True)).astype(np.float32)

    def count_overridden_predictions(self, x: np.ndarray) -> int:
        """Counts the rows whose `predict` is not the most probable class."""
        estimator, inputs = self.estimator, self._to_inputs(x)
        if isinstance(estimator, _Adapter):
            inputs, estimator = estimator.decode_inputs(inputs), estimator.estimator
        if not (hasattr(estimator, "predict") and hasattr(estimator, "classes_")):
            return 0
        expected = np.asarray(estimator.classes_)[self.compute_logits(x).argmax(1)]
        return int(np.sum(np.ravel(estimator.predict(inputs)) != expected))

    def _estimate_gradients(
        self, x: np.ndarray, weights: np.ndarray, step_multiplier: float = 1.0
    ) -> np.ndarray:
        """Returns the gradient of ⟨weights, logits⟩, for `weights` whose rows sum to 0."""
        rows = x.reshape(len(x), -1).astype(float)
        logits, gradients = self._compute_log_probabilities(rows), np.empty_like(rows)
        steps, feature_count = step_multiplier * self._steps, rows.shape[1]
        chunk_size = max(2**21 // rows.size, 1)
        for start in range(0, feature_count, chunk_size):
            features = np.arange(start, min(start + chunk_size, feature_count))
            shifted = np.repeat(rows[None], len(features), 0)
            shifted[np.arange(len(features)), :, features] += steps[features, None]
            outputs = self._compute_log_probabilities(shifted.reshape(-1, feature_count))
            changes = (outputs.reshape(len(features), *logits.shape) - logits) * weights
            gradients[:, features] = changes.sum(2).T / steps[features]
        return gradients.reshape(x.shape).astype(np.float32)

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        @tf.custom_gradient
        def call_estimator(x: tf.Tensor) -> tuple[tf.Tensor, object]:
            def backpropagate(weights: tf.Tensor) -> tf.Tensor:
                if not self.is_smooth:
                    return tf.zeros_like(x)
                gradients = tf.numpy_function(self._estimate_gradients, [x, weights], tf.float32)
                return tf.ensure_shape(gradients, x.shape)

            logits = tf.numpy_function(self.compute_logits, [x], tf.float32)
            return tf.ensure_shape(logits, [x.shape[0], self._class_count]), backpropagate

        return call_estimator(x)
