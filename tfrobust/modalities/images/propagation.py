"""A classifier on fixed features, from few labels and many unlabeled examples.

A linear probe and label spreading (Zhou et al. 2004) each label the pool. Cross-validation selects
one of them or their mean, and a linear classifier is fitted to the resulting pseudo-labels.
"""

import dataclasses

import numpy as np
from scipy import sparse, special
from sklearn.linear_model import LogisticRegression

from tfrobust.training.teachers import spreading

MAX_GRAPH_SIZE = 20_000  # nodes; the nearest-neighbor search is quadratic in this count
_NEIGHBOR_COUNT = 20
_SIMILARITY_BLOCK_SIZE = 1024
_SPREADING_STEPS = 30
_PROBE_C, _CLASSIFIER_C = 10.0, 3.0  # inverse L2 penalties, for features of unit norm
_MIN_LOGIT = -30.0

PROBE, SPREADING, BOTH = "a linear probe", "label spreading", "a linear probe and label spreading"


@dataclasses.dataclass(frozen=True, kw_only=True)
class FeatureClassifier:
    """A linear classifier on features of unit norm.

    Attributes:
        labeler: `PROBE`, `SPREADING` or `BOTH`: the source of its pseudo-labels.
        balanced_accuracy: The labeler's cross-validated accuracy, as a mean over classes. None if
            no class has two labels.
    """

    kernel: np.ndarray
    bias: np.ndarray
    labeler: str
    balanced_accuracy: float | None

    def compute_logits(self, features: np.ndarray) -> np.ndarray:
        return (features @ self.kernel + self.bias).astype(np.float32)


def build_neighbor_graph(features: np.ndarray) -> sparse.csr_array:
    """Returns the normalized graph of the cubed cosine similarities of nearest neighbors."""
    node_count = len(features)
    neighbor_count = min(_NEIGHBOR_COUNT, max(node_count // 20, 1))
    blocks = []
    for start in range(0, node_count, _SIMILARITY_BLOCK_SIZE):
        similarity = features[start : start + _SIMILARITY_BLOCK_SIZE] @ features.T
        np.fill_diagonal(similarity[:, start:], -np.inf)
        columns = np.argpartition(similarity, -neighbor_count, 1)[:, -neighbor_count:]
        weights = np.take_along_axis(similarity, columns, 1).clip(0) ** 3
        row_starts = np.arange(0, weights.size + 1, neighbor_count)
        blocks.append(
            sparse.csr_array((weights.ravel(), columns.ravel(), row_starts), similarity.shape)
        )
    return spreading.normalize_graph(sparse.vstack(blocks))


def spread_labels(
    graph: sparse.csr_array, indices: np.ndarray, labels: np.ndarray, class_count: int
) -> np.ndarray:
    """Returns each node's class probabilities, given the `labels` of the nodes at `indices`.

    Every class starts with the same total mass, so a class with few labels keeps its own cluster.
    The class frequencies of the result follow the graph, and are not constrained.
    """
    seeds = np.zeros((graph.shape[0], class_count), np.float32)
    seeds[indices, labels] = 1 / np.bincount(labels)[labels]
    # A node that no label reaches gets the uniform distribution.
    scores = spreading.spread_scores(graph, seeds, _SPREADING_STEPS) + 1e-30
    return scores / scores.sum(1, keepdims=True)


def _fit_linear(
    features: np.ndarray, labels: np.ndarray, class_count: int, c: float, class_weight: str | None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns a logistic regression's kernel and bias. Absent classes get `_MIN_LOGIT`."""
    kernel = np.zeros((features.shape[1], class_count), np.float32)
    bias = np.full(class_count, _MIN_LOGIT, np.float32)
    classes = np.unique(labels)
    bias[classes] = 0.0
    if len(classes) > 1:
        model = LogisticRegression(C=c, class_weight=class_weight, max_iter=1000)
        model.fit(features, labels)
        columns = classes[-len(model.coef_) :]  # Two classes have one logit, the second class's.
        kernel[:, columns], bias[columns] = model.coef_.T, model.intercept_
    return kernel, bias


def _predict_labels(
    features: np.ndarray,
    graph: sparse.csr_array | None,
    indices: np.ndarray,
    labels: np.ndarray,
    class_count: int,
) -> dict[str, np.ndarray]:
    """Returns each labeler's predictions for all `features`, the preferred labeler first."""
    kernel, bias = _fit_linear(features[indices], labels, class_count, _PROBE_C, "balanced")
    probe = special.softmax(features @ kernel + bias, 1)
    if graph is None:
        return {PROBE: probe.argmax(1)}
    spread = spread_labels(graph, indices, labels, class_count)
    return {BOTH: (probe + spread).argmax(1), PROBE: probe.argmax(1), SPREADING: spread.argmax(1)}


def _select_labeler(
    features: np.ndarray, graph: sparse.csr_array | None, labels: np.ndarray, class_count: int
) -> tuple[str, float | None]:
    """Returns the labeler that stratified cross-validation selects, and its balanced accuracy.

    Few labels give a noisy estimate, so another labeler replaces the preferred one only if
    wins - losses > sqrt(wins + losses), one standard error of a paired sign test.
    """
    label_counts = np.bincount(labels)[labels]
    scored = np.flatnonzero(label_counts > 1)
    if not len(scored):
        return PROBE if graph is None else BOTH, None
    correct: dict[str, np.ndarray] = {}
    for kept, held_out in spreading.create_folds(labels):
        predictions = _predict_labels(features, graph, kept, labels[kept], class_count)
        for name, predicted in predictions.items():
            mask = correct.setdefault(name, np.zeros(len(labels), bool))
            mask[held_out] = predicted[held_out] == labels[held_out]
    preferred, best = next(iter(correct)), max(correct, key=lambda name: correct[name].sum())
    lead = correct[best].sum() - correct[preferred].sum()
    selected = best if lead > np.sqrt(np.sum(correct[best] != correct[preferred])) else preferred
    return selected, float(np.average(correct[selected][scored], weights=1 / label_counts[scored]))


def fit_feature_classifier(
    features: np.ndarray, labels: np.ndarray, class_count: int, seed: int = 0
) -> FeatureClassifier:
    """Fits a classifier to labeled and unlabeled examples.

    Args:
        features: Rows of unit norm. The first `len(labels)` are labeled.
        labels: Class indices.
        class_count: The number of logits.
        seed: Selects the unlabeled rows that are used, where there are over `MAX_GRAPH_SIZE` rows.
    """
    label_count = len(labels)
    pool = label_count + np.random.default_rng(seed).permutation(len(features) - label_count)
    pool = np.sort(pool[: max(MAX_GRAPH_SIZE - label_count, 0)])
    features = np.concatenate([features[:label_count], features[pool]])
    graph = build_neighbor_graph(features) if len(pool) else None
    labeler, accuracy = _select_labeler(features, graph, labels, class_count)
    indices = np.arange(label_count)
    targets = _predict_labels(features, graph, indices, labels, class_count)[labeler]
    targets[indices] = labels
    kernel, bias = _fit_linear(features, targets, class_count, _CLASSIFIER_C, None)
    return FeatureClassifier(kernel=kernel, bias=bias, labeler=labeler, balanced_accuracy=accuracy)
