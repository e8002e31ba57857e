import keras
import numpy as np
import pytest
import tensorflow as tf

from tfrobust import InputError, Linf, RobustModel, data, methods, networks
from tfrobust.training import optimizers

PASS = methods.Pass(Linf(0.1), attack_steps=2)


def test_fit_supports_callbacks_and_validation_with_one_trace(digits, build_test_network, tmp_path):
    x, y = digits
    model = RobustModel(build_test_network(), PASS, ramp_steps=20)
    model.compile(optimizer=keras.optimizers.Adam(0.02))
    history = model.fit(
        data.mix((x[:100], y[:100]), x[100:1500], batch_sizes=(25, 31)),
        steps_per_epoch=40,
        epochs=3,
        validation_data=(x[1500:], y[1500:]),
        callbacks=[
            keras.callbacks.TensorBoard(tmp_path),
            keras.callbacks.EarlyStopping("val_loss", patience=5),
        ],
        verbose=0,
    ).history
    assert 0.2 < history["val_robust_accuracy"][-1] < history["val_accuracy"][-1]
    assert history["loss"][-1] < history["loss"][0]
    assert model.compiled_step.experimental_get_tracing_count() == 1
    assert list(tmp_path.glob("validation/events*"))


def compile_model(network, **options):
    model = RobustModel(network, PASS, precision="float32", **options)
    model.compile(keras.optimizers.SGD(0.1), jit_compile=False)
    return model


def test_a_second_fit_continues_with_the_next_batch(digits, build_test_network):
    once, twice, batches = (
        compile_model(build_test_network()),
        compile_model(build_test_network()),
        data.mix(digits, digits[0], (4, 4)),
    )
    once.fit(batches, steps_per_epoch=2, epochs=2, verbose=0)
    for _ in range(2):
        twice.fit(batches, steps_per_epoch=2, verbose=0)
    np.testing.assert_array_equal(twice.get_weights()[0], once.get_weights()[0])
    twice.fit(batches.take(2), epochs=2, verbose=0)
    assert twice.state.step == 8


def test_keras_checkpoints_store_the_network_and_backups_store_the_step(
    digits, build_test_network, tmp_path
):
    def interrupt(epoch, logs):
        if epoch == 1:
            raise KeyboardInterrupt

    def run_fit(model, *extra_callbacks):
        checkpoint = keras.callbacks.ModelCheckpoint(tmp_path / "m.keras")
        callbacks = [
            checkpoint,
            keras.callbacks.BackupAndRestore(tmp_path / "backup"),
            *extra_callbacks,
        ]
        model.fit(data.mix(digits), steps_per_epoch=3, epochs=2, callbacks=callbacks, verbose=0)

    with pytest.raises(KeyboardInterrupt):
        run_fit(
            compile_model(build_test_network(), averaging=0.9),
            keras.callbacks.LambdaCallback(on_epoch_begin=interrupt),
        )
    resumed = compile_model(build_test_network(), averaging=0.9)
    run_fit(resumed)
    assert resumed.state.step == 6
    saved = networks.load(tmp_path / "m.keras")
    np.testing.assert_array_equal(saved(digits[0][:4]), resumed.network(digits[0][:4]))


def test_a_teacher_may_output_probabilities(
    digits, build_test_network, trained_network, run_train_steps
):
    a, b = (
        run_train_steps(
            build_test_network(),
            methods.SelfTraining(Linf(0.1), teacher=teacher),
            digits,
            digits[0],
        )[1]
        for teacher in (trained_network, lambda x: 0.5 * (2 * tf.nn.softmax(trained_network(x))))
    )
    np.testing.assert_allclose(a, b, atol=1e-5)


def test_no_thread_prefetches_batches(digits):
    def list_threaded_ops(dataset):
        graph = tf.compat.v1.GraphDef.FromString(dataset._as_serialized_graph().numpy())
        return [node.op for node in graph.node if node.op.startswith(("Prefetch", "Parallel"))]

    batches = data.mix(digits, digits[0])
    assert batches.options().autotune.enabled is False  # Autotuning would inject a prefetch.
    assert list_threaded_ops(batches) == []
    assert list_threaded_ops(batches.prefetch(1)) == ["PrefetchDataset"]


def test_data_sets_uint8_and_one_hot_labels_train_as_arrays_do(
    digits, build_test_network, run_train_steps
):
    pixels, y = np.uint8(digits[0][:15] * 255), digits[1][:6]
    from_slices = tf.data.Dataset.from_tensor_slices
    method = methods.PseudoLabel()
    _, expected = run_train_steps(
        build_test_network(), method, (pixels[:6] / 255, y), pixels[6:] / 255
    )
    _, actual = run_train_steps(
        build_test_network(),
        method,
        from_slices((pixels[:6], np.eye(10)[y])).batch(4),
        from_slices(pixels[6:]),
    )
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_a_softmax_network_trains_as_its_logits_do(digits, build_test_network, run_train_steps):
    a, b = (
        run_train_steps(build_test_network(activation=activation), PASS, digits, digits[0])[1]
        for activation in (None, "softmax")
    )
    np.testing.assert_allclose(a, b, atol=1e-6)


def test_a_sigmoid_network_trains_as_its_logit_does(digits, build_test_network, run_train_steps):
    labeled = digits[0], digits[1] % 2
    a, b = (
        run_train_steps(
            build_test_network(classes=1, activation=activation), PASS, labeled, digits[0]
        )[1]
        for activation in (None, "sigmoid")
    )
    np.testing.assert_allclose(a, b, atol=1e-6)


