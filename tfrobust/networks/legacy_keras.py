"""Files of Keras 2 that Keras 3 would refuse or change. They load through the package tf_keras."""

from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state

from tfrobust.networks import model_code
from tfrobust.utils import files
from tfrobust.utils.errors import InputError


class LegacyModelLayer(keras.Layer):
    """Calls a tf_keras model. `digest` stands for its weights in a model's fingerprint."""

    def __init__(self, model: Any, digest: str) -> None:
        super().__init__(name="keras_2_model", dtype="float32")
        # A closure keeps Keras from tracking the variables as its own.
        self._get_model, self._digest = lambda: model, digest

    def call(self, x: tf.Tensor) -> tf.Tensor:
        return self._get_model()(x, training=False)

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return self._get_model().output_shape

    def get_config(self) -> dict[str, str]:
        return {"digest": self._digest}


def find_changed_option(config: object) -> str | None:
    """Returns an option of a Keras 2 config that means something else to Keras 3."""
    for entry in model_code.iter_objects(config):
        options = entry.get("config")
        if isinstance(options, dict) and "hard_sigmoid" in options.values():
            return "hard_sigmoid, whose slope Keras 3 has changed"
    return None


def load_legacy_model(path: Path, reason: str, trust_model_code: bool) -> keras.Model:
    """`reason` completes "a Keras 2 file with ...". The caller has checked the file for code."""
    try:
        import tf_keras
    except ImportError:
        raise InputError(
            f"{path} is a Keras 2 file with {reason}. To load it, run: pip install tf_keras"
        ) from None
    definitions = global_state.get_global_attribute(
        "custom_objects_scope_dict"
    )  # of a trusted file
    model = tf_keras.models.load_model(
        str(path), definitions, compile=False, safe_mode=not trust_model_code
    )
    if not isinstance(model.input_shape, tuple) or not isinstance(model.output_shape, tuple):
        raise InputError(f"{path} must have one input and one output.")
    layer = LegacyModelLayer(model, files.hash_files(path))
    return keras.Sequential([keras.Input(model.input_shape[1:]), layer])
