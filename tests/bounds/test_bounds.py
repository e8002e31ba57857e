import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tfrobust import L2, Linf, Wasserstein, bounds, networks
from tfrobust.bounds import UnsupportedLayerError, Verifier, crown
from tfrobust.bounds.layers import convert_layer
from tfrobust.utils.errors import InputError

IMAGE_SHAPE = (6, 6, 2)
ACTIVATION_NAMES = [
    "relu",
    "relu6",
    "leaky_relu",
    "sigmoid",
    "tanh",
    "elu",
    "softplus",
    "silu",
    "gelu",
]
# Each maps images to images of 3 channels.
BLOCKS = [
    lambda x: layers.Conv2D(3, 3, 2, "same", activation="silu")(x),
    lambda x: layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(3, 2, padding="same")(x))),
    lambda x: layers.MaxPooling2D(2, 1, "same")(layers.ReLU()(x)),
    lambda x: layers.Add()([x, layers.Conv2D(3, 3, padding="same", activation="relu")(x)]),
    lambda x: layers.AveragePooling2D(2, padding="same")(layers.LeakyReLU(0.2)(x)),
    lambda x: layers.Conv2D(3, 2, dilation_rate=2)(layers.ZeroPadding2D(((2, 0), (1, 1)))(x)),
    lambda x: layers.ReLU(0.5, 0.1)(layers.DepthwiseConv2D(2, padding="same")(x)),
    lambda x: layers.Dense(3, "gelu")(layers.Concatenate()([x, layers.Dropout(0.5)(x)])),
    lambda x: keras.Sequential([layers.Dense(3, "tanh"), layers.Rescaling(-2.0, 0.3)])(x),
    lambda x: (1 - x) / 2 + layers.BatchNormalization(axis=1, scale=False)(x * -0.5),
]
HEADS = [layers.Flatten, layers.GlobalAveragePooling2D, layers.GlobalMaxPooling2D]


def randomize_weights(model, rng):
    for weight in model.weights:
        if "kernel" in weight.name:
            weight.assign(rng.normal(0, 1.5 / np.sqrt(np.prod(weight.shape[:-1])), weight.shape))
        else:
            low = 0.5 if "variance" in weight.name else -1
            weight.assign(rng.uniform(low, 1, weight.shape))
    return model


def build_random_network(seed, rng):
    inputs = keras.Input(IMAGE_SHAPE)
    x = layers.Normalization(mean=[0.4, 0.6], variance=[0.1, 0.5], invert=seed % 4 == 3)(inputs)
    x = layers.Conv2D(3, 3, padding="same")(x)
    for index in (seed % len(BLOCKS), rng.integers(len(BLOCKS))):
        x = BLOCKS[index](x)
    x = layers.Dense(8, ACTIVATION_NAMES[seed % len(ACTIVATION_NAMES)])(HEADS[seed % 3]()(x))
    return randomize_weights(keras.Model(inputs, layers.Dense(4)(x)), rng)


def create_random_threat(ball, epsilon, shape, rng):
    scale = rng.uniform(0.5, 2, shape) * (rng.random(shape) < 0.8)
    return ball(epsilon, scale=scale, bounds=(0.0, rng.uniform(1, 1.2, shape)))


def compute_margin_bounds(model, x, labels, threat):
    """Returns the bounds of intervals, of CROWN on intervals and of CROWN."""
    graph, region = bounds.build_graph(model), threat.create_region(tf.constant(x))
    intervals = bounds.propagate_intervals(graph, region)
    by_intervals = bounds.compute_interval_margins(graph, intervals, labels).numpy()
    by_crown = [crown.compute_crown_margins(graph, region, labels, r) for r in (False, True)]
    return by_intervals, *by_crown


