import pickle
import runpy
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tfrobust import InputError, Linf, networks
from tfrobust.attacks import surrogates
from tfrobust.bounds import Verifier
from tfrobust.models import formats
from tfrobust.models.standardized import add_standardization

X = np.random.default_rng(0).random((4, 6, 2), np.float32)
CUSTOM_SOURCE = """
import pathlib
import keras

pathlib.Path("imported").touch()

class Shift(keras.Layer):
    def call(self, x):
        return x + 1

def cube(x):
    return x**3
"""


def build_network(*hidden_layers, activation=None):
    keras.utils.set_random_seed(0)
    head = [layers.Flatten(), layers.Dense(3, activation)]
    return keras.Sequential([keras.Input(X.shape[1:]), *hidden_layers, *head])


def compute_gradient(model, uses_tape):
    @tf.function(autograph=False)
    def differentiate(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            logits = networks.OutputFormat(3, True).to_logits(model(x))
            margin = logits[:, 0] - logits[:, 1]
        return tape.gradient(margin, x) if uses_tape else tf.gradients(margin, x)[0]

    return differentiate(X)


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("path", [Path("model.h5"), Path("model.keras")])
@pytest.mark.parametrize("function", [lambda x: tf.square(x), keras.ops.square])
def test_a_nested_lambda_is_refused_before_keras_reads_it(path, function, monkeypatch):
    inner = keras.Sequential([keras.Input(X.shape[1:]), layers.Lambda(function)])
    (network := build_network(inner)).save(path)
    np.testing.assert_allclose(formats.load_any_model(path, True)(X), network(X))
    monkeypatch.setattr(keras.saving, "load_model", lambda *_, **__: pytest.fail("It was loaded."))
    with pytest.raises(InputError, match=r"Lambda.*--trust_model_code"):
        formats.load_any_model(path)


@pytest.mark.parametrize("name", ["definitions.h5", "named_module.keras"])
def test_custom_objects_are_imported_only_with_trust(name):
    module_name = "definitions" if name.endswith(".h5") else "vendor_layers"
    Path(f"{module_name}.py").write_text(CUSTOM_SOURCE)
    definitions = runpy.run_path(f"{module_name}.py", run_name=module_name)
    network = build_network(definitions["Shift"](), activation=definitions["cube"])
    network.save(name)
    Path("imported").unlink()
    with pytest.raises(InputError, match="--trust_model_code"):
        formats.load_any_model(Path(name))
    assert not Path("imported").exists()
    np.testing.assert_allclose(formats.load_any_model(Path(name), True)(X), network(X))


def test_a_pickle_is_read_only_with_trust():
    class Marker:
        def __reduce__(self):
            return Path.touch, (Path("unpickled"),)

    Path("model.pkl").write_bytes(pickle.dumps(Marker()))
    with pytest.raises(InputError, match=r"a pickle.*--trust_model_code"):
        formats.load_any_model(Path("model.pkl"))
    assert not Path("unpickled").exists()
    with pytest.raises(InputError, match="no predict_proba"):
        formats.load_any_model(Path("model.pkl"), True)
    assert Path("unpickled").exists()


def test_unusable_h5_files_name_the_cause():
    build_network(layers.LayerNormalization([1, 2], center=False, scale=False)).save("axis.h5")
    build_network().save_weights("only.weights.h5")
    Path("cut.h5").write_bytes(Path("axis.h5").read_bytes()[:900])
    causes = {
        "axis.h5": "axis=.* discards",
        "only.weights.h5": "architecture",
        "cut.h5": "truncated",
    }
    for name, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            formats.load_any_model(Path(name))


@pytest.mark.parametrize("is_recurrent", [False, True])
def test_a_saved_model_has_the_gradients_of_its_network(is_recurrent):
    # The softmax saturates without a loop, so the gradient must come from the logits.
    hidden_layer = layers.SimpleRNN(2) if is_recurrent else layers.Rescaling(1e4)
    network = build_network(hidden_layer, layers.Dense(600, "silu"), activation="softmax")
    network.export("served", verbose=False)
    with pytest.raises(InputError, match=r"a SavedModel.*--trust_model_code"):
        formats.load_any_model(Path("served"))
    loaded = formats.load_any_model(Path("served"), True)
    expected = compute_gradient(network, uses_tape=True)
    for uses_tape in (False, True):
        tolerance = 1e-4 * np.abs(expected).max()
        np.testing.assert_allclose(compute_gradient(loaded, uses_tape), expected, atol=tolerance)


def save_signature(function, spec, weight=1.0):
    module = tf.Module()
    module.weight = tf.Variable(weight)
    signature = tf.function(lambda x: function(x * module.weight), [spec], autograph=False)
    tf.saved_model.save(module, "served", {"classify": signature})
    return formats.load_any_model(Path("served"), True)


def test_a_plain_signature_shows_its_step_functions_and_has_an_identity():
    def classify(x):
        return {"embedding": x * 0, "logits": tf.round(x), "label": tf.argmax(x, 1)}

    first, second = (save_signature(classify, tf.TensorSpec([None, 2]), w) for w in (1.0, 2.0))
    trace = tf.function(second, autograph=False).get_concrete_function(tf.TensorSpec([None, 2]))
    assert trace(tf.constant([[0.4, 1.1]])).numpy().tolist() == [[1, 2]]
    assert surrogates.has_step_functions(trace.graph)
    assert networks.compute_fingerprint(first) != networks.compute_fingerprint(second)
    with pytest.raises(InputError, match=r"the shape \(None, \.\.\.\)"):
        save_signature(classify, tf.TensorSpec([1, 2]))


def test_standardization_is_by_channel_and_verifiable():
    network = build_network()
    standardized = add_standardization(network, [0.2, 0.6], [0.5])
    np.testing.assert_allclose(standardized(X), network((X - [0.2, 0.6]) / 0.5), atol=1e-5)
    labels = np.argmax(standardized(X), 1)
    assert Verifier(standardized).verify(X, labels, Linf(1e-4)).all()
    with pytest.raises(InputError, match=r"--input_mean.*2 channels"):
        add_standardization(network, [0.2, 0.6, 0.1], [1.0])
    with pytest.raises(InputError, match="--input_std must be positive"):
        add_standardization(network, [0.0], [0.0])
