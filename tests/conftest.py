import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Each core has a pytest worker, so further threads would only spin.
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["HF_HUB_OFFLINE"] = "1"

import tfrobust  # noqa: I001  (It sets TensorFlow's defaults, so it comes first.)
import hypothesis
import keras
import numpy as np
import pytest
import tensorflow as tf
from sklearn.datasets import load_digits

from tfrobust import cli

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 4
)
tf.get_logger().setLevel("ERROR")
hypothesis.settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=25, database=None
)
hypothesis.settings.load_profile("quick")


@pytest.fixture(scope="session")
def digits():
    data = load_digits()
    return (data.images[..., None] / 16).astype(np.float32), data.target.astype(np.int32)


@pytest.fixture(scope="session")
def build_test_network():
    """Builds a seeded, smooth network for 8×8 images, with `extra` layers before the last."""

    def build_network(*extra, classes=10, activation=None, shape=(8, 8, 1)):
        keras.utils.set_random_seed(0)
        hidden = [keras.layers.Flatten(), keras.layers.Dense(16, "tanh"), *extra]
        return keras.Sequential(
            [keras.Input(shape), *hidden, keras.layers.Dense(classes, activation)]
        )

    return build_network


@pytest.fixture(scope="session")
def trained_network(digits):
    """An undefended classifier of the digits. Tests must leave it unchanged."""
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Flatten(), keras.layers.Dense(32, "relu"), keras.layers.Dense(10)]
    network = keras.Sequential([keras.Input((8, 8, 1)), *layers])
    model = tfrobust.RobustModel(network, tfrobust.methods.Supervised(), precision="float32")
    model.compile(keras.optimizers.Adam(0.01))
    model.fit(tfrobust.data.mix(digits), steps_per_epoch=300, verbose=0)
    return network


@pytest.fixture(scope="session")
def run_train_steps():
    """Takes SGD steps by a method, and returns the logs and all weights as one vector."""

    def run_steps(
        network, method, labeled, unlabeled=None, sizes=(6, 9), steps=1, optimizer=None, **options
    ):
        jit_compile = options.pop("jit_compile", False)
        model = tfrobust.RobustModel(network, method, **{"precision": "float32", **options})
        model.compile(optimizer or keras.optimizers.SGD(1.0), jit_compile=jit_compile)
        batches = tfrobust.data.mix(labeled, unlabeled, sizes)
        history = model.fit(batches, steps_per_epoch=steps, verbose=0).history
        weights = np.concatenate([w.ravel() for w in network.get_weights()])
        return {name: values[0] for name, values in history.items()}, weights

    return run_steps


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsys):
    """Runs a command line in a temporary directory, and returns its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run_line(line, *arguments):
        capsys.readouterr()
        status = cli.run_command([*line.split(), *map(str, arguments)])
        return status, *capsys.readouterr()

    return run_line


@pytest.fixture(scope="session")
def load_weights():
    """Returns the weights of a run directory's model as one vector."""

    def load_vector(run_directory):
        model = keras.models.load_model(os.path.join(run_directory, "model.keras"))
        return np.concatenate([weight.ravel() for weight in model.get_weights()])

    return load_vector
