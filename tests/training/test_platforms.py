"""The choice of XLA and TF32. A patched `hardware.has_gpu` forces the GPU branches."""

import importlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tfrobust import Linf, RobustModel, Wasserstein, data, methods, networks
from tfrobust.training.validation import ValidationAttack
from tfrobust.utils import hardware
from tfrobust.utils.layer_utils import supports_xla

BALL = Linf(0.1)


@pytest.fixture
def force_gpu(monkeypatch):
    monkeypatch.setattr(hardware, "has_gpu", lambda: True)


def build_network(*first_layers):
    return keras.Sequential(
        [keras.Input((8, 8, 1)), *first_layers, layers.Flatten(), layers.Dense(10)]
    )


def build_cudnn_layer(layer_class):
    """A recurrent layer opts out of XLA if Keras finds a GPU at its construction."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tf.config, "list_logical_devices", lambda _: ["GPU:0"])
        return layer_class(2)


def prepare_model(network, method, digits, jit_compile="auto"):
    model = RobustModel(network, method, precision="float32")
    model.compile("sgd", jit_compile=jit_compile)
    batches = data.mix(digits, digits[0] if method.uses_unlabeled else None, (4, 4))
    model.prepare(batches)
    return model, batches


def call_numpy(x):
    return tf.ensure_shape(tf.numpy_function(np.copy, [x], x.dtype), x.shape)


class NumpyMethod(methods.Supervised):
    def find_adversarial_inputs(self, network, batch):
        return call_numpy(batch.x)


@pytest.mark.parametrize(
    ("build_layers", "expected"),
    [
        (lambda: [layers.Conv2D(2, 3), layers.BatchNormalization(), layers.Dropout(0.5)], True),
        (lambda: [layers.Reshape((8, 8)), build_cudnn_layer(layers.LSTM)], False),
        (
            lambda: [
                layers.Reshape((8, 8)),
                build_cudnn_layer(lambda n: layers.Bidirectional(layers.GRU(n))),
            ],
            False,
        ),
        (lambda: [layers.Pipeline([layers.RandomRotation(0.1)])], False),
        (lambda: [layers.Resizing(12, 12, "nearest")], False),
        (lambda: [layers.Resizing(12, 12, "bicubic")], False),
        (lambda: [layers.Resizing(4, 4, antialias=True)], False),
    ],
    ids=["stock", "lstm", "bidirectional", "pipeline", "nearest", "bicubic", "antialiased"],
)
def test_supports_xla_checks_nested_layers_and_the_backward_pass(build_layers, expected):
    assert supports_xla(build_network(*build_layers())) == expected


def test_supports_xla_is_false_under_op_determinism(monkeypatch):
    config = importlib.import_module("tensorflow.python.framework.config")
    monkeypatch.setattr(config, "is_op_determinism_enabled", lambda: True)
    assert not supports_xla(build_network())


def test_supports_xla_is_true_under_replicas():
    with tf.distribute.MirroredStrategy(
        ["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice()
    ).scope():
        assert supports_xla(build_network())


@pytest.mark.usefixtures("force_gpu")
def test_a_gpu_trains_and_validates_without_xla_where_it_is_unsupported(digits):
    method = methods.Pgd(BALL, attack_steps=1)
    assert prepare_model(build_network(layers.Conv2D(2, 3)), method, digits)[0].uses_xla
    model, batches = prepare_model(build_network(layers.Resizing(9, 9, "bicubic")), method, digits)
    validation_data = digits[0][:4], digits[1][:4]
    history = model.fit(batches, steps_per_epoch=1, validation_data=validation_data, verbose=0)
    assert not model.uses_xla
    assert np.isfinite(history.history["val_loss"]).all()


@pytest.mark.usefixtures("force_gpu")
def test_a_gpu_validates_a_recurrent_network(digits):
    network = build_network(layers.Reshape((8, 8)), build_cudnn_layer(layers.GRU))
    x, y = digits[0][:4], digits[1][:4]
    metrics = ValidationAttack(network, BALL).run(x, y)
    np.testing.assert_array_equal(metrics.predictions, np.argmax(network(x), 1))


@pytest.mark.usefixtures("force_gpu")
def test_a_gpu_uses_xla_only_if_the_teacher_compiles(digits):
    for first_layer, expected in ((layers.Identity(), True), (layers.Lambda(call_numpy), False)):
        method = methods.SelfTraining(BALL, teacher=build_network(first_layer), attack_steps=1)
        assert prepare_model(build_network(), method, digits)[0].uses_xla == expected


def test_a_cpu_uses_xla_only_for_a_perceptron_and_a_method_that_suits_it(digits):
    def uses_xla(network, method):
        return prepare_model(network, method, digits)[0].uses_xla

    assert uses_xla(build_network(), methods.Pgd(BALL))
    assert not uses_xla(build_network(), methods.Ssdrl(Wasserstein(2.0)))
    assert not uses_xla(build_network(), methods.SelfTraining(BALL, teacher=build_network()))
    assert not uses_xla(build_network(), NumpyMethod())
    assert not uses_xla(build_network(layers.Activation(lambda x: x)), methods.Pgd(BALL))
    assert not uses_xla(networks.build("convnet", digits[0], 10), methods.Pgd(BALL))


def test_jit_compile_true_compiles_the_step(digits):
    model, batches = prepare_model(build_network(), NumpyMethod(), digits, jit_compile=True)
    with pytest.raises(tf.errors.InvalidArgumentError, match="XLA"):
        model.fit(batches, steps_per_epoch=1, verbose=0)


@pytest.mark.parametrize(
    ("method", "expected"), [(methods.Vat(BALL), False), (methods.Supervised(), True)]
)
def test_vat_alone_trains_without_tf32(method, expected, digits):
    is_tf32_enabled, states = tf.config.experimental.tensor_float_32_execution_enabled, []
    model, batches = prepare_model(build_network(), method, digits, jit_compile=False)
    callback = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: states.append(is_tf32_enabled())
    )
    model.fit(batches, steps_per_epoch=1, callbacks=[callback], verbose=0)
    assert states == [expected]
    assert is_tf32_enabled()
