"""Digests of examples, by which copies are found and stored runs are recognised."""

import hashlib
from collections.abc import Iterable

import numpy as np

from tfrobust.data.indexed_array import IndexedArray


def hash_rows(rows: Iterable[np.ndarray]) -> np.ndarray:
    """Returns a uint64 digest of each C-contiguous array's bytes."""
    digests = (hashlib.blake2b(row.data, digest_size=8).digest() for row in rows)
    return np.frombuffer(b"".join(digests), "<u8")


def hash_texts(texts: Iterable[str]) -> np.ndarray:
    return hash_rows(np.frombuffer(text.encode(), np.uint8) for text in texts)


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


def compute_row_digests(values: IndexedArray, indices: list[int]) -> np.ndarray:
    """Hashes the columns at `indices` of rows from `TableEncoder.parse_frame`."""
    # NaN and zero each have several bit patterns.
    batches = (np.nan_to_num(x.take(indices, 1), nan=3e38) + 0.0 for x in values.iter_chunks())
    return hash_rows(row for batch in batches for row in batch)


def compute_digest(x: IndexedArray, labels: np.ndarray) -> str:
    """Returns one digest of all examples and their class names, in order."""
    state = hashlib.sha256("\0".join(labels).encode())
    for chunk in x.iter_chunks():
        state.update(chunk.data)
    return state.hexdigest()
