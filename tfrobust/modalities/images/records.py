"""Images in the form in which they are compared, to find the same image again."""

import dataclasses
from collections.abc import Iterable

import numpy as np

from tfrobust.data.digests import hash_rows
from tfrobust.data.indexed_array import IndexedArray
from tfrobust.data.records import Records
from tfrobust.data.sketches import normalize_rows

_FREQUENCY_COUNT = 6  # of an image's lowest spatial frequencies, along each axis


def compute_image_digests(images: IndexedArray, pixel_range: tuple[float, float]) -> np.ndarray:
    """Hashes a float image that equals an 8-bit image within rounding error as that image."""
    low, high = pixel_range

    def canonicalize(batch: np.ndarray) -> Iterable[np.ndarray]:
        if batch.dtype == np.uint8:
            return batch
        levels = (batch - low) * (255 / (high - low))
        quantized = np.rint(np.nan_to_num(levels)).clip(0, 255).astype(np.uint8)
        is_8_bit = (np.abs(levels - quantized) < 1e-3).all(axis=(1, 2, 3))
        return (quantized[i] if is_8_bit[i] else batch[i] + 0.0 for i in range(len(batch)))

    return hash_rows(image for batch in images.iter_chunks() for image in canonicalize(batch))


def _create_cosine_basis(size: int) -> np.ndarray:
    frequencies = np.arange(min(_FREQUENCY_COUNT, size))[:, None]
    return np.cos(np.pi * frequencies * (np.arange(size) + 0.5) / size).astype(np.float32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageRecords(Records):
    max_gap_limit = 0.2  # Compression changes an image far more than rounding changes a row.

    def compute_features(self, values: np.ndarray, scale: np.ndarray) -> np.ndarray:
        """Returns the lowest frequencies of (N, H, W, C) images, without brightness or contrast."""
        gray = np.nan_to_num(values @ np.ones(values.shape[3], np.float32))
        gray -= gray.mean((1, 2), keepdims=True)
        rows, columns = map(_create_cosine_basis, gray.shape[1:])
        return normalize_rows((rows @ gray @ columns.T).reshape(len(gray), -1))
