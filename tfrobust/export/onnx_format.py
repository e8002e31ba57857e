"""ONNX files. This module needs the extra `export`."""

import copy
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import tensorflow as tf
from tf2onnx import convert, handler

from tfrobust import __version__
from tfrobust.export.graph import ServingGraph
from tfrobust.models.formats import ONNX_FEATURES_NAME
from tfrobust.models.onnx_graph import list_ancestors

SUPPORTS_CUT = True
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


@handler.tf_op("TopKV2", onnx_op="TopK")
class _TopK:
    """Replaces tf2onnx's conversion, which rounds integer values to float32."""

    @classmethod
    def version_17(cls, context: Any, node: Any, **_: Any) -> None:
        shape = context.make_const(f"{node.name}/shape", np.array([1], np.int64))
        count = context.make_node("Cast", [node.input[1]], {"to": onnx.TensorProto.INT64})
        count = context.make_node("Reshape", [count.output[0], shape.output[0]])
        context.replace_input(node, node.input[1], count.output[0], 1)
        index_type = node.output_dtypes[1]
        indices = context.insert_new_node_on_output(
            "Cast", node.output[1], name=f"{node.name}/indices", to=index_type
        )
        context.set_dtype(indices.output[0], index_type)
        context.set_dtype(node.output[1], onnx.TensorProto.INT64)


def get_input_names(names: Sequence[str]) -> list[str]:
    return list(names)


def _join_cut(model: onnx.ModelProto) -> None:
    """Feeds the last output, which `ServingGraph.cut` describes, into the last input."""
    source, target = model.graph.output.pop(), model.graph.input.pop()
    encoding_nodes = list(list_ancestors(model.graph, source.name))[::-1]
    encoding_names = {node.output[0] for node in encoding_nodes}
    other_nodes = [node for node in model.graph.node if node.output[0] not in encoding_names]
    for node in other_nodes:
        node.input[:] = [ONNX_FEATURES_NAME if name == target.name else name for name in node.input]
    target.name = ONNX_FEATURES_NAME
    link = onnx.helper.make_node("Identity", [source.name], [target.name])
    nodes = copy.deepcopy([*encoding_nodes, link, *other_nodes])
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    model.graph.value_info.append(target)


def _rename_interface(model: onnx.ModelProto, graph: ServingGraph) -> None:
    """Gives the inputs and the outputs their public names, and the batch axis the name N."""
    names = {tensor.name: name for name, tensor in (graph.inputs | graph.outputs).items()}
    for node in model.graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    for value in (*model.graph.input, *model.graph.output):
        value.name = names[value.name]
        value.type.tensor_type.shape.dim[0].dim_param = "N"


def save_graph(graph: ServingGraph, metadata: Mapping[str, object], path: Path) -> None:
    has_text = any(tensor.dtype == tf.string for tensor in graph.inputs.values())
    cut = graph.cut or ()
    model, _ = convert.from_graph_def(
        graph.graph_def,
        name="classifier",
        input_names=[tensor.name for tensor in (*graph.inputs.values(), *cut[1:])],
        output_names=[tensor.name for tensor in (*graph.outputs.values(), *cut[:1])],
        opset=_TEXT_OPSET if has_text else _OPSET,
    )
    if cut:
        _join_cut(model)
    _rename_interface(model, graph)
    model.producer_name, model.producer_version = "tfrobust", __version__
    properties = {name: json.dumps(value, ensure_ascii=False) for name, value in metadata.items()}
    onnx.helper.set_model_props(model, properties)
    path.write_bytes(model.SerializeToString())


def compute_outputs(path: Path, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, dict(inputs)), strict=True))