def test_regularisers_add_to_the_loss_and_frozen_layers_are_unchanged(
    digits, build_test_network, run_train_steps
):
    def build_network(penalty):
        regularised_layer = keras.layers.Dense(8, kernel_regularizer=keras.regularizers.L2(penalty))
        return build_test_network(
            keras.layers.Dense(8, trainable=False, name="frozen"), regularised_layer
        ), regularised_layer

    model, regularised_layer = build_network(0.1)
    frozen, kernel = model.get_layer("frozen").get_weights()[0], regularised_layer.get_weights()[0]
    logs, _ = run_train_steps(model, methods.Supervised(), digits)
    assert logs["loss"] - logs["labeled"] == pytest.approx(0.1 * np.sum(kernel**2), rel=1e-4)
    np.testing.assert_array_equal(model.get_layer("frozen").get_weights()[0], frozen)


def test_only_the_training_pass_updates_batchnorm(digits, build_test_network, run_train_steps):
    network = build_test_network(keras.layers.BatchNormalization(momentum=0.5))
    x, y = digits[0][:6], digits[1][:6]
    hidden = network.layers[1](x.reshape(6, -1)).numpy()
    run_train_steps(network, methods.Pgd(Linf(0.0)), (x, y))
    np.testing.assert_allclose(network.layers[2].moving_mean.numpy(), hidden.mean(0) / 2, atol=1e-6)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_is_near_float32_and_leaves_the_network_float32(
    precision, digits, build_test_network, run_train_steps
):
    network = build_test_network()
    _, half_weights = run_train_steps(network, methods.Supervised(), digits, precision=precision)
    _, float32_weights = run_train_steps(build_test_network(), methods.Supervised(), digits)
    assert 0 < np.abs(half_weights - float32_weights).max() < 0.02
    assert {layer.dtype_policy.name for layer in network.layers} == {"float32"}


def test_xla_gives_the_graphs_update(digits, build_test_network, run_train_steps):
    a, b = (
        run_train_steps(
            build_test_network(), methods.PseudoLabel(), digits, digits[0], jit_compile=x
        )[1]
        for x in (False, True)
    )
    np.testing.assert_allclose(a, b, atol=1e-5)


def test_the_ramp_scales_the_radius(digits, build_test_network, run_train_steps):
    _, ramped = run_train_steps(build_test_network(), methods.Pgd(Linf(0.4)), digits, ramp_steps=4)
    np.testing.assert_allclose(
        ramped, run_train_steps(build_test_network(), methods.Pgd(Linf(0.1)), digits)[1], atol=1e-6
    )


def test_invalid_input_is_refused_with_its_fix(digits, build_test_network, run_train_steps):
    x, y = digits
    with pytest.raises(InputError, match="bounds"):
        run_train_steps(build_test_network(), PASS, (x * 255, y))
    with pytest.raises(InputError, match="network has 3 classes"):
        run_train_steps(build_test_network(classes=3), PASS, digits)
    with pytest.raises(InputError, match="float32"):
        RobustModel(build_test_network(), methods.Vat(Linf(0.1)), precision="bfloat16")
    model = RobustModel(build_test_network(), PASS)
    with pytest.raises(InputError, match="compile"):
        model.fit(data.mix(digits), steps_per_epoch=1)
    with pytest.raises(InputError, match="an instance such as"):
        RobustModel(build_test_network(), methods.Pass)
    model.compile()
    with pytest.raises(InputError, match="repeat its examples"):
        model.fit(data.mix(digits), steps_per_epoch=1, class_weight={0: 2.0})
    with pytest.raises(InputError, match="validation_steps"):
        model.evaluate(tf.data.Dataset.from_tensor_slices(digits).batch(4).repeat())
    with pytest.raises(InputError, match="teacher has 3 classes"):
        run_train_steps(
            build_test_network(),
            methods.SelfTraining(Linf(0.1), teacher=build_test_network(classes=3)),
            digits,
            x,
        )
    with pytest.raises(InputError, match="steps_per_epoch"):
        model.fit(data.mix(digits))
    with pytest.raises(InputError, match="mix"):
        model.fit(x, y)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("step", [1, 0.1, 0.01]), ("linear", [1, 1, 0.5]), ("cosine", [0.9755, 0.5, 0.0245])],
)
def test_schedules_give_the_expected_rates(schedule, rates):
    optimizer = optimizers.create_optimizer("sgd", 1.0, 0.0, schedule, 100, (0.4, 0.8))
    for step, rate in zip((10, 50, 90), rates, strict=True):
        optimizer.iterations.assign(step)
        assert float(optimizer.learning_rate) == pytest.approx(rate, abs=1e-4)


def test_fit_skips_the_symbolic_build_of_keras(
    digits, build_test_network, run_train_steps, monkeypatch
):
    """Keras's symbolic build fails in a cluster, and a private override prevents it."""
    calls = []
    monkeypatch.setattr(keras.Model, "_symbolic_build", lambda *_, **__: calls.append(1))
    devices = ["CPU:0", "CPU:1"]
    with tf.distribute.MirroredStrategy(devices, tf.distribute.ReductionToOneDevice()).scope():
        run_train_steps(build_test_network(), methods.Supervised(), digits)
        assert not calls
        monkeypatch.delattr(RobustModel, "_maybe_symbolic_build")
        run_train_steps(build_test_network(), methods.Supervised(), digits)
    assert calls
