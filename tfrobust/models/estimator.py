"""An object with scikit-learn's `predict_proba`, and its pickle."""

import contextlib
import functools
import warnings
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import joblib
import numpy as np
import pandas as pd
from sklearn import ensemble, pipeline, tree

from tfrobust.data.labels import to_class_names
from tfrobust.models.base import Capabilities, NumpyClassifier, Pullback
from tfrobust.models.boosters import Booster, wrap_booster
from tfrobust.models.formats import ModelFormat
from tfrobust.models.tree_reader import get_wrapped_estimator, read_trees
from tfrobust.models.trees import Trees
from tfrobust.networks import model_code
from tfrobust.utils.errors import InputError

_PICKLE_SUFFIXES = (".joblib", ".pickle", ".pkl", ".sav")
_MIN_PROBABILITY = 1e-300
_RELATIVE_STEP = 1e-4  # of a finite difference
_MIN_LINEAR_MARGIN = 0.01  # Smaller margins are compressed, so that they keep their sign.
_MAX_VALUE_COUNT = 2**21  # in the rows of one call of the estimator
# The `predict` of these types is the argmax of `predict_proba`, so it needs no second call.
_ARGMAX_TYPES = (
    ensemble.ExtraTreesClassifier,
    ensemble.HistGradientBoostingClassifier,
    ensemble.RandomForestClassifier,
    tree.DecisionTreeClassifier,
)


class Estimator(Protocol):
    """A classifier with scikit-learn's interface."""

    def predict_proba(self, x: np.ndarray, /) -> np.ndarray: ...


@runtime_checkable
class _Adapter(Protocol):
    """Calls `estimator` on the columns that the features encode."""

    estimator: Estimator
    table: Any  # a `TableEncoder`, or None

    def decode_inputs(self, x: np.ndarray) -> np.ndarray | pd.DataFrame: ...

    def replace_rejected_cells(self, x: np.ndarray) -> np.ndarray: ...


def _read_estimator_trees(estimator: Estimator) -> Trees | None:
    if not isinstance(estimator, _Adapter):
        return read_trees(estimator)
    trees, table = read_trees(estimator.estimator), estimator.table
    if trees is None or table is None:
        return trees
    return trees.map_features(np.array([index for index, _ in table.iter_columns()]))


def _get_final_estimator(estimator: Any) -> Any:
    is_pipeline = isinstance(estimator, pipeline.Pipeline)
    wrapped = estimator[-1] if is_pipeline else get_wrapped_estimator(estimator)
    return estimator if wrapped is None else _get_final_estimator(wrapped)


def predict_class_indices(estimator: Any, inputs: object, scores: np.ndarray) -> np.ndarray:
    """Returns `predict` as indices of `classes_`, or the argmax of `scores` if it gives no class.

    Without `classes_`, the classes are the column indices of `scores`.
    """
    predictor = estimator[-1] if type(estimator) is pipeline.Pipeline else estimator
    if type(predictor) in _ARGMAX_TYPES or not hasattr(estimator, "predict"):
        return scores.argmax(1)
    predictions = np.ravel(estimator.predict(inputs))
    if len(predictions) != len(scores):
        return scores.argmax(1)
    classes = np.asarray(getattr(estimator, "classes_", range(scores.shape[1])))
    matches = predictions[:, None].astype(object) == classes
    return np.where(matches.any(1), matches.argmax(1), scores.argmax(1))


def _fit_offsets(scores: np.ndarray, predictions: np.ndarray) -> np.ndarray:
    """Returns the smallest offset of each class with which the argmax of `scores` is `predictions`.

    Each class is compared with the most frequent one. Its offset is 0 if none separates the two.
    """
    reference, offsets = np.bincount(predictions).argmax(), np.zeros(scores.shape[1])
    for index, margins in enumerate(scores.T - scores[:, reference]):
        low = margins[predictions == reference].max()
        high = margins[predictions == index].min(initial=np.inf)
        offsets[index] = -np.clip(0, low, high) if low <= high else 0
    return offsets


