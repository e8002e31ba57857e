"""`RobustModel` under Keras's validation, saving and loading."""

from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from tfrobust import InputError, Linf, RobustModel, data, methods, networks

CLASS_NAMES = np.array(list("abcdefghij"))
from_slices = tf.data.Dataset.from_tensor_slices


def compile_model(network, optimizer="adam", averaging=0.9):
    model = RobustModel(network, methods.Supervised(Linf(0.05)), averaging=averaging)
    model.compile(optimizer, jit_compile=False)
    return model


def get_state(model):
    variables = [*model.network.weights, *model.optimizer.variables, *model.state.variables]
    return [variable.numpy() for variable in variables]


@pytest.fixture(scope="module")
def batches(digits):
    return data.mix((digits[0], CLASS_NAMES[digits[1]]))


@pytest.fixture(scope="module")
def model(batches, build_test_network):
    """Trained on class names. Its learning rate is then zero, so `fit` keeps the weights."""
    model = compile_model(build_test_network(), keras.optimizers.Adam(0.02))
    model.fit(batches, steps_per_epoch=30, verbose=0)
    model.optimizer.learning_rate = 0.0
    return model


@pytest.fixture(scope="module")
def examples(digits, model):
    """Inputs, class indices, and the mask of correct predictions."""
    x, y = digits[0][:100], digits[1][:100]
    correct_mask = np.argmax(model.network(x), 1) == y
    assert 0.5 < correct_mask.mean() < 1
    return x, y, correct_mask


def evaluate_accuracy(model, *args, **kwargs):
    return model.evaluate(*args, return_dict=True, **kwargs)["accuracy"]


@pytest.mark.parametrize(
    "pack",
    [
        lambda x, y: (x, CLASS_NAMES[y]),
        lambda x, y: (x, CLASS_NAMES[y].tolist()),
        lambda x, y: from_slices((x, CLASS_NAMES[y])).batch(32),
        lambda x, y: (x, y),
        lambda x, y: (x, np.eye(10)[y]),
    ],
    ids=["array", "list", "dataset", "indices", "one-hot"],
)
def test_validation_labels_that_lack_a_class_use_the_training_encoder(
    pack, model, batches, examples
):
    x, y, correct_mask = (values[examples[1] != 0] for values in examples)
    history = model.fit(batches, steps_per_epoch=1, validation_data=pack(x, y), verbose=0).history
    assert history["val_accuracy"] == [pytest.approx(correct_mask.mean())]


@pytest.mark.parametrize(("has_names", "missing_label"), [(False, -1), (False, np.nan), (True, "")])
def test_unlabeled_validation_examples_are_skipped(has_names, missing_label, model, examples):
    x, y, _ = examples
    labels = np.where(np.arange(len(y)) % 2, CLASS_NAMES[y] if has_names else y, missing_label)
    assert model.evaluate(x, labels) == model.evaluate(x[1::2], y[1::2])


def test_sample_weights_apply_to_arrays_datasets_and_fit(model, batches, examples):
    x, y, correct_mask = examples
    weights = np.where(correct_mask, 1.0, 3.0)
    expected = pytest.approx(correct_mask.sum() / weights.sum())
    assert evaluate_accuracy(model, x, y, sample_weight=weights) == expected
    assert evaluate_accuracy(model, from_slices((x, y, weights)).batch(32)) == expected
    history = model.fit(batches, steps_per_epoch=1, validation_data=(x, y, weights), verbose=0)
    assert history.history["val_accuracy"] == [expected]


@pytest.mark.parametrize(
    ("labels", "weights", "message"),
    [
        ([10, 1], None, "lacks the class '10'"),
        ([-2, 1], None, "lacks the class '-2'"),
        (["a", "z"], None, "lacks the class 'z'"),
        ([0.05, 0.95], None, "0.05"),
        ([-1, -1], None, "no labeled example"),
        ([0, 1, 2], None, "2 inputs, 3 labels"),
        ([0, 1], [0, 0], "sample_weight"),
        ([0, 1], [1, -1], "sample_weight"),
    ],
)
def test_invalid_validation_data_is_refused_before_any_step(
    labels, weights, message, model, batches, digits
):
    step = int(model.state.step)
    with pytest.raises(InputError, match=message):
        model.evaluate(digits[0][:2], labels, sample_weight=weights)
    with pytest.raises(InputError, match=message):
        model.fit(batches, steps_per_epoch=1, validation_data=(digits[0][:2], labels, weights))
    assert model.state.step == step


def test_fractional_dataset_labels_are_refused(model, digits):
    dataset = from_slices((digits[0], 0.05 + 0.9 * (digits[1] % 2)))
    with pytest.raises(InputError, match="integers"):
        model.fit(data.mix(dataset), steps_per_epoch=1, verbose=0)


def test_an_invalid_label_in_a_later_batch_is_an_input_error(model, digits):
    def shift_labels(index, batch):
        return {**batch, "y": batch["y"] + 10 * tf.cast(index, tf.int32)}

    with pytest.raises(InputError, match="from 0 to 9"):
        model.fit(data.mix(digits).enumerate().map(shift_labels), steps_per_epoch=2, verbose=0)


@pytest.mark.parametrize("name", ["m.keras", "m.weights.h5"])
def test_a_checkpoint_loads_into_the_wrapper_and_the_bare_network(
    name, model, batches, build_test_network, tmp_path
):
    callback = keras.callbacks.ModelCheckpoint(tmp_path / name, save_weights_only="h5" in name)
    model.fit(batches, steps_per_epoch=1, callbacks=[callback], verbose=0)
    uncompiled = RobustModel(build_test_network(), model.method, averaging=0.9)
    for target in (compile_model(build_test_network()), uncompiled, build_test_network()):
        target.load_weights(tmp_path / name)
        np.testing.assert_equal(target.get_weights(), model.network.get_weights())


def test_load_weights_restores_the_step_the_ema_and_the_optimizer(
    model, build_test_network, tmp_path
):
    model.save_weights(tmp_path / "m.weights.h5")
    restored = compile_model(build_test_network())
    restored.load_weights(tmp_path / "m.weights.h5")
    np.testing.assert_equal(get_state(restored), get_state(model))
    with pytest.warns(UserWarning, match="Skipping the stored optimizer"):
        compile_model(build_test_network(), "sgd").load_weights(tmp_path / "m.weights.h5")


def test_loading_bare_weights_resets_the_ema(model, batches, build_test_network, tmp_path):
    model.save(tmp_path / "m.keras")
    restored = compile_model(build_test_network())
    restored.prepare(batches)
    restored.load_weights(tmp_path / "m.keras")
    restored.apply_ema_weights()
    np.testing.assert_equal(restored.get_weights(), model.get_weights())


def test_a_weights_file_of_release_0_1_0_loads(build_test_network):
    """That release took 3 steps, assigned sines to the network, and called `save_weights`."""
    restored = compile_model(build_test_network())
    restored.load_weights(Path(__file__).parents[1] / "fixtures/release_0_1_0.weights.h5")
    assert restored.state.step.numpy() == 3
    for weight, average in restored.state.averages:
        expected = np.sin(np.arange(np.prod(weight.shape))).reshape(weight.shape)
        np.testing.assert_allclose(weight.numpy(), expected, atol=1e-6)
        assert np.abs(average.numpy() - expected).max() > 0.5


def test_keras_save_model_stores_the_network(model, digits, tmp_path):
    keras.saving.save_model(model, tmp_path / "m.keras")
    x = digits[0][:4]
    np.testing.assert_array_equal(networks.load(tmp_path / "m.keras")(x), model.network(x))
