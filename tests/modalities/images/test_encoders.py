import json

import huggingface_hub
import keras
import numpy as np
import pytest
import safetensors.numpy
from scipy import special

from tfrobust.modalities.images import encoders
from tfrobust.modalities.images.vision_transformer import LAYER_NAMES
from tfrobust.utils.errors import InputError

IMAGES = np.random.default_rng(0).integers(0, 256, (3, 8, 8, 3), np.uint8)
HIDDEN_SIZE = 8


def write_transformer(directory, model_type="dinov2", prefix="", **config_overrides):
    """Writes a random two-block transformer for 8×8 images, and returns its weights."""
    norm1, norm2, expansion, contraction = LAYER_NAMES[model_type]
    vector, matrix = (HIDDEN_SIZE,), (HIDDEN_SIZE, HIDDEN_SIZE)
    layers = {"embeddings.patch_embeddings.projection": (HIDDEN_SIZE, 3, 4, 4), "layernorm": vector}
    shapes = {"embeddings.cls_token": (1, 1, *vector)}
    shapes["embeddings.position_embeddings"] = (1, 5, *vector)
    for block in ("encoder.layer.0.", "encoder.layer.1."):
        layers |= {f"{block}attention.attention.{x}": matrix for x in ("query", "key", "value")}
        layers |= {block + "attention.output.dense": matrix, block + norm1: vector}
        layers |= {block + norm2: vector, block + expansion: (16, 8), block + contraction: (8, 16)}
        if model_type == "dinov2":
            shapes |= {f"{block}layer_scale{index}.lambda1": vector for index in (1, 2)}
    for name, shape in layers.items():
        shapes |= {name + ".weight": shape, name + ".bias": shape[:1]}
    rng = np.random.default_rng(0)
    weights = {name: np.float32(rng.normal(0, 0.5, shape)) for name, shape in shapes.items()}
    directory.mkdir(exist_ok=True)
    stored_weights = {prefix + name: value for name, value in weights.items()}
    safetensors.numpy.save_file(stored_weights, directory / "model.safetensors")
    config = {"model_type": model_type, "num_hidden_layers": 2, "num_attention_heads": 2}
    config |= {"layer_norm_eps": 1e-6, "image_size": 8, "patch_size": 4, **config_overrides}
    (directory / "config.json").write_text(json.dumps(config))
    preprocessor = {"image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    (directory / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    return weights


def compute_expected_features(weights, model_type, image):
    """The transformer's definition for one image, a patch and a head at a time."""

    def apply_linear(x, name):
        bias = weights[name + ".bias"]
        return x @ weights[name + ".weight"].reshape(len(bias), -1).T + bias

    def apply_norm(x, name):
        x = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-6)
        return x * weights[name + ".weight"] + weights[name + ".bias"]

    pixels = ((image / 255 - 0.5) / 0.25).transpose(2, 0, 1)
    patches = np.array([pixels[:, i : i + 4, j : j + 4].ravel() for i in (0, 4) for j in (0, 4)])
    x = apply_linear(patches, "embeddings.patch_embeddings.projection")
    x = np.vstack([weights["embeddings.cls_token"][0], x])
    x += weights["embeddings.position_embeddings"][0]
    norm1, norm2, expansion, contraction = LAYER_NAMES[model_type]
    for block in ("encoder.layer.0.", "encoder.layer.1."):
        normalized = apply_norm(x, block + norm1)
        projections = [
            np.hsplit(apply_linear(normalized, f"{block}attention.attention.{name}"), 2)
            for name in ("query", "key", "value")
        ]
        heads = [special.softmax(q @ k.T / 2, 1) @ v for q, k, v in zip(*projections, strict=True)]
        update = apply_linear(np.hstack(heads), block + "attention.output.dense")
        x += update * weights.get(block + "layer_scale1.lambda1", 1)
        hidden = apply_linear(apply_norm(x, block + norm2), block + expansion)
        update = apply_linear(hidden * special.ndtr(hidden), block + contraction)
        x += update * weights.get(block + "layer_scale2.lambda1", 1)
    class_token = apply_norm(x, "layernorm")[0]
    return class_token / np.linalg.norm(class_token)


