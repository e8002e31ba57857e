"""Any model of text as a NumPy function of code points, which is how the attacks query it."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from tfrobust.data.labels import to_class_names
from tfrobust.modalities.text.arrays import decode_texts
from tfrobust.utils.errors import InputError

_BATCH_VALUE_COUNT = 2**16
_CODE_POINTS_SPEC = tf.TensorSpec([None, None], tf.int32)


def trace_on_code_points(
    function: Callable[[tf.Tensor], Any],
) -> Callable[[np.ndarray], np.ndarray]:
    """Returns `function` on NumPy arrays of any width. It runs on batches of similar length."""
    traced = tf.function(lambda x: function(x), [_CODE_POINTS_SPEC], autograph=False)

    def call_traced(x: np.ndarray) -> np.ndarray:
        lengths = np.where(x.any(1), x.shape[1] - (x[:, ::-1] != 0).argmax(1), 1)
        order = np.argsort(lengths)
        batch_indices = np.cumsum(lengths[order]) // _BATCH_VALUE_COUNT
        batches = np.split(order, np.flatnonzero(np.diff(batch_indices)) + 1)
        outputs = [traced(x[batch, : lengths[batch].max()].astype(np.int32)) for batch in batches]
        return np.concatenate(outputs)[np.argsort(order)]

    return call_traced


class NetworkFilter:
    """A Keras model of code points."""

    def __init__(self, network: keras.Model) -> None:
        self.network, self._call_network = network, trace_on_code_points(network)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self._call_network(x)


class StringFilter:
    """A function of a list of strings, or an estimator of them, whose own `predict` decides.

    Attributes:
        classes: The estimator's class names, if it has them.
    """

    def __init__(self, model: Any, sample: np.ndarray) -> None:
        self._model, self._names = model, getattr(model, "feature_names_in_", None)
        if self._names is not None and len(self._names) != 1:
            raise InputError("--norm=edit needs a model that reads one column, the text.")
        names = to_class_names(getattr(model, "classes_", []), keep_minus_one=True)
        self.classes, self._function = names.tolist() or None, model
        try:
            if self.classes:
                self._function = self._select_function(self._convert_texts(sample))
            self._function(self._convert_texts(sample[:2]))
        except Exception as error:  # The user's code can raise any exception.
            raise InputError(
                f"The model must take a list of strings, and fails on one: {error}"
            ) from error

    def _select_function(self, sample: Any) -> Callable[[Any], np.ndarray]:
        """Returns the scores whose largest is the prediction, or else the one-hot predictions."""
        model = self._model

        def predict_one_hot(texts: Any) -> np.ndarray:
            return (np.asarray(model.predict(texts))[:, None] == model.classes_).astype(np.float32)

        def compute_margins(texts: Any) -> np.ndarray:
            scores = model.decision_function(texts)
            return scores if scores.ndim == 2 else np.stack([np.zeros_like(scores), scores], 1)

        candidates = [model.predict_proba] if hasattr(model, "predict_proba") else []
        candidates += [compute_margins] if hasattr(model, "decision_function") else []
        expected = predict_one_hot(sample).argmax(1)
        agreeing = (f for f in candidates if np.array_equal(f(sample).argmax(1), expected))
        return next(agreeing, predict_one_hot)

    def _convert_texts(self, texts: Any) -> Any:
        return list(texts) if self._names is None else pd.DataFrame({self._names[0]: texts})

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(self._function(self._convert_texts(decode_texts(x))))
