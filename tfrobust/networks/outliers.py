"""Flags inputs that are unlike the training inputs. An adversary can evade it.

It compares views of an input: arrays of features, such as a network's last hidden layer. In each
view, it measures the distance to the principal subspace of the training inputs, and within that
subspace the distance to the nearest center of their clusters.
"""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf
from sklearn import cluster, exceptions
from sklearn.utils import extmath

from tfrobust.networks.outputs import call_model

FLAGGED_FRACTION = 0.02
_MAX_COMPONENT_COUNT, _MAX_CENTER_COUNT = 64, 64
_MIN_CLUSTER_SIZE = 10  # A smaller cluster's center could reveal a training example.
_SHRINKAGE = 0.3  # of each component's variance towards their mean
_DISTANCE_FLOOR = 1e-3  # of the mean squared norm; it hides rounding errors
_MAX_HIDDEN_FEATURE_COUNT = 20_000


def _compute_squared_norms(x: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(x * x, 1)


@dataclasses.dataclass(frozen=True)
class _View:
    """The float32 arrays of one view. `offset` and `gain` standardize its score."""

    mean: np.ndarray
    basis: np.ndarray
    scale: np.ndarray
    centers: np.ndarray
    floor: np.ndarray
    offset: np.ndarray
    gain: np.ndarray

    @classmethod
    def fit(cls, features: np.ndarray) -> "_View":
        count, mean = max(len(features) // _MIN_CLUSTER_SIZE, 1), features.mean(0)
        centered = features - mean
        rank = min(_MAX_COMPONENT_COUNT, count, features.shape[1])
        _, singular_values, basis = extmath.randomized_svd(centered, rank, random_state=0)
        variances = singular_values**2 / len(features)
        scale = (variances + _SHRINKAGE * variances.mean() + 1e-12) ** -0.5
        with warnings.catch_warnings(action="ignore", category=exceptions.ConvergenceWarning):
            center_count = min(_MAX_CENTER_COUNT, max(count // 3, 1))
            means = cluster.KMeans(center_count, n_init=1, max_iter=20, random_state=0)
            sizes = np.bincount(means.fit_predict(centered @ basis.T * scale), None, center_count)
        centers = means.cluster_centers_[sizes >= min(_MIN_CLUSTER_SIZE, sizes.max())]
        floor = _DISTANCE_FLOOR * np.square(centered).sum(1).mean() + 1e-12
        arrays = mean, basis.T, scale, centers, floor, 0, 1
        view = cls(*(np.asarray(array, np.float32) for array in arrays))
        scores = view.compute_scores(tf.constant(features)).numpy()
        offset, gain = np.array([scores.mean(), 1 / (scores.std() + 1e-3)], np.float32)
        return dataclasses.replace(view, offset=offset, gain=gain)

    def compute_scores(self, features: tf.Tensor) -> tf.Tensor:
        centered = features - self.mean
        coordinates = tf.matmul(centered, self.basis)
        residuals = _compute_squared_norms(centered - tf.matmul(coordinates, self.basis.T))
        scaled = coordinates * self.scale
        offsets = np.square(self.centers).sum(1) - 2 * tf.matmul(scaled, self.centers.T)
        distances = tf.nn.relu(_compute_squared_norms(scaled) + tf.reduce_min(offsets, 1))
        scores = tf.math.log(distances + 1) + tf.math.log(residuals + self.floor)
        return self.gain * (scores - self.offset)


def _sum_scores(views: Sequence[_View], features: Sequence[tf.Tensor]) -> tf.Tensor:
    """Sums the positive scores, so that an ordinary view cannot hide another. NaN stays NaN."""
    scores = tf.stack([view.compute_scores(x) for view, x in zip(views, features, strict=True)], 1)
    return tf.reduce_sum(scores + tf.abs(scores), 1) / 2


@dataclasses.dataclass(frozen=True)
class OutlierDetector:
    """Flags an input whose total score over the views exceeds `threshold`, or is NaN."""

    views: Sequence[_View]
    threshold: float

    @classmethod
    def fit(
        cls, training: Sequence[np.ndarray], held_out: Sequence[np.ndarray]
    ) -> "OutlierDetector":
        """Each argument has one (examples, features) array for each view.

        In expectation, at most `FLAGGED_FRACTION` of new inputs like `held_out` are flagged. With
        too few of those for that quantile, the threshold is one deviation above their maximum.
        """
        views = list(map(_View.fit, training))
        descending = np.sort(_sum_scores(views, list(map(tf.constant, held_out))))[::-1]
        rank = int(FLAGGED_FRACTION * (len(descending) + 1))
        return cls(views, float(descending[rank - 1] + 1e-3 if rank else descending[0] + 1))

    def find_outliers(self, features: Sequence[tf.Tensor]) -> tf.Tensor:
        """Returns a boolean for each example, given its features in each view."""
        return ~(_sum_scores(self.views, features) < self.threshold)

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {"threshold": np.asarray(self.threshold)} | {
            f"{index}/{name}": array
            for index, view in enumerate(self.views)
            for name, array in vars(view).items()
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "OutlierDetector":
        names = [field.name for field in dataclasses.fields(_View)]
        views = [
            _View(*(arrays[f"{index}/{name}"] for name in names))
            for index in range(len(arrays) // len(names))
        ]
        return cls(views, float(arrays["threshold"]))


def expose_hidden_features(
    network: keras.Model,
) -> Callable[[tf.Tensor], tuple[tf.Tensor, list[tf.Tensor]]]:
    """Returns a function from inputs to the outputs of `network`, and to a list of views.

    The one view is the input of the last dense layer, with unit norm. The list is empty for a
    network without such a layer, or whose graph is not available.
    """
    model = None
    with contextlib.suppress(AttributeError, IndexError, ValueError):
        hidden = [x for x in network.layers if isinstance(x, keras.layers.Dense)][-1].input
        if len(hidden.shape) == 2 and 1 < hidden.shape[1] <= _MAX_HIDDEN_FEATURE_COUNT:
            model = keras.Model(network.inputs[0], [network.outputs[0], hidden])

    def compute_outputs(x: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
        if model is None:
            return call_model(network, x), []
        outputs, hidden = model(x, training=False)
        return outputs, [tf.math.l2_normalize(tf.cast(hidden, tf.float32), 1)]

    return compute_outputs
