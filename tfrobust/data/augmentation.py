"""Random augmentation of a batch, inside the compiled step and from a stateless RNG."""

import dataclasses
import math

import tensorflow as tf
from numpy.typing import ArrayLike

from tfrobust.utils.rng import StatelessRng


def _gather_pixels(images: tf.Tensor, rows: tf.Tensor, columns: tf.Tensor) -> tf.Tensor:
    """Reads pixels at integer coordinates, which are clipped to the image."""
    count, height, width, channels = images.shape
    rows = tf.clip_by_value(tf.cast(rows, tf.int32), 0, height - 1)
    columns = tf.clip_by_value(tf.cast(columns, tf.int32), 0, width - 1)
    offsets = tf.range(count)[:, None, None] * (height * width)
    return tf.gather(tf.reshape(images, [-1, channels]), offsets + rows * width + columns)


def _sample_bilinear(images: tf.Tensor, rows: tf.Tensor, columns: tf.Tensor) -> tf.Tensor:
    top, left = tf.floor(rows), tf.floor(columns)
    row_weight, column_weight = (rows - top)[..., None], (columns - left)[..., None]

    def interpolate_row(row: tf.Tensor) -> tf.Tensor:
        left_pixels = _gather_pixels(images, row, left)
        return left_pixels + column_weight * (_gather_pixels(images, row, left + 1) - left_pixels)

    upper = interpolate_row(top)
    return upper + row_weight * (interpolate_row(top + 1) - upper)