class EstimatorClassifier(NumpyClassifier):
    """The argmax of the logits is the estimator's `predict`. Gradients are finite differences.

    The logits increase with the estimator's scores: the `decision_function` of a linear model or
    an SVM, which does not saturate, and otherwise the log-probabilities.
    """

    def __init__(self, estimator: Estimator, sample: np.ndarray) -> None:
        super().__init__(estimator := wrap_booster(estimator), sample)
        self._adapter = estimator if isinstance(estimator, _Adapter) else None
        self._estimator: Any = self._adapter.estimator if self._adapter else estimator
        names = to_class_names(getattr(self._estimator, "classes_", []), keep_minus_one=True)
        self.classes = names.tolist() or None
        final = _get_final_estimator(self._estimator)
        self._is_svm = hasattr(final, "support_vectors_")
        self._uses_decision_function = (
            (self._is_svm or hasattr(final, "coef_"))
            and hasattr(self._estimator, "decision_function")
            and (len(names) == 2 or getattr(final, "decision_function_shape", None) != "ovo")
        )
        rows = sample.reshape(len(sample), -1).astype(float)
        try:
            self._probes = self._score_and_predict(rows)
        except (ValueError, TypeError) as error:
            raise InputError(
                f"predict_proba fails on examples of the shape {sample.shape[1:]}: {error}"
            ) from error
        spreads = np.maximum(rows.std(0), 0.01 * np.abs(rows).max(0))
        spreads = np.where(spreads > 0, spreads, 1)
        self._add_random_probes(rows, spreads)
        self._offsets, self._steps = _fit_offsets(*self._probes), _RELATIVE_STEP * spreads
        self._output_count, self.trees = len(self._offsets), _read_estimator_trees(estimator)
        has_gradients = self.trees is None and self._has_gradients(sample)
        self.capabilities = Capabilities("estimated" if has_gradients else "none", scores="own")

    @staticmethod
    def accepts_model(model: Any, sample: np.ndarray) -> bool:
        return hasattr(model, "predict_proba") or isinstance(wrap_booster(model), Booster)

    def _add_random_probes(self, rows: np.ndarray, spreads: np.ndarray) -> None:
        """Queries random inputs around `rows`, to locate the decision threshold of `predict`."""
        rng, count = np.random.default_rng(0), min(_MAX_VALUE_COUNT // len(spreads) + 1, 1024)
        noise = np.geomspace(0.3, 10, count)[:, None] * rng.normal(size=(count, len(spreads)))
        # The estimator may reject inputs outside the data's range.
        with contextlib.suppress(ValueError, IndexError), warnings.catch_warnings(action="ignore"):
            self._probes = self._extend_probes(rng.choice(rows, count) + spreads * noise)

    def _extend_probes(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the scores and the predictions of the probes, followed by those of `x`."""
        scores, predictions = self._score_and_predict(x)
        return np.concatenate([self._probes[0], scores]), np.append(self._probes[1], predictions)

    def _has_gradients(self, sample: np.ndarray) -> bool:
        """False at a discontinuity, where finite differences at two step sizes disagree."""
        weights = np.arange(self._output_count) - (self._output_count - 1) / 2
        weights = np.tile(weights, (len(sample), 1))
        first, second = (self.compute_gradients(sample, weights, m) for m in (1, 2))
        is_slope = (first != 0) & np.isclose(first, second, rtol=0.1, atol=0)
        return bool(is_slope.reshape(len(sample), -1).any(1).mean() >= 0.5)

    def _to_inputs(self, x: np.ndarray) -> np.ndarray | pd.DataFrame:
        rows = np.asarray(x, float).reshape(len(x), -1)
        if self._adapter:
            return self._adapter.decode_inputs(rows)
        names = getattr(self._estimator, "feature_names_in_", None)
        return rows if names is None else pd.DataFrame(rows, columns=names)

    def canonicalize_inputs(self, x: np.ndarray) -> np.ndarray:
        """Replaces each empty cell that the estimator rejects by the value that it is scored as."""
        return self._adapter.replace_rejected_cells(x) if self._adapter else x

    def _compute_scores(self, inputs: np.ndarray | pd.DataFrame) -> np.ndarray:
        if self._uses_decision_function:
            scores = np.asarray(self._estimator.decision_function(inputs), float)
            return scores if scores.ndim == 2 else np.stack([np.zeros_like(scores), scores], 1)
        scores = np.asarray(self._estimator.predict_proba(inputs), float)
        if scores.ndim != 2 or len(scores) != len(inputs) or scores.shape[1] < 2:
            raise InputError(
                f"predict_proba returns the shape {scores.shape} for {len(inputs)} examples. It "
                "must return one row for each example, and one column for each class."
            )
        return np.log(np.maximum(scores, _MIN_PROBABILITY))

    def compute_log_probabilities(self, x: np.ndarray) -> np.ndarray:
        probabilities = np.asarray(self._estimator.predict_proba(self._to_inputs(x)), float)
        return np.log(np.maximum(probabilities, _MIN_PROBABILITY))

    def _score_and_predict(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        inputs = self._to_inputs(x)
        scores = self._compute_scores(inputs)
        return scores, predict_class_indices(self._estimator, inputs, scores)

    def compute_logits(self, x: np.ndarray) -> np.ndarray:
        """The predicted class has the logit 0, and every other class a negative one."""
        scores, predictions = self._score_and_predict(x)
        scores, rows = scores + self._offsets, np.arange(len(x))
        logits = scores - scores[rows, predictions, None]
        excess = np.maximum(logits / _MIN_LINEAR_MARGIN + 1, 0)
        logits = np.where(excess > 0, -_MIN_LINEAR_MARGIN / (1 + np.log1p(excess)), logits)
        logits[rows, predictions] = 0
        return logits.astype(np.float32)

    def count_overridden_predictions(self, x: np.ndarray) -> int:
        """Counts the rows whose `predict` no threshold on the scores reproduces."""
        if self._is_svm:  # Its one-versus-one votes can tie, and it breaks ties by class index.
            return 0
        scores, predictions = self._extend_probes(x)
        scores += _fit_offsets(scores, predictions)
        gaps = scores.max(1) - scores[np.arange(len(scores)), predictions]
        return int(np.sum(gaps[-len(x) :] > 1e-9))

    def linearize_model(self, x: np.ndarray) -> tuple[np.ndarray, Pullback]:
        return self.compute_logits(x), functools.partial(self.compute_gradients, x)

    def compute_gradients(
        self, x: np.ndarray, weights: np.ndarray, step_multiplier: float = 1.0
    ) -> np.ndarray:
        """Returns the gradient of ⟨weights, logits⟩, for `weights` whose rows sum to 0."""
        rows = x.reshape(len(x), -1).astype(float)
        logits, gradients = self._compute_scores(self._to_inputs(rows)), np.zeros_like(rows)
        steps, feature_count = step_multiplier * self._steps, rows.shape[1]
        chunk_size = max(_MAX_VALUE_COUNT // rows.size, 1)
        table = self._adapter.table if self._adapter else None
        numeric = [i for i, _ in table.iter_numeric_columns()] if table else range(feature_count)
        for start in range(0, len(numeric), chunk_size):
            features = np.array(numeric[start : start + chunk_size])
            shifted = np.repeat(rows[None], len(features), 0)
            shifted[np.arange(len(features)), :, features] += steps[features, None]
            outputs = self._compute_scores(self._to_inputs(shifted.reshape(-1, feature_count)))
            changes = (outputs.reshape(len(features), *logits.shape) - logits) * weights
            gradients[:, features] = changes.sum(2).T / steps[features]
        return gradients.reshape(x.shape).astype(np.float32)


def _load_estimator(path: Path, trust_model_code: bool) -> Estimator:
    with model_code.extend_import_path(path):
        estimator = wrap_booster(joblib.load(path))  # It also reads plain pickles.
    if not hasattr(estimator, "predict_proba"):
        raise InputError(
            f"{path} holds a {type(estimator).__name__}, which has no predict_proba. Save a "
            "classifier that returns probabilities, for example with CalibratedClassifierCV."
        )
    return estimator


FORMAT = ModelFormat(
    description=f"a pickle ({', '.join(_PICKLE_SUFFIXES)})",
    matches_path=lambda path: path.suffix in _PICKLE_SUFFIXES,
    load_model=_load_estimator,
    runs_code=True,
)
