"""Examples in the form in which they are compared, to find the same record again."""

import dataclasses
from typing import Any, ClassVar, Self

import numpy as np

from tfrobust.data import digests, sketches
from tfrobust.data.indexed_array import IndexedArray


@dataclasses.dataclass(frozen=True, kw_only=True)
class Records:
    """Arrays of numbers. A modality subclasses this where it knows which changes keep a record.

    Attributes:
        digests: The uint64 digest of each example's values.
        identifiers: The uint64 digest of each example's cells that the model does not read, or 0.
        groups: Each example's value in the group column, or "".
        max_gap_limit: See `sketches.find_near_copies`.
    """

    values: IndexedArray
    digests: np.ndarray
    identifiers: np.ndarray
    groups: np.ndarray
    max_gap_limit: ClassVar[float] = 0.03

    @classmethod
    def create(cls, values: IndexedArray, hashes: np.ndarray | None = None, **fields: Any) -> Self:
        """Returns records without identifiers or groups. By default, all bytes are hashed."""
        hashes = digests.hash_examples(values) if hashes is None else hashes
        identifiers, groups = np.zeros_like(hashes), np.full(len(hashes), "", object)
        return cls(values=values, digests=hashes, identifiers=identifiers, groups=groups, **fields)

    def __len__(self) -> int:
        return len(self.digests)

    def select(self, indices: np.ndarray) -> Self:
        arrays = {
            name: getattr(self, name)[indices] for name in ("digests", "identifiers", "groups")
        }
        return dataclasses.replace(self, values=self.values.select(indices), **arrays)

    def get_scale(self) -> np.ndarray:
        """Returns the units of the values, if they depend on the data."""
        return np.zeros(0)

    def compute_features(self, values: np.ndarray, scale: np.ndarray) -> np.ndarray:
        """Maps a chunk of `values` to rows with a norm of about 1, which a copy nearly shares."""
        return sketches.normalize_rows(np.nan_to_num(values.reshape(len(values), -1).astype(float)))

    def compute_sketches(self, scale: np.ndarray) -> np.ndarray:
        """`scale` is `get_scale` of the records with whose sketches these are compared."""
        features = (self.compute_features(chunk, scale) for chunk in self.values.iter_chunks())
        return np.concatenate(list(map(sketches.compute_sketches, features)))

    def compute_surprisal(self, counts: np.ndarray) -> np.ndarray:
        """Estimates -log of the probability that a new example equals each of these records.

        The records are distinct, and `counts` are their numbers of occurrences.
        """
        return np.full(len(self), np.inf)
