"""An ensemble for rows: trees, a linear model and label spreading, weighted by cross-validation."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import optimize
from sklearn import ensemble, linear_model, neighbors, pipeline, preprocessing

from tfrobust.data.indexed_array import IndexedArray
from tfrobust.data.labels import split_stratified
from tfrobust.networks.calibration import Calibration
from tfrobust.training.teachers import spreading
from tfrobust.training.teachers.plain import ignore_fit_warnings

# Features -> class probabilities.
Predictor = Callable[[np.ndarray], np.ndarray]
# Indices of the labeled rows to fit -> the fitted member.
Member = Callable[[np.ndarray], Predictor]

_MAX_CROSS_VALIDATED_LABELS = 2000  # With more, one fold is enough, and spreading gains nothing.
_MIN_BOOSTING_LABELS = 1000
_MAX_LABELS, _MAX_LABELED_VALUES, _MAX_TREE_ROWS = 50_000, 10_000_000, 8000
_GRAPH_ROW_COUNT, _NEIGHBOR_COUNT, _SPREADING_STEPS = 8000, 7, 40
_WEIGHT_PENALTY = 4.0  # Pulls the weights towards equal ones, in units of one example's error.
_PROBABILITY_FLOOR = 1e-3
_CHUNK_VALUE_COUNT = 2**20
_FOREST, _REGRESSION = "a random forest", "logistic regression"


def _compute_log_mean(weights: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    mean = np.tensordot(weights, probabilities, 1)
    return np.log(mean + _PROBABILITY_FLOOR / mean.shape[1])


@dataclasses.dataclass(frozen=True)
class Combination:
    """Maps the members' probabilities to logits: the calibrated logarithm of a weighted mean."""

    weights: np.ndarray
    calibration: Calibration

    @classmethod
    def fit(cls, probabilities: np.ndarray, labels: np.ndarray) -> "Combination":
        """Fits out-of-fold `probabilities` of the shape (members, examples, classes)."""
        member_count, _, class_count = probabilities.shape
        targets = labels[:, None] == np.arange(class_count)
        # Penalized least squares, reduced to members × members through the normal equations.
        flat = probabilities.reshape(member_count, -1)
        factor = np.linalg.cholesky(flat @ flat.T + _WEIGHT_PENALTY * np.eye(member_count))
        products = probabilities[:, targets].sum(1) + _WEIGHT_PENALTY / member_count
        weights, _ = optimize.nnls(factor.T, np.linalg.solve(factor, products))
        weights /= weights.sum()
        return cls(weights, Calibration.fit(_compute_log_mean(weights, probabilities), targets))

    def compute_logits(self, probabilities: np.ndarray) -> np.ndarray:
        return self.calibration.transform_logits(_compute_log_mean(self.weights, probabilities))


