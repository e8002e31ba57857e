import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import tfrobust
from tfrobust import L2, Linf
from tfrobust.bounds import UnsupportedLayerError, Verifier
from tfrobust.methods import certified
from tfrobust.methods.certified import Certified
from tfrobust.networks.certified import build_certified_network


def test_loss_equals_closed_form_on_linear_model(run_train_steps):
    network = keras.Sequential([keras.Input((2,)), layers.Dense(2)])
    network.set_weights([np.array([[0.0, 3.0], [1.0, -3.0]]), np.zeros(2)])
    x = np.tile(np.float32([0.8, 0.2]), (4, 1))  # logit[1] - logit[0] = 3·0.8 - 4·0.2 = 1.6
    method = Certified(
        Linf(0.05), teacher=keras.models.clone_model(network), overshoot=2, kappa=0.25
    )
    logs, _ = run_train_steps(network, method, (x, np.ones(4, int)), sizes=(4, 0))
    clean, worst_case = np.logaddexp(0, [-1.6, -(1.6 - 0.1 * 7)])
    assert logs["loss"] == pytest.approx(
        0.25 * clean + 0.75 * np.exp(-worst_case / 2) * worst_case, abs=1e-5
    )
    assert logs["verified_fraction"] == 1


def test_radius_zero_equals_plain_training_with_batch_norm(
    digits, build_test_network, run_train_steps, trained_network, monkeypatch
):
    monkeypatch.setattr(certified, "_FOCUS", 0.0)
    weights = []
    for method in (tfrobust.methods.Supervised(), Certified(Linf(0.0), teacher=trained_network)):
        network = build_test_network(layers.BatchNormalization(momentum=0.5))
        network.layers[1].kernel.regularizer = keras.regularizers.L2(0.1)
        weights.append(run_train_steps(network, method, digits, sizes=(8, 0))[1])
    np.testing.assert_allclose(*weights, atol=1e-4)


def test_updates_agree_on_replicas(digits, build_test_network, run_train_steps):
    mirrored = tf.distribute.MirroredStrategy(
        ["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice()
    )
    weights = []
    for strategy in (tf.distribute.get_strategy(), mirrored):
        with strategy.scope():
            network = build_test_network(layers.BatchNormalization(synchronized=True))
            method = Certified(Linf(0.01), teacher=build_test_network())
            weights.append(run_train_steps(network, method, digits, digits[0], (3, 10))[1])
    np.testing.assert_allclose(*weights, atol=1e-4)


def test_student_is_verified_on_held_out_rows(digits, trained_network):
    x, y = digits[0].reshape(-1, 64), digits[1]
    keras.utils.set_random_seed(0)
    network, threat = build_certified_network(x, 10), L2(0.2, scale=x.std(0))
    model = tfrobust.RobustModel(network, Certified(threat), ramp_steps=20)
    model.compile(keras.optimizers.Adam(0.003))
    teacher_logits = trained_network(digits[0][:1500]).numpy()
    batches = tfrobust.data.mix((x[:20], y[:20]), x[:1500], (4, 60), teacher_logits=teacher_logits)
    model.fit(batches, steps_per_epoch=80, verbose=0)
    assert Verifier(network).verify(x[1500:1600], y[1500:1600], threat).mean() > 0.6


@pytest.mark.parametrize(
    ("epsilon", "high", "expected"),
    [(0.3, 1, [0.5]), (0.1, 1, [0.2, 0.4, 0.6, 0.8]), (25.5, 255, [51, 102, 153, 204])],
)
def test_thresholds_follow_radius_and_range(epsilon, high, expected):
    network = build_certified_network(np.zeros((2, 8, 8, 3), "f"), 2, epsilon, (0, high))
    (normalization,) = (x for x in network.layers if isinstance(x, layers.Normalization))
    np.testing.assert_allclose(np.ravel(normalization.mean), np.repeat(expected, 3), rtol=1e-6)


@pytest.mark.parametrize("epsilon", [8 / 255, 0.1])
def test_network_loads_with_keras_alone(epsilon, digits, tmp_path):
    x = digits[0][:8]
    network = build_certified_network(x, 10, epsilon)
    assert any(isinstance(layer, layers.Concatenate) for layer in network.layers) == (
        epsilon == 0.1
    )
    network.save(tmp_path / "model.keras")
    np.testing.assert_array_equal(keras.saving.load_model(tmp_path / "model.keras")(x), network(x))


def test_unsupported_layer_is_named(digits, build_test_network, run_train_steps, trained_network):
    network = build_test_network(layers.LayerNormalization(name="culprit"))
    with pytest.raises(UnsupportedLayerError, match="culprit"):
        run_train_steps(network, Certified(Linf(0.1), teacher=trained_network), digits, digits[0])
