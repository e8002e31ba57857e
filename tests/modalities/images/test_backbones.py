import json

import keras
import numpy as np
import pytest
import safetensors.numpy

import tfrobust
from tfrobust import InputError
from tfrobust.methods.self_training import FEATURE_COUNT, FEATURE_LAYER_NAME
from tfrobust.modalities.images import backbones, pretrained

X = np.random.default_rng(0).random((6, 20, 20, 3), np.float32)


def write_resnet(directory, architecture="resnet18"):
    rng, weights = np.random.default_rng(0), {}

    def add_convolution(name, norm_name, size):
        weights[f"{name}.weight"] = rng.normal(0, 0.3, (4, 3 if name == "conv1" else 4, size, size))
        for key in ("weight", "bias", "running_mean", "running_var"):
            weights[f"{norm_name}.{key}"] = rng.uniform(0.5, 1.5, 4)

    add_convolution("conv1", "bn1", 7)
    for block in (f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)):
        for number in (1, 2):
            add_convolution(f"{block}.conv{number}", f"{block}.bn{number}", 3)
        if block.endswith(".0") and block != "layer1.0":
            add_convolution(f"{block}.downsample.0", f"{block}.downsample.1", 1)
    weights = {name: np.float32(values) for name, values in weights.items()}
    safetensors.numpy.save_file(weights, directory / "model.safetensors")
    config = {"architecture": architecture, "pretrained_cfg": {"mean": [0.4] * 3, "std": [0.2] * 3}}
    (directory / "config.json").write_text(json.dumps(config), "utf-8")
    return weights


def test_the_student_starts_with_the_function_of_its_backbone(tmp_path):
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    weights = {name: torch.tensor(values) for name, values in write_resnet(tmp_path).items()}

    def convolve(x, name, norm_name, stride=1):
        kernel = weights[f"{name}.weight"]
        statistics = (
            weights[f"{norm_name}.{k}"] for k in ("running_mean", "running_var", "weight", "bias")
        )
        return functional.batch_norm(
            functional.conv2d(x, kernel, None, stride, kernel.shape[2] // 2), *statistics
        )

    x = (torch.tensor(X).permute(0, 3, 1, 2) - 0.4) / 0.2
    x = functional.max_pool2d(convolve(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for stage, count in enumerate(backbones._BLOCK_COUNTS, 1):
        for block in (f"layer{stage}.{index}" for index in range(count)):
            stride = 1 + (f"{block}.downsample.0.weight" in weights)
            residual = convolve(x, f"{block}.conv1", f"{block}.bn1", stride).relu()
            x = (
                convolve(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
                if stride > 1
                else x
            )
            x = (x + convolve(residual, f"{block}.conv2", f"{block}.bn2")).relu()
    network = backbones.build_backbone_network(tmp_path, X.shape[1:], (-1, 1), 5)
    features = keras.Model(network.input, network.get_layer(FEATURE_LAYER_NAME).input)(2 * X - 1)
    np.testing.assert_allclose(features, x.mean((2, 3)), rtol=1e-3, atol=1e-3)


def test_a_student_learns_the_features_and_loads_with_keras_alone(tmp_path):
    write_resnet(tmp_path)
    network = backbones.build_backbone_network(tmp_path, (20, 20, 1), (0, 1), 2)
    model = tfrobust.RobustModel(
        network, tfrobust.methods.SelfTraining(tfrobust.Linf(0.01), attack_steps=1)
    )
    model.compile(keras.optimizers.Adam(0.03))
    targets = {
        "teacher_logits": np.zeros((6, 2)),
        "teacher_features": np.eye(FEATURE_COUNT)[[0] * 6],
    }
    batches = tfrobust.data.mix((X[:2, ..., :1], [0, 1]), X[..., :1], (2, 6), **targets)
    distances = model.fit(batches, steps_per_epoch=8, epochs=3, verbose=0).history["features"]
    assert distances[-1] < 0.1 < distances[0]
    labels = network.predict(X[..., :1], verbose=0).argmax(1)
    verified = tfrobust.bounds.Verifier(network).verify(X[..., :1], labels, tfrobust.Linf(0.5))
    assert not verified.any()  # Bounds support its layers, and prove nothing at this radius.
    network.save(tmp_path / "model.keras")
    assert keras.models.load_model(tmp_path / "model.keras")(X[..., :1]).shape == (6, 2)


def test_another_architecture_is_refused(tmp_path):
    write_resnet(tmp_path, "resnet18d")
    with pytest.raises(InputError, match="plain ResNet"):
        backbones.build_backbone_network(tmp_path, X.shape[1:], (0, 1), 2)


def test_a_task_that_depends_on_brightness_is_not_trained_to_ignore_it():
    images = np.linspace(0.3, 0.6, 20, dtype="f")[:, None, None, None] + 0.1 * X[:1]
    by_brightness = pretrained.find_invariances(lambda x: x.mean((1, 2, 3)) > 0.5, images, (0, 1))
    assert by_brightness.keys() == {"contrast", "blur", "tone"}
    assert by_brightness["tone"] == 0
    by_nothing = pretrained.find_invariances(lambda x: np.zeros(len(x)), images, (0, 1))
    assert by_nothing.keys() == {"brightness", "contrast", "blur"}
