import os
import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import example, given
from hypothesis import strategies as st

from tfrobust import Linf, losses
from tfrobust.networks.outputs import call_model
from tfrobust.threats import ascent


def compute_eager_and_traced_gradients(function, x):
    """Returns the eager tape's gradient, the graph's, and the op types in that graph."""

    def compute_gradient(x):
        return ascent.compute_value_and_gradient(
            lambda x: (tf.sin(call_model(function, x)), ()), x
        ).gradient

    spec = tf.TensorSpec([None, *x.shape[1:]])
    traced = tf.function(compute_gradient, autograph=False).get_concrete_function(spec)
    return compute_gradient(x), traced(x), {op.type for op in traced.graph.get_operations()}


@given(
    image_size=st.tuples(st.integers(16, 23), st.integers(16, 23)),
    size=st.integers(2, 7),
    stride_and_channels=st.sampled_from([(1, 1), (2, 1), (2, 3), (2, 4)]),
    padding=st.sampled_from(["SAME", "VALID"]),
)
@example(image_size=(22, 16), size=7, stride_and_channels=(2, 3), padding="VALID")
def test_the_gradient_by_blocks_equals_the_stock_gradient(
    image_size, size, stride_and_channels, padding
):
    stride, channels = stride_and_channels
    rng = np.random.default_rng(0)
    x = tf.constant(rng.normal(size=(2, *image_size, channels)), tf.float32)
    kernel = np.float32(rng.normal(size=(size, size, channels, 5)) / size)
    expected, actual, ops = compute_eager_and_traced_gradients(
        lambda x: tf.nn.conv2d(x, kernel, stride, padding), x
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert ("DepthToSpace" in ops) == (size > stride)


@pytest.mark.parametrize(
    "create_layer",
    [
        lambda: keras.layers.Conv2D(4, 3, dilation_rate=2),
        lambda: keras.layers.Conv2D(4, (3, 5)),
        lambda: keras.layers.Conv2D(4, 5, strides=3),
        lambda: keras.layers.Conv2D(4, 3, strides=(1, 2)),
        lambda: keras.layers.MaxPooling2D(),
        lambda: (
            lambda x: tf.nn.conv2d(x, tf.ones([3, 3, 1, 2]), 1, [(0, 0), (2, 0), (0, 1), (0, 0)])
        ),
        lambda: lambda x: tf.nn.conv2d(x, x[0, :3, :3, :, None], 1, "SAME"),
    ],
    ids=[
        "dilated",
        "rectangular",
        "stride 3",
        "two strides",
        "pooling",
        "explicit",
        "kernel from input",
    ],
)
def test_other_convolutions_keep_their_gradient(create_layer):
    x = tf.constant(np.random.default_rng(0).normal(size=(2, 18, 18, 1)), tf.float32)
    layer = create_layer()
    layer(x)
    expected, actual, _ = compute_eager_and_traced_gradients(layer, x)
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    assert np.abs(expected).max() > 0.1


def test_the_switch_disables_the_gradient_by_blocks(monkeypatch):
    monkeypatch.setenv("TFROBUST_CPU_KERNELS", "0")
    kernel = tf.ones([3, 3, 1, 2])
    *_, ops = compute_eager_and_traced_gradients(
        lambda x: tf.nn.conv2d(x, kernel, 1, "SAME"), tf.ones([2, 16, 16, 1])
    )
    assert "Conv2DBackpropInput" in ops
    assert "DepthToSpace" not in ops


@pytest.mark.skipif(os.environ.get("TF_ENABLE_ONEDNN_OPTS") != "1", reason="needs oneDNN")
def test_pooling_in_a_loop_gets_onednns_gradient(tmp_path):
    network = keras.Sequential([keras.Input((16, 16, 1))])
    for _ in range(2):
        network.add(keras.layers.Conv2D(4, 3, activation="relu"))
        network.add(keras.layers.MaxPooling2D())
    network.add(keras.layers.Flatten())
    network.add(keras.layers.Dense(2))

    @tf.function(autograph=False)
    def maximize_loss(x):
        region, labels = Linf(0.1).create_region(x), tf.zeros(2, tf.int32)
        return ascent.maximize_in_region(
            lambda x: losses.compute_log_odds(network(x), labels), region, 0 * x, 3
        )

    with tf.profiler.experimental.Profile(str(tmp_path)):
        maximize_loss(tf.ones([2, 16, 16, 1]))
    (profile,) = tmp_path.rglob("*.xplane.pb")
    kernels = set(re.findall(rb":(\w*MaxPoolGrad)", profile.read_bytes()))
    assert kernels == {b"_MklNativeMaxPoolGrad"}


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_the_gradient_by_blocks_works_in_half_precision(precision):
    x = tf.constant(np.random.default_rng(0).normal(size=(2, 16, 16, 1)), tf.float32)
    layer = keras.layers.Conv2D(4, 4, 2, "same", dtype=f"mixed_{precision}")
    layer(x)
    expected, actual, ops = compute_eager_and_traced_gradients(
        lambda x: tf.cast(layer(x), tf.float32), x
    )
    assert "DepthToSpace" in ops
    np.testing.assert_allclose(actual, expected, atol=0.03 * np.abs(expected).max())
