import dataclasses

import numpy as np
import pytest
import tensorflow as tf

from tfrobust import InputError, methods
from tfrobust.threats import L0, Linf
from tfrobust.utils.rng import StatelessRng

X = np.array([[3, 1, 2], [1, 3, 2], [4, 1, 2], [1, 4, 2]], np.float32)
LABELS = np.array([0, 1, 0, 1], np.int32)
CONSTRAINTS = {"bounds": (0, 5), "scale": [1, 1, 0], "integer": True}


class LinearNetwork:
    """Its logits are the first two features, so it predicts `LABELS`."""

    def __call__(self, x):
        return x[:, :2]

    call_without_updates = __call__


def find_adversarial_rows(name, ball, attacked_class):
    options = {"gamma": 0.005, "beta": 1.0}
    method = methods.create_method(methods.METHODS[name], ball, options)
    method = dataclasses.replace(method, attacked_class=attacked_class)
    label_count = 2 if method.uses_unlabeled else 4
    batch = methods.Batch(
        x=tf.constant(X),
        y=tf.constant(LABELS[:label_count]),
        teacher_logits=tf.constant(X[label_count:, :2]),
        rng=StatelessRng(tf.constant([0, 0]), 4),
        global_sizes=(label_count, 4 - label_count),
        epsilon_multiplier=tf.constant(1.0),
        labeled_fraction=None,
        classes=2,
        uses_unlabeled=method.uses_unlabeled,
        allows_dynamic_shapes=False,
    )
    result = tf.nest.flatten(method.find_adversarial_inputs(LinearNetwork(), batch))
    return next(tensor.numpy() for tensor in result if tensor.shape == X.shape)


@pytest.mark.parametrize(
    "name", ["self_training", "pass", "pgd", "trades", "vat", "wrm", "fast_ssdrl"]
)
def test_only_the_attacked_class_moves_by_integers_and_towards_being_missed(name):
    change = find_adversarial_rows(name, Linf(1.5, **CONSTRAINTS), 1) - X
    np.testing.assert_array_equal(np.sign(change), [[0, 0, 0], [1, -1, 0]] * 2)
    np.testing.assert_array_equal(change % 1, 0)


@pytest.mark.parametrize("name", ["self_training", "pass", "pgd", "trades", "vat"])
def test_each_method_finds_the_worst_single_edit(name):
    threat = L0(1, **CONSTRAINTS)
    x_adv = find_adversarial_rows(name, threat, None)
    assert threat.contains(X, x_adv, 1).all()
    np.testing.assert_array_equal(x_adv[:, 0] - x_adv[:, 1], [-2, 2, -1, 1])


@pytest.mark.parametrize("name", ["wrm", "ssdrl", "gaussian"])
def test_a_euclidean_method_refuses_l0(name):
    with pytest.raises(InputError, match="--norm=l0"):
        methods.create_method(methods.METHODS[name], L0(1), {})