def _create_grid(images: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    _, height, width, _ = images.shape
    return tf.range(float(height))[None, :, None], tf.range(float(width))[None, None, :]


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """Each field is the magnitude of one transformation, and zero disables it.

    Attributes:
        shift: The maximum translation, as a fraction of the side. Edge pixels fill the gap.
        flip: Whether to mirror half of the images.
        warp: 1 rotates by up to 30°, and shears and stretches by up to 30%.
        tone: 1 changes brightness, contrast and saturation by up to a factor of two.
        brightness: 1 changes the brightness of half of the images by up to a factor of two.
        contrast: Likewise, their contrast.
        blur: 1 blends half of the images with up to all of their 3×3 mean.
        filters: The fraction of images solarized; twice as many are blurred or sharpened.
        cutout: The side of a square filled with the mean, as a fraction of the image's.
        jitter: The standard deviation of Gaussian noise, as a number or one for each feature.
        bounds: The range of the pixels.
    """

    shift: float = 0.0
    flip: bool = False
    warp: float = 0.0
    tone: float = 0.0
    brightness: float = 0.0
    contrast: float = 0.0
    blur: float = 0.0
    filters: float = 0.0
    cutout: float = 0.0
    jitter: ArrayLike | None = None
    bounds: tuple[float, float] = (0.0, 1.0)

    def __call__(self, x: tf.Tensor, rng: StatelessRng) -> tf.Tensor:
        if self.shift or self.flip:
            x = self._shift_and_flip(x, rng.fold_in("shift"))
        if self.warp:
            x = self._apply_affine(x, rng.fold_in("warp"))
        if self.tone:
            x = self._adjust_color(x, rng.fold_in("tone"))
        if self.brightness or self.contrast or self.blur:
            x = self._change_capture(x, rng.fold_in("capture"))
        if self.filters:
            x = self._apply_filters(x, rng.fold_in("filters"))
        if self.cutout:
            x = self._apply_cutout(x, rng.fold_in("cutout"))
        if self.jitter is not None:
            x += tf.cast(self.jitter, tf.float32) * rng.fold_in("jitter").normal(x.shape[1:])
        return x

    def _shift_and_flip(self, x: tf.Tensor, rng: StatelessRng) -> tf.Tensor:
        _, height, width, _ = x.shape
        row_shift, column_shift, mirror = tf.unstack(rng.uniform([3, 1, 1], -1.0, 1.0), axis=1)
        rows, columns = _create_grid(x)
        if self.flip:
            columns = tf.where(mirror > 0, width - 1 - columns, columns)
        rows += tf.round(row_shift * (round(self.shift * height) + 0.499))
        return _gather_pixels(
            x, rows, columns + tf.round(column_shift * (round(self.shift * width) + 0.499))
        )

    def _apply_affine(self, x: tf.Tensor, rng: StatelessRng) -> tf.Tensor:
        _, height, width, _ = x.shape
        parameters = self.warp * rng.uniform([6, 1, 1], -1.0, 1.0)
        # One magnitude for each image, so that weak transformations are frequent too.
        parameters *= tf.sqrt(rng.fold_in("strength").uniform([1, 1, 1]))
        angle, shear, row_scale, column_scale, row_shift, column_shift = tf.unstack(
            parameters, axis=1
        )
        rows, columns = _create_grid(x)
        rows = (rows - (height - 1) / 2) * (1 + 0.3 * row_scale)
        columns = (columns - (width - 1) / 2) * (1 + 0.3 * column_scale) + 0.3 * shear * rows
        cos, sin = tf.cos(angle * math.pi / 6), tf.sin(angle * math.pi / 6)
        return _sample_bilinear(
            x,
            cos * rows - sin * columns + ((height - 1) / 2 + 0.15 * height * row_shift),
            sin * rows + cos * columns + ((width - 1) / 2 + 0.15 * width * column_shift),
        )

    def _adjust_color(self, x: tf.Tensor, rng: StatelessRng) -> tf.Tensor:
        low, high = self.bounds
        factors = 2.0 ** (self.tone * rng.uniform([3, 1, 1, 1], -1.0, 1.0))
        brightness, contrast, saturation = tf.unstack(factors, axis=1)
        if x.shape[-1] > 1:
            gray = tf.reduce_mean(x, -1, keepdims=True)
            x = gray + saturation**2 * (x - gray)
        mean = tf.reduce_mean(x, [1, 2, 3], keepdims=True)
        x = low + brightness * (mean + contrast * (x - mean) - low)
        return tf.clip_by_value(x, low, high)

    def _change_capture(self, x: tf.Tensor, rng: StatelessRng) -> tf.Tensor:
        low, high = self.bounds
        is_changed = rng.fold_in("mask").uniform([3, 1, 1, 1]) < 0.5
        amounts = tf.where(is_changed, rng.uniform([3, 1, 1, 1], -1.0, 1.0), 0.0)
        brightness, contrast, blur = tf.unstack(amounts, axis=1)
        x += self.blur * tf.abs(blur) * (tf.nn.avg_pool2d(x, 3, 1, "SAME") - x)
        mean = tf.reduce_mean(x, [1, 2, 3], keepdims=True)
        x = mean + 2.0 ** (self.contrast * contrast) * (x - mean)
        return tf.clip_by_value(low + 2.0 ** (self.brightness * brightness) * (x - low), low, high)

    def _apply_filters(self, x: tf.Tensor, rng: StatelessRng) -> tf.Tensor:
        low, high = self.bounds
        solarize, threshold, blur, amount = tf.unstack(rng.uniform([4, 1, 1, 1]), axis=1)
        x = tf.where(
            (solarize < self.filters) & (x > low + threshold * (high - low)), high + low - x, x
        )
        blur_delta = tf.nn.avg_pool2d(x, 3, 1, "SAME") - x
        x = tf.where(blur < 2 * self.filters, x + (2 * amount - 1) * blur_delta, x)
        tint = 2.0 ** (self.filters * rng.fold_in("tint").uniform([1, 1, x.shape[-1]], -1.0, 1.0))
        return tf.clip_by_value(low + tint * (x - low), low, high)

    def _apply_cutout(self, x: tf.Tensor, rng: StatelessRng) -> tf.Tensor:
        _, height, width, _ = x.shape
        row, column = tf.unstack(rng.uniform([2, 1, 1]), axis=1)
        rows, columns = _create_grid(x)
        is_inside = tf.abs((rows + 0.5) / height - row) < self.cutout / 2
        is_inside &= tf.abs((columns + 0.5) / width - column) < self.cutout / 2
        return tf.where(is_inside[..., None], tf.reduce_mean(x, [1, 2], keepdims=True), x)
