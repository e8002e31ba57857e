"""Validation of the arguments of `RobustModel.fit` and `RobustModel.evaluate`."""

import re
import warnings
from typing import Any

import numpy as np
import tensorflow as tf

from tfrobust.data.labels import LabelEncoder
from tfrobust.data.streams import unbatch_examples
from tfrobust.methods import Method
from tfrobust.utils.errors import InputError


def read_first_batch(batches: Any, method: Method, replica_count: int) -> dict[str, np.ndarray]:
    """Returns the first batch, validated against the method and its threat."""
    if not (isinstance(batches, tf.data.Dataset) and "unlabeled" in batches.element_spec):
        raise InputError("fit takes the data set that tfrobust.data.mix returns.")
    batch = next(batches.as_numpy_iterator())
    method.threat.validate_inputs(batch["x"], "The labeled inputs")
    if len(batch["unlabeled"]):
        method.threat.validate_inputs(batch["unlabeled"], "The unlabeled inputs")
        if not method.uses_unlabeled:
            _report_unused_stream(type(method))
    batch_size = len(batch["x"]) + method.uses_unlabeled * len(batch["unlabeled"])
    if batch_size < replica_count:
        raise InputError(
            f"The global batch size {batch_size} must be at least the replica count "
            f"{replica_count}."
        )
    return batch


def _report_unused_stream(method_class: type[Method]) -> None:
    """An error if a user's class inherits `uses_unlabeled = False`, and otherwise a warning."""
    message = f"{method_class.__name__} ignores the unlabeled examples: uses_unlabeled is False."
    owner = next(base for base in method_class.__mro__ if "uses_unlabeled" in vars(base))
    if owner is Method and not method_class.is_builtin():
        raise InputError(f"{message} Set it to True in the class, or pass unlabeled=None to mix.")
    warnings.warn(message, stacklevel=2)


def validate_label_range(batch: dict[str, Any], classes: int) -> dict[str, Any]:
    """An out-of-range label would have a zero one-hot row, and silently a zero loss."""
    message = f"The network has {classes} classes, so labels must be from 0 to {classes - 1}."
    is_valid = tf.reduce_all((batch["y"] >= 0) & (batch["y"] < classes))
    if tf.executing_eagerly() and not is_valid:
        raise InputError(message)
    tf.debugging.Assert(is_valid, [message])
    return batch


def translate_assertion(error: tf.errors.InvalidArgumentError) -> Exception:
    """Returns an `InputError` if `error` is a failed assertion about a batch's labels."""
    match = re.search(r"assertion failed: \[([^]]*label[^]]*)\]", error.message)
    return InputError(match[1]) if match else error


def validate_fit_options(batches: tf.data.Dataset, options: dict[str, Any]) -> None:
    if options.get("steps_per_epoch") is None and batches.cardinality() < 0:
        raise InputError("`x` has infinite or unknown cardinality; pass steps_per_epoch to fit.")
    if options.get("class_weight") or options.get("sample_weight") is not None:
        raise InputError(
            "fit does not support class_weight or sample_weight. To weight a class, repeat its "
            "examples."
        )
    if options.get("validation_split"):
        raise InputError("fit does not support validation_split. Pass validation_data=(x, y).")


def read_validation_arrays(data: Any, steps: int | None) -> tuple[np.ndarray, ...]:
    """Returns (x, y, sample_weight) from arrays, or from up to `steps` elements of a data set."""
    if isinstance(data, tf.data.Dataset):
        data = data.take(steps) if steps else data
        if data.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise InputError("The validation data has infinite cardinality; pass validation_steps.")
        batches = unbatch_examples(data).batch(256).as_numpy_iterator()
        data = tuple(map(np.concatenate, zip(*batches, strict=True)))
    if not isinstance(data, tuple | list) or len(data) not in (2, 3) or data[1] is None:
        raise InputError("The validation data must be (x, y) or (x, y, sample_weight), not empty.")
    x, y = np.asarray(data[0]), np.asarray(data[1])
    weights = np.ones(len(x)) if len(data) == 2 or data[2] is None else np.ravel(data[2])
    if not len(x) == len(y) == len(weights):
        raise InputError(
            f"The validation data has {len(x)} inputs, {len(y)} labels and {len(weights)} sample "
            "weights; the counts must be equal."
        )
    return x, y, weights


def select_labeled(
    x: np.ndarray, y: np.ndarray, weights: np.ndarray, encoder: LabelEncoder | None, classes: int
) -> tuple[np.ndarray, ...]:
    """Returns the labeled examples, with class indices. `encoder` is the training labels'."""
    if y.dtype.kind in "biuf":
        encoder = LabelEncoder.for_indices(classes)
    elif encoder is None:
        has_indices = all(name.isdecimal() for name in LabelEncoder.fit(y).classes)
        encoder = (
            LabelEncoder.for_indices(classes) if has_indices else LabelEncoder.for_model(y, classes)
        )
    labels = encoder.encode(y)
    labeled_mask = labels >= 0
    if not labeled_mask.any():
        raise InputError("The validation data has no labeled example.")
    if not (np.all(np.isfinite(weights) & (weights >= 0)) and weights[labeled_mask].any()):
        raise InputError("sample_weight must be finite, non-negative and not all zero.")
    return x[labeled_mask], labels[labeled_mask], weights[labeled_mask]
