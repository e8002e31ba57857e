"""ONNX files. This module needs the extra `export`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import tensorflow as tf
from tf2onnx import convert, handler

from tfrobust import __version__
from tfrobust.export.graph import OUTPUT_NAME, ServingGraph

_OPSET, _TEXT_OPSET = 17, 20  # RegexFullMatch needs the later one.


@handler.tf_op("StaticRegexFullMatch", onnx_op="RegexFullMatch")
class _RegexFullMatch:
    """Teaches tf2onnx an op that has the same attribute and the same RE2 syntax in ONNX."""

    @classmethod
    def version_20(cls, *_: Any, **__: Any) -> None:
        pass


@handler.tf_op("Erfc")
class _Erfc:
    """ONNX lacks the op of Keras's GELU, which is 1 - erf(x)."""

    @classmethod
    def version_9(cls, context: Any, node: Any, **_: Any) -> None:
        one = context.make_const(f"{node.name}/one", np.array(1, np.float32))
        erf = context.make_node("Erf", list(node.input))
        node.type = "Sub"
        context.replace_inputs(node, [one.output[0], erf.output[0]])


def _rename_interface(model: onnx.ModelProto, graph: ServingGraph) -> None:
    """Gives the inputs and the output their public names, and the batch axis the name N."""
    names = {tensor.name: name for name, tensor in graph.inputs.items()}
    names[graph.output.name] = OUTPUT_NAME
    for node in model.graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    for value in (*model.graph.input, *model.graph.output):
        value.name = names[value.name]
        value.type.tensor_type.shape.dim[0].dim_param = "N"


def save_graph(graph: ServingGraph, metadata: Mapping[str, object], path: Path) -> None:
    has_text = any(tensor.dtype == tf.string for tensor in graph.inputs.values())
    model, _ = convert.from_graph_def(
        graph.graph_def,
        name="classifier",
        input_names=[tensor.name for tensor in graph.inputs.values()],
        output_names=[graph.output.name],
        opset=_TEXT_OPSET if has_text else _OPSET,
    )
    _rename_interface(model, graph)
    model.producer_name, model.producer_version = "tfrobust", __version__
    properties = {name: json.dumps(value, ensure_ascii=False) for name, value in metadata.items()}
    onnx.helper.set_model_props(model, properties)
    path.write_bytes(model.SerializeToString())


def compute_probabilities(path: Path, inputs: Mapping[str, np.ndarray]) -> np.ndarray:
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return session.run([OUTPUT_NAME], dict(inputs))[0]
