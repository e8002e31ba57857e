"""The methods' mathematics, against NumPy and against each other."""

import math

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import special

from tfrobust import L2, InputError, Linf, RobustModel, Wasserstein, data, methods
from tfrobust.training.option_variables import OptionVariables, list_variable_options

BALL, PENALTY = Linf(0.1), Wasserstein(2.0)


@pytest.fixture(scope="module")
def small_splits(digits):
    x, y = digits
    return (x[:6], y[:6]), x[6:15]


@pytest.mark.parametrize(
    ("first", "second", "has_unlabeled"),
    [
        (methods.Pass(BALL, unlabeled_weight=0.0), methods.Pgd(BALL), True),
        (methods.Pass(BALL), methods.Pgd(BALL), False),
        (methods.Ssdrl(PENALTY), methods.Wrm(PENALTY), False),
        (
            methods.Ssdrl(Wasserstein(math.inf), softmin_lambda=-math.inf),
            methods.PseudoLabel(),
            True,
        ),
        (methods.FastSsdrl(Wasserstein(math.inf)), methods.PseudoLabel(), True),
        (methods.FastSsdrl(PENALTY, top_k=10), methods.Ssdrl(PENALTY), True),
        (methods.Pgd(Linf(0.0)), methods.Supervised(), False),
        (methods.Trades(BALL, beta=0.0), methods.Supervised(), False),
        (methods.Gaussian(sigma=0.0), methods.Supervised(), False),
    ],
    ids=lambda value: type(value).__name__,
)
def test_special_cases_give_the_same_update(
    first, second, has_unlabeled, small_splits, build_test_network, run_train_steps
):
    a, b = (
        run_train_steps(
            build_test_network(), m, small_splits[0], small_splits[1] if has_unlabeled else None
        )[1]
        for m in (first, second)
    )
    np.testing.assert_allclose(a, b, atol=2e-6)
    assert (
        np.abs(a - np.concatenate([w.ravel() for w in build_test_network().get_weights()])).max()
        > 0.01
    )


def test_without_an_adversary_ssdrls_unlabeled_term_is_log_k(
    small_splits, build_test_network, run_train_steps
):
    logs, weights = run_train_steps(
        build_test_network(),
        methods.Ssdrl(Wasserstein(math.inf), softmin_lambda=-1.0),
        *small_splits,
    )
    assert logs["unlabeled"] == pytest.approx(math.log(10), abs=1e-5)
    np.testing.assert_allclose(
        weights,
        run_train_steps(build_test_network(), methods.Supervised(), small_splits[0])[1],
        atol=1e-5,
    )


RNG = np.random.default_rng(0)
X, X_UNLABELED = (RNG.normal(size=(n, 4)).astype(np.float32) for n in (6, 9))
Y, KERNEL = np.arange(6) % 3, RNG.normal(size=(4, 3)) / 2


def build_linear_network(kernel=KERNEL):
    network = keras.Sequential(
        [keras.Input((4,)), keras.layers.Dense(kernel.shape[1], use_bias=False)]
    )
    network.set_weights([kernel])
    return network


def compute_cross_entropy(kernel, x, y):
    return -special.log_softmax(x @ kernel, 1)[np.arange(len(x)), y]


def compute_phi(kernel, x, y, gamma):
    delta = np.zeros(x.shape)
    for _ in range(60):
        residual = special.softmax((x + delta) @ kernel, 1) - np.eye(3)[y]
        delta = residual @ kernel.T / (2 * gamma)
    return compute_cross_entropy(kernel, x + delta, y) - gamma * (delta**2).sum(1)


def compute_unlabeled_phi(kernel, gamma):
    return np.stack(
        [compute_phi(kernel, X_UNLABELED, np.full(9, label), gamma) for label in range(3)], 1
    )


def compute_finite_differences(function):
    offsets = 1e-5 * np.eye(KERNEL.size).reshape(-1, *KERNEL.shape)
    return np.array([function(KERNEL + h) - function(KERNEL - h) for h in offsets]) / 2e-5


