import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers

import tfrobust
from tfrobust.kernels import winograd
from tfrobust.networks.outputs import call_model

RNG = np.random.default_rng(0)


def assert_close(actual, expected, tolerance):
    for a, b in zip(actual, expected, strict=True):
        a, b = (np.asarray(values).astype(np.float32) for values in (a, b))
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b).max())


def compute_outputs_and_gradients(function, x, weights):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.cast(function(x), tf.float32)
        weighted_outputs = y * tf.sin(
            tf.reshape(tf.range(tf.size(y), dtype=tf.float32), tf.shape(y))
        )
    return [y, *tape.gradient(weighted_outputs, [x, *weights])]


def run_eager_and_traced(layer, shape, training=False):
    """Returns outputs, gradients and final weights in both modes, and the trace's op types."""
    network = keras.Sequential([keras.Input(shape[1:]), layer])
    initial_weights = [w + RNG.uniform(0, 0.1, w.shape) for w in network.get_weights()]
    x = tf.constant(RNG.normal(1, 2, shape), tf.float32)

    def run_network(x):
        return compute_outputs_and_gradients(
            lambda x: call_model(network, x, training), x, network.trainable_weights
        )

    spec = tf.TensorSpec([None, *shape[1:]])
    traced, results = tf.function(run_network, autograph=False).get_concrete_function(spec), []
    for function in (run_network, traced):
        network.set_weights(initial_weights)
        results.append(function(x) + network.get_weights())
    assert not {"call", "convolution_op"} & set(vars(layer))
    graph = traced.graph.as_graph_def()
    bodies = [graph.node, *(function.node_def for function in graph.library.function)]
    return *results, {node.op for body in bodies for node in body}


@settings(max_examples=15)
@given(
    image_size=st.tuples(st.integers(7, 32), st.integers(7, 32)),
    taps=st.sampled_from([3, 5, 7]),
    padding=st.sampled_from(["same", "valid"]),
)
def test_winograd_convolution_equals_conv2d(image_size, taps, padding):
    rng = np.random.default_rng(0)
    x = tf.constant(rng.normal(size=(2, *image_size, 3)), tf.float32)
    kernel = tf.Variable(rng.normal(size=(taps, taps, 3, 4)), dtype=tf.float32)
    assert_close(
        compute_outputs_and_gradients(lambda x: winograd.convolve(x, kernel, padding), x, [kernel]),
        compute_outputs_and_gradients(
            lambda x: tf.nn.conv2d(x, kernel, 1, padding.upper()), x, [kernel]
        ),
        1e-4,
    )


class CustomConv2D(layers.Conv2D):
    def convolution_op(self, inputs, kernel):
        return super().convolution_op(inputs, 2 * kernel)


@pytest.mark.parametrize(
    ("create_layer", "shape", "is_replaced"),
    [
        (lambda: layers.Conv2D(128, 3, padding="same"), (2, 12, 12, 128), True),
        (lambda: layers.Conv2D(64, 5, padding="same", activation="elu"), (16, 14, 14, 32), True),
        (lambda: layers.Conv2D(64, 5, padding="same"), (2, 14, 14, 32), True),
        (lambda: layers.Conv2D(32, 3, padding="same"), (2, 8, 8, 32), False),
        (lambda: layers.Conv2D(128, 3, padding="same"), (2, 2, 2, 128), False),
        (lambda: layers.Conv2D(128, 3, 2, "same"), (2, 8, 8, 128), False),
        (lambda: layers.Conv2D(128, 4, padding="same"), (2, 8, 8, 128), False),
        (lambda: layers.Conv2D(128, (3, 5), padding="same"), (2, 8, 8, 128), False),
        (lambda: layers.Conv2D(128, 3, padding="same", dilation_rate=2), (2, 8, 8, 128), False),
        (lambda: layers.Conv2D(128, 3, 1, "same", dtype="mixed_bfloat16"), (2, 8, 8, 128), False),
        (lambda: CustomConv2D(128, 3, padding="same"), (2, 8, 8, 128), False),
    ],
)
def test_a_convolution_uses_winograd_where_it_is_faster(create_layer, shape, is_replaced):
    expected, actual, ops = run_eager_and_traced(create_layer(), shape)
    assert_close(actual, expected, 1e-4 if is_replaced else 0.02)
    assert ("BatchMatMulV2" in ops) == is_replaced


