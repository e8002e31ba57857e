"""The identity of a model: a digest of its weights and a digest of its architecture."""

import contextlib
import hashlib
import inspect
import json
from typing import Any

import keras

from tfrobust.utils.layer_utils import get_leaf_layers

_IGNORED_KEYS = {"name", "shared_object_id", "build_config", "build_input_shape", "compile_config"}
_REFERENCE_KEYS = {"keras_history", "input_layers", "output_layers"}


def _remove_names(config: Any, layer_indices: dict[str, int]) -> Any:
    """Drops `_IGNORED_KEYS`, and replaces each reference to a layer by the layer's index."""
    if isinstance(config, list | tuple):
        return [_remove_names(item, layer_indices) for item in config]
    if not isinstance(config, dict):
        return config
    if "output_layers" in config:  # a functional model
        layer_indices = {layer["name"]: index for index, layer in enumerate(config["layers"])}
    return {
        key: [layer_indices.get(item, item) for item in keras.tree.flatten(value)]
        if key in _REFERENCE_KEYS
        else _remove_names(value, layer_indices)
        for key, value in config.items()
        if key not in _IGNORED_KEYS
    }


def _describe_layer(layer: keras.Layer) -> list[object]:
    description: list[object] = [tuple(weight.shape) for weight in layer.weights]
    with contextlib.suppress(NotImplementedError, TypeError, ValueError):  # It has no config.
        description.append(_remove_names(keras.saving.serialize_keras_object(layer), {}))
    if not type(layer).__module__.startswith("keras."):
        code = type(layer).call.__code__
        constants = [value for value in code.co_consts if isinstance(value, int | float | str)]
        description += [type(layer).__name__, code.co_code.hex(), code.co_names, constants]
        # The automatic config of a Model subclass omits its constructor's arguments.
        keras_attributes = vars(keras.Model(name="empty"))
        description += [
            (name, value.__name__ if inspect.isfunction(value) else value)
            for name, value in sorted(vars(layer).items())
            if name not in keras_attributes and not name.startswith(("_", "stop_"))
            if isinstance(value, int | float | str) or inspect.isfunction(value)
        ]
    return description


def compute_fingerprint(model: keras.Model) -> str:
    """Returns "WEIGHTS:ARCHITECTURE", which ignores layer names and survives saving and loading."""
    weights_digest = hashlib.sha256(b"".join(w.tobytes() for w in model.get_weights())).hexdigest()
    architecture = [_describe_layer(layer) for layer in (model, *get_leaf_layers(model))]
    text = json.dumps(architecture, sort_keys=True, default=str)
    return f"{weights_digest}:{hashlib.sha256(text.encode()).hexdigest()}"
