"""SavedModel directories, with the metadata in `assets.extra`, which TensorFlow ignores."""

import collections
import json
import keyword
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from tfrobust.export.graph import ServingGraph

SUPPORTS_CUT = False
_METADATA_PATH = "assets.extra/tfrobust.json"
_SIGNATURE_NAME = tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY


def get_input_names(names: Sequence[str]) -> list[str]:
    """Replaces each name that `tf.saved_model.load` cannot make a distinct parameter of."""
    parameters = [re.sub(r"\W", "_", name) for name in names]
    parameters = [name if name[:1].isalpha() else f"arg_{name}" for name in parameters]
    counts = collections.Counter([*parameters, *keyword.kwlist, "self"])
    return [
        name if parameter.isidentifier() and counts[parameter] == 1 else f"column__{index}"
        for index, (name, parameter) in enumerate(zip(names, parameters, strict=True))
    ]


def _describe_tensor(tensor: tf.Tensor) -> tf.compat.v1.TensorInfo:
    dtype, shape = tensor.dtype.as_datatype_enum, tensor.shape.as_proto()
    return tf.compat.v1.TensorInfo(name=tensor.name, dtype=dtype, tensor_shape=shape)


def save_graph(graph: ServingGraph, metadata: Mapping[str, object], path: Path) -> None:
    # Unlike this builder, tf.saved_model.save rejects an input name such as "length (mm)".
    signature = tf.compat.v1.saved_model.build_signature_def(
        {name: _describe_tensor(tensor) for name, tensor in graph.inputs.items()},
        {name: _describe_tensor(tensor) for name, tensor in graph.outputs.items()},
        tf.saved_model.PREDICT_METHOD_NAME,
    )
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.graph_util.import_graph_def(graph.graph_def, name="")
        builder = tf.compat.v1.saved_model.Builder(str(path))
        builder.add_meta_graph_and_variables(
            session, [tf.saved_model.SERVING], {_SIGNATURE_NAME: signature}
        )
        builder.save()
    (path / _METADATA_PATH).parent.mkdir()
    (path / _METADATA_PATH).write_text(json.dumps(metadata, indent=2, ensure_ascii=False), "utf-8")


def compute_outputs(path: Path, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    loaded = tf.saved_model.load(str(path))
    tensors = {name: tf.constant(values) for name, values in inputs.items()}
    return {name: x.numpy() for name, x in loaded.signatures[_SIGNATURE_NAME](**tensors).items()}
