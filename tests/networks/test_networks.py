import keras
import numpy as np
import pytest

from tfrobust import networks

SAMPLE = np.random.default_rng(0).uniform(size=(400, 12, 12, 1)).astype(np.float32)


@pytest.mark.parametrize(
    ("name", "millions"),
    [
        ("wrn-28-10", 36.5),
        ("resnet-32-10", 46.2),
        ("conv_large", 3.1),
        ("wrn-16-4-silu", 2.7),
        ("ssdrl_mnist", 0.7),
    ],
)
def test_networks_have_their_published_sizes(name, millions):
    network = networks.build(name, np.zeros((2, 32, 32, 3), np.uint8), 10)
    assert round(sum(np.prod(w.shape) for w in network.trainable_weights) / 1e6, 1) == millions


@pytest.mark.parametrize(
    ("kind", "axes"), [("standard", (0, 1, 2)), ("per_image", (1, 2, 3)), ("zca", 0)]
)
def test_normalisation_is_inside_the_model(kind, axes):
    network = networks.build("convnet", SAMPLE, 3, kind)
    first_conv = next(layer for layer in network.layers if isinstance(layer, keras.layers.Conv2D))
    normalised = keras.Model(network.input, first_conv.input)(SAMPLE).numpy()
    np.testing.assert_allclose(normalised.mean(axes), 0, atol=1e-3)
    np.testing.assert_allclose(normalised.std(axes), 1, atol=0.06)


@pytest.mark.parametrize(
    "build_head",
    [
        lambda: [keras.layers.Dense(3, "softmax")],
        lambda: [keras.layers.Dense(3), keras.layers.Softmax()],
        lambda: [keras.layers.Dense(3), keras.layers.Activation("softmax")],
        lambda: [keras.Sequential([keras.layers.Dense(3, "softmax")])],
        lambda: [keras.layers.Dense(1, "sigmoid")],
    ],
)
def test_every_output_format_converts_to_logits_of_the_same_probabilities(build_head):
    model = keras.Sequential([keras.Input((12, 12, 1)), keras.layers.Flatten(), *build_head()])
    expected = model(SAMPLE[:8]).numpy()
    actual = keras.ops.softmax(networks.convert_to_logits(model, SAMPLE[:8])(SAMPLE[:8])).numpy()
    np.testing.assert_allclose(actual[:, -expected.shape[1] :], expected, atol=1e-6)