def attack_margins(model, x, labels, threat, step_count=6):
    """Returns the least margin against each class over random starts and PGD from them."""
    rng, class_count, start_count = np.random.default_rng(0), model.output_shape[1], 4
    copy_count = class_count * start_count
    region = threat.create_region(tf.repeat(x, copy_count, 0))
    others = np.tile(np.arange(class_count), len(x) * start_count)
    signs = tf.one_hot(np.repeat(labels, copy_count), class_count) - tf.one_hot(others, class_count)
    delta = region.project(threat.epsilon * rng.normal(size=region.x.shape).astype("f"))
    least = np.inf
    for step in range(step_count):
        with tf.GradientTape() as tape:
            tape.watch(delta)
            margins = tf.reduce_sum(signs * model(region.add_perturbation(delta)), 1)
        least = np.minimum(least, margins)
        direction = region.get_steepest_direction(tape.gradient(margins, delta))
        delta = region.project(delta - 2 * threat.epsilon / (step + 1) * direction)
    return least.reshape(len(x), start_count, class_count).min(1)


@pytest.mark.parametrize("seed", range(len(BLOCKS)))
def test_bounds_are_below_sampled_and_attacked_margins(seed):
    rng = np.random.default_rng(seed)
    model = build_random_network(seed, rng)
    x, labels = rng.random((4, *IMAGE_SHAPE), "f"), rng.integers(4, size=4)
    ball, epsilon = [(Linf, 0.03), (L2, 0.2), (Linf, 0.2), (L2, 0.02)][seed % 4]
    threat = create_random_threat(ball, epsilon, IMAGE_SHAPE, rng)
    attacked = attack_margins(model, x, labels, threat)
    for bound in compute_margin_bounds(model, x, labels, threat):
        assert np.all(np.isfinite(bound) & (bound <= attacked + 1e-5))

    logits = model(x).numpy()
    graph, region = bounds.build_graph(model), ball(0.0).create_region(tf.constant(x))
    np.testing.assert_allclose(
        bounds.propagate_intervals(graph, region)[-1].lower, logits, atol=1e-4
    )
    margins = logits[np.arange(4), labels, None] - logits
    np.testing.assert_allclose(
        crown.compute_crown_margins(graph, region, labels, False), margins, atol=5e-3
    )


@pytest.mark.parametrize(
    "layer", [*map(layers.Activation, ACTIVATION_NAMES), layers.ReLU(1.0, 0.3), layers.LeakyReLU(2)]
)
def test_range_and_relaxation_enclose_activation(layer):
    rng = np.random.default_rng(0)
    lower = rng.normal(0, 3, 500).astype("f")
    upper = lower + (10 ** rng.uniform(-7, 1.3, 500)).astype("f")
    points = np.linspace(lower, upper, 400, dtype="f")
    values, (activation,) = layer(points).numpy(), convert_layer(layer)
    minimum, maximum = activation.compute_range(tf.constant(lower), tf.constant(upper))
    assert np.all((minimum <= values + 1e-5) & (values <= maximum + 1e-5))
    np.testing.assert_allclose(minimum, values.min(0), atol=1e-3)
    below, above = activation.compute_relaxation(tf.constant(lower), tf.constant(upper))
    assert np.all(below.slope * points + below.intercept <= values + 1e-5)
    assert np.all(above.slope * points + above.intercept >= values - 1e-5)


def solve_linear_margin(weights, offset, x, threat):
    """Minimizes weights·x + offset over the region in float64, by bisection on the step size."""
    low, high, scale = threat.limits
    slopes, divisor = weights * scale, np.where(scale > 0, scale, 1)
    box = (low - x) / divisor, (high - x) / divisor
    if threat.norm == "linf":
        return weights @ x + offset + slopes @ np.clip(-threat.epsilon * np.sign(slopes), *box)
    short, long = 0.0, 1e6
    for _ in range(80):
        step = (short + long) / 2
        delta = np.clip(-step * slopes, *box)
        short, long = (step, long) if np.linalg.norm(delta) < threat.epsilon else (short, step)
    return weights @ x + offset + slopes @ delta


