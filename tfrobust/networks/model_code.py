"""The code that a Keras file holds or names: its detection, and its definitions once trusted."""

import contextlib
import functools
import importlib
import importlib.util
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.utils import python_utils

from tfrobust.utils.errors import InputError, format_names
from tfrobust.utils.layer_utils import override_attribute

_CODE_CLASSES: tuple[str, ...] = ("Lambda", "__lambda__", "TFSMLayer", "TorchModuleWrapper")
# Layers of Keras 2 that call whatever op, function or attribute their config names.
_CODE_CLASSES += ("TensorFlowOpLayer", "InstanceMethod", "InstanceProperty", "ClassMethod")
_OP_LAYERS = ("TFOpLambda", "SlicingOpLambda")
_PURE_OP_PATTERN = re.compile(
    r"(math|nn|linalg|__operators__)\.\w+|cast|clip_by_value|concat|expand_dims|reshape|squeeze"
    r"|compat\.v1\.(shape|squeeze|transpose)|split|stack|stop_gradient|where"
)
_FUNCTION_MODULES = ("keras.activations", "keras.ops", "keras.ops.nn", "keras.ops.numpy")
# Keras stores a lambda's bytecode without its globals. These are the customary ones.
_LAMBDA_GLOBALS = {"K": tf.keras.backend, "keras": keras, "np": np, "ops": keras.ops, "tf": tf}


def create_trust_error(path: Path, content: str) -> InputError:
    return InputError(
        f"{path} holds {content}, which can run arbitrary code, so it was not loaded. If you trust "
        "its source, pass --trust_model_code to evaluate, predict or export."
    )


def iter_objects(config: object) -> Iterator[dict[str, Any]]:
    """Yields each serialized object in a Keras config, at any depth."""
    if isinstance(config, dict) and "class_name" in config:
        yield config
    if isinstance(config, dict | list):
        for child in config.values() if isinstance(config, dict) else config:
            yield from iter_objects(child)


def _get_name(entry: dict[str, Any]) -> str:
    is_function = entry["class_name"] == "function"
    return str(
        entry["config"] if is_function else entry.get("registered_name") or entry["class_name"]
    )


def _is_custom(entry: dict[str, Any]) -> bool:
    """Whether an object is neither part of Keras nor already registered by the caller."""
    if keras.saving.get_registered_object(_get_name(entry)) is not None:
        return False
    module = entry.get("module", "keras")  # An .h5 file records no modules for its layers.
    if entry["class_name"] != "function":
        return str(module).partition(".")[0] not in ("keras", "tf_keras")
    is_activation = module == "builtins" and hasattr(keras.activations, _get_name(entry))
    return not is_activation and module not in _FUNCTION_MODULES


def reject_code(config: object, path: Path) -> None:
    """Raises `InputError` if the model holds code, before Keras deserializes any of it.

    Keras's safe mode alone is weaker: it accepts a `Lambda` that calls a function of Keras on
    stored arguments, and `enable_unsafe_deserialization` overrides it for the whole process.
    """
    entries = list(iter_objects(config))
    names = [str(e["class_name"]) for e in entries if e["class_name"] in _CODE_CLASSES]
    op_names = (str(e["config"].get("function")) for e in entries if e["class_name"] in _OP_LAYERS)
    names += [f"tf.{name}" for name in op_names if not _PURE_OP_PATTERN.fullmatch(name)]
    names += [_get_name(entry) for entry in entries if _is_custom(entry)]
    if names:
        listing = format_names(sorted({name.replace("__lambda__", "Lambda") for name in names}))
        raise create_trust_error(path, f"Lambda layers or custom objects ({listing})")


@contextlib.contextmanager
def extend_import_path(path: Path) -> Iterator[None]:
    """Makes the model's directory and the working directory importable, after all packages."""
    with override_attribute([sys], "path", lambda old: [*old, str(path.parent), str(Path.cwd())]):
        yield


def _import_definitions(config: object, path: Path) -> dict[str, Any]:
    """Returns the globals of MODEL.py beside the file, and objects from the modules it names."""
    definitions: dict[str, Any] = {}
    source_path = path.with_suffix(".py")
    spec = importlib.util.spec_from_file_location(path.stem, source_path)
    if source_path.is_file() and spec and spec.loader:
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        definitions = {name: v for name, v in vars(module).items() if not name.startswith("__")}
    for entry in filter(_is_custom, iter_objects(config)):
        name = _get_name(entry)
        if name not in definitions and entry.get("module") not in (None, "builtins"):
            attribute = name.rpartition(">")[2] if entry["class_name"] == "function" else None
            module = importlib.import_module(entry["module"])
            definitions[name] = getattr(module, attribute or entry["class_name"])
    return definitions


@contextlib.contextmanager
def provide_definitions(config: object, path: Path) -> Iterator[None]:
    """Imports a trusted model's custom objects, and supplies them to Keras and to its lambdas."""
    with extend_import_path(path):
        definitions = _import_definitions(config, path)

    def bind_globals(load_function: Any) -> Any:
        return functools.partial(load_function, globs=_LAMBDA_GLOBALS | definitions)

    with (
        keras.saving.custom_object_scope({k: v for k, v in definitions.items() if callable(v)}),
        override_attribute([python_utils], "func_load", bind_globals),
    ):
        yield