@pytest.mark.parametrize(
    ("softmin_lambda", "weighting", "weights"),
    [(-1.0, "equal", (1, 1)), (0.7, "equal", (1, 1)), (-3.0, "supervision_ratio", (0.4, 0.6))],
)
def test_ssdrls_gradient_matches_finite_differences_of_equation_3(
    softmin_lambda, weighting, weights, run_train_steps
):
    def compute_risk(kernel):
        softmin = (
            special.logsumexp(softmin_lambda * compute_unlabeled_phi(kernel, 2.0), 1) - np.log(3)
        ) / softmin_lambda
        return weights[0] * compute_phi(kernel, X, Y, 2.0).mean() + weights[1] * softmin.mean()

    method = methods.Ssdrl(
        Wasserstein(2.0, bounds=None), softmin_lambda, weighting, attack_steps=300
    )
    logs, updated_weights = run_train_steps(build_linear_network(), method, (X, Y), X_UNLABELED)
    assert logs["loss"] == pytest.approx(compute_risk(KERNEL), abs=1e-4)
    np.testing.assert_allclose(
        KERNEL.ravel() - updated_weights, compute_finite_differences(compute_risk), atol=5e-4
    )


def test_ssdrls_label_weights_are_the_softmax_of_lambda_phi():
    method = methods.Ssdrl(Wasserstein(2.0, bounds=None), -2.0, attack_steps=100)
    model = RobustModel(build_linear_network(), method)
    model.compile("sgd")
    model.fit(data.mix((X, Y), X_UNLABELED, (6, 9)), steps_per_epoch=1, verbose=0)
    fractions = model.state.class_fractions.numpy()
    expected = special.softmax(-2 * compute_unlabeled_phi(KERNEL, 2.0), 1).mean(0)
    np.testing.assert_allclose(fractions / fractions.sum(), expected, atol=1e-4)


@pytest.mark.parametrize(("ball", "dual"), [(Linf, 1), (L2, 2)])
def test_pass_is_equation_2_on_a_linear_model(ball, dual, run_train_steps):
    kernel, y = KERNEL[:, :2], Y % 2
    normal = kernel[:, 1] - kernel[:, 0]

    def compute_robust_loss(x, labels):
        margins = (2 * labels - 1) * (x @ normal) - 0.2 * np.linalg.norm(normal, dual)
        return np.logaddexp(0, -margins).mean()

    method = methods.Pass(ball(0.2, bounds=None), 0.3, attack_steps=60)
    logs, _ = run_train_steps(build_linear_network(kernel), method, (X, y), X_UNLABELED)
    assert logs["loss"] == pytest.approx(
        compute_robust_loss(X, y)
        + 0.3 * compute_robust_loss(X_UNLABELED, X_UNLABELED @ normal > 0),
        abs=1e-4,
    )


def test_vat_finds_the_most_sensitive_direction_of_a_binary_linear_model(run_train_steps):
    kernel = KERNEL[:, :2]
    normal = kernel[:, 1] - kernel[:, 0]
    p = special.expit(np.concatenate([X, X_UNLABELED]) @ normal)
    logs, _ = run_train_steps(
        build_linear_network(kernel), methods.Vat(L2(0.1, bounds=None)), (X, Y % 2), X_UNLABELED
    )
    assert logs["stability"] == pytest.approx(
        np.mean(p * (1 - p)) * 0.01 * normal @ normal / 2, rel=0.05
    )


def test_vats_divergence_is_zero_at_zero_perturbation_despite_dropout_and_batchnorm(
    small_splits, build_test_network, run_train_steps
):
    network = build_test_network(keras.layers.BatchNormalization(), keras.layers.Dropout(0.5))
    assert run_train_steps(network, methods.Vat(L2(0.0)), *small_splits)[0][
        "stability"
    ] == pytest.approx(0, abs=1e-7)


def test_self_training_learns_the_teachers_soft_labels_and_the_true_ones(run_train_steps):
    teacher = build_linear_network(-KERNEL)
    method = methods.SelfTraining(Linf(0.0, bounds=None), teacher=teacher, temperature=2.0)
    targets = np.concatenate([np.eye(3)[Y], special.softmax(-X_UNLABELED @ KERNEL / 2, 1)])
    expected = (
        -(targets * special.log_softmax(np.concatenate([X, X_UNLABELED]) @ KERNEL, 1)).sum(1).mean()
    )
    assert run_train_steps(build_linear_network(), method, (X, Y), X_UNLABELED)[0][
        "loss"
    ] == pytest.approx(expected, abs=1e-5)


