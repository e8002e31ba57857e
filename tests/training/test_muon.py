from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

from tfrobust.experiments.devices import get_mirrored_strategy
from tfrobust.training.muon import Muon, orthogonalize_matrix
from tfrobust.utils import hardware

LEARNING_RATES = (0.01, 0.005)
WEIGHT_DECAY = 0.1
VARIABLE_SPECS = (
    ("kernel", (3, 3, 1, 4)),
    ("embeddings", (5, 4)),
    ("kernel", (3, 3, 4, 6)),
    ("bias", (6,)),
    ("kernel", (6, 8)),
    ("kernel", (8, 3)),
)
HIDDEN_KERNEL_INDICES = (2, 4)


def orthogonalize_by_svd(matrix):
    left, values, right = np.linalg.svd(np.float64(matrix), full_matrices=False)
    values /= np.linalg.norm(values)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right


def sample_arrays(seed):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=shape).astype("float32") for _, shape in VARIABLE_SPECS]


def run_two_steps(optimizer_class, strategy=None, jit_compile=False):
    """Returns the variables after two steps. The replicas' gradients sum to a fixed value."""
    strategy = strategy or tf.distribute.get_strategy()
    with strategy.scope():
        variables = [
            keras.Variable(value, name=name)
            for value, (name, _) in zip(sample_arrays(0), VARIABLE_SPECS, strict=True)
        ]
        schedule = keras.optimizers.schedules.PiecewiseConstantDecay([0], LEARNING_RATES)
        optimizer = optimizer_class(schedule, weight_decay=WEIGHT_DECAY)
        optimizer.build(variables)

    def apply_gradients(gradients):
        optimizer.apply([gradient / strategy.num_replicas_in_sync for gradient in gradients])

    run_step = tf.function(strategy.run, jit_compile=jit_compile, autograph=False)
    for seed in (1, 2):
        run_step(apply_gradients, (sample_arrays(seed),))
    return variables


@pytest.fixture(scope="module")
def expected_values():
    values = [variable.numpy() for variable in run_two_steps(keras.optimizers.Adam)]
    for index in HIDDEN_KERNEL_INDICES:
        kernel, momentum = sample_arrays(0)[index], 0.0
        for seed, learning_rate in enumerate(LEARNING_RATES, 1):
            gradient = sample_arrays(seed)[index].reshape(-1, kernel.shape[-1])
            momentum = 0.9 * momentum + gradient
            update = orthogonalize_by_svd(gradient + 0.9 * momentum).reshape(kernel.shape)
            update *= 0.2 * np.sqrt(max(gradient.shape))
            kernel = kernel - learning_rate * (update + WEIGHT_DECAY * kernel)
        values[index] = kernel
    return values


@pytest.mark.parametrize("has_gpu", [False, True])
@pytest.mark.parametrize(("shape", "rank"), [((40, 8), 8), ((8, 40), 8), ((32, 32), 1)])
@pytest.mark.parametrize("magnitude", [1e-10, 1e6])
def test_orthogonalization_matches_the_svd_reference(has_gpu, shape, rank, magnitude):
    rng = np.random.default_rng(0)
    matrix = magnitude * rng.normal(size=(shape[0], rank)) @ rng.normal(size=(rank, shape[1]))
    with mock.patch.object(hardware, "has_gpu", return_value=has_gpu):
        actual = orthogonalize_matrix(tf.constant(matrix, tf.float32))
    np.testing.assert_allclose(actual, orthogonalize_by_svd(matrix), atol=1e-3)


def test_zero_gradient_gives_zero_update():
    np.testing.assert_array_equal(orthogonalize_matrix(tf.zeros([6, 4])), 0)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_hidden_kernels_use_muon_and_other_variables_use_adam(expected_values, jit_compile):
    variables = run_two_steps(Muon, jit_compile=jit_compile)
    for variable, expected in zip(variables, expected_values, strict=True):
        np.testing.assert_allclose(variable.numpy(), expected, atol=1e-5)


def test_every_replica_matches_a_single_device(expected_values):
    strategy = get_mirrored_strategy("CPU:0", "CPU:1")
    for variable, expected in zip(run_two_steps(Muon, strategy), expected_values, strict=True):
        first, second = strategy.experimental_local_results(variable.value)
        np.testing.assert_allclose([first, second], [expected, expected], atol=1e-5)


def test_serialization_preserves_class_and_arguments():
    restored = keras.optimizers.deserialize(keras.optimizers.serialize(Muon(weight_decay=0.3)))
    assert (type(restored), restored.weight_decay) == (Muon, 0.3)


def test_a_wide_kernel_is_orthogonalized_by_blocks_of_columns():
    gradient = np.random.default_rng(0).normal(size=(100, 128)).astype("float32")
    variables = [keras.Variable(np.zeros_like(gradient), name="kernel") for _ in range(3)]
    Muon(1.0).apply([tf.constant(gradient)] * 3, variables)
    expected = np.hstack([orthogonalize_by_svd(block) for block in np.hsplit(gradient, 2)])
    np.testing.assert_allclose(variables[1], -0.2 * np.sqrt(100) * expected, atol=2e-3)
