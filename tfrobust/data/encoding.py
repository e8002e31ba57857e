"""The one conversion from raw splits to model inputs."""

import dataclasses
import functools
import operator
from collections.abc import Sequence

import numpy as np

from tfrobust.data import arrays, directories
from tfrobust.data.indexed_array import CHUNK_VALUE_COUNT, IndexedArray, as_indexed_array
from tfrobust.data.raw_split import ImageShape, RawSplit, ReadContext
from tfrobust.data.records import Records, compute_identifiers
from tfrobust.data.tables import Column, TableEncoder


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


def get_pixel_range(pixel_bounds: tuple[float, float]) -> tuple[float, float]:
    """Returns the values of black and white: `pixel_bounds` if they are finite, else 0 and 1."""
    return pixel_bounds if 0 < pixel_bounds[1] - pixel_bounds[0] < np.inf else (0.0, 1.0)


def encode_splits(
    splits: Sequence[RawSplit],
    table: TableEncoder | None,
    pixel_bounds: tuple[float, float],
    warnings: list[str],
) -> tuple[IndexedArray, Records]:
    """Returns the concatenated inputs of `splits`, in one dtype and scale, and their records.

    uint8 images span `pixel_bounds`. They stay uint8, to save memory, unless others are floats.
    """
    pixel_range = get_pixel_range(pixel_bounds)
    if table is None:
        inputs = [as_indexed_array(split.x) for split in splits]
        if len({images.dtype for images in inputs}) > 1:
            inputs = [images.to_float_pixels(*pixel_range) for images in inputs]
        x = functools.reduce(operator.add, inputs)
        return x, Records.create(x, None, pixel_range)
    parts = [table.parse_frame(split.x, split.name, warnings) for split in splits]
    x = functools.reduce(operator.add, (_encode_rows(values, table) for values in parts))
    identifiers = np.concatenate([compute_identifiers(split.x, table) for split in splits])
    records = Records.create(IndexedArray(parts), table, pixel_range)
    return x, dataclasses.replace(records, identifiers=identifiers)


def decode_records(
    x: IndexedArray, table: TableEncoder | None, pixel_bounds: tuple[float, float]
) -> Records:
    """Returns the records of model inputs `x`, which have lost their identifiers."""

    def decode_column(features: np.ndarray, column: Column) -> np.ndarray:
        if column.categories is None:
            return np.where(features[:, 1:].any(1), np.nan, features[:, 0])
        return np.where(features.any(1), features.argmax(1), np.nan)

    def decode_rows(rows: np.ndarray, table: TableEncoder) -> np.ndarray:
        columns = [
            decode_column(rows[:, i : i + len(c.features)], c) for i, c in table.iter_columns()
        ]
        return np.stack(columns, 1).astype(np.float32)

    if table is not None:
        x = IndexedArray.from_batches(decode_rows(rows, table) for rows in x.iter_chunks())
    elif x.dtype not in (np.uint8, np.float32):
        x = IndexedArray.from_batches(images.astype(np.float32) for images in x.iter_chunks())
    return Records.create(x, table, get_pixel_range(pixel_bounds))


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