class TableEnsemble:
    """Fits its members on quantiles of the features, which neutralizes heavy tails and units.

    Attributes:
        x: The labeled rows, subsampled if they are very many.
        y: Their class indices.
        folds: The indices of the training rows and of the validation rows of each fold.
        validation_probabilities: By member, the out-of-fold predictions for `validation_labels`.
    """

    def __init__(
        self, x: IndexedArray, y: np.ndarray, pool: IndexedArray, class_count: int, seed: int
    ) -> None:
        max_count = max(min(_MAX_LABELS, _MAX_LABELED_VALUES // x.shape[1]), class_count)
        indices, _ = split_stratified(y, np.arange(len(y)), max_count, np.random.default_rng(seed))
        self.x, self.y, self._class_count, self._seed = x[indices], y[indices], class_count, seed
        graph_rows = np.concatenate([self.x[:_GRAPH_ROW_COUNT], pool.sample(_GRAPH_ROW_COUNT)])
        self._quantiles = preprocessing.QuantileTransformer(
            n_quantiles=min(200, len(graph_rows)), subsample=None
        ).fit(graph_rows)
        self._features = self._transform_rows(self.x)
        self._members = self._create_members(self._transform_rows(graph_rows))
        fold_count = None if len(self.y) <= _MAX_CROSS_VALIDATED_LABELS else 1
        self.folds = spreading.create_folds(self.y)[:fold_count]
        self.validation_labels = self.y[[i for _, held_out in self.folds for i in held_out]]
        self.validation_probabilities = {
            name: self._cross_validate(member) for name, member in self._members.items()
        }

    def _transform_rows(self, x: np.ndarray) -> np.ndarray:
        return 3 * self._quantiles.transform(x) - 1.5  # About unit variance, where continuous.

    @property
    def _forest_options(self) -> dict[str, Any]:
        tree_rows = min(len(self.y), _MAX_TREE_ROWS)
        forest_options: dict[str, Any] = {
            "n_estimators": 100,
            "min_samples_leaf": max(tree_rows * self._class_count // 50_000, 1),  # Bounds memory.
            "random_state": self._seed,
        }
        if len(self.y) > 2 * _MAX_TREE_ROWS:
            forest_options |= {"bootstrap": True, "max_samples": _MAX_TREE_ROWS}
        return forest_options

    def _create_members(self, graph_features: np.ndarray) -> dict[str, Member]:
        estimators = {
            _FOREST: ensemble.RandomForestClassifier(**self._forest_options),
            "extra trees": ensemble.ExtraTreesClassifier(**self._forest_options),
            _REGRESSION: linear_model.LogisticRegression(C=0.3, max_iter=200),
        }
        if len(self.y) >= _MIN_BOOSTING_LABELS and self._class_count <= 20:
            estimators["boosted trees"] = ensemble.HistGradientBoostingClassifier(
                early_stopping=False, l2_regularization=1.0, random_state=self._seed
            )
        members = {name: self._wrap_estimator(value) for name, value in estimators.items()}
        if len(self.y) <= _MAX_CROSS_VALIDATED_LABELS:
            members["label spreading"] = self._create_spreading_member(graph_features)
        return members

    def _wrap_estimator(self, estimator: Any) -> Member:
        def fit_estimator(indices: np.ndarray) -> Predictor:
            with ignore_fit_warnings():
                estimator.fit(self._features[indices], self.y[indices])

            def predict_all_classes(features: np.ndarray) -> np.ndarray:
                probabilities = np.zeros((len(features), self._class_count))
                probabilities[:, estimator.classes_] = estimator.predict_proba(features)
                return probabilities

            return predict_all_classes

        return fit_estimator

    def _create_spreading_member(self, graph_features: np.ndarray) -> Member:
        """Label spreading on a graph whose first nodes are the labeled rows."""
        neighbor_count = min(_NEIGHBOR_COUNT, len(graph_features) - 1)
        index = neighbors.NearestNeighbors(n_neighbors=neighbor_count).fit(graph_features)
        graph = spreading.normalize_graph(index.kneighbors_graph())

        def spread_labels(indices: np.ndarray) -> Predictor:
            seeds = np.zeros((len(graph_features), self._class_count))
            seeds[indices, self.y[indices]] = 1
            scores = spreading.spread_scores(graph, seeds, _SPREADING_STEPS)
            return lambda features: preprocessing.normalize(
                (index.kneighbors_graph(features) @ scores + 1e-6) ** 2, "l1"
            )

        return spread_labels

    def _cross_validate(self, member: Member) -> np.ndarray:
        parts = [member(train)(self._features[rows]) for train, rows in self.folds]
        return np.concatenate([np.zeros((0, self._class_count)), *parts])

    @functools.cached_property
    def _predictors(self) -> list[Predictor]:
        return [fit(np.arange(len(self.y))) for fit in self._members.values()]

    def predict_probabilities(self, x: np.ndarray) -> np.ndarray:
        """Returns (members, rows, classes), from members that are fitted on all labels."""
        features = self._transform_rows(x)
        return np.array([predict(features) for predict in self._predictors], np.float32)

    @functools.cached_property
    def combination(self) -> Combination:
        probabilities = np.stack(list(self.validation_probabilities.values()))
        return Combination.fit(probabilities, self.validation_labels)

    def compute_logits(self, x: IndexedArray) -> np.ndarray:
        """Returns calibrated (rows, classes) logits. Memory does not grow with rows × members."""
        size = max(_CHUNK_VALUE_COUNT // max(x.shape[1], self._class_count), 1)
        logits = np.zeros((len(x), self._class_count), np.float32)
        for start in range(0, len(x), size):
            probabilities = self.predict_probabilities(x[start : start + size])
            logits[start : start + size] = self.combination.compute_logits(probabilities)
        return logits

    def fit_plain_estimator(self) -> tuple[str, Any]:
        """Returns the name and a stock estimator of the kind with the lower validation error."""
        targets = self.validation_labels[:, None] == np.arange(self._class_count)
        estimators = {
            _FOREST: ensemble.RandomForestClassifier(**self._forest_options),
            _REGRESSION: pipeline.make_pipeline(
                preprocessing.StandardScaler(), linear_model.LogisticRegression(C=0.3)
            ),
        }
        name = min(
            estimators, key=lambda k: np.square(self.validation_probabilities[k] - targets).sum()
        )
        with ignore_fit_warnings():
            return name, estimators[name].fit(self.x, self.y)
