"""An index of the examples that a model was trained on, in which their copies are found.

A copy is the same record again. A new example may also equal a training example by coincidence. It
then belongs to the population, and excluding it would bias every figure.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from tfrobust.data import digests, sketches
from tfrobust.data.indexed_array import IndexedArray
from tfrobust.data.labels import UNLABELED
from tfrobust.data.records import Records

_MAX_CHANCE_MATCH_COUNT = 1e-3  # expected for a distinctive record, among as many new examples
# A record recurs in the population if it has this many examples, which differ in their labels or
# identifiers; or if it has many, whatever those are.
_MIN_VARIANT_COUNT, _MIN_FREQUENT_COUNT, _MIN_FREQUENT_FRACTION = 4, 10, 0.025


class Matches(NamedTuple):
    """Masks over the queried examples."""

    is_copy: np.ndarray  # of a training example, or of the same group as one
    is_coincidence: np.ndarray  # equal to a training example, and no copy


@dataclasses.dataclass(frozen=True)
class Exclusion:
    """The copies that were removed from a split before it was scored.

    Attributes:
        labels: The copies' class names.
        kept_count: The number of other examples.
        coincidence_count: How many of those equal a training example.
    """

    x: IndexedArray
    labels: np.ndarray
    kept_count: int
    coincidence_count: int

    @classmethod
    def create(cls, x: IndexedArray, labels: np.ndarray, matches: Matches) -> "Exclusion":
        indices = np.flatnonzero(matches.is_copy)
        counts = len(labels) - len(indices), int(matches.is_coincidence.sum())
        return cls(x.select(indices), labels[indices], *counts)

    @property
    def count(self) -> int:
        return len(self.labels)


@dataclasses.dataclass(frozen=True, eq=False)
class ExampleIndex:
    """Digests and sketches of examples. It holds neither their values nor their labels.

    Attributes:
        digests: The distinct digests, sorted. The next three arrays are aligned with it.
        counts: The number of examples with each digest.
        is_distinctive: Whether a new example is unlikely to have that digest by coincidence.
        sketches: The sketch of each digest's example.
        scale: `Records.get_scale` of the examples.
        identifiers: The distinct `Records.identifiers`, sorted, if they identify the examples.
        identified_digests: The digest of each identifier's example.
        group_digests: The distinct digests of the examples' groups.
    """

    digests: np.ndarray
    counts: np.ndarray
    is_distinctive: np.ndarray
    sketches: np.ndarray
    scale: np.ndarray
    identifiers: np.ndarray
    identified_digests: np.ndarray
    group_digests: np.ndarray

    @classmethod
    def fit(cls, records: Records, labels: np.ndarray) -> "ExampleIndex":
        """`labels` are the class names that training may read, and otherwise `UNLABELED`."""
        hashes, first_indices, codes, counts = np.unique(records.digests, True, True, True)
        distinct, scale = records.select(first_indices), records.get_scale()
        identifiers, identified_indices = np.unique(records.identifiers, return_index=True)
        if 2 * len(identifiers) <= len(hashes) or len(identifiers) == 1:
            identifiers, identified_indices = identifiers[:0], identified_indices[:0]

        variants = {"label": pd.Series(labels).where(labels != UNLABELED)}
        variants |= {"identifier": pd.Series(records.identifiers)} if len(identifiers) else {}
        has_variants = (pd.DataFrame(variants).groupby(codes).nunique() > 1).to_numpy().any(1)
        is_recurring = has_variants & (counts >= _MIN_VARIANT_COUNT)
        is_recurring |= counts >= max(_MIN_FREQUENT_COUNT, _MIN_FREQUENT_FRACTION * len(records))
        min_surprisal = np.log(len(records) / _MAX_CHANCE_MATCH_COUNT)
        return cls(
            digests=hashes,
            counts=counts.astype(np.uint32),
            is_distinctive=~is_recurring & (distinct.compute_surprisal(counts) > min_surprisal),
            sketches=distinct.compute_sketches(scale),
            scale=scale,
            identifiers=identifiers,
            identified_digests=records.digests[identified_indices],
            group_digests=digests.hash_texts(sorted(set(records.groups) - {""})),
        )

    def find_matches(self, records: Records) -> Matches:
        """Finds the copies among `records`, which are judged together."""
        originals = pd.Index(self.digests).get_indexer(records.digests)
        is_exact = originals >= 0
        if len(self.scale) == len(records.get_scale()) and not is_exact.all():
            queries = records.select(np.flatnonzero(~is_exact)).compute_sketches(self.scale)
            originals[~is_exact] = sketches.find_near_copies(
                queries, self.sketches, records.max_gap_limit
            )
        is_match = originals >= 0
        is_near = is_match & ~is_exact & (self.counts[originals] == 1)
        is_copy = is_near | (is_match & self.is_distinctive[originals])
        is_copy |= self._find_identified(records)
        is_copy |= self._find_excess(originals, is_copy)
        if len(self.group_digests):
            codes, groups = pd.factorize(records.groups)
            is_copy |= np.isin(digests.hash_texts(groups), self.group_digests)[codes]
        return Matches(is_copy, is_match & ~is_copy)

    def _find_identified(self, records: Records) -> np.ndarray:
        """Returns the rows that equal a training row in the model's columns and in all others.

        Where two files number their rows alike, most known identifiers have other values. The
        remaining ones are then coincidences.
        """
        indices = pd.Index(self.identifiers).get_indexer(records.identifiers)
        is_same = (indices >= 0) & (
            np.append(self.identified_digests, np.uint64(0))[indices] == records.digests
        )
        chance = np.square(self.counts / self.counts.sum()).sum()
        return is_same & (is_same.sum() > np.sum(indices >= 0) * (1 + chance) / 2)

    def _find_excess(self, originals: np.ndarray, is_copy: np.ndarray) -> np.ndarray:
        """Returns the matches of common records that coincidence does not explain.

        By Good-Turing, a new example matches a record that training has once, or matches none, at
        the odds 2 · (records that training has twice) to (records that it has once). At higher
        odds the query contains a fraction of the training examples, of common records too.
        """
        singleton_count, pair_count = (np.count_nonzero(self.counts == k) for k in (1, 2))
        is_hit = (originals >= 0) & (self.counts[originals] == 1)
        trial_count, own_count = np.sum(is_hit | (originals < 0)), singleton_count + 2 * pair_count
        if not is_hit.any():
            return is_hit
        # One more pair, because a small training set may have none by chance.
        rate = 2 * (pair_count + 1) / (own_count + 2)
        deviation = np.sqrt(rate * (1 - rate) * (1 / trial_count + 2 / own_count))
        if is_hit.sum() / trial_count <= rate + 4 * deviation:
            return np.zeros_like(is_hit)
        fraction = len(np.unique(originals[is_hit])) / singleton_count
        order = np.argsort(~is_copy, kind="stable")  # Known copies count first.
        ranks = np.empty_like(originals)
        ranks[order] = pd.Series(order).groupby(originals[order]).cumcount()
        return (originals >= 0) & (ranks < fraction * self.counts[originals])


@dataclasses.dataclass(frozen=True)
class TrainingIndex:
    """All that a model has seen: its own examples, and those of the models that it reused."""

    parts: Sequence[ExampleIndex] = ()

    def __add__(self, other: "TrainingIndex") -> "TrainingIndex":
        return TrainingIndex([*self.parts, *other.parts])

    @classmethod
    def fit(cls, records: Records, labels: np.ndarray) -> "TrainingIndex":
        return cls([ExampleIndex.fit(records, labels)])

    def find_matches(self, records: Records) -> Matches:
        masks = np.zeros((2, len(records)), bool)
        for part in self.parts if len(records) else ():
            masks |= np.array(part.find_matches(records))
        return Matches(masks[0], masks[1] & ~masks[0])

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {
            f"{index}/{name}": array
            for index, part in enumerate(self.parts)
            for name, array in vars(part).items()
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "TrainingIndex":
        parts: dict[str, dict[str, np.ndarray]] = {}
        for key, array in arrays.items():
            prefix, _, name = key.partition("/")
            parts.setdefault(prefix, {})[name] = array
        return cls([ExampleIndex(**fields) for fields in parts.values()])
