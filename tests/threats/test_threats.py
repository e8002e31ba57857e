import math

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from tfrobust import L2, InputError, Linf, Wasserstein, losses
from tfrobust.threats import ascent
from tfrobust.utils import rowwise
from tfrobust.utils.rng import StatelessRng

RNG = np.random.default_rng(0)
X = RNG.uniform(0.3, 0.7, (5, 6)).astype(np.float32)
W = RNG.normal(size=6).astype(np.float32)


def maximize_linear_loss(threat, steps, weights=W, step_size=1.0):
    region = threat.create_region(tf.constant(X))
    loss = lambda x: tf.reduce_sum(x * weights, 1)  # noqa: E731
    return region.apply_perturbation(
        ascent.maximize_in_region(loss, region, tf.zeros_like(X), steps, step_size)
    ).numpy()


@pytest.mark.parametrize("factor", [1.0, 1e-12, 1e-30, 1e25])
@pytest.mark.parametrize(
    ("threat", "delta"), [(Linf(0.1), 0.1 * np.sign(W)), (L2(0.2), 0.2 * W / np.linalg.norm(W))]
)
def test_the_worst_case_of_a_linear_loss_at_any_scale(threat, delta, factor):
    np.testing.assert_allclose(
        maximize_linear_loss(threat, 7, W * np.float32(factor), 0.25), X + delta, atol=1e-6
    )


@pytest.mark.parametrize("steps", [1, 5])
def test_the_wasserstein_maximiser_of_a_linear_loss(steps):
    np.testing.assert_allclose(
        maximize_linear_loss(Wasserstein(4.0, bounds=None), steps), X + W / 8, atol=1e-6
    )


def test_the_wasserstein_cost_can_be_measured_on_whitened_inputs():
    root = RNG.normal(size=(6, 6))
    unwhiten = root @ root.T / 6
    x_adv = maximize_linear_loss(Wasserstein(4.0, bounds=None, unwhiten=unwhiten), 3)
    np.testing.assert_allclose(x_adv, X + unwhiten @ unwhiten @ W / 8, atol=1e-5)


@pytest.mark.parametrize("threat", [Linf(0.1), L2(0.5), Wasserstein(1.0)])
@pytest.mark.parametrize("weight", [0.0, np.nan])
def test_a_zero_or_nan_gradient_is_a_zero_step(threat, weight):
    np.testing.assert_array_equal(
        maximize_linear_loss(threat, 3, np.full(6, weight, np.float32)), X
    )


def test_infinite_gamma_gives_zero_perturbation():
    np.testing.assert_array_equal(maximize_linear_loss(Wasserstein(math.inf), 3), X)


@given(st.sampled_from([Linf, L2]), st.floats(0, 0.9), st.integers(0, 99))
def test_starts_and_projections_satisfy_the_ball_bounds_and_frozen_features(ball, radius, seed):
    threat = ball(radius, bounds=(0.3, 0.7), scale=[1, 0, 2, 0.5, 1, 0])
    region, rng = (
        threat.create_region(tf.constant(X)),
        StatelessRng(tf.constant([seed, 0]), len(X)),
    )
    for delta in (region.sample_start(rng), region.project(10 * rng.normal([6]))):
        x_adv = region.apply_perturbation(delta).numpy()
        assert threat.contains(X, x_adv, radius).all()
        np.testing.assert_array_equal(x_adv[:, [1, 5]], X[:, [1, 5]])


def test_l2_projection_reaches_the_radius_when_a_bound_is_active():
    region = L2(0.5).create_region(tf.constant([[0.9, 0.0]]))
    np.testing.assert_allclose(region.project(tf.constant([[3.0, 3.0]])), [[0.1, 0.24**0.5]], 1e-5)


@pytest.mark.parametrize("delta", [[0.11, 0, 0], [0, 0.06, 0], [0, 0, 1e-7], [np.nan, 0, 0]])
def test_contains_rejects_violations_of_the_ball_bounds_or_frozen_features(delta):
    x = np.float32([[0.5, 0.95, 0.1]])
    assert not Linf(0.1, scale=[1, 1, 0]).contains(x, x + np.float32(delta), 0.1).any()


@pytest.mark.parametrize("radius", [8, -0.1, math.nan, math.inf])
def test_an_invalid_radius_is_refused_with_the_likely_value(radius):
    with pytest.raises(InputError, match="8/255"):
        Linf(radius)


@pytest.mark.parametrize("x", [X * 255, (X - 0.5) / 0.2])
def test_inputs_outside_the_bounds_are_refused_and_not_clipped(x):
    with pytest.raises(InputError, match="bounds"):
        Linf(0.1).validate_inputs(x)


def test_a_rounding_error_outside_the_bounds_is_accepted_and_kept():
    x = np.float32([[-3e-8, 1.0]])
    Linf(0.1).validate_inputs(x)
    np.testing.assert_array_equal(
        Linf(0.1).create_region(tf.constant(x)).apply_perturbation(tf.zeros_like(x)), x
    )


def test_uint8_pixels_span_the_bounds():
    pixels = np.uint8([0, 255]).reshape(1, 1, 2, 1)
    assert Linf(0.1).convert_inputs(pixels).numpy().ravel().tolist() == [0, 1]
    assert Linf(8, bounds=(0, 255)).convert_inputs(pixels).numpy().ravel().tolist() == [0, 255]


@pytest.mark.parametrize(
    "softmin_lambda", [-math.inf, -1e30, -1e4, -1, -1e-9, 0, 1e-9, 2, 1e4, math.inf]
)
def test_the_softmin_and_its_gradient_are_exact_at_every_lambda(softmin_lambda):
    values = np.array([[0.5, 3.0, 80.0]])
    finite_lambda = np.clip(softmin_lambda, -1e9, 1e9)
    expected = values.mean()
    if abs(finite_lambda) > 1e-6:
        expected = (special.logsumexp(finite_lambda * values) - np.log(3)) / finite_lambda
    result = ascent.compute_value_and_gradient(
        lambda v: (losses.compute_softmin(v, softmin_lambda), ()),
        tf.constant(values, tf.float32),
        keep_non_finite=True,
    )
    np.testing.assert_allclose(result.value, [expected], rtol=1e-5)
    np.testing.assert_allclose(
        result.gradient, special.softmax(finite_lambda * values, 1), atol=1e-5
    )


def test_log_odds_has_the_cross_entropy_gradient_direction_without_underflow():
    def compute_direction(loss, scale):
        result = ascent.compute_value_and_gradient(
            lambda z: (loss(z, tf.constant([0])), ()), scale * tf.constant([[3.0, 1.0, 0.5]])
        )
        return rowwise.normalize_l2(result.gradient).numpy()

    np.testing.assert_allclose(
        compute_direction(losses.compute_log_odds, 1),
        compute_direction(losses.compute_cross_entropy, 1),
        1e-5,
    )
    np.testing.assert_allclose(
        compute_direction(losses.compute_log_odds, 1e4), [[-(0.5**0.5), 0.5**0.5, 0]], 1e-5
    )
