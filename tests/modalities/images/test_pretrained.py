import keras
import numpy as np
import pytest

from tfrobust import Linf, data
from tfrobust.modalities.images import encoders, pretrained
from tfrobust.training.teachers import TeacherContext, TeacherOutput


def create_mean_color_encoder(image_counts):
    """Returns an encoder of 4×4 images that appends each batch's size to `image_counts`."""

    def compute_mean_color(images):
        image_counts.append(len(images))
        return keras.ops.mean(images, (1, 2)) - 0.5

    return encoders.Encoder(
        name="mean color", network=compute_mean_color, image_shape=(4, 4, 3), fingerprint="a"
    )


def fit_teacher(splits, encoder):
    unused = dict.fromkeys(["stage", "fit_stage"])
    context = TeacherContext(splits=splits, ball=Linf(0.1), encoder=encoder, seed=0, **unused)
    return pretrained.fit_pretrained_teacher(context)


def create_splits(images, labels):
    return data.load_splits(data.DataOptions(data=(images, labels), labels=40))


@pytest.fixture(scope="module")
def textured_images():
    """Images whose class is their contrast, in random signs that no linear probe can read."""
    rng = np.random.default_rng(0)
    labels = np.arange(200) % 2
    blocks = rng.choice([-1, 1], (200, 4, 4, 3)) * (0.1 + 0.3 * labels[:, None, None, None])
    return np.float32(0.5 + blocks.repeat(6, 1).repeat(6, 2)), labels


def test_auto_labels_every_input_where_the_encoder_beats_pixels(monkeypatch, textured_images):
    def compute_contrast(images):
        contrast = keras.ops.mean(abs(images - 0.5), (1, 2, 3))
        return np.stack([contrast - 0.25, 0 * contrast + 0.1], 1)

    encoder = encoders.Encoder(
        name="contrast", network=compute_contrast, image_shape=(24, 24, 3), fingerprint="b"
    )
    monkeypatch.setattr(encoders, "load_encoder", lambda source: encoder)
    splits = create_splits(*textured_images)
    output = fit_teacher(splits, "auto")
    expected = abs(splits.inputs[:] - 0.5).mean((1, 2, 3)) > 0.25
    np.testing.assert_array_equal(output.logits.argmax(1), expected)


def test_auto_rejects_a_weak_encoder_before_encoding_the_pool(monkeypatch, digits):
    image_counts = []
    monkeypatch.setattr(encoders, "load_encoder", lambda _: create_mean_color_encoder(image_counts))
    images = digits[0][:200].repeat(3, 1).repeat(3, 2).repeat(3, 3)
    splits = create_splits(images, digits[1][:200])
    fallback = TeacherOutput(network="from scratch")
    monkeypatch.setattr(pretrained, "fit_consistency_teacher", lambda context: fallback)
    assert fit_teacher(splits, "auto").network == "from scratch"
    assert sum(image_counts) == 40
    assert len(fit_teacher(splits, "chosen.keras").logits) == len(splits.inputs)


@pytest.mark.parametrize("is_writable", [True, False])
def test_cached_features_are_reused_only_for_the_same_image_and_encoder(
    is_writable, tmp_path, monkeypatch
):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path if is_writable else tmp_path / "file"))
    image_counts = []
    encoder = create_mean_color_encoder(image_counts)
    images = np.random.default_rng(0).integers(0, 256, (300, 4, 4, 3), np.uint8)

    def extract_features(encoder, images):
        image_counts.clear()
        x = data.indexed_array.as_indexed_array(images)
        return pretrained.extract_features(encoder, x, (0.0, 1.0))

    expected = extract_features(encoder, images[:200])
    np.testing.assert_allclose(extract_features(encoder, images[::-1])[:99:-1], expected, 1e-5)
    assert sum(image_counts) == (100 if is_writable else 300)
    extract_features(encoders.Encoder(**vars(encoder) | {"fingerprint": "other"}), images)
    assert sum(image_counts) == 300
