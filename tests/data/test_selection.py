import numpy as np

from tfrobust.data import selection

CLUSTERS = np.repeat([0, 1, 2], [20, 100, 50])
CENTERS = 10 * np.eye(3)
FEATURES = CENTERS[CLUSTERS] + np.random.default_rng(0).normal(size=(len(CLUSTERS), 3))


def test_each_cluster_gives_its_most_typical_row_largest_first():
    selected = selection.select_representatives(FEATURES, 3, FEATURES[:0], seed=0)
    assert CLUSTERS[selected].tolist() == [1, 2, 0]
    assert np.linalg.norm(FEATURES[selected] - CENTERS[[1, 2, 0]], axis=1).max() < 1


def test_clusters_with_labels_are_passed_over():
    selected = selection.select_representatives(FEATURES, 1, CENTERS[1:], seed=0)
    assert CLUSTERS[selected].tolist() == [0]


def test_duplicates_and_copies_of_labeled_rows_are_never_selected():
    features = np.tile(FEATURES[:4], (5, 1))
    assert selection.select_representatives(features, 8, features[:1], seed=0).tolist() == [1, 2, 3]


def test_uncertain_candidates_have_the_smallest_margins():
    margins = np.random.default_rng(0).permutation(100) / 20
    logits = np.stack([margins, np.zeros(100), np.full(100, -9)], 1)
    candidates = selection.select_uncertain_candidates(logits, label_budget=2)
    np.testing.assert_array_equal(margins[candidates], np.arange(20) / 20)


def test_every_example_is_drawn_for_the_test_split_equally_often():
    groups = np.full(20, "", object)
    draws = [selection.sample_test_examples(groups, 10, seed) for seed in range(1000)]
    assert {len(set(indices)) for indices in draws} == {2}
    np.testing.assert_allclose(np.bincount(np.ravel(draws)) / 1000, 0.1, atol=0.03)


def test_a_budget_or_a_pool_under_five_has_no_test_split():
    assert not len(selection.sample_test_examples(np.full(20, "", object), 4, seed=0))
    assert not len(selection.sample_test_examples(np.full(4, "", object), 50, seed=0))
