"""A table's encoding inside an exported graph, and the rows on which an export is checked."""

from collections.abc import Iterable

import numpy as np
import tensorflow as tf

from tfrobust.data.csv_files import MISSING_VALUES, normalize_category
from tfrobust.modalities.tables import patterns
from tfrobust.modalities.tables.encoder import Column, TableEncoder

_MIN_ROW_COUNT = 64
_RANGE_MARGIN = 0.5  # of the width of a column's training range


def encode_column(column: Column, cells: tf.Tensor) -> list[tf.Tensor]:
    """Returns the column's features, each of the shape (N, 1), as `TableEncoder.encode` does."""
    cells = tf.expand_dims(cells, 1)
    if column.categories is None:
        is_missing = tf.math.is_nan(cells)
        imputed = tf.where(is_missing, np.float32(column.median), cells)
        return [imputed, tf.cast(is_missing, tf.float32)][: len(column.features)]
    categories, features = list(map(normalize_category, column.categories)), []
    for index, category in enumerate(categories):
        is_match = tf.strings.regex_full_match(cells, patterns.create_category_pattern(category))
        if category in MISSING_VALUES:  # From a cell such as "NA.", which is not missing.
            is_match &= ~tf.strings.regex_full_match(cells, patterns.create_missing_pattern())
        is_shadowed = category in categories[index + 1 :]  # In older files, such as 12 and 12.0.
        features.append(tf.cast(is_match & False if is_shadowed else is_match, tf.float32))
    return features


def find_invalid_rows(table: TableEncoder, columns: Iterable[tf.Tensor]) -> tf.Tensor | bool:
    """Returns the rows with a number far outside its training range, or one that is not finite.

    NaN is an ordinary missing value in a column that had missing values in training.
    """
    pairs = [pair for pair in zip(table.columns, columns, strict=True) if not pair[0].categories]
    if not pairs:
        return False
    values = tf.stack([cells for _, cells in pairs], 1)
    low, high, can_be_missing = np.array(
        [(c.minimum, c.maximum, c.marks_missing) for c, _ in pairs]
    ).T
    low, high = (np.float32(x) for x in (low, high) + _RANGE_MARGIN * (high - low) * [[-1], [1]])
    is_valid = (values >= low) & (values <= high) | tf.math.is_nan(values) & (can_be_missing > 0)
    return ~tf.reduce_all(is_valid, 1)


def _list_spellings(column: Column) -> list[str]:
    categories = column.categories or []
    variants = [f" {text.upper()} " if text.isascii() else f" {text} " for text in categories]
    return [*categories, *variants, "", "NA", "an unseen category"]


def _sample_cells(column: Column, row_count: int, rng: np.random.Generator) -> np.ndarray:
    if column.categories is not None:
        return rng.permutation(np.resize(np.array(_list_spellings(column), object), row_count))
    values = rng.normal(column.median, column.deviation, row_count).astype(np.float32)
    values[rng.choice(row_count, 4, replace=False)] = np.nan
    return values


def sample_columns(table: TableEncoder) -> dict[str, np.ndarray]:
    """Returns rows with every category, other spellings, unseen categories and missing values."""
    rng = np.random.default_rng(0)
    row_count = max(_MIN_ROW_COUNT, *(len(_list_spellings(column)) for column in table.columns))
    return {column.name: _sample_cells(column, row_count, rng) for column in table.columns}
