"""A teacher that labels the training inputs once, from the features of a pretrained encoder."""

import dataclasses
import functools
import logging
from collections.abc import Callable

import numpy as np
import tensorflow as tf
from scipy import special

from tfrobust.data import Splits
from tfrobust.data.indexed_array import IndexedArray
from tfrobust.data.sketches import normalize_rows
from tfrobust.methods.self_training import FEATURE_COUNT
from tfrobust.modalities.images import encoders, feature_cache
from tfrobust.modalities.images.arrays import read_images_at
from tfrobust.modalities.images.corruptions import corrupt_images
from tfrobust.modalities.images.propagation import FeatureClassifier, fit_feature_classifier
from tfrobust.training.teachers.base import TeacherContext, TeacherOutput
from tfrobust.training.teachers.consistency import fit_consistency_teacher
from tfrobust.training.teachers.plain import PlainModel
from tfrobust.utils import hardware
from tfrobust.utils.errors import InputError
from tfrobust.utils.fields import PathLike
from tfrobust.utils.progress import create_progress_bar

_CHUNK_SIZE = 128
_MAX_COMPARISON_LABELS = 1000
# The encoder's error over the pixels' error is below this on photographs, and above it on digits.
_MAX_ERROR_RATIO = 0.75
_PRIOR_LABEL_COUNT = 50  # The classifier's own confidence is worth this many labels.
_PROBED_IMAGE_COUNT, _MIN_AGREEMENT = 48, 0.9
# For each field of `Augmentation`: its value, and the corruption's magnitudes at its extremes.
_CAPTURE_CHANGES = {
    "brightness": (0.8, (0.57, 1.74)),
    "contrast": (0.6, (0.66,)),
    "blur": (1.0, (0.8,)),
}
# Its passes cost far more than the student's.
_MAX_SCORED_COUNT, _MAX_ATTACKED_COUNT = 400, 20

logger = logging.getLogger(__name__)


def extract_features(
    encoder: encoders.Encoder, images: IndexedArray, pixel_bounds: tuple[float, float]
) -> np.ndarray:
    """Returns the features of `images`. A pretrained encoder's are cached."""
    compute = functools.partial(encoder.compute_features, pixel_bounds=pixel_bounds)
    if encoder is not encoders.PIXEL_ENCODER:
        key = f"{encoder.fingerprint}{pixel_bounds}"
        compute = functools.partial(feature_cache.get_or_compute, key, compute_features=compute)
    chunks = []
    with create_progress_bar("features", len(images), "image") as progress_bar:
        for start in range(0, len(images), _CHUNK_SIZE):
            chunks.append(compute(images[start : start + _CHUNK_SIZE]))
            progress_bar.update(len(chunks[-1]))
    return np.concatenate(chunks)


def estimate_seconds_per_image() -> float:
    """Returns the typical time of the default encoder, for the estimate of a run's duration."""
    return 0.002 if hardware.has_gpu() else 0.05 / len(hardware.list_cores())


def _is_encoder_stronger(
    features: np.ndarray, images: IndexedArray, labels: np.ndarray, seed: int
) -> bool:
    """Compares a probe on `features` with a probe on pixels, by cross-validation on the labels.

    A teacher trained from scratch is far better than the probe on pixels, so for small or grayscale
    images the encoder needs a clear lead. For other images it must only not be clearly worse.
    """
    indices = np.random.default_rng(seed).permutation(len(labels))[:_MAX_COMPARISON_LABELS]
    pixels = extract_features(encoders.PIXEL_ENCODER, images.select(indices), (0.0, 1.0))
    encoder_accuracy, pixel_accuracy = (
        fit_feature_classifier(x, labels[indices], labels.max() + 1).balanced_accuracy
        for x in (features[indices], pixels)
    )
    is_color = images.shape[3] == 3
    if encoder_accuracy is None or pixel_accuracy is None:
        return is_color
    logger.info(
        f"Cross-validated accuracy on the labels: {encoder_accuracy:.0%} from the encoder's "
        f"features, {pixel_accuracy:.0%} from pixels."
    )
    if is_color and min(images.shape[1:3]) > encoders.MAX_SMALL_IMAGE_SIZE:
        return bool(encoder_accuracy > pixel_accuracy - len(indices) ** -0.5)
    return 1 - encoder_accuracy < _MAX_ERROR_RATIO * (1 - pixel_accuracy)


def _get_pixel_bounds(splits: Splits) -> tuple[float, float]:
    return splits.modality.get_bounds() or (-np.inf, np.inf)


def select_encoder_source(splits: Splits, requested: PathLike) -> PathLike | None:
    """Returns the encoder that `--encoder=requested` tries on `splits`, without loading it."""
    input_shape = splits.inputs.shape[1:]
    is_small = min(input_shape[:2]) <= encoders.MAX_SMALL_IMAGE_SIZE
    # On small images, a GPU trains a deep teacher from scratch that the encoder does not match.
    if requested == "auto" and is_small and hardware.has_gpu():
        return None
    return encoders.resolve_encoder_source(requested, input_shape, _get_pixel_bounds(splits))