@pytest.mark.parametrize(("ball", "epsilon"), [(Linf, 0.2), (L2, 0.6), (L2, 2.0)])
def test_bound_is_exact_on_linear_model(ball, epsilon):
    rng = np.random.default_rng(1)
    stack = [layers.Dense(7), layers.BatchNormalization(), layers.Dense(3)]
    model = randomize_weights(keras.Sequential([keras.Input((12,)), *stack]), rng)
    x, labels = rng.random((5, 12), "f"), rng.integers(3, size=5)
    threat = create_random_threat(ball, epsilon, (12,), rng)
    bias = model(np.zeros((1, 12))).numpy()[0]
    kernel = (model(np.eye(12)).numpy() - bias).T.astype(float)
    expected = [
        [
            solve_linear_margin(kernel[y] - kernel[j], bias[y] - bias[j], row, threat)
            for j in range(3)
        ]
        for row, y in zip(x, labels, strict=True)
    ]
    np.testing.assert_allclose(
        compute_margin_bounds(model, x, labels, threat)[1], expected, atol=5e-4
    )


@pytest.mark.parametrize(
    ("kernel", "bias", "ending"),
    [
        ([[-10, 10]], [5, -5], []),
        ([[-10, 10]], [5, -5], [layers.Softmax()]),
        ([[10]], [-5], []),
        ([[10]], [-5], [layers.Activation("sigmoid")]),
        ([[10]], [-5], [layers.Activation("sigmoid"), layers.Flatten()]),
    ],
)
def test_verify_follows_decision_boundary_of_each_output_format(kernel, bias, ending):
    model = keras.Sequential([keras.Input((1,)), layers.Dense(len(bias)), *ending])
    model.set_weights([np.array(kernel), np.array(bias)])
    x = np.array([[0.2], [0.39], [0.41], [0.59], [0.6], [0.61], [0.9], [0.9]], "f")
    verified = Verifier(model).verify(x, np.array([0, 0, 0, 1, 1, 1, 0, 2]), Linf(0.1))
    assert verified.tolist() == [True, True, False, False, False, True, False, False]


def test_table_network_is_verified_through_imputation():
    x = np.random.default_rng(0).normal(100, 10, (20, 3)).astype("f")
    keras.utils.set_random_seed(0)
    network, threat = networks.build("mlp", x, 2), Linf(0.05, scale=[10, 0, 10], bounds=None)
    labels = network(x).numpy().argmax(1)
    verified = Verifier(networks.add_imputation(network, {0: 100.0}, {})).verify(x, labels, threat)
    robust = attack_margins(network, x, labels, threat)[np.arange(20), 1 - labels] > 0
    assert verified.mean() > 0.5
    assert not np.any(verified & ~robust)


def test_overflow_verifies_nothing():
    hidden = [layers.Dense(2, "relu", kernel_initializer="ones") for _ in range(4)]
    model = keras.Sequential([keras.Input((1,)), *hidden, layers.Dense(2)])
    for layer in hidden:
        layer.kernel.assign(1e15 * layer.kernel)
    model.layers[-1].set_weights([np.array([[0, 1], [0, 1]]), np.array([1, 0])])
    assert not Verifier(model).verify(np.zeros((2, 1), "f"), np.zeros(2, int), Linf(0.1)).any()


def compute_relaxed_margins(weights, x, labels, epsilon):
    """Fast-Lin (Weng et al. 2018) on two hidden layers, in forward mode and differentiable."""
    center, generators = x, epsilon * tf.eye(x.shape[1], batch_shape=[len(x)])
    for kernel, bias in weights[:-1]:
        center, generators = center @ kernel + bias, generators @ kernel
        radius = tf.reduce_sum(tf.abs(generators), 1) + 1e-6
        slope = tf.clip_by_value((center + radius) / (2 * radius), 0, 1)
        error = slope * tf.nn.relu(radius - center) / 2
        center = slope * center + error
        generators = tf.concat([generators * slope[:, None], tf.linalg.diag(error)], 1)
    kernel, bias = weights[-1]
    signs = 2 * labels - 1
    return signs * (center @ kernel + bias) - tf.reduce_sum(tf.abs(generators @ kernel), 1)


