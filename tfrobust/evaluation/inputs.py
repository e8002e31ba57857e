"""Validates the examples of an evaluation against the model and the threat."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import tensorflow as tf
from numpy.typing import ArrayLike

from tfrobust.data import arrays
from tfrobust.data.groups import to_group_names
from tfrobust.data.indexed_array import IndexedArray, as_indexed_array
from tfrobust.data.labels import LabelEncoder
from tfrobust.evaluation.engine import Engine, get_engine
from tfrobust.models.base import create_classifier
from tfrobust.threats import StructuredThreat, Threat
from tfrobust.utils.errors import InputError, format_names

EvaluationData: TypeAlias = (
    ArrayLike | IndexedArray | tuple[ArrayLike | IndexedArray, ArrayLike | None] | tf.data.Dataset
)


class Inputs(NamedTuple):
    engine: Engine
    x: IndexedArray
    labels: np.ndarray  # class indices; -1 for an unlabeled example
    classes: list[str]
    threat: Any  # the given one, adapted to the model and the examples


def validate_inputs(threat: Threat, x: IndexedArray, name: str) -> None:
    for chunk in x.iter_chunks():
        if len(chunk):
            threat.validate_inputs(chunk, name)
        if chunk.dtype == np.uint8 and chunk.ndim > 2:
            return  # uint8 images are scaled to the bounds, so the other chunks are valid too.


def _read_data(data: EvaluationData) -> tuple[IndexedArray, ArrayLike]:
    if isinstance(data, tf.data.Dataset):
        return arrays.read_dataset_arrays(data)
    x, y = data if isinstance(data, tuple | list) and len(data) == 2 else (data, None)
    x = as_indexed_array(x if isinstance(x, IndexedArray) else np.atleast_1d(x))
    if len(x.shape) < 2 or not len(x) or x.dtype.kind not in "biuf":
        raise InputError(
            "data must be (x, y) or x, with x a numeric array of at least one example; got the "
            f"shape {x.shape} and the dtype {x.dtype}."
        )
    return x, np.full(len(x), None) if y is None else y


def read_groups(groups: ArrayLike | None, example_count: int) -> np.ndarray:
    """Returns the name of each example's group, or "" where it has none."""
    if groups is None:
        return np.full(example_count, "", object)
    if np.shape(groups) != (example_count,):
        raise InputError(
            f"groups must have one value for each of the {example_count:,} examples; got the shape "
            f"{np.shape(groups)}."
        )
    return to_group_names(pd.Series(np.asarray(groups)))


def get_column_names(model: object, data: EvaluationData) -> list[str] | None:
    """Returns the columns of a DataFrame in `data`, or else those of a fitted estimator."""
    x = data[0] if isinstance(data, tuple | list) and len(data) == 2 else data
    expected_names = list(map(str, getattr(model, "feature_names_in_", ())))
    names = list(map(str, x.columns)) if isinstance(x, pd.DataFrame) else expected_names
    # LightGBM replaces the spaces in a name.
    if expected_names not in ([], names, [name.replace(" ", "_") for name in names]):
        raise InputError(
            f"The estimator takes the columns {format_names(expected_names)}, and x has "
            f"{format_names(names)}. Pass x[model.feature_names_in_]."
        )
    return names or None


def prepare_inputs(
    model: object,
    data: EvaluationData,
    threat: Threat,
    classes: Sequence[str] | None,
    jit_compile: bool | None = None,
) -> Inputs:
    if isinstance(threat, StructuredThreat):
        raw: object = data
        y = None
        if isinstance(data, tuple | list) and len(data) == 2 and not isinstance(data[0], str):
            raw, y = data
        model, raw, threat = threat.adapt_evaluation(model, raw)
        data = raw, y
    x, y = _read_data(data)
    input_shape = getattr(model, "input_shape", None)
    if isinstance(input_shape, tuple) and input_shape[1:] in ((*x.shape[1:], 1), x.shape[1:-1]):
        shape = input_shape[1:]  # Adds or removes a channel axis of size 1.
        if np.prod(shape) == np.prod(x.shape[1:]):
            x = IndexedArray.from_batches(chunk.reshape(-1, *shape) for chunk in x.iter_chunks())
    validate_inputs(threat, x, "The inputs")
    sample = threat.convert_inputs(x.sample(16)).numpy()
    get_column_names(model, data)  # Refuses columns in another order.
    classifier = create_classifier(model, sample)
    classifier.adopt_classes(lambda: list(map(str, classes or LabelEncoder.fit(y).classes)))
    engine = get_engine(classifier, sample, jit_compile)
    classes = engine.classifier.classes if classes is None else classes
    class_count = engine.output_format.classes
    if classes is None:
        encoder = LabelEncoder.for_model(y, class_count)
    elif len(classes) == class_count:
        encoder = LabelEncoder(list(map(str, classes)))
    else:
        raise InputError(f"{len(classes)} classes are named, but the model has {class_count}.")
    labels = encoder.encode(y)
    if len(labels) != len(x):
        raise InputError(f"There are {len(x):,} inputs but {len(labels):,} labels.")
    return Inputs(engine, x, labels, encoder.classes, threat)


def predict_logits(
    model: object,
    x: np.ndarray | IndexedArray,
    threat: Threat,
    classes: Sequence[str] | None,
) -> tuple[np.ndarray, list[str]]:
    """Returns the float32 logits of `x` and the class names. `threat` gives the input bounds."""
    engine, x, _, names, _ = prepare_inputs(model, x, threat, classes)
    chunks = (threat.convert_inputs(chunk).numpy() for chunk in x.iter_chunks())
    return validate_logits(np.concatenate(list(map(engine.compute_logits, chunks)))), names


def validate_logits(logits: np.ndarray) -> np.ndarray:
    if (nan_mask := np.isnan(logits).any(1)).any():
        raise InputError(f"The model returns NaN for input {nan_mask.argmax() + 1}.")
    return logits
