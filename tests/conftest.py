import dataclasses
import gc
import os
import types

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Each core has a pytest worker, so further threads would only spin.
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["HF_HUB_OFFLINE"] = "1"
gc.set_threshold(200_000)  # As in the command.

import tfrobust  # noqa: I001  (It sets TensorFlow's defaults, so it comes first.)
import hypothesis
import keras
import numpy as np
import pytest
import tensorflow as tf
from sklearn.datasets import load_digits

from tfrobust import cli
from tfrobust.evaluation import checks, verification
from tfrobust.experiments import stages
from tfrobust.training import validation

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 4
)
tf.get_logger().setLevel("ERROR")
hypothesis.settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=25, database=None
)
hypothesis.settings.load_profile("quick")
gc.freeze()  # `tune` collects garbage after each trial, which would traverse all imported modules.


@pytest.fixture(scope="session", autouse=True)
def isolate_feature_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


# Most of a test's time is graph tracing. Each `skip_` fixture removes the traces of one step, for
# tests that assert nothing about that step.


@pytest.fixture
def skip_checks(monkeypatch):
    """Skips the checks for gradient masking, whose spot check traces the whole quick suite."""
    monkeypatch.setattr(checks, "run_checks", lambda *_: [])


@pytest.fixture
def skip_verification(monkeypatch):
    """Skips bound propagation, and the attacks on a sample of the verified examples."""
    monkeypatch.setattr(verification, "verify_predictions", lambda *_: verification.Verification())


@pytest.fixture
def skip_validation_attack(monkeypatch):
    """Validation during training classifies PGD's random start, without any ascent."""
    ascent = types.SimpleNamespace(maximize_in_region=lambda loss, region, start, *_: start)
    monkeypatch.setattr(validation, "ascent", ascent)


@pytest.fixture
def skip_extra_attacks(skip_checks, skip_verification, skip_validation_attack):
    """Leaves only the attacks of the training method and of `--attacks`."""


@pytest.fixture
def skip_training(monkeypatch):
    """Every stage takes zero steps, so the network keeps its initial weights."""
    monkeypatch.setattr(stages, "_train_remaining_steps", lambda *_: None)


@pytest.fixture
def set_trial_scores(skip_training, monkeypatch):
    """Returns a setter for the function from a trial's `Plan` to its score. No trial trains."""

    def set_scores(compute_score):
        def score_trial(plan, attacks, result):
            status = "ok" if result.full else "stopped"
            return dataclasses.replace(result, status=status, score=compute_score(plan))

        monkeypatch.setattr("tfrobust.experiments.tuning.trials._score_trial", score_trial)

    return set_scores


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
