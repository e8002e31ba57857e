import numpy as np
import pytest
from sklearn.preprocessing import normalize

from tfrobust.modalities.images import propagation


def make_clusters(sizes, labels_per_class, noise=0.12):
    """Returns unit features and their classes, with `labels_per_class` of each class first."""
    rng = np.random.default_rng(0)
    class_indices = np.arange(len(sizes))
    classes = np.concatenate([class_indices.repeat(labels_per_class), class_indices.repeat(sizes)])
    features = np.eye(32)[classes] + noise * rng.normal(size=(len(classes), 32))
    return np.float32(normalize(features)), classes


def compute_accuracy(classifier, features, classes):
    return np.mean(classifier.compute_logits(features).argmax(1) == classes)


@pytest.mark.parametrize("sizes", [(400, 30), (400, 100, 30)])
@pytest.mark.parametrize("labels_per_class", [1, 4])
def test_equal_label_counts_do_not_equalize_an_imbalanced_pool(sizes, labels_per_class):
    features, classes = make_clusters(sizes, labels_per_class)
    labels = classes[: labels_per_class * len(sizes)]
    classifier = propagation.fit_feature_classifier(features, labels, len(sizes))
    assert compute_accuracy(classifier, features, classes) > 0.99
    assert classifier.balanced_accuracy == (None if labels_per_class == 1 else 1.0)


def test_cross_validation_rejects_spreading_where_neighbors_differ_in_class():
    features, _ = make_clusters([150] * 4, 0, noise=0.15)
    features = features[np.random.default_rng(0).permutation(600)]
    classes = np.int32(features[:, -1] > 0)  # Linear in the features, and unrelated to clusters.
    classifier = propagation.fit_feature_classifier(features, classes[:300], 2)
    assert classifier.labeler == propagation.PROBE
    assert compute_accuracy(classifier, features[300:], classes[300:]) > 0.85


def test_cross_validation_never_scores_a_label_that_it_fitted():
    rng = np.random.default_rng(0)
    features = np.float32(normalize(rng.normal(size=(300, 256))))
    classifier = propagation.fit_feature_classifier(features, np.arange(100) % 4, 4)
    assert classifier.balanced_accuracy < 0.4


def test_spreading_follows_a_chain_past_a_nearer_label():
    angles = np.concatenate([np.linspace(0, 1, 100), np.linspace(1.3, 1.5, 100)])
    graph = propagation.build_neighbor_graph(np.stack([np.cos(angles), np.sin(angles)], 1))
    probabilities = propagation.spread_labels(graph, np.array([0, 100]), np.array([0, 1]), 2)
    assert probabilities.argmax(1).tolist() == [0] * 100 + [1] * 100


def test_graph_size_is_bounded_and_other_rows_are_still_labeled(monkeypatch):
    node_counts, build_graph = [], propagation.build_neighbor_graph
    monkeypatch.setattr(propagation, "MAX_GRAPH_SIZE", 200)
    monkeypatch.setattr(propagation, "_SIMILARITY_BLOCK_SIZE", 64)
    monkeypatch.setattr(
        propagation, "build_neighbor_graph", lambda x: node_counts.append(len(x)) or build_graph(x)
    )
    features, classes = make_clusters((1000, 1000, 1000), 2)
    classifier = propagation.fit_feature_classifier(features, classes[:6], 3)
    assert node_counts == [200]
    assert compute_accuracy(classifier, features, classes) > 0.99


def test_without_a_pool_a_probe_is_fitted_and_an_absent_class_is_never_predicted():
    features, classes = make_clusters((0, 0), 5)
    classifier = propagation.fit_feature_classifier(features, 2 * classes, 3)
    assert classifier.labeler == propagation.PROBE
    assert compute_accuracy(classifier, features, 2 * classes) == 1