def test_bpda_gives_the_same_verdicts_with_and_without_winograd(monkeypatch):
    def compute_verdicts():
        keras.utils.set_random_seed(0)
        rounding = layers.Lambda(lambda x: tf.round(16 * x) / 16)
        body = [layers.Conv2D(32, 1, activation="tanh"), layers.Conv2D(32, 7, padding="same")]
        top = [layers.Flatten(), layers.Dense(3)]
        model = keras.Sequential([keras.Input((12, 12, 1)), rounding, *body, *top])
        x = np.random.default_rng(0).random((24, 12, 12, 1), np.float32)
        threat = tfrobust.Linf(0.01)
        return tfrobust.evaluate(model, x, threat, "bpda-5", radii=(), self_check=False).verdicts

    assert (
        winograd.get_min_batch_size(tf.zeros([1, 12, 12, 32]), tf.zeros([7, 7, 32, 32]), "same")
        == 16
    )
    actual = compute_verdicts()
    monkeypatch.setattr(winograd, "get_min_batch_size", lambda *_: None)
    assert 0 < actual.stable.mean() < 1
    np.testing.assert_array_equal(actual.stable, compute_verdicts().stable)


@pytest.mark.parametrize(
    ("options", "training", "is_replaced"),
    [
        ({"momentum": 0.5, "epsilon": 0.1}, True, True),
        ({"dtype": "mixed_bfloat16"}, True, True),
        ({"dtype": "mixed_bfloat16"}, False, True),
        ({"dtype": "mixed_float16", "trainable": False}, True, True),
        ({}, False, False),
        ({"scale": False}, True, False),
        ({"axis": 1}, True, False),
        ({"renorm": True}, True, False),
    ],
)
def test_fused_batch_norm_equals_keras(options, training, is_replaced):
    norm = layers.BatchNormalization(**options)
    expected, actual, ops = run_eager_and_traced(norm, (2, 3, 2, 4), training)
    assert_close(actual, expected, 0.02 if "dtype" in options else 1e-5)
    assert ("FusedBatchNormV3" in ops) == is_replaced


@pytest.mark.parametrize(
    ("options", "is_folded"),
    [
        ({"use_bias": False, "strides": 2, "padding": "same"}, True),
        ({"use_bias": False, "dilation_rate": 2}, False),
        ({"use_bias": True}, False),
    ],
)
def test_batch_norm_in_inference_is_folded_into_a_convolution(options, is_folded):
    stack = [layers.Conv2D(4, 2, **options), layers.BatchNormalization(epsilon=0.1)]
    network = keras.Sequential([keras.Input((5, 6, 3)), *stack])
    expected, actual, _ = run_eager_and_traced(network, (2, 5, 6, 3), training=False)
    assert_close(actual, expected, 1e-5)
    trace = tf.function(lambda x: call_model(network, x), autograph=False)
    graph = trace.get_concrete_function(tf.TensorSpec([None, 5, 6, 3])).graph
    bias_add = graph.outputs[0].op.inputs[0].op
    assert (bias_add.inputs[0].op.type == "Conv2D") == is_folded


@pytest.mark.parametrize("invert", [False, True])
def test_normalization_of_channels_equals_keras(invert):
    layer = layers.Normalization(mean=[0.1, 0.5, -1.0], variance=[4.0, 0.01, 1.0], invert=invert)
    expected, actual, ops = run_eager_and_traced(layer, (2, 4, 5, 3))
    assert_close(actual, expected, 1e-6)
    assert ("BroadcastTo" in ops) != invert


def test_the_switch_disables_the_layer_kernels(monkeypatch):
    monkeypatch.setenv("TFROBUST_CPU_KERNELS", "0")
    *_, ops = run_eager_and_traced(layers.BatchNormalization(), (2, 3, 2, 4), training=True)
    assert "FusedBatchNormV3" not in ops


def test_a_failed_trace_restores_the_layers():
    network = keras.Sequential([keras.Input((8, 8, 1)), layers.Conv2D(2, 3)])
    with pytest.raises(ValueError, match="shape"):
        tf.function(lambda x: call_model(network, x), autograph=False)(tf.zeros([2, 8, 8, 3]))
    assert "convolution_op" not in vars(network.layers[0])


def test_a_training_step_with_cpu_kernels_equals_the_eager_step(digits):
    def train_weights(eager):
        keras.utils.set_random_seed(0)
        stack = [keras.Input((8, 8, 1))]
        for _ in range(2):
            stack += [layers.Conv2D(128, 3, padding="same", use_bias=False)]
            stack += [layers.BatchNormalization(momentum=0.5), layers.Activation("tanh")]
        network = keras.Sequential([*stack, layers.GlobalAveragePooling2D(), layers.Dense(10)])
        method = tfrobust.methods.Wrm(tfrobust.Wasserstein(1.0), attack_steps=2)
        model = tfrobust.RobustModel(network, method, precision="float32")
        model.compile(keras.optimizers.SGD(0.1), run_eagerly=eager)
        model.fit(tfrobust.data.mix(digits, None, (8, 0)), steps_per_epoch=2, verbose=0)
        return network.get_weights()

    assert_close(train_weights(eager=False), train_weights(eager=True), 1e-3)
