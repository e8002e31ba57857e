import dataclasses

import keras
import numpy as np
import pytest
from scipy import stats

from tfrobust import InputError, Linf, networks
from tfrobust.data import DataOptions, load_splits
from tfrobust.data.indexed_array import IndexedArray
from tfrobust.modalities.base import Modality
from tfrobust.training import negative_quantile, threshold

THREAT = Linf(0.1, bounds=None)


def sample_rows(row_count, seed):
    """One class in ten is positive, and lies three deviations higher in the first feature."""
    rng = np.random.default_rng(seed)
    y = (rng.random(row_count) < 0.1).astype(int)
    return (rng.normal(size=(row_count, 2)) + np.outer(y, [3, 0])).astype(np.float32), y


def build_linear_network(activation=None):
    width = 1 if activation else 2
    network = keras.Sequential([keras.Input((2,)), keras.layers.Dense(width, activation)])
    network.set_weights([np.array([[0, 1], [0, 0]])[:, -width:], np.zeros(width)])
    return network


def test_labeled_negatives_keep_the_rate_without_wasting_it():
    rng = np.random.default_rng(0)
    rates = [1 - negative_quantile.select_quantile(rng.random(300), 0.05, rng) for _ in range(50)]
    assert 0.03 < np.mean(rates) < 0.05
    assert np.quantile(rates, 0.97) < 0.075
    assert negative_quantile.select_quantile(rng.random(100), 0.01, rng) is None


@pytest.mark.parametrize(
    ("label_fraction", "pool_fraction"), [(0.5, 0.02), (0.5, 0), (0.2, 0.2), (0.08, 0.5)]
)
def test_the_pool_keeps_the_rate_under_any_class_frequencies(label_fraction, pool_fraction):
    """The best recall is 0.37. Counting a pool of 50% positives as negatives would give 0.02."""
    rng, values = np.random.default_rng(0), []
    for _ in range(3):
        is_positive = np.arange(160) < 160 * label_fraction
        labeled_scores = rng.normal(size=160) + 2 * is_positive
        pool_scores = rng.normal(size=2000) + 2 * (rng.random(2000) < pool_fraction)
        draws = negative_quantile.sample_negative_probabilities(
            labeled_scores, is_positive, pool_scores, rng
        )
        values.append(negative_quantile.select_quantile(pool_scores, 0.01, rng, draws))
    assert stats.norm.sf(values).max() < 0.015
    assert stats.norm.sf(values, loc=2).mean() > 0.12


def test_few_negatives_are_extrapolated_from_their_upper_half():
    scores = np.sort(np.random.default_rng(0).normal(size=(300, 16)))
    values = [negative_quantile.compute_normal_limit(row, 0.01) for row in scores]
    assert np.mean(stats.norm.sf(values) > 0.015) < 0.06
    assert np.median(values) < 4.2
    scores[0, 0] = -1000
    assert negative_quantile.compute_normal_limit(scores[0], 0.01) == values[0]


def test_few_saturated_scores_keep_the_rate_and_some_recall():
    splits, rng, values = (
        load_splits(DataOptions(data=sample_rows(200, 0))),
        np.random.default_rng(0),
        [],
    )
    for _ in range(40):
        y = np.arange(160) % 2
        x = IndexedArray([rng.normal(size=(160, 1)) + 2 * y[:, None]])
        examples = dataclasses.replace(splits.labeled, x=x, y=y, index=y, names=y)
        parts = {
            "validation": examples.select(slice(32)),
            "labeled": examples.select(slice(32, None)),
        }
        value, note = threshold._estimate_threshold(
            lambda x: -np.exp(-x[:][:, 0]), dataclasses.replace(splits, **parts), 1, 0.01, 0
        )
        values.append(-np.log(-value))
    assert np.mean(stats.norm.sf(values) > 0.015) <= 0.1
    assert stats.norm.sf(values, loc=2).mean() > 0.1
    assert "not guaranteed" in note


def test_tied_negatives_stay_below_the_threshold():
    x, y = sample_rows(2000, 0)
    splits, network = load_splits(DataOptions(data=(x, y))), build_linear_network()
    network.set_weights([np.zeros((2, 2)), np.array([0, 7.0])])
    threshold.apply_threshold(network, splits, THREAT, 1, 0.2, 0)
    assert not np.argmax(network(x), 1).any()


@pytest.mark.parametrize(
    ("is_table", "pool_shift", "expected_note"),
    [(True, -2, "were not used"), (False, 0, "all counted as other classes")],
)
def test_a_pool_of_negatives_is_used_only_if_it_resembles_the_labeled_ones(
    is_table, pool_shift, expected_note
):
    splits = load_splits(DataOptions(data=sample_rows(200, 0), validation=20))
    pool = np.float32(np.random.default_rng(1).normal(size=(2000, 2)) + pool_shift)
    modality = splits.modality if is_table else Modality()
    splits = dataclasses.replace(splits, held_out=IndexedArray([pool]), modality=modality)
    result = threshold.apply_threshold(build_linear_network(), splits, THREAT, 1, 0.01, 0)
    assert stats.norm.sf(result.value) < 0.015
    assert expected_note in result.note
    assert ("not guaranteed" in result.note) == is_table


@pytest.mark.parametrize(("label_count", "is_weighted"), [(200, True), (None, False)])
def test_the_plain_model_has_the_requested_rate_on_new_data(label_count, is_weighted):
    options = DataOptions(data=sample_rows(6000, 0), test=sample_rows(10, 1), labels=label_count)
    original = load_splits(options)
    splits, network = threshold.hold_out_examples(original, 0.03, 0), build_linear_network()
    parts = splits.inputs, splits.validation.x, splits.held_out
    assert len(np.unique(np.concatenate([x[:] for x in parts]), axis=0)) == 6000
    assert sum(map(len, parts)) == 6000
    assert len(splits.inputs) < len(original.inputs)

    result = threshold.apply_threshold(network, splits, THREAT, 1, 0.03, 0)
    x, y = sample_rows(20_000, 2)
    assert np.argmax(network(x[y == 0]), 1).mean() == pytest.approx(0.03, abs=0.015)
    assert ("unlabeled examples" in result.note) == is_weighted


@pytest.mark.parametrize("class_index", [0, 1])
def test_a_sigmoid_output_stores_the_threshold_of_either_class(class_index):
    sample = sample_rows(8, 0)[0]
    network = networks.convert_to_logits(build_linear_network("sigmoid"), sample)
    _, change = threshold.find_score_bias(network, sample, class_index)
    assert change.tolist() == [2 * class_index - 1]


def test_a_network_without_an_output_bias_is_refused():
    network = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, use_bias=False)])
    with pytest.raises(InputError, match="use_bias"):
        threshold.find_score_bias(network, sample_rows(8, 0)[0], 1)
