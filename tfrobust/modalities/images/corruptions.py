"""Ordinary changes of an image, such as dimming or blur, and the accuracy under each."""

import io
import math
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf
from PIL import Image

from tfrobust.data.indexed_array import IndexedArray
from tfrobust.evaluation.analysis import AttackedExamples, Section
from tfrobust.evaluation.metrics import get_scored_examples
from tfrobust.evaluation.report import CorruptionPoint
from tfrobust.threats import Ball

# (float32 images in [0, 1], magnitude) -> the changed images, before clipping
Corruption = Callable[[np.ndarray, float], np.ndarray]

_MIN_EXAMPLE_COUNT, _MAX_EXAMPLE_COUNT = 100, 1000
_MAX_COST_FRACTION = 0.05  # of the forward passes that the attacks were allowed
_BLUR_UNIT_SIDE = 64  # On a larger image, a blur's deviation grows in proportion.


def _scale_brightness(x: np.ndarray, factor: float) -> np.ndarray:
    return factor * x


def _scale_contrast(x: np.ndarray, factor: float) -> np.ndarray:
    mean = x.mean((1, 2, 3), keepdims=True)
    return mean + factor * (x - mean)


def _blur_images(x: np.ndarray, deviation: float) -> np.ndarray:
    deviation *= max(min(x.shape[1:3]) / _BLUR_UNIT_SIDE, 1)
    radius = math.ceil(2.5 * deviation)
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1, dtype=np.float32) / deviation) ** 2)
    kernel = np.tile((weights / weights.sum())[:, None, None, None], (1, 1, x.shape[3], 1))
    x = np.pad(x, [(0, 0), (radius, radius), (radius, radius), (0, 0)], "edge")
    for axis_kernel in (kernel, kernel.swapaxes(0, 1)):
        x = tf.nn.depthwise_conv2d(x, axis_kernel, [1] * 4, "VALID").numpy()
    return x


def _add_noise(x: np.ndarray, deviation: float) -> np.ndarray:
    return x + deviation * np.random.default_rng(0).standard_normal(x.shape, np.float32)


def _compress_images(x: np.ndarray, quality: float) -> np.ndarray:
    """Unless the images have three channels, each channel is compressed as a gray image."""

    def compress_image(pixels: np.ndarray) -> np.ndarray:
        if pixels.ndim == 3 and pixels.shape[2] != 3:
            return np.stack([compress_image(p) for p in pixels.transpose(2, 0, 1)], 2)
        Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG", quality=int(quality))
        return np.asarray(Image.open(buffer))

    return np.stack(list(map(compress_image, np.rint(255 * x).astype(np.uint8)))) / np.float32(255)


def _transform_images(x: np.ndarray, degrees: float, fraction: float) -> np.ndarray:
    """Rotates about the center and shifts, in directions that cycle from image to image."""
    height, width = x.shape[1:3]
    index = np.arange(len(x))
    angle, direction = np.radians(degrees) * (-1.0) ** index, np.pi / 2 * index
    cos, sin, center_x, center_y = np.cos(angle), np.sin(angle), (width - 1) / 2, (height - 1) / 2
    offset_x = center_x - cos * center_x + sin * center_y + fraction * width * np.cos(direction)
    offset_y = center_y - sin * center_x - cos * center_y + fraction * height * np.sin(direction)
    transforms = np.stack([cos, -sin, offset_x, sin, cos, offset_y, 0 * index, 0 * index], 1)
    return tf.raw_ops.ImageProjectiveTransformV3(
        images=x,
        transforms=transforms.astype(np.float32),
        output_shape=[height, width],
        fill_value=0.0,
        interpolation="BILINEAR",
        fill_mode="NEAREST",
    ).numpy()


# For each severity, the magnitudes of which the worst counts.
CORRUPTIONS: dict[str, tuple[Corruption, Sequence[Sequence[float]]]] = {
    "brightness": (_scale_brightness, [(0.7, 1.3), (0.5, 1.6), (0.3, 2.0)]),
    "contrast": (_scale_contrast, [(0.7,), (0.5,), (0.3,)]),
    "blur": (_blur_images, [(0.5,), (1.0,), (2.0,)]),
    "noise": (_add_noise, [(0.02,), (0.05,), (0.1,)]),
    "jpeg": (_compress_images, [(50,), (25,), (10,)]),
    "rotation": (lambda x, degrees: _transform_images(x, degrees, 0), [(5,), (10,), (20,)]),
    "shift": (lambda x, fraction: _transform_images(x, 0, fraction), [(0.035,), (0.07,), (0.14,)]),
}


def corrupt_images(
    x: np.ndarray, name: str, magnitude: float, bounds: tuple[float, float]
) -> np.ndarray:
    """Applies an entry of `CORRUPTIONS` to float32 images whose pixels lie within `bounds`."""
    low, high = bounds
    changed = CORRUPTIONS[name][0](((x - low) / (high - low)).clip(0, 1), magnitude)
    return (low + (high - low) * changed.clip(0, 1)).astype(np.float32)


def supports_corruptions(threat: Ball, x: IndexedArray) -> bool:
    """Whether `x` holds images, and `threat` gives their black and white."""
    low, high, _ = threat.limits
    is_image = len(x.shape) == 4 and min(x.shape[1:3]) >= 5
    return is_image and low.ndim == high.ndim == 0 and bool(0 < high - low < np.inf)


def measure_corruptions(examples: AttackedExamples) -> Section:
    """Each accuracy is the clean one of all examples, times the ratio of the two on a sample."""
    runner, labels = examples.runner, examples.labels
    if examples.suite.query_budget or not supports_corruptions(runner.threat, runner.x):
        return Section()
    is_correct, total = get_scored_examples(runner.predictions, labels)
    targets = labels if (labels >= 0).any() else runner.predictions
    pass_count = sum(
        result.attacked_count * result.round.steps * (1 + result.round.attack.uses_gradients)
        for result in runner.results
    )
    variant_count = sum(len(m) for _, severities in CORRUPTIONS.values() for m in severities)
    count = _MAX_COST_FRACTION * pass_count / variant_count
    indices = runner.context.sample_indices(
        targets >= 0, int(np.clip(count, _MIN_EXAMPLE_COUNT, _MAX_EXAMPLE_COUNT))
    )
    if not is_correct[indices].any():
        return Section()
    engine, (low, high, _) = runner.context.engine, runner.threat.limits

    def count_correct(batch: np.ndarray, name: str, magnitude: float) -> int:
        x = corrupt_images(runner.read_inputs(batch), name, magnitude, (float(low), float(high)))
        return int(np.sum(engine.compute_logits(x).argmax(1) == targets[batch]))

    def compute_accuracy(name: str, magnitude: float) -> float:
        count = sum(count_correct(b, name, magnitude) for b in engine.split_batches(indices))
        return min(float(count / is_correct[indices].sum() * is_correct.sum() / total), 1.0)

    return Section(
        corruptions=[
            CorruptionPoint(
                name=name,
                severity=severity,
                accuracy=min(compute_accuracy(name, m) for m in values),
            )
            for name, (_, severities) in CORRUPTIONS.items()
            for severity, values in enumerate(severities, 1)
        ]
    )
