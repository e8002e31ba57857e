"""Proves examples robust, by the cheapest bound that suffices for each."""

from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf

from tfrobust.bounds import crown
from tfrobust.bounds.graph import Graph, build_graph
from tfrobust.bounds.intervals import RELATIVE_ERROR, compute_interval_margins, propagate_intervals
from tfrobust.networks.outputs import OutputFormat
from tfrobust.threats import L2, Linf, Threat
from tfrobust.utils import hardware
from tfrobust.utils.errors import InputError

_MIN_MARGIN = 1e-4  # Closer logits could tie after a softmax or a sigmoid.
_MAX_BATCH_ELEMENTS = 2**23  # activations of one batch, summed over the nodes
# In multiply-accumulates: CROWN's limit for one example, and the work on one group of examples.
MAX_EXAMPLE_COST, _GROUP_COST = 2e9, 2e10
_FIRST_GROUP_SIZES, _MIN_VERIFIED_FRACTION = (4, 32), 0.25  # Costly examples get the smaller size.


def _get_worst_margins(margins: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return np.where(np.arange(margins.shape[1]) == labels[:, None], np.inf, margins).min(1)


def _split_indices(indices: np.ndarray, max_size: int) -> Iterator[np.ndarray]:
    """Yields batches of at least 2 indices, because oneDNN convolves a single image slowly."""
    for start in range(0, len(indices), max_size):
        batch = indices[start : start + max_size]
        yield np.resize(batch, max(len(batch), 2))


class Verifier:
    """Proves that a Keras classifier predicts the label on the whole region of a threat.

    Raises:
        UnsupportedLayerError: If bounds cannot be propagated through a layer of `model`.
    """

    def __init__(self, model: keras.Model) -> None:
        build_graph(model)
        self._model = model

    @staticmethod
    def supports_threat(threat: Threat) -> bool:
        return type(threat) in (Linf, L2)

    def verify(
        self, x: np.ndarray, labels: np.ndarray, threat: Threat, max_cost: float = MAX_EXAMPLE_COST
    ) -> np.ndarray:
        """Returns a mask of the examples that are proved robust. The others may be robust too.

        Intervals come first. What they leave goes to CROWN, first on the interval bounds of the
        hidden layers and then on its own. Each of those stages takes the most promising examples
        first, in groups that double in size, and ends with a group of which it verifies under a
        quarter.

        Args:
            x: Inputs, as `threat.convert_inputs` takes them.
            labels: Class indices.
            threat: `Linf` or `L2`.
            max_cost: CROWN skips an example that needs more multiply-accumulates.
        """
        if not self.supports_threat(threat):
            raise InputError(f"Bounds need the threat Linf or L2; got {threat!r}.")
        if not len(x):
            return np.zeros(0, bool)
        with hardware.disable_tf32():
            run = _Verification(self._model, x, np.asarray(labels), threat)
            run.apply_intervals()
            run.apply_crown(max_cost, refine=False)
            run.apply_crown(max_cost, refine=True)
        return run.margins > _MIN_MARGIN


class _Verification:
    """The state of one call of `Verifier.verify`.

    Attributes:
        margins: The best lower bound so far on each example's worst margin. It is -inf where no
            proof is possible: the prediction is wrong, or an interval overflowed.
    """

    def __init__(
        self, model: keras.Model, x: np.ndarray, labels: np.ndarray, threat: Threat
    ) -> None:
        self._model, self._x, self._labels, self._threat = model, x, labels, threat
        sample = threat.convert_inputs(x[np.arange(8) % len(x)])
        self._output_format = OutputFormat.infer(model, sample.numpy())
        self._graph: Graph = build_graph(model, self._output_format)
        intervals = propagate_intervals(self._graph, threat.create_region(sample[:2]))
        example_size = sum(interval.size for interval in intervals)
        example_size += intervals[-1].size * intervals[-2].size
        self._batch_size = max(_MAX_BATCH_ELEMENTS // example_size, 2)
        self.margins = np.full(len(x), -np.inf)
        self._clean_margins = np.zeros(len(x))
        self._costs = {refine: np.zeros(len(x)) for refine in (False, True)}

    def apply_intervals(self) -> None:
        for batch in _split_indices(np.arange(len(self._x)), self._batch_size):
            x, labels = self._threat.convert_inputs(self._x[batch]), self._labels[batch]
            outputs = self._model(x, training=False)
            is_valid = self._output_format.predict_classes(outputs) == labels
            logits = self._output_format.to_logits(outputs).numpy()
            clean_margins = logits.max(1, keepdims=True) - logits
            self._clean_margins[batch] = _get_worst_margins(clean_margins, labels)

            region = self._threat.create_region(x)
            intervals = propagate_intervals(self._graph, region, RELATIVE_ERROR)
            # ReLU and max pooling may turn NaN into a number, so every node is checked.
            for interval in intervals:
                radii = tf.reshape(interval.radius, [len(batch), -1])
                is_valid &= np.isfinite(tf.reduce_sum(radii, 1))
            margins = compute_interval_margins(self._graph, intervals, labels)
            margins -= 2 * RELATIVE_ERROR * tf.reduce_max(intervals[-1].magnitude, 1, keepdims=True)
            worst_margins = _get_worst_margins(margins.numpy(), labels)
            self.margins[batch] = np.where(is_valid, worst_margins, -np.inf)
            for refine, costs in self._costs.items():
                costs[batch] = crown.estimate_costs(self._graph, intervals, refine)

    def apply_crown(self, max_cost: float, refine: bool) -> None:
        costs = self._costs[refine]
        is_open = np.isfinite(self.margins) & (self.margins <= _MIN_MARGIN)
        indices = np.flatnonzero(is_open & (costs <= max_cost))
        if not len(indices):
            return
        shortfalls = -self.margins[indices] / (self._clean_margins[indices] + _MIN_MARGIN)
        indices, max_size = indices[np.argsort(shortfalls)], _GROUP_COST / costs[indices].mean()
        start, first_size = 0, int(np.clip(max_size / 20, *_FIRST_GROUP_SIZES))
        while start < len(indices):
            group = indices[start : start + max(int(min(start, max_size)), first_size)]
            start += len(group)
            for batch in _split_indices(group, max(self._batch_size // 8, 2)):
                region = self._threat.create_region(self._threat.convert_inputs(self._x[batch]))
                labels = self._labels[batch]
                margins = crown.compute_crown_margins(self._graph, region, labels, refine)
                worst_margins = _get_worst_margins(margins, labels)
                self.margins[batch] = np.maximum(self.margins[batch], worst_margins)
            if np.mean(self.margins[group] > _MIN_MARGIN) < _MIN_VERIFIED_FRACTION:
                return
