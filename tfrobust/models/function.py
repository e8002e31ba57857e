"""A NumPy function from inputs to class scores, or only to labels. It has no gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from tfrobust.data.labels import to_class_names
from tfrobust.models.base import Capabilities, NumpyClassifier, map_batches
from tfrobust.utils.errors import InputError, format_names

_LABEL_LOGIT = 10.0


def _holds_labels(outputs: np.ndarray) -> bool:
    """True for names, for one integer for each example, and for one-hot rows."""
    if outputs.dtype.kind not in "biuf":
        return True
    if outputs.size == len(outputs):
        return bool(np.all(outputs % 1 == 0))
    return bool(np.isin(outputs, (0, 1)).all() and np.all(outputs.sum(1) == 1))


class FunctionClassifier(NumpyClassifier):
    """Calls the function on batches, and never on two equal inputs in one batch."""

    def __init__(self, function: Callable[[np.ndarray], Any], sample: np.ndarray) -> None:
        super().__init__(function, sample)
        self.classes = getattr(function, "classes", None)
        self._sample_outputs = self._call_function(sample)
        self._names = pd.Index([], dtype=object)
        if _holds_labels(self._sample_outputs):
            self.capabilities = Capabilities(gradients="none", scores="none")

    @staticmethod
    def accepts_model(model: Any, sample: np.ndarray) -> bool:
        """A function that needs tensors, or maps them to float tensors, is a TensorFlow callable.

        That kind has gradients, so it takes a function that works on both.
        """

        def get_output(x: np.ndarray | tf.Tensor) -> Any:
            try:
                return tf.nest.flatten(model(x))[0]
            except Exception:  # That kind reports the error, if it recurs on a tensor.
                return None

        if (output := get_output(sample[:2].copy())) is None or tf.is_tensor(output):
            return False
        output = get_output(tf.constant(sample[:2]))
        return not (tf.is_tensor(output) and output.dtype.is_floating)

    def adopt_classes(self, list_classes: Callable[[], Sequence[str]]) -> None:
        if self.capabilities.scores != "none":
            return
        outputs, classes = self._sample_outputs, list(list_classes())
        if outputs.size > len(outputs):
            self._names = pd.Index(map(str, range(outputs.shape[1])))
        elif outputs.dtype.kind in "biuf":  # Indices, of which the labels may show only some.
            indices = [int(name) for name in classes if name.isdecimal()]
            count = max(len(classes), 2, 1 + max([*indices, int(outputs.max())]))
            self._names = pd.Index(map(str, range(count)))
        else:
            self.classes = [*classes, *sorted(set(to_class_names(outputs)) - set(classes))]
            self._names = pd.Index(self.classes)

    def _call_function(self, x: np.ndarray) -> np.ndarray:
        outputs = np.asarray(self.model(x.copy()))
        if outputs.ndim not in (1, 2) or len(outputs) != len(x):
            raise InputError(
                f"The function returns the shape {outputs.shape} for {len(x)} examples. It must "
                "return one row of class scores, or one label, for each example."
            )
        return outputs

    def _compute_batch(self, x: np.ndarray) -> np.ndarray:
        outputs = self._call_function(x)
        if self.capabilities.scores != "none":
            return outputs.reshape(len(x), -1).astype(np.float32)
        names = to_class_names(outputs, keep_minus_one=True)
        if (indices := self._names.get_indexer(names)).min() < 0:
            raise InputError(
                f"The function returns the label {names[indices.argmin()]}, and the known classes "
                f"are {format_names(self._names)}. List all of them in classes=."
            )
        return np.float32(_LABEL_LOGIT) * (indices[:, None] == np.arange(len(self._names)))

    def query_model(self, x: np.ndarray) -> np.ndarray:
        codes, _ = pd.factorize(np.array([row.tobytes() for row in x], object))
        return super().query_model(x[np.unique(codes, return_index=True)[1]])[codes]

    def compute_logits(self, x: np.ndarray) -> np.ndarray:
        return map_batches(self._compute_batch, x)