def test_crown_verifies_most_robust_examples_after_training_by_linear_relaxation():
    rng = np.random.default_rng(0)
    x = rng.random((300, 4), "f")
    labels = (np.linalg.norm(x - 0.5, axis=1) > 0.56).astype(int)
    keras.utils.set_random_seed(0)
    hidden = [layers.Dense(24, "relu"), layers.Dense(24, "relu")]
    model = keras.Sequential([keras.Input((4,)), layers.Rescaling(4, -2), *hidden, layers.Dense(1)])
    weights = [(layer.kernel.value, layer.bias.value) for layer in model.layers[1:]]
    optimizer, threat = keras.optimizers.Adam(0.02), Linf(0.03, bounds=None)

    @tf.function(autograph=False)
    def train_step():
        with tf.GradientTape() as tape:
            margins = compute_relaxed_margins(weights, 4 * x - 2, labels[:, None], 4 * 0.03)
            loss = tf.reduce_mean(tf.nn.softplus(-margins))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    for _ in range(120):
        train_step()
    two_logits = keras.Model(
        model.inputs[0], layers.Concatenate()([model.outputs[0] * 0, model.outputs[0]])
    )
    robust = attack_margins(two_logits, x, labels, threat)[np.arange(300), 1 - labels] > 0
    verified = Verifier(model).verify(x, labels, threat)
    by_intervals = (
        compute_margin_bounds(model, x, labels, threat)[0][np.arange(300), 1 - labels] > 0
    )
    assert robust.mean() > 0.6
    assert not np.any(verified & ~robust)
    assert verified.sum() > 0.9 * robust.sum() > by_intervals.sum()


class ShiftedDense(layers.Dense):
    def call(self, x):
        return super().call(x) + 1


def enable_lora(layer):
    layer.build((None, 4))
    layer.enable_lora(2)
    return layer


def quantize_layer(layer):
    layer.build((None, 4))
    layer.quantize("int8")
    return layer


@pytest.mark.parametrize(
    "apply_layer",
    [
        lambda x: ShiftedDense(4, name="culprit")(x),
        lambda x: layers.LayerNormalization(name="culprit")(x),
        lambda x: layers.Dense(4, tf.sin, name="culprit")(x),
        lambda x: layers.Dense(4, "softmax", name="culprit")(x),
        lambda x: layers.Dense(4, dtype="mixed_bfloat16", name="culprit")(x),
        lambda x: layers.ReLU(threshold=0.5, name="culprit")(x),
        lambda x: layers.Dropout(0.5, name="culprit")(x, training=True),
        lambda x: layers.Multiply(name="culprit")([x, x]),
        lambda x: enable_lora(layers.Dense(4, name="culprit"))(x),
        lambda x: quantize_layer(layers.Dense(4, name="culprit"))(x),
        lambda x: keras.Sequential([layers.Lambda(tf.sin, name="culprit")])(x),
    ],
)
def test_unsupported_layer_is_named(apply_layer):
    inputs = keras.Input((4,))
    model = keras.Model(inputs, layers.Dense(2)(apply_layer(inputs)))
    with pytest.raises(UnsupportedLayerError) as caught:
        Verifier(model)
    assert caught.value.layer_name.startswith("culprit")


def test_unsupported_models_and_threats_are_rejected(trained_network, digits):
    class Negated(keras.Sequential):
        def call(self, x):
            return -super().call(x)

    for model in (Negated([keras.Input((4,)), layers.Dense(2)]), tf.nn.relu):
        with pytest.raises(UnsupportedLayerError):
            Verifier(model)
    with pytest.raises(InputError, match="Linf or L2"):
        Verifier(trained_network).verify(*digits, Wasserstein())


def test_verify_is_independent_of_batching_and_channel_axis(trained_network, digits, monkeypatch):
    x, labels, threat = digits[0][:21], digits[1][:21], Linf(0.06)
    expected = Verifier(trained_network).verify(x, labels, threat)
    assert 0 < expected.mean() < 1
    monkeypatch.setattr(bounds.verifier, "_MAX_BATCH_ELEMENTS", 3000)
    monkeypatch.setattr(crown, "MAX_TENSOR_SIZE", 1)
    assert np.array_equal(Verifier(trained_network).verify(x[..., 0], labels, threat), expected)
