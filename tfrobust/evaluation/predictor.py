"""A network's logits and outlier features, as the ops that `predict` and `export` share."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import keras
import numpy as np
import tensorflow as tf

from tfrobust.data.indexed_array import IndexedArray
from tfrobust.networks.outliers import OutlierDetector, expose_hidden_features
from tfrobust.threats import Linf

if TYPE_CHECKING:
    from tfrobust.modalities.base import Modality

_VALUES_PER_BATCH = 400_000


class Predictor:
    """Computes the logits of a network, and in that pass the views of `OutlierDetector`."""

    def __init__(self, network: keras.Model, modality: "Modality") -> None:
        self._modality, self._call_network = modality, expose_hidden_features(network)

    def compute_views(self, x: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """Returns the float32 logits of a float32 batch, and its features in each view."""
        logits, views = self._call_network(x)
        return tf.cast(logits, tf.float32), [*views, self._modality.describe_inputs(x)]

    def _iter_results(self, x: IndexedArray) -> Iterator[tuple[tf.Tensor, list[tf.Tensor]]]:
        convert_inputs = Linf(0.0, bounds=self._modality.get_bounds()).convert_inputs
        return map(self.compute_views, map(convert_inputs, x.iter_chunks(_VALUES_PER_BATCH)))

    def collect_views(self, x: IndexedArray) -> tuple[np.ndarray, list[np.ndarray]]:
        """`compute_views` on any number of inputs."""
        logits, views = zip(*self._iter_results(x), strict=True)
        return np.concatenate(logits), list(map(np.concatenate, zip(*views, strict=True)))

    def classify_inputs(
        self, x: IndexedArray, detector: OutlierDetector
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the logits and the outlier mask. Memory does not grow with the views."""
        pairs = [(logits, detector.find_outliers(views)) for logits, views in self._iter_results(x)]
        logits, masks = zip(*pairs, strict=True)
        return np.concatenate(logits), np.concatenate(masks)
