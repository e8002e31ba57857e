"""The splits of an estimator that consists of trees, in the units of its inputs."""

from typing import Any

import numpy as np
from sklearn import impute, model_selection, pipeline, preprocessing

from tfrobust.models.boosters import Booster, wrap_booster
from tfrobust.models.trees import Trees, concatenate_trees, create_tree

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
    if isinstance(booster := wrap_booster(estimator), Booster):
        return booster.read_trees()
    if isinstance(estimator, pipeline.Pipeline):
        return _read_pipeline(estimator)
    if (wrapped := get_wrapped_estimator(estimator)) is not None:
        return read_trees(wrapped)
    if hasattr(estimator, "tree_"):
        tree = estimator.tree_
        nodes = create_tree(tree.feature, tree.threshold, tree.children_left, tree.children_right)
        # The tree rounds its input to float32, so the float64 threshold is the rounding boundary.
        return nodes._replace(thresholds=np.mean(nodes.get_split_values(), 0, float))
    # Histogram boosting reorders its features if any is categorical.
    if hasattr(estimator, "_predictors") and estimator.is_categorical_ is None:
        keys = ("feature_idx", "num_threshold", "left", "right")
        predictors = [predictor for iteration in estimator._predictors for predictor in iteration]
        return concatenate_trees([create_tree(*(p.nodes[k] for k in keys)) for p in predictors])
    members = getattr(estimator, "estimators_", [])
    members = members.ravel() if isinstance(members, np.ndarray) else members
    parts = [trees for member in members if (trees := read_trees(member))]
    if not parts or len(parts) < len(members):
        return None
    if hasattr(estimator, "estimators_features_"):
        parts = list(map(Trees.map_features, parts, estimator.estimators_features_))
    return concatenate_trees(parts)