def find_invariances(
    classify: Callable[[np.ndarray], np.ndarray], images: np.ndarray, bounds: tuple[float, float]
) -> dict[str, float]:
    """Returns the changes of light and sharpness under which the labels of float `images` hold."""
    labels, invariances = classify(images), {}
    for name, (value, magnitudes) in _CAPTURE_CHANGES.items():
        changed = (corrupt_images(images, name, magnitude, bounds) for magnitude in magnitudes)
        if all(np.mean(classify(x) == labels) >= _MIN_AGREEMENT for x in changed):
            invariances[name] = value
    # `tone` changes brightness and contrast too.
    return (
        invariances if {"brightness", "contrast"} <= {*invariances} else invariances | {"tone": 0.0}
    )


def _compute_principal_components(features: np.ndarray) -> np.ndarray:
    """Returns `FEATURE_COUNT` of them, with unit norm. Those beyond the features' rank are zero."""
    centered = features - features.mean(0)
    components = centered @ np.linalg.eigh(centered.T @ centered)[1][:, ::-1][:, :FEATURE_COUNT]
    return normalize_rows(np.pad(components, [(0, 0), (0, FEATURE_COUNT - components.shape[1])]))


def _create_plain_model(
    encoder: encoders.Encoder,
    classifier: FeatureClassifier,
    logits: np.ndarray,
    context: TeacherContext,
) -> PlainModel:
    """Its mean confidence on the labeled inputs is scaled towards the cross-validated accuracy.

    With few labels that accuracy is noisy, so the scaling is partial.
    """
    bounds, label_count = _get_pixel_bounds(context.splits), len(context.splits.labeled)
    accuracy = (label_count * (classifier.balanced_accuracy or 0.5) + 1) / (label_count + 2)
    slopes = np.geomspace(0.1, 10, 41)
    logits = logits[:label_count]
    confidences = np.array([special.softmax(s * logits, 1).max(1).mean() for s in slopes])
    exponent = label_count / (label_count + _PRIOR_LABEL_COUNT)
    slope = slopes[np.abs(confidences - accuracy).argmin()] ** exponent

    def compute_outputs(x: tf.Tensor) -> tf.Tensor:
        features = tf.math.l2_normalize(encoder.network(encoder.convert_images(x, bounds)), 1)
        return features @ classifier.kernel + classifier.bias

    return PlainModel(
        name="the teacher at the student's image size",
        model=compute_outputs,
        estimate_probabilities=lambda x: special.softmax(
            slope * classifier.compute_logits(extract_features(encoder, x, bounds)), 1
        ),
        label_weight=label_count,
        max_example_count=_MAX_SCORED_COUNT,
        max_attacked_count=_MAX_ATTACKED_COUNT,
    )


def fit_pretrained_teacher(context: TeacherContext) -> TeacherOutput:
    """Under `--encoder=auto`, falls back to the consistency teacher if the encoder is weak."""
    splits, labels = context.splits, context.splits.labeled.y
    if (source := select_encoder_source(splits, context.encoder)) is None:
        raise InputError(
            f"--teacher=pretrained needs an encoder, and --encoder={context.encoder} selects none "
            f"for this data. Pass --encoder={encoders.DEFAULT_ENCODER}, or another --teacher."
        )
    encoder = encoders.load_encoder(source)
    pixel_max = splits.modality.to_dict()["pixel_max"]
    images = read_images_at(encoder.image_size, splits.inputs, splits.input_paths, pixel_max)

    def extract_range(indices: slice) -> np.ndarray:
        return extract_features(encoder, images.select(indices), _get_pixel_bounds(splits))

    features = extract_range(slice(len(labels)))
    is_auto = context.encoder == "auto"
    if is_auto and not _is_encoder_stronger(features, splits.labeled.x, labels, context.seed):
        note = f"{encoder.name} does not suit these images, so a teacher was trained from scratch."
        output = fit_consistency_teacher(context)
        return dataclasses.replace(output, diagnostics=(note, *output.diagnostics))
    if len(splits.pool):
        features = np.concatenate([features, extract_range(slice(len(labels), None))])
    classifier = fit_feature_classifier(features, labels, len(splits.classes), context.seed)
    summary = f"The teacher is {classifier.labeler} on the features of {encoder.name}"
    if classifier.balanced_accuracy is not None:
        summary += f", with {classifier.balanced_accuracy:.0%} cross-validated accuracy"
    logger.info(f"{summary}.")
    logits, bounds = classifier.compute_logits(features), _get_pixel_bounds(splits)

    def classify_images(x: np.ndarray) -> np.ndarray:
        return classifier.compute_logits(encoder.compute_features(x, bounds)).argmax(1)

    # An image near the boundary changes its label under any change, so the sample avoids those.
    margins = np.ptp(np.sort(logits, 1)[:, -2:], 1)
    candidates = np.flatnonzero(margins >= np.quantile(margins, 0.25))
    sample = context.ball.convert_inputs(images.select(candidates).sample(_PROBED_IMAGE_COUNT))
    return TeacherOutput(
        logits=logits,
        features=_compute_principal_components(features),
        invariances=find_invariances(classify_images, sample.numpy(), bounds),
        plain_model=_create_plain_model(encoder, classifier, logits, context),
    )
