"""The one conversion from raw splits to model inputs."""

import functools
import operator
from collections.abc import Sequence

import numpy as np

from tfrobust.data import arrays, digests, directories
from tfrobust.data.indexed_array import CHUNK_VALUE_COUNT, IndexedArray, as_indexed_array
from tfrobust.data.raw_split import ImageShape, RawSplit, ReadContext
from tfrobust.data.tables import TableEncoder


class _ExpandedRows:
    """Parsed rows that are one-hot encoded on access, as that can take 200 times the memory."""

    dtype = np.dtype(np.float32)

    def __init__(self, values: np.ndarray, table: TableEncoder) -> None:
        self._values, self._table = values, table
        self.shape: tuple[int, ...] = (len(values), table.feature_count)

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        return self._table.expand_values(self._values[indices])


def _encode_rows(values: np.ndarray, table: TableEncoder) -> IndexedArray:
    is_plain = all(c.categories is None and not c.marks_missing for c in table.columns)
    if is_plain and not np.isnan(values.min()):
        return IndexedArray([values])
    rows = IndexedArray([_ExpandedRows(values, table)])
    is_small = len(rows) * table.feature_count <= 4 * CHUNK_VALUE_COUNT
    return IndexedArray.from_batches(rows.iter_chunks()) if is_small else rows


def encode_splits(
    splits: Sequence[RawSplit],
    table: TableEncoder | None,
    pixel_bounds: tuple[float, float],
    warnings: list[str],
) -> tuple[IndexedArray, np.ndarray]:
    """Returns the concatenated inputs of `splits`, in one dtype and scale, and their digests.

    uint8 images span `pixel_bounds`. They stay uint8, to save memory, unless others are floats.
    """
    if table is not None:
        parts = [table.parse_frame(split.x, split.name, warnings) for split in splits]
        inputs = [_encode_rows(values, table) for values in parts]
        hashes = [digests.compute_row_digests(IndexedArray([values]), table) for values in parts]
    else:
        low, high = pixel_bounds if 0 < pixel_bounds[1] - pixel_bounds[0] < np.inf else (0.0, 1.0)
        inputs = [as_indexed_array(split.x) for split in splits]
        hashes = [digests.compute_image_digests(images, (low, high)) for images in inputs]
        if len({images.dtype for images in inputs}) > 1:
            inputs = [images.to_float_pixels(low, high) for images in inputs]
    return functools.reduce(operator.add, inputs), np.concatenate(hashes)


def read_images_at(
    size: int, images: IndexedArray, paths: np.ndarray | None, pixel_max: int | None
) -> IndexedArray:
    """Returns `images` at `size`×`size`, decoded again from `paths` if they have files."""
    if images.shape[1:3] == (size, size):
        return images
    if paths is not None:
        context = ReadContext(ImageShape((size, size), images.shape[-1]), pixel_max=pixel_max)
        return directories.decode_images(paths.tolist(), context)
    count = max(CHUNK_VALUE_COUNT // max(size, *images.shape[1:3]) ** 2, 1)
    return IndexedArray.from_batches(
        np.asarray(arrays.resize_images(images[start : start + count], (size, size)))
        for start in range(0, len(images), count)
    )
