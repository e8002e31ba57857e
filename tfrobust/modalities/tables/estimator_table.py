"""The invertible encoding of the columns that a scikit-learn estimator reads."""

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np
import pandas as pd

from tfrobust.data.options import SourceOptions
from tfrobust.modalities.tables.encoder import Column, TableEncoder
from tfrobust.modalities.tables.source_rows import select_cells


@dataclasses.dataclass(frozen=True, eq=False)
class ColumnCodec:
    """Converts between the cells of one column and its features.

    Attributes:
        values: The distinct cells, in their original dtype: the categories, or sorted numbers.
        accepts_missing: Whether the estimator accepts a missing value in this column.
    """

    values: pd.Index
    is_categorical: bool
    accepts_missing: bool

    def create_column(self, name: str) -> Column:
        if self.is_categorical:
            return Column(name, list(map(str, self.values)))
        column = Column.from_numbers(name, self.values.to_numpy(float))
        return dataclasses.replace(column, marks_missing=self.accepts_missing)

    def encode_cells(self, cells: pd.Series) -> np.ndarray:
        """Returns numbers or category indices, with NaN for a missing value."""
        if not self.is_categorical:
            return cells.to_numpy(float, na_value=np.nan)
        indices = self.values.get_indexer(cells)
        return np.where(indices < 0, np.nan, indices)

    @functools.cached_property
    def _lookup_arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """The numbers, and the same rounded to float32. A final NaN ends every search."""
        originals = np.append(self.values.to_numpy(float), np.nan)
        return originals, originals.astype(np.float32).astype(float)

    def decode_features(self, features: np.ndarray) -> object:
        """A float32 number of the data becomes its float64 original.

        An all-zero block is a missing value if that is accepted, else the first category.
        """
        if self.is_categorical:
            is_missing = (features.max(1) < 0.5) & self.accepts_missing
            indices = np.where(is_missing, -1, features.argmax(1))
            return pd.api.extensions.take(self.values.values, indices, allow_fill=True)
        (originals, keys), numbers = self._lookup_arrays, features[:, 0]
        indices = np.searchsorted(keys, numbers)
        numbers = np.where(keys[indices] == numbers, originals[indices], numbers)
        numbers[(features[:, 1:] > 0.5).any(1)] = np.nan
        is_integer = self.values.dtype.kind in "iu" and np.array_equal(numbers, numbers.round())
        return numbers.astype(np.int64) if is_integer else numbers


@dataclasses.dataclass(frozen=True, kw_only=True)
class EstimatorTable(TableEncoder):
    """Unlike its base class, distinguishes every spelling of a category, and imputes nothing.

    Attributes:
        codecs: The codec of each of `columns`, by name.
        constants: The value of each column that the estimator requires and ignores.
        names: All columns that the estimator requires, in its order.
        options: They name the source of the frames that are parsed.
        categories: As in `select_cells`.
    """

    codecs: Mapping[str, ColumnCodec]
    constants: Mapping[str, object]
    names: list[str]
    options: SourceOptions
    categories: Mapping[str, list[object]]

    def select_cells(self, frame: pd.DataFrame) -> pd.DataFrame:
        return select_cells(frame, self.names, self.options, self.categories, "--data")

    def parse_frame(self, frame: pd.DataFrame, source_name: str, warnings: list[str]) -> np.ndarray:
        cells = self.select_cells(frame)
        columns = [codec.encode_cells(cells[name]) for name, codec in self.codecs.items()]
        return np.stack(columns, 1, dtype=np.float32)

    def decode_rows(self, x: np.ndarray) -> pd.DataFrame:
        columns = {
            c.name: self.codecs[c.name].decode_features(x[:, index : index + len(c.features)])
            for index, c in self.iter_columns()
        }
        columns.update(self.constants)
        return pd.DataFrame({name: columns[name] for name in self.names})

    def replace_rejected_cells(self, x: np.ndarray) -> np.ndarray:
        """Returns `x` with the first category in each all-zero block that decodes to it."""
        x = x.copy()
        for index, column in self.iter_columns():
            if column.categories and not self.codecs[column.name].accepts_missing:
                x[~x[:, index : index + len(column.categories)].any(1), index] = 1
        return x
