"""A model outside Keras behind the standardization of `--input_mean` and `--input_std`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from tfrobust.models.base import NumpyClassifier, create_classifier
from tfrobust.utils.errors import InputError


@dataclasses.dataclass(frozen=True, eq=False)
class StandardizedModel:
    """Calls `model` on `scale` · x + `offset`, which broadcast over the last axis."""

    model: Any
    scale: np.ndarray
    offset: np.ndarray

    @property
    def input_shape(self) -> tuple[int | None, ...] | None:
        return getattr(self.model, "input_shape", None)

    def transform_inputs(self, x: Any) -> Any:
        _validate_channel_count(len(self.scale), x.shape[-1])
        return x * self.scale + self.offset


def _validate_channel_count(value_count: int, channel_count: int | None) -> None:
    if channel_count is not None and value_count not in (1, channel_count):
        raise InputError(
            "--input_mean and --input_std must each be one number, or one for each of the "
            f"{channel_count} channels; got {value_count}."
        )


def add_standardization(model: Any, mean: Sequence[float], std: Sequence[float]) -> Any:
    """Returns `model` on (x - mean) / std. A Keras model gets a stock layer, and stays one."""
    if not np.isfinite([*mean, *std]).all() or min(std) <= 0:
        raise InputError(
            f"--input_mean must be finite, and --input_std must be positive; got {mean} and {std}."
        )
    shape = getattr(model, "input_shape", None)
    is_keras_model = isinstance(model, keras.Model)
    if hasattr(model, "predict_proba") or (is_keras_model and not isinstance(shape, tuple)):
        raise InputError(
            "--input_mean and --input_std need a network with a known input shape. Put the "
            "standardization inside the model."
        )
    for values in (mean, std):
        _validate_channel_count(len(values), (shape and shape[-1]) or max(len(mean), len(std)))
    scale, offset = np.broadcast_arrays(np.reciprocal(std), -np.divide(mean, std))
    if not is_keras_model:
        return StandardizedModel(model, scale.astype(np.float32), offset.astype(np.float32))
    rescaling = keras.layers.Rescaling(scale.squeeze().tolist(), offset.squeeze().tolist())
    return keras.Sequential([keras.Input(model.input_shape[1:]), rescaling, model])


class StandardizedClassifier(NumpyClassifier):
    def __init__(self, model: StandardizedModel, sample: np.ndarray) -> None:
        super().__init__(model, sample)
        self._inner: Any = create_classifier(model.model, model.transform_inputs(sample))
        self.capabilities, self.classes = self._inner.capabilities, self._inner.classes
        self.diagnostics = self._inner.diagnostics
        if self.capabilities.has_gradients:
            self.function = lambda x: self._inner.function(model.transform_inputs(x))

    @staticmethod
    def accepts_model(model: Any, sample: np.ndarray) -> bool:
        return isinstance(model, StandardizedModel)

    def compute_logits(self, x: np.ndarray) -> np.ndarray:
        return self._inner.compute_logits(self.model.transform_inputs(x))
