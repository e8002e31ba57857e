"""Selection of the examples that are most worth labeling."""

import numpy as np
from scipy import special
from sklearn.cluster import KMeans
from sklearn.metrics import pairwise_distances_argmin_min

_CANDIDATES_PER_LABEL = 10
_MIN_RANDOM_CANDIDATES = 5000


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
    """Returns the index of the row nearest to each k-means centre, the largest cluster first.

    Rows are weighted by their squared distance to the nearest of `labeled_features`, so that
    regions with labels get fewer centres. Duplicate rows count once, and duplicates of labeled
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
