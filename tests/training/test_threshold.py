import keras
import numpy as np
import pytest

from tfrobust import InputError, Linf, networks
from tfrobust.data import DataOptions, load_splits
from tfrobust.training import threshold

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


def test_the_expected_false_positive_rate_is_the_requested_one():
    scores = np.random.default_rng(0).random((2000, 99))
    rates = [1 - threshold.select_threshold(row, np.ones(99), 0.05) for row in scores]
    assert np.mean(rates) == pytest.approx(0.05, abs=0.002)


def test_positives_and_ties_do_not_count_against_the_threshold():
    scores, weights = np.array([9.0, 8, *[1] * 50]), np.array([0, 0, *[1] * 50])
    assert 1 < threshold.select_threshold(scores, weights, 0.1) < 1.01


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
    assert ("unlabeled rows" in result.note) == is_weighted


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
