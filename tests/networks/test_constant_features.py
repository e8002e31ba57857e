import keras
import numpy as np
import pytest

from tfrobust import Linf, bounds, networks
from tfrobust.networks.certified import build_certified_network
from tfrobust.networks.preprocessing import PREPROCESSING

# The column 1 is constant, and the column 2 varies only outside the sample.
SAMPLE = np.float32([[0, 2024.1, 0], [1, 2024.1, 0], [3, 2024.1, 0]])
BATCHES = [SAMPLE, np.float32([[2, 2024.1, 1]])]


def build_network(kind, batches):
    keras.utils.set_random_seed(0)
    if kind == "certified":
        return build_certified_network(SAMPLE, 2, training_batches=batches)
    return networks.build("mlp", SAMPLE, 2, kind, batches)


@pytest.mark.parametrize("kind", [*PREPROCESSING, "certified"])
def test_a_network_ignores_exactly_the_features_that_are_constant_in_training(kind):
    network = build_network(kind, BATCHES)
    logits = network(SAMPLE).numpy()
    np.testing.assert_array_equal(network(SAMPLE + np.float32([0, 1e30, 0])), logits)
    assert (network(SAMPLE + np.float32([0, 0, 1])).numpy() != logits).any()

    unmasked = build_network(kind, ())
    unmasked.set_weights(network.get_weights())
    np.testing.assert_array_equal(unmasked(SAMPLE), logits)


def test_the_mask_is_saved_and_bounds_support_it(tmp_path):
    build_network("certified", BATCHES).save(tmp_path / "model.keras")
    network = keras.models.load_model(tmp_path / "model.keras")
    threat, labels = Linf(1e3, bounds=None, scale=[0, 1, 0]), network(SAMPLE).numpy().argmax(1)
    assert bounds.Verifier(network).verify(SAMPLE, labels, threat).all()