@pytest.mark.parametrize(("model_type", "prefix"), [("dinov2", ""), ("vit", "vit.")])
def test_transformer_matches_its_definition(tmp_path, model_type, prefix):
    weights = write_transformer(tmp_path, model_type, prefix)
    expected = [compute_expected_features(weights, model_type, image) for image in IMAGES]
    features = encoders.load_encoder(tmp_path).compute_features(IMAGES)
    np.testing.assert_allclose(features, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("preprocessor", "mean", "deviation"),
    [(None, 0.5, 0.5), ({}, 0.5, 0.5), ({"do_normalize": False, "image_std": [3] * 3}, 0, 1)],
)
def test_a_vit_has_its_own_default_normalization(tmp_path, preprocessor, mean, deviation):
    weights = write_transformer(tmp_path, "vit")
    (tmp_path / "preprocessor_config.json").unlink()
    if preprocessor is not None:
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    equivalents = 255 * (0.5 + 0.25 * (IMAGES / 255 - mean) / deviation)
    expected = [compute_expected_features(weights, "vit", image) for image in equivalents]
    features = encoders.load_encoder(tmp_path).compute_features(IMAGES)
    np.testing.assert_allclose(features, expected, atol=1e-4)


def test_weights_may_be_sharded_and_lack_the_attention_biases(tmp_path):
    weights = write_transformer(tmp_path, "vit", qkv_bias=False)
    biases = [name for name in weights if name.endswith(("query.bias", "key.bias", "value.bias"))]
    shard_names = {name: f"{len(name) % 2}.safetensors" for name in weights if name not in biases}
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_names}))
    for shard_name in set(shard_names.values()):
        shard = {name: weights[name] for name in shard_names if shard_names[name] == shard_name}
        safetensors.numpy.save_file(shard, tmp_path / shard_name)
    weights |= {name: 0 * weights[name] for name in biases}
    expected = [compute_expected_features(weights, "vit", image) for image in IMAGES]
    features = encoders.load_encoder(tmp_path).compute_features(IMAGES)
    np.testing.assert_allclose(features, expected, atol=1e-4)


def test_keras_encoder_is_pooled_and_takes_any_pixel_range_or_grayscale(tmp_path):
    layers = [keras.Input((4, 4, 3)), keras.layers.Conv2D(5, 3, activation="tanh")]
    keras.Sequential(layers).save(tmp_path / "encoder.keras")
    encoder = encoders.load_encoder(tmp_path / "encoder.keras")
    features = encoder.compute_features(IMAGES)
    assert features.shape == (3, 5)
    signed_features = encoder.compute_features(IMAGES / 127.5 - 1, (-1.0, 1.0))
    np.testing.assert_allclose(signed_features, features, atol=1e-5)
    gray = IMAGES[..., :1]
    expected = encoder.compute_features(gray.repeat(3, -1))
    np.testing.assert_allclose(encoder.compute_features(gray), expected, atol=1e-5)
    with pytest.raises(InputError, match="takes 3 channels, and the images have 2"):
        encoder.compute_features(IMAGES[..., :2])


def test_default_encoder_is_pinned_and_names_its_license(tmp_path, monkeypatch, caplog):
    snapshot = tmp_path / encoders.DEFAULT_REVISION
    write_transformer(snapshot)
    requests = []

    def download_file(name, filename, revision):
        requests.append((name, revision, filename.rpartition(".")[2]))
        return str(snapshot / filename)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    with caplog.at_level("INFO", "tfrobust"):
        assert encoders.load_encoder(encoders.DEFAULT_ENCODER).image_size == 8
    pinned = (encoders.DEFAULT_ENCODER, encoders.DEFAULT_REVISION)
    assert set(requests) == {(*pinned, "json"), (*pinned, "safetensors")}
    assert "Apache 2.0" in caplog.text


def test_offline_only_photographs_need_the_encoder(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    for shape in [(20,), (8, 8, 1), (28, 28, 1), (16, 16, 3), (64, 64, 4)]:
        assert encoders.resolve_encoder_source("auto", shape, (0, 1)) is None
    assert encoders.resolve_encoder_source("auto", (64, 64, 3), (-np.inf, np.inf)) is None
    assert encoders.resolve_encoder_source("none", (64, 64, 3), (0, 1)) is None
    with pytest.raises(InputError, match="--encoder=none"):
        encoders.load_encoder(encoders.resolve_encoder_source("auto", (64, 64, 3), (0, 1)))


def test_unusable_encoders_are_refused_by_cause(tmp_path):
    with pytest.raises(InputError, match="takes images"):
        encoders.resolve_encoder_source(tmp_path, (20,), (0, 1))
    with pytest.raises(InputError, match=r"Cannot read .*config\.json"):
        encoders.load_encoder(tmp_path)
    write_transformer(tmp_path, num_hidden_layers=3)
    with pytest.raises(InputError, match=r"encoder\.layer\.2"):
        encoders.load_encoder(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"matching model\.safetensors"):
        encoders.load_encoder(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "resnet"}')
    with pytest.raises(InputError, match="model_type='resnet'"):
        encoders.load_encoder(tmp_path)
    keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)]).save(tmp_path / "rows.keras")
    with pytest.raises(InputError, match="one input"):
        encoders.load_encoder(tmp_path / "rows.keras")
