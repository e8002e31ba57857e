import json
import sys

import h5py
import keras
import numpy as np
import pytest

from tfrobust import InputError, networks

tf_keras = pytest.importorskip("tf_keras")
layers = tf_keras.layers
X = np.random.default_rng(0).random((3, 6, 6, 2), np.float32)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def save_model(path, transform):
    inputs = tf_keras.Input(X.shape[1:])
    model = tf_keras.Model(inputs, layers.Dense(3)(layers.Flatten()(transform(inputs))))
    model.save(path)
    return model


@pytest.mark.parametrize(
    ("suffix", "transform"),
    [
        ("h5", lambda x: layers.Activation("hard_sigmoid")(x)),
        (
            "h5",
            lambda x: layers.Conv2DTranspose(2, 2, name="a/b")(
                layers.SeparableConv2D(2, 3)(x / 0.5)
            ),
        ),
        (
            "h5",
            lambda x: layers.GRU(2)(
                layers.Reshape((6, 12))(layers.LayerNormalization([1, 2, 3])(x))
            ),
        ),
        ("keras", lambda x: tf_keras.Sequential([layers.DepthwiseConv2D(3)])(x)),
    ],
)
def test_a_file_of_keras_2_keeps_its_function(suffix, transform, tmp_path, monkeypatch):
    expected = save_model(path := tmp_path / f"model.{suffix}", transform)(X)
    np.testing.assert_allclose(networks.load(path)(X), expected, atol=1e-6)
    monkeypatch.setitem(sys.modules, "tf_keras", None)
    with pytest.raises(InputError, match="pip install tf_keras"):
        networks.load(path)


def test_an_op_layer_that_is_no_arithmetic_needs_trust(tmp_path):
    save_model(path := tmp_path / "model.h5", lambda x: x / 0.5)
    with h5py.File(path, "a") as file:
        file.attrs["model_config"] = file.attrs["model_config"].replace(
            '"math.truediv"', json.dumps("io.write_file")
        )
    with pytest.raises(InputError, match=r"tf\.io\.write_file"):
        networks.load(path)


def test_a_compiled_loss_function_is_no_code(tmp_path, build_test_network):
    def compute_loss(labels, logits):
        return logits

    model = build_test_network()
    model.compile(
        keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.1, 9)), compute_loss
    )
    model.save(tmp_path / "model.keras")
    assert len(networks.load(tmp_path / "model.keras").layers) == 3
