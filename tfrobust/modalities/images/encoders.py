"""Pretrained image encoders. Loading one reads weights, and never runs code from its files."""

import dataclasses
import math
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import safetensors
import tensorflow as tf

from tfrobust.data.sketches import normalize_rows
from tfrobust.modalities.images import hub
from tfrobust.modalities.images.vision_transformer import LAYER_NAMES, VisionTransformer
from tfrobust.networks import storage
from tfrobust.utils import files
from tfrobust.utils.errors import InputError, format_names
from tfrobust.utils.fields import PathLike

DEFAULT_ENCODER = "facebook/dinov2-small"
DEFAULT_REVISION = "ed25f3a31f01632728cabb09d1542f84ab7b0056"
DEFAULT_IMAGE_SIZE = 112
MAX_SMALL_IMAGE_SIZE = 48
_MIN_SIZE_BY_CHANNEL_COUNT = {1: MAX_SMALL_IMAGE_SIZE + 1, 3: 24}
_PIXEL_GRID_SIZE = 16
_BATCH_SIZE = 32
# The mean and the deviation, by `model_type`.
_DEFAULT_NORMALIZATIONS = {
    "dinov2": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "vit": (0.5, 0.5),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Encoder:
    """Maps images to feature vectors.

    Attributes:
        network: Maps float32 images in [0, 1], of shape (N, *image_shape), to (N, features).
        image_shape: Height, width and channels. Channels of None accept any count.
        fingerprint: Identifies the weights, as the key of cached features.
    """

    name: str
    network: Callable[[tf.Tensor], tf.Tensor]
    image_shape: tuple[int, int, int | None]
    fingerprint: str

    @property
    def image_size(self) -> int:
        return max(self.image_shape[:2])

    def compute_features(
        self, images: np.ndarray, pixel_bounds: tuple[float, float] = (0.0, 1.0)
    ) -> np.ndarray:
        """Returns float32 rows of unit norm for uint8 images, or floats within `pixel_bounds`."""
        batches = (images[at : at + _BATCH_SIZE] for at in range(0, len(images), _BATCH_SIZE))
        outputs = [self.network(self.convert_images(batch, pixel_bounds)) for batch in batches]
        features = np.concatenate(outputs, dtype=np.float32)
        if not np.isfinite(features).all():
            raise InputError(f"--encoder={self.name} returns NaN or infinite features.")
        return normalize_rows(features)

    def convert_images(
        self, images: np.ndarray | tf.Tensor, pixel_bounds: tuple[float, float]
    ) -> tf.Tensor:
        """Returns the input of `network`. It is differentiable."""
        low, high = (0, 255) if tf.as_dtype(images.dtype) == tf.uint8 else pixel_bounds
        height, width, channel_count = self.image_shape
        x = (tf.cast(images, tf.float32) - low) / (high - low)
        if tuple(images.shape[1:3]) != (height, width):
            x = tf.image.resize(x, (height, width), antialias=images.shape[1] > height)
        if channel_count in (None, images.shape[3]):
            return x
        if {channel_count, images.shape[3]} != {1, 3}:
            raise InputError(
                f"--encoder={self.name} takes {channel_count} channels, and the images have "
                f"{images.shape[3]}. Pass --encoder=none."
            )
        convert = tf.image.grayscale_to_rgb if channel_count == 3 else tf.image.rgb_to_grayscale
        return convert(x)


def _center_pixels(images: tf.Tensor) -> tf.Tensor:
    pixels = tf.reshape(images, [len(images), -1])
    return pixels - tf.reduce_mean(pixels, 1, keepdims=True)


PIXEL_ENCODER = Encoder(
    name="pixels",
    network=_center_pixels,
    image_shape=(_PIXEL_GRID_SIZE, _PIXEL_GRID_SIZE, None),
    fingerprint="pixels",
)


def resolve_encoder_source(
    source: PathLike, input_shape: tuple[int, ...], pixel_bounds: tuple[float, float]
) -> PathLike | None:
    """Returns the argument of `load_encoder` for `--encoder=source`, or None for no encoder.

    `auto` selects none for rows, for tiny images and for small grayscale ones, so these need no
    network access.
    """
    is_image = len(input_shape) == 3 and math.isfinite(pixel_bounds[1] - pixel_bounds[0])
    if source == "auto":
        min_size = _MIN_SIZE_BY_CHANNEL_COUNT.get(input_shape[-1], math.inf)
        return DEFAULT_ENCODER if is_image and min(input_shape[:2]) >= min_size else None
    if source != "none" and not is_image:
        raise InputError(
            f"--encoder={source} takes images (height, width, channels) with finite --bounds; got "
            f"the shape {input_shape} and the bounds {pixel_bounds}. Pass --encoder=none."
        )
    return None if source == "none" else source


def load_encoder(source: PathLike) -> Encoder:
    """Loads a `.keras` file, a directory in the Hugging Face format, or a model of that hub."""
    name, path = os.fspath(source), Path(source).expanduser()
    if path.suffix == ".keras" or path.is_file():
        return _load_keras_encoder(name, path)
    revision = DEFAULT_REVISION if name == DEFAULT_ENCODER else None
    return _load_transformer(name, hub.find_model("encoder", name, revision, _read_config))


def _load_keras_encoder(name: str, path: Path) -> Encoder:
    model = storage.load(path)
    shapes = getattr(model, "input_shape", None), getattr(model, "output_shape", None)
    if not all(isinstance(shape, tuple) for shape in shapes) or len(model.input_shape) != 4:
        raise InputError(
            f"--encoder={name} must have one input (N, height, width, channels) and one output; "
            f"got {shapes[0]} and {shapes[1]}."
        )

    def compute_pooled_output(images: tf.Tensor) -> tf.Tensor:
        output = tf.cast(model(images, training=False), tf.float32)
        return tf.reduce_mean(output, list(range(1, len(output.shape) - 1)))

    _, height, width, channel_count = model.input_shape
    return Encoder(
        name=name,
        network=tf.function(compute_pooled_output, autograph=False),
        image_shape=(height or DEFAULT_IMAGE_SIZE, width or DEFAULT_IMAGE_SIZE, channel_count),
        fingerprint=files.hash_files(path),
    )


def _read_config(name: str, directory: Path) -> dict:
    config = hub.read_json(directory / "config.json")
    model_type, activation = config.get("model_type"), config.get("hidden_act", "gelu")
    if config.get("use_swiglu_ffn"):
        activation = "swiglu"
    if model_type not in LAYER_NAMES or activation != "gelu":
        raise InputError(
            f"--encoder={name} has model_type={model_type!r} and the activation {activation!r}. "
            f"Supported: {format_names(LAYER_NAMES)}, with 'gelu'. Save any other encoder as a "
            ".keras file."
        )
    return config


def _load_transformer(name: str, directory: Path) -> Encoder:
    config = _read_config(name, directory)
    preprocessor_path = directory / "preprocessor_config.json"
    preprocessor = hub.read_json(preprocessor_path) if preprocessor_path.exists() else {}
    mean, std = _DEFAULT_NORMALIZATIONS[config["model_type"]]
    mean, std = preprocessor.get("image_mean", mean), preprocessor.get("image_std", std)
    mean, std = (mean, std) if preprocessor.get("do_normalize", True) else (0.0, 1.0)
    try:
        transformer = VisionTransformer(
            weights=hub.read_weights(directory, config["model_type"] + "."),
            model_type=config["model_type"],
            block_count=config["num_hidden_layers"],
            head_count=config["num_attention_heads"],
            layer_norm_epsilon=config["layer_norm_eps"],
        )
        size = min(DEFAULT_IMAGE_SIZE, config["image_size"])
        size -= size % config["patch_size"]
        network = tf.function(lambda images: transformer((images - mean) / std), autograph=False)
        traced_network = network.get_concrete_function(tf.TensorSpec([None, size, size, 3]))
    except (OSError, KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise InputError(
            f"--encoder={name} needs a config.json and a matching model.safetensors in "
            f"{directory}; got {type(error).__name__}: {error}"
        ) from error
    return Encoder(
        name=name,
        network=traced_network,
        image_shape=(size, size, 3),
        fingerprint=files.hash_files(
            *hub.list_weight_files(directory), directory / "config.json", preprocessor_path
        ),
    )
