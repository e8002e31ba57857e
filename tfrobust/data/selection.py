"""Selection of the examples to label: random ones for testing, and informative ones to train on."""

import numpy as np
import pandas as pd
from scipy import special
from sklearn.cluster import KMeans
from sklearn.metrics import pairwise_distances_argmin_min

_CANDIDATES_PER_LABEL = 10
_MIN_RANDOM_CANDIDATES = 5000
_TEST_PERIOD = 5  # One label in five goes to the test split.


def sample_test_examples(groups: np.ndarray, label_budget: int, seed: int) -> np.ndarray:
    """Returns the indices of a uniform random sample, for a fifth of `label_budget`.

    Args:
        groups: Each example's group, or "". Training cannot use a test example's group, so the
            sample ends before it covers more than half of the groups.
    """
    # The pool's size is part of the seed, so that a second round is independent of the first.
    order = np.random.default_rng([seed, len(groups)]).permutation(len(groups))
    group_counts = np.cumsum(~pd.Index(groups[order]).duplicated() | (groups[order] == ""))
    test_count = min(label_budget, len(groups)) // _TEST_PERIOD
    return order[2 * group_counts <= group_counts[-1]][:test_count]


def interleave_splits(
    test_indices: np.ndarray, train_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns all indices and a test mask, in an order that starts every five with a test row."""
    offsets = np.minimum((_TEST_PERIOD - 1) * np.arange(len(test_indices)), len(train_indices))
    is_test = np.insert(np.zeros(len(train_indices), bool), offsets, True)
    return np.insert(train_indices, offsets, test_indices), is_test


def sample_candidates(example_count: int, label_budget: int, seed: int) -> np.ndarray:
    """Returns the indices of a random sample that is large enough to cluster."""
    candidate_count = max(_CANDIDATES_PER_LABEL * label_budget, _MIN_RANDOM_CANDIDATES)
    return np.sort(np.random.default_rng(seed).permutation(example_count)[:candidate_count])


def select_uncertain_candidates(logits: np.ndarray, label_budget: int) -> np.ndarray:
    """Returns the indices with the smallest margin between the two highest probabilities."""
    second, first = np.sort(special.softmax(logits, 1), 1)[:, -2:].T
    return np.argsort(first - second, kind="stable")[: _CANDIDATES_PER_LABEL * label_budget]


def select_representatives(
    features: np.ndarray, count: int, labeled_features: np.ndarray, seed: int
) -> np.ndarray:
    """Returns the index of the row nearest to each k-means center, the largest cluster first.

    Rows are weighted by their squared distance to the nearest of `labeled_features`, so that
    regions with labels get fewer centers. Duplicate rows count once, and duplicates of labeled
    rows not at all; fewer than `count` indices are returned if fewer rows remain.
    """
    _, first_indices = np.unique(np.concatenate([labeled_features, features]), True, axis=0)
    indices = np.sort(first_indices[first_indices >= len(labeled_features)]) - len(labeled_features)
    if len(indices) <= count:
        return indices
    features, weights = features[indices], None
    if len(labeled_features):
        weights = pairwise_distances_argmin_min(features, labeled_features)[1] ** 2 + 1e-12
    kmeans = KMeans(count, n_init=10 if count <= 100 else 1, random_state=seed)
    kmeans.fit(features, sample_weight=weights)
    selected: list[int] = []
    for cluster in np.argsort(-np.bincount(kmeans.labels_, minlength=count), kind="stable"):
        distances = np.linalg.norm(features - kmeans.cluster_centers_[cluster], axis=1)
        distances[selected] = np.inf
        selected.append(int(distances.argmin()))
    return indices[selected]
