"""Arrays of examples that are selected and concatenated without copying, in memory or on disk."""

import functools
import math
import operator
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from tfrobust.utils.errors import InputError

MEMORY_LIMIT = 256 * 2**20  # Bytes of one source in memory. A larger one goes to disk.
CHUNK_VALUE_COUNT = 2**22


class _Store(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype: ...
    def __getitem__(self, indices: np.ndarray, /) -> np.ndarray: ...


class _DiskArray:
    """Rows in a temporary file. Reading, unlike mapping, keeps them out of resident memory."""

    def __init__(self, first_batch: np.ndarray) -> None:
        self.shape, self.dtype = (0, *first_batch.shape[1:]), first_batch.dtype
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def append_rows(self, rows: np.ndarray) -> None:
        self._file.write(rows.tobytes())
        self.shape = (self.shape[0] + len(rows), *self.shape[1:])

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        rows = np.empty((len(indices), *self.shape[1:]), self.dtype)
        with self._lock:
            for row, index in zip(rows, indices, strict=True):
                self._file.seek(int(index) * row_bytes)
                self._file.readinto(row.data)
        return rows


class IndexedArray:
    """A read-only view of the rows of one or more arrays. Indexing returns a NumPy array."""

    def __init__(self, stores: Sequence[_Store], index: np.ndarray | None = None) -> None:
        self._stores = list(stores)
        self._starts = np.cumsum([0, *(store.shape[0] for store in stores)])
        self._index = np.arange(self._starts[-1]) if index is None else index
        self.shape: tuple[int, ...] = (len(self._index), *stores[0].shape[1:])
        self.dtype: np.dtype = stores[0].dtype

    @classmethod
    def from_batches(cls, batches: Iterable[np.ndarray]) -> "IndexedArray":
        """Concatenates batches in memory, or past `MEMORY_LIMIT` in a temporary file."""
        pending_batches: list[np.ndarray] = []
        disk_array, byte_count = None, 0
        for batch in batches:
            pending_batches.append(batch)
            byte_count += batch.nbytes
            if byte_count > MEMORY_LIMIT:
                disk_array = disk_array or _DiskArray(batch)
                for rows in pending_batches:
                    disk_array.append_rows(rows)
                pending_batches.clear()
        if disk_array is None and not pending_batches:
            raise InputError("A data source holds no examples.")
        return cls([disk_array or np.concatenate(pending_batches)])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, indices: slice | np.ndarray) -> np.ndarray:
        return self.select(indices).gather_rows(operator.getitem, self.shape[1:], self.dtype)

    def gather_rows(
        self,
        read_rows: Callable[[Any, np.ndarray], np.ndarray],
        shape: tuple[int, ...],
        dtype: np.dtype,
    ) -> np.ndarray:
        """Returns all rows, of that `shape`, as `read_rows(store, indices)` gives them."""
        store_indices = np.searchsorted(self._starts, self._index, side="right") - 1
        rows = np.empty((len(self), *shape), dtype)
        for index in np.unique(store_indices):
            mask = store_indices == index
            rows[mask] = read_rows(self._stores[index], self._index[mask] - self._starts[index])
        return rows

    def __add__(self, other: "IndexedArray") -> "IndexedArray":
        index = np.concatenate([self._index, other._index + self._starts[-1]])
        return type(self)(self._stores + other._stores, index)

    def select(self, indices: slice | np.ndarray) -> "IndexedArray":
        return type(self)(self._stores, self._index[indices])

    def to_float_pixels(self, low: float = 0.0, high: float = 1.0) -> "IndexedArray":
        """Maps uint8 images to float32 in [`low`, `high`], and returns others unchanged."""
        if self.dtype != np.uint8:
            return self
        chunks = (low + (high - low) * (x / np.float32(255)) for x in self.iter_chunks())
        return IndexedArray.from_batches(chunks)

    def sample(self, max_count: int, seed: int = 0) -> np.ndarray:
        """Returns up to `max_count` random rows, and fewer if rows are large."""
        count = min(max_count, max(16 * CHUNK_VALUE_COUNT // math.prod(self.shape[1:]), 1))
        return self[np.random.default_rng(seed).permutation(len(self))[:count]]

    def iter_chunks(self, value_count: int = CHUNK_VALUE_COUNT) -> Iterator[np.ndarray]:
        size = max(value_count // math.prod(self.shape[1:]), 1)
        return (self[start : start + size] for start in range(0, len(self) or 1, size))


def concatenate_arrays(arrays: Iterable[ArrayLike | IndexedArray]) -> IndexedArray:
    return functools.reduce(operator.add, map(as_indexed_array, arrays))


def as_indexed_array(x: ArrayLike | IndexedArray) -> IndexedArray:
    return x if isinstance(x, IndexedArray) else IndexedArray([np.asarray(x)])
