"""The incremental forward pass equals the full one, or is not used."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tfrobust import Linf, attacks
from tfrobust.attacks.incremental import create_incremental_model
from tfrobust.networks import OutputFormat
from tfrobust.utils.rng import StatelessRng

X = np.random.default_rng(0).random((4, 13, 11, 2), np.float32)


def build_model(*hidden_layers):
    keras.utils.set_random_seed(0)
    head = [layers.Flatten(), layers.Dense(6, "tanh"), layers.Dense(3, "softmax")]
    return keras.Sequential([keras.Input(X.shape[1:]), *hidden_layers, *head])


def create_incremental(model):
    return create_incremental_model(model, X, OutputFormat.infer(model, X))


@pytest.mark.parametrize(
    "hidden_layers",
    [
        [layers.Conv2D(3, 4, 2, "same", activation="relu"), layers.Conv2D(4, (3, 2), 2, "same")],
        [layers.Conv2D(3, 3), layers.BatchNormalization(), layers.ELU(), layers.MaxPooling2D()],
        [layers.Rescaling(2.0, -1.0), layers.Conv2D(3, 1, 3), layers.Conv2D(3, 3, padding="same")],
    ],
    ids=["strides and padding", "pooling", "unread pixels"],
)
def test_local_updates_equal_the_full_forward_pass(hidden_layers):
    model, rng = build_model(*hidden_layers), np.random.default_rng(0)
    incremental, x = create_incremental(model), X.copy()
    activations, indices = incremental.create_activations(len(x)), tf.range(len(x))
    windows = [(0, 0, 13), (0, 0, 1), (12, 10, 1), (1, 1, 1), (0, 0, 0)]
    for top, left, side in [*windows, *rng.integers(1, 9, (8, 3))]:
        pixel_mask, proposal = np.zeros(x.shape[1:3], bool), x.copy()
        pixel_mask[top : top + side, left : left + side] = True
        proposal[:, pixel_mask] = rng.random(proposal[:, pixel_mask].shape)
        logits, update_activations = incremental.compute_logits(
            tf.constant(proposal), indices, tf.constant(pixel_mask), activations
        )
        np.testing.assert_allclose(tf.nn.softmax(logits), model(proposal), atol=1e-5)
        accepted_mask = (rng.random(len(x)) < 0.5) | (side == 13)
        activations = update_activations(tf.constant(accepted_mask))
        x[accepted_mask] = proposal[accepted_mask]


def test_other_architectures_use_the_full_forward_pass():
    inputs = keras.Input(X.shape[1:])
    residual = layers.Add()([inputs, layers.Conv2D(2, 3, padding="same")(inputs)])
    models = [
        keras.Model(inputs, layers.Dense(3)(layers.Flatten()(residual))),
        build_model(layers.Conv2D(3, 3, padding="same", dilation_rate=2)),
        build_model(layers.Conv2D(3, 3), layers.LayerNormalization(axis=(1, 2, 3))),
        build_model(),
    ]
    assert [create_incremental(model) for model in models] == [None] * 4


def test_square_finds_the_same_perturbation_with_the_incremental_pass():
    model = build_model(layers.Conv2D(3, 4, 2, "same", activation="tanh"))
    output_format, labels = OutputFormat.infer(model, X), np.argmax(model(X), 1).astype(np.int32)

    def run_square(incremental_model):
        problem = attacks.Problem(
            lambda x: output_format.to_logits(model(x)),
            Linf(0.01).create_region(tf.constant(X)),
            labels,
            labels,
            tf.constant(60),
            StatelessRng(tf.constant([0, 0]), len(X)),
            incremental_model=incremental_model,
        )
        square = attacks.Square(rescales_schedule=True)
        return tf.function(lambda: square.find_perturbation(problem), autograph=False)()

    np.testing.assert_array_equal(run_square(create_incremental(model)), run_square(None))
