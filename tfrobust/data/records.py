"""Examples in the form in which they are compared, to find the same record again."""

import dataclasses
from collections.abc import Iterator

import numpy as np
import pandas as pd

from tfrobust.data import digests, sketches
from tfrobust.data.csv_files import normalize_name
from tfrobust.data.indexed_array import IndexedArray
from tfrobust.data.tables import Column, TableEncoder

_ROW_NUMBER_COLUMNS = ("index", "input", "unnamed: 0")  # Saving a table again changes these.
_MAX_SURPRISAL_COLUMNS, _MAX_ROWS_PER_AXIS = 100, 20
# Columns are correlated in their common values, so a third of this many nats is not counted.
_MAX_DEPENDENT_SURPRISAL = 3.0


@dataclasses.dataclass(frozen=True)
class Records:
    """Images, or rows as `TableEncoder.parse_frame` returns them.

    Attributes:
        digests: The uint64 digest of each example's values.
        identifiers: The uint64 digest of each row's cells that the model does not read, or 0.
        groups: Each example's value in the group column, or "".
    """

    values: IndexedArray
    table: TableEncoder | None
    digests: np.ndarray
    identifiers: np.ndarray
    groups: np.ndarray

    @classmethod
    def create(
        cls, values: IndexedArray, table: TableEncoder | None, pixel_range: tuple[float, float]
    ) -> "Records":
        """Returns records without identifiers or groups. Float images span `pixel_range`."""
        if table is None:
            hashes = digests.compute_image_digests(values, pixel_range)
        else:
            hashes = digests.compute_row_digests(values, list_compared_columns(table))
        return cls(values, table, hashes, np.zeros_like(hashes), np.full(len(hashes), "", object))

    def __len__(self) -> int:
        return len(self.digests)

    def select(self, indices: np.ndarray) -> "Records":
        arrays = self.digests[indices], self.identifiers[indices], self.groups[indices]
        return Records(self.values.select(indices), self.table, *arrays)

    def get_scale(self) -> np.ndarray:
        """Returns the unit of each compared column. It is empty for images."""
        if self.table is None:
            return np.zeros(0)
        columns = [self.table.columns[i] for i in list_compared_columns(self.table)]
        # Rows of few continuous columns lie close together, so they need a finer unit.
        dimension = max(sum(c.categories is None and not c.is_integer for c in columns), 1)
        magnification = max(len(self) ** (1 / dimension) / _MAX_ROWS_PER_AXIS, 1)
        return np.array(list(map(_get_unit, columns))) / magnification

    def _iter_features(self, scale: np.ndarray) -> Iterator[np.ndarray]:
        if self.table is None:
            yield from map(sketches.compute_image_features, self.values.iter_chunks())
            return
        indices = list_compared_columns(self.table)
        for chunk in self.values.iter_chunks():
            yield np.nan_to_num(chunk[:, indices] / (scale * len(scale) ** 0.5), nan=1e3)

    def compute_sketches(self, scale: np.ndarray) -> np.ndarray:
        """`scale` is `get_scale` of the records with whose sketches these are compared."""
        return np.concatenate(list(map(sketches.compute_sketches, self._iter_features(scale))))

    def compute_surprisal(self, counts: np.ndarray) -> np.ndarray:
        """Estimates -log of the probability that a new example equals each of these records.

        The records are distinct, and `counts` are their numbers of occurrences. An image is taken
        to be infinitely improbable.
        """
        if self.table is None:
            return np.full(len(self), np.inf)
        columns = self.table.columns
        indices = sorted(
            list_compared_columns(self.table), key=lambda i: bool(columns[i].is_integer)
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


def list_compared_columns(table: TableEncoder) -> list[int]:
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
