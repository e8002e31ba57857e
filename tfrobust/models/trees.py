"""The splits of a tree ensemble, as flat arrays."""

from typing import NamedTuple

import numpy as np


class Trees(NamedTuple):
    """The nodes of all trees. An input goes to `children[node, 1]` if it exceeds the threshold."""

    roots: np.ndarray
    features: np.ndarray  # -1 at a leaf
    thresholds: np.ndarray
    children: np.ndarray

    def map_features(self, input_indices: np.ndarray) -> "Trees":
        """Returns the same trees for inputs in which feature i has the index `input_indices[i]`."""
        return self._replace(features=np.append(input_indices, -1)[self.features])

    def get_split_values(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the nearest float32 values that go to each node's first and second child."""
        rounded = self.thresholds.astype(np.float32)
        below = np.where(rounded > self.thresholds, np.nextafter(rounded, -np.inf), rounded)
        return below, np.nextafter(below, np.inf)


def create_tree(
    features: np.ndarray, thresholds: np.ndarray, left: np.ndarray, right: np.ndarray
) -> Trees:
    """A leaf has a `left` index of at most 0."""
    features = np.where(left > 0, features.astype(int), -1)
    return Trees(np.zeros(1, int), features, thresholds, np.stack([left, right], 1).astype(int))


def concatenate_trees(parts: list[Trees]) -> Trees:
    offsets = np.cumsum([0, *(len(part.features) for part in parts[:-1])])
    shifted = [
        part._replace(roots=part.roots + offset, children=part.children + offset)
        for part, offset in zip(parts, offsets, strict=True)
    ]
    return Trees(*map(np.concatenate, zip(*shifted, strict=True)))
