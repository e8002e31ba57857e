"""Model files, the imputation step inside them, and the fingerprint."""

import hashlib
import subprocess
import sys

import keras
import numpy as np
import pytest
from keras import layers

from tfrobust import InputError, networks

IMAGES = np.random.default_rng(0).uniform(size=(200, 12, 12, 1)).astype(np.float32)


def build_mlp(activation="relu", name=None, has_input=True):
    keras.utils.set_random_seed(0)
    hidden_layer = layers.Dense(3, activation, name=name)
    network = keras.Sequential([*[keras.Input((4,))] * has_input, hidden_layer, layers.Dense(2)])
    network(np.zeros((1, 4), np.float32))
    return network


def build_imputed_mlp():
    return networks.add_imputation(build_mlp(), {0: 5.0, 2: -1.0}, {0: 1})


def test_saved_networks_load_with_keras_alone(tmp_path):
    networks.save(
        build_imputed_mlp(), tmp_path / "imputed.keras", {}, {"0/digests": np.uint64([1])}
    )
    for kind in ("standard", "per_image", "zca"):
        network = networks.build("wrn-10-1", IMAGES, 3, kind)
        networks.save(network, tmp_path / f"{kind}.keras", {"classes": ["é"]})
    script = "import keras, sys; [keras.models.load_model(p) for p in sys.argv[1:]]"
    script += "; assert 'tfrobust' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, *tmp_path.glob("*.keras")], check=True)
    assert networks.read_metadata(tmp_path / "zca.keras")["classes"] == ["é"]
    loaded = networks.load(tmp_path / "zca.keras")
    np.testing.assert_array_equal(loaded(IMAGES[:2]), network(IMAGES[:2]))


def test_the_training_index_is_stored_exactly(tmp_path):
    for arrays in ({"0/digests": np.uint64([0, 2**64 - 1]), "0/scale": np.zeros(0)}, {}):
        networks.save(build_mlp(), tmp_path / "m.keras", {}, arrays)
        provenance = networks.storage.get_provenance(networks.load(tmp_path / "m.keras"))
        np.testing.assert_equal(provenance.index_arrays, arrays)


def test_code_in_a_model_file_is_not_run(tmp_path):
    keras.Sequential([keras.Input((2,)), layers.Lambda(lambda x: x + 1)]).save(tmp_path / "m.keras")
    with pytest.raises(InputError, match="Lambda"):
        networks.load(tmp_path / "m.keras")


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda content, _: content[:-200], "is cut short or damaged"),
        (lambda content, _: b"", "is cut short or damaged"),
        (lambda content, kernel: content.replace(kernel, kernel[::-1]), "is cut short or damaged"),
        (lambda *_: b"text", r"is not a \.keras file"),
    ],
    ids=["truncated", "empty", "overwritten weights", "other format"],
)
def test_a_damaged_file_is_named_as_such(corrupt, message, tmp_path):
    network, path = build_mlp(), tmp_path / "m.keras"
    network.save(path)
    path.write_bytes(corrupt(path.read_bytes(), network.get_weights()[0].tobytes()))
    with pytest.raises(InputError, match=message):
        networks.load(path)


def test_a_saved_model_imputes_missing_values(tmp_path):
    networks.save(build_imputed_mlp(), tmp_path / "m.keras", {})
    model, network = networks.load(tmp_path / "m.keras"), build_mlp()
    rows = np.float32([[np.nan, 0, 2, 3], [1, 0, np.nan, np.nan], [1, 1, 2, 3]])
    imputed_rows = np.float32([[5, 1, 2, 3], [1, 0, -1, 0], [1, 1, 2, 3]])
    np.testing.assert_array_equal(model(rows), network(imputed_rows))
    assert networks.strip_imputation(model) is model.layers[-1]
    assert networks.strip_imputation(network) is network


def build_branched_model(swap=False):
    keras.utils.set_random_seed(0)
    inputs = keras.Input((4,))
    branches = [layers.Dense(4)(inputs), networks.build("mlp", IMAGES[:, 0, :4, 0], 4)(inputs)]
    return keras.Model(inputs, layers.Subtract()(branches[::-1] if swap else branches))


@pytest.mark.parametrize(
    "build_model",
    [
        build_mlp,
        lambda: build_mlp(has_input=False),
        build_imputed_mlp,
        build_branched_model,
        lambda: networks.build("wrn-10-1", IMAGES, 3, "zca"),
    ],
)
def test_the_fingerprint_survives_saving_and_rebuilding(build_model, tmp_path):
    model = build_model()
    model.compile("adam", "mse")
    model.save(tmp_path / "m.keras")
    rebuilt = build_model()  # Its layers have other automatic names.
    rebuilt.set_weights(model.get_weights())
    models = model, rebuilt, networks.load(tmp_path / "m.keras")
    assert len(set(map(networks.compute_fingerprint, models))) == 1


class Scaled(keras.Model):
    def __init__(self, activation="relu", factor=1.0):
        super().__init__()
        self.body, self.factor = build_mlp(activation), factor

    def call(self, x):
        return self.factor * self.body(x)


class Negated(Scaled):
    def call(self, x):
        return -self.body(x)


def test_the_fingerprint_covers_the_weights_and_the_architecture():
    models = [build_mlp(), build_mlp("tanh"), Scaled(), Scaled("tanh"), Scaled(factor=2.0)]
    models += [Negated(), build_imputed_mlp()]
    fingerprints = [networks.compute_fingerprint(model) for model in models]
    digest = hashlib.sha256(b"".join(w.tobytes() for w in models[0].get_weights())).hexdigest()
    assert {fingerprint.split(":")[0] for fingerprint in fingerprints} == {digest}
    assert len(set(fingerprints)) == len(models)
    assert networks.compute_fingerprint(build_mlp(name="relu")) == fingerprints[0]
    assert networks.compute_fingerprint(Scaled()) == fingerprints[2]
    with networks.preserve_weights(models[0]):
        models[0].weights[1].assign_add(np.ones(3, np.float32))
        assert networks.compute_fingerprint(models[0]) != fingerprints[0]
    assert networks.compute_fingerprint(models[0]) == fingerprints[0]
