"""A teacher that labels the training inputs once, from the features of a pretrained encoder."""

import dataclasses
import functools
import logging

import numpy as np

from tfrobust.data import Splits
from tfrobust.data.indexed_array import IndexedArray
from tfrobust.modalities.images import encoders, feature_cache
from tfrobust.modalities.images.arrays import read_images_at
from tfrobust.modalities.images.propagation import fit_feature_classifier
from tfrobust.training.teachers.base import TeacherContext, TeacherOutput
from tfrobust.training.teachers.consistency import fit_consistency_teacher
from tfrobust.utils import hardware
from tfrobust.utils.errors import InputError
from tfrobust.utils.fields import PathLike
from tfrobust.utils.progress import create_progress_bar

_CHUNK_SIZE = 128
_MAX_COMPARISON_LABELS = 1000
# The encoder's error over the pixels' error is below this on photographs, and above it on digits.
_MAX_ERROR_RATIO = 0.75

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
        return dataclasses.replace(output, notes=(note, *output.notes))
    if len(splits.pool):
        features = np.concatenate([features, extract_range(slice(len(labels), None))])
    classifier = fit_feature_classifier(features, labels, len(splits.classes), context.seed)
    summary = f"The teacher is {classifier.labeler} on the features of {encoder.name}"
    if classifier.balanced_accuracy is not None:
        summary += f", with {classifier.balanced_accuracy:.0%} cross-validated accuracy"
    logger.info(f"{summary}.")
    return TeacherOutput(logits=classifier.compute_logits(features))
