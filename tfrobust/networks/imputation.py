"""Imputation of missing values inside a saved model, in stock Keras operations."""

import keras
import numpy as np

_MODEL_NAME = "imputed_classifier"


def add_imputation(
    network: keras.Model, medians: dict[int, float], missing_marks: dict[int, int]
) -> keras.Model:
    """Returns `network` behind a step that replaces NaN. It is the identity on finite rows.

    Args:
        network: Takes rows of features.
        medians: The replacement for each feature index; 0 for any other feature.
        missing_marks: For a feature index, the index of the indicator that NaN sets to 1.
    """
    inputs = keras.Input(network.input_shape[1:])
    fill_values = np.zeros(inputs.shape[1], np.float32)
    fill_values[list(medians)] = list(medians.values())
    fill_values[list(missing_marks.values())] = 1
    source_indices = np.arange(inputs.shape[1], dtype=np.int32)
    source_indices[list(missing_marks.values())] = list(missing_marks)
    missing_mask = keras.ops.take(keras.ops.isnan(inputs), source_indices, axis=1)
    logits = network(keras.ops.where(missing_mask, fill_values, inputs))
    return keras.Model(inputs, logits, name=_MODEL_NAME)


def strip_imputation(model: keras.Model) -> keras.Model:
    """Returns the network that `add_imputation` wrapped, or any other model unchanged."""
    if getattr(model, "name", None) != _MODEL_NAME:
        return model
    types = [type(operation).__name__ for operation in getattr(model, "operations", [])]
    return model.layers[-1] if types[:-1] == ["InputLayer", "Isnan", "Take", "Where"] else model
