"""Rows in the form in which they are compared, to find the same record again."""

import dataclasses

import numpy as np
import pandas as pd

from tfrobust.data.csv_files import normalize_name
from tfrobust.data.digests import hash_rows
from tfrobust.data.indexed_array import IndexedArray
from tfrobust.data.records import Records
from tfrobust.modalities.tables.encoder import Column, TableEncoder

_ROW_NUMBER_COLUMNS = ("index", "input", "unnamed: 0")  # Saving a table again changes these.
_MAX_SURPRISAL_COLUMNS, _MAX_ROWS_PER_AXIS = 100, 20
# Columns are correlated in their common values, so a third of this many nats is not counted.
_MAX_DEPENDENT_SURPRISAL = 3.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowRecords(Records):
    """Rows as `TableEncoder.parse_frame` returns them. Id-like columns are not compared."""

    table: TableEncoder

    @classmethod
    def from_values(cls, values: IndexedArray, table: TableEncoder) -> "RowRecords":
        indices = _list_compared_columns(table)
        # NaN and zero each have several bit patterns.
        batches = (np.nan_to_num(x.take(indices, 1), nan=3e38) + 0.0 for x in values.iter_chunks())
        return cls.create(values, hash_rows(row for x in batches for row in x), table=table)

    def get_scale(self) -> np.ndarray:
        columns = [self.table.columns[i] for i in _list_compared_columns(self.table)]
        # Rows of few continuous columns lie close together, so they need a finer unit.
        dimension = max(sum(c.categories is None and not c.is_integer for c in columns), 1)
        magnification = max(len(self) ** (1 / dimension) / _MAX_ROWS_PER_AXIS, 1)
        return np.array(list(map(_get_unit, columns))) / magnification

    def compute_features(self, values: np.ndarray, scale: np.ndarray) -> np.ndarray:
        columns = values[:, _list_compared_columns(self.table)]
        return np.nan_to_num(columns / (scale * len(scale) ** 0.5), nan=1e3)

    def compute_surprisal(self, counts: np.ndarray) -> np.ndarray:
        columns = self.table.columns
        indices = sorted(
            _list_compared_columns(self.table), key=lambda i: bool(columns[i].is_integer)
        )
        indices = indices[:_MAX_SURPRISAL_COLUMNS]
        values = np.concatenate([chunk[:, indices] for chunk in self.values.iter_chunks()])
        total = np.zeros(len(self))
        for column in values.T:
            surprisal = -np.log(_estimate_probabilities(column, counts))
            total += surprisal - np.minimum(surprisal, _MAX_DEPENDENT_SURPRISAL) / 3
        return total


def _get_unit(column: Column) -> float:
    """Rounding changes no category, and no integer of few digits, so any two are far apart."""
    if column.categories is None and not column.is_integer:
        return column.deviation or 1.0
    return 1e-3 + 1e-4 * max(abs(column.minimum or 0), abs(column.maximum or 0))


def _estimate_probabilities(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Returns the probability of each of a column's `values`, from its frequency in other records.

    Zero and a missing value are common defaults, so their own record counts too. A value that no
    other record has gets the probability of one step in the column's last decimal.
    """
    values = np.nan_to_num(values.astype(float))
    codes, distinct_values = pd.factorize(values)
    other_counts = np.bincount(codes, counts)[codes] - counts * (values != 0)
    sample = distinct_values[:100]
    step = next(
        (10.0**-n for n in range(6) if np.allclose(sample.round(n), sample, rtol=2e-7, atol=0)),
        1e-6,
    )
    min_probability = min(step / (values.std() or 1.0), 1 / counts.sum())
    return np.maximum(other_counts / counts.sum(), min_probability)


def _list_compared_columns(table: TableEncoder) -> list[int]:
    """Returns the indices of the columns that are not id-like, sorted by name."""
    indices = [index for index, column in enumerate(table.columns) if not column.is_id_like]
    return sorted(indices, key=lambda index: normalize_name(table.columns[index].name))


def compute_identifiers(frame: pd.DataFrame, table: TableEncoder) -> np.ndarray:
    """Returns `Records.identifiers` for the rows of `frame`."""
    skipped = {normalize_name(column.name) for column in table.columns if not column.is_id_like}
    skipped.update(_ROW_NUMBER_COLUMNS)
    names = sorted(name for name in frame.columns if normalize_name(name) not in skipped)
    if not names:
        return np.zeros(len(frame), np.uint64)
    return pd.util.hash_pandas_object(frame[names].astype(str), index=False).to_numpy()