def test_stored_teacher_logits_give_the_update_of_the_teacher_itself(run_train_steps):
    threat = Linf(0.1, bounds=None)
    method = methods.SelfTraining(threat, teacher=build_linear_network(-KERNEL))
    _, expected = run_train_steps(build_linear_network(), method, (X, Y), X_UNLABELED)
    model = RobustModel(build_linear_network(), methods.SelfTraining(threat), precision="float32")
    model.compile(keras.optimizers.SGD(1.0), jit_compile=False)
    with pytest.raises(InputError, match="teacher_logits"):
        model.fit(data.mix((X, Y), X_UNLABELED, (6, 9)), steps_per_epoch=1, verbose=0)
    batches = data.mix(
        (X, Y), X_UNLABELED, (6, 9), teacher_logits=np.float32(-X_UNLABELED @ KERNEL)
    )
    model.fit(batches, steps_per_epoch=1, verbose=0)
    np.testing.assert_allclose(model.get_weights()[0].ravel(), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: methods.Pass(PENALTY), "Linf, L2 or L0"),
        (lambda: methods.Ssdrl(BALL), "Wasserstein"),
        (lambda: methods.Pass(BALL, unlabeled_weight=-1), "at least 0"),
        (lambda: methods.Ssdrl(PENALTY, softmin_lambda=math.nan), "softmin_lambda"),
        (lambda: methods.Ssdrl(PENALTY, stream_weights="equl"), "Did you mean 'equal'"),
        (lambda: Wasserstein(0.0), "gamma"),
    ],
)
def test_invalid_options_are_refused(create, message):
    with pytest.raises(InputError, match=message):
        create()


@pytest.mark.parametrize("softmin_lambda", [-1.0, -math.inf])
def test_skipping_unlikely_labels_preserves_ssdrls_gradient(
    softmin_lambda, digits, trained_network, run_train_steps
):
    (x, y), batch_sizes = digits, []

    def compute_update(**options):
        network = keras.models.clone_model(trained_network)
        network.set_weights(trained_network.get_weights())
        last_layer = network.layers[-1]
        last_layer.activation = lambda z: (
            tf.py_function(lambda z: batch_sizes.append(len(z)), [z], []),
            z,
        )[1]
        method = methods.Ssdrl(Wasserstein(8.0), softmin_lambda, **options)
        logs, updated_weights = run_train_steps(
            network, method, (x[:16], y[:16]), x[16:80], (16, 64)
        )
        return (
            logs,
            updated_weights - np.concatenate([w.ravel() for w in trained_network.get_weights()]),
            batch_sizes[-1],
        )

    (expected_logs, expected, full_size), (logs, actual, reduced_size) = (
        compute_update(skip_below=0.0),
        compute_update(),
    )
    assert full_size == 16 + 64 * 10
    assert reduced_size < full_size / 3
    assert np.linalg.norm(actual - expected) < 0.01 * np.linalg.norm(expected)
    assert logs == pytest.approx(expected_logs, abs=0.005)


def test_no_label_is_skipped_with_batchnorm(small_splits, build_test_network, run_train_steps):
    expected, actual = (
        run_train_steps(
            build_test_network(keras.layers.BatchNormalization()),
            methods.Ssdrl(PENALTY, skip_below=threshold),
            *small_splits,
        )[1]
        for threshold in (0.0, 1.0)
    )
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    "method",
    [
        methods.Pass(BALL),
        methods.Trades(BALL),
        methods.Vat(BALL),
        methods.FastSsdrl(PENALTY),
        methods.Certified(BALL, teacher=lambda x: 3 * tf.reshape(x, [-1, 64])[:, 20:30]),
    ],
    ids=lambda method: type(method).__name__,
)
def test_searched_options_can_be_variables(method, small_splits, build_test_network):
    def train_weights(names):
        network = build_test_network()
        model = RobustModel(network, method, precision="float32")
        model.option_variables = OptionVariables(names)
        model.option_variables.assign_options(method)
        model.compile(keras.optimizers.SGD(1.0), jit_compile=False)
        model.fit(data.mix(*small_splits, (6, 9)), steps_per_epoch=1, verbose=0)
        return network.get_weights()[0]

    names = list_variable_options(type(method))
    assert names
    np.testing.assert_allclose(train_weights(names), train_weights([]), atol=1e-6)


def test_two_steps_of_self_training_reach_the_worst_case_of_a_linear_model(run_train_steps):
    network = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, use_bias=False)])
    network.set_weights([np.float32([[1], [-2]])])
    method = methods.SelfTraining(Linf(0.1), attack_steps=2, overshoot=1.0)
    logs, _ = run_train_steps(network, method, (np.full((6, 2), 0.5, "f"), np.ones(6, int)))
    assert logs["adversarial"] == pytest.approx(np.logaddexp(0, 0.5 + 0.3))
