"""The splits of a scikit-learn tree ensemble, in the units of the estimator's inputs."""

from typing import Any, NamedTuple

import numpy as np
from sklearn import impute, model_selection, pipeline, preprocessing

_SCALERS = (
    preprocessing.MaxAbsScaler,
    preprocessing.MinMaxScaler,
    preprocessing.RobustScaler,
    preprocessing.StandardScaler,
)
_THRESHOLD_CLASSIFIERS = (
    model_selection.FixedThresholdClassifier,
    model_selection.TunedThresholdClassifierCV,
)


class Trees(NamedTuple):
    """The nodes of all trees. An input goes to `children[node, 1]` if it exceeds the threshold."""

    roots: np.ndarray
    features: np.ndarray  # -1 at a leaf
    thresholds: np.ndarray
    children: np.ndarray

    def map_features(self, input_indices: np.ndarray) -> "Trees":
        """Returns the same trees for inputs in which feature i has the index `input_indices[i]`."""
        return self._replace(features=np.append(input_indices, -1)[self.features])

    def get_split_values(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the nearest float32 values that go to each node's first and second child."""
        rounded = self.thresholds.astype(np.float32)
        below = np.where(rounded > self.thresholds, np.nextafter(rounded, -np.inf), rounded)
        return below, np.nextafter(below, np.inf)


def _create_tree(
    features: np.ndarray, thresholds: np.ndarray, left: np.ndarray, right: np.ndarray
) -> Trees:
    """A leaf has a `left` index of at most 0."""
    features = np.where(left > 0, features.astype(int), -1)
    return Trees(np.zeros(1, int), features, thresholds, np.stack([left, right], 1).astype(int))


def _concatenate_trees(parts: list[Trees]) -> Trees:
    offsets = np.cumsum([0, *(len(part.features) for part in parts[:-1])])
    shifted = [
        part._replace(roots=part.roots + offset, children=part.children + offset)
        for part, offset in zip(parts, offsets, strict=True)
    ]
    return Trees(*map(np.concatenate, zip(*shifted, strict=True)))


def _read_pipeline(estimator: pipeline.Pipeline) -> Trees | None:
    trees = read_trees(estimator[-1])
    for _, step in estimator.steps[-2::-1] if trees else ():
        if isinstance(step, impute.SimpleImputer):
            if len(step.get_feature_names_out()) != step.n_features_in_:
                return None
        elif isinstance(step, _SCALERS) and trees:
            units = np.repeat([[0.0], [1.0]], step.n_features_in_, 1)
            offsets, ones = np.asarray(step.inverse_transform(units))[:, trees.features]
            trees = trees._replace(thresholds=offsets + (ones - offsets) * trees.thresholds)
        elif step not in (None, "passthrough"):
            return None
    return trees


def get_wrapped_estimator(estimator: Any) -> Any:
    """Returns the estimator inside a parameter search or a threshold classifier, else None."""
    if isinstance(estimator, _THRESHOLD_CLASSIFIERS):
        return getattr(estimator, "estimator_", estimator.estimator)
    return getattr(estimator, "best_estimator_", None)


def read_trees(estimator: Any) -> Trees | None:
    """Returns None unless `estimator` consists of trees, after optional scaling and imputation."""
    if isinstance(estimator, pipeline.Pipeline):
        return _read_pipeline(estimator)
    if (wrapped := get_wrapped_estimator(estimator)) is not None:
        return read_trees(wrapped)
    if hasattr(estimator, "tree_"):
        tree = estimator.tree_
        nodes = _create_tree(tree.feature, tree.threshold, tree.children_left, tree.children_right)
        # The tree rounds its input to float32, so the float64 threshold is the rounding boundary.
        return nodes._replace(thresholds=np.mean(nodes.get_split_values(), 0, float))
    # Histogram boosting reorders its features if any is categorical.
    if hasattr(estimator, "_predictors") and estimator.is_categorical_ is None:
        keys = ("feature_idx", "num_threshold", "left", "right")
        predictors = [predictor for iteration in estimator._predictors for predictor in iteration]
        return _concatenate_trees([_create_tree(*(p.nodes[k] for k in keys)) for p in predictors])
    members = getattr(estimator, "estimators_", [])
    members = members.ravel() if isinstance(members, np.ndarray) else members
    parts = [trees for member in members if (trees := read_trees(member))]
    if not parts or len(parts) < len(members):
        return None
    if hasattr(estimator, "estimators_features_"):
        parts = list(map(Trees.map_features, parts, estimator.estimators_features_))
    return _concatenate_trees(parts)
