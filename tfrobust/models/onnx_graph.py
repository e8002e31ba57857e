"""An ONNX graph as a differentiable TensorFlow function. This module needs the extra `export`."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import tensorflow as tf

from tfrobust.models.onnx_ops import OPERATORS
from tfrobust.networks.storage import summarize_error
from tfrobust.utils.errors import format_names

_MAX_INLINE_CONSTANT_SIZE = 1024


class TranslationError(Exception):
    """The message completes "The model has no gradients, because ..."."""


@dataclasses.dataclass(frozen=True)
class _Node:
    operator: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]


def _to_array(values: Any) -> np.ndarray:
    is_proto = isinstance(values, onnx.TensorProto)
    array = onnx.numpy_helper.to_array(values) if is_proto else np.asarray(values)
    return array if array.dtype.kind in "biu" else array.astype(np.float32)


def _read_node(node: onnx.NodeProto) -> _Node:
    attributes = {}
    for attribute in node.attribute:
        value = onnx.helper.get_attribute_value(attribute)
        value = _to_array(value) if isinstance(value, onnx.TensorProto) else value
        attributes[attribute.name] = value.decode() if isinstance(value, bytes) else value
    if node.op_type == "Split":
        attributes["num_outputs"] = len(node.output)
    operator = node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
    return _Node(operator, list(node.input), list(node.output), attributes)


def list_ancestors(graph: onnx.GraphProto, output_name: str) -> Iterator[onnx.NodeProto]:
    """Yields the nodes that compute `output_name`, the last one first."""
    needed_names = {output_name}
    for node in reversed(graph.node):
        if needed_names.intersection(node.output):
            needed_names.update(filter(None, node.input))
            yield node


class TranslatedGraph:
    """Maps a batch, in the layout of the graph's input, to one of its outputs.

    A trace would lose the static shapes, since graphs compute them from the batch size. So eager
    calls on `batches`, of two sizes if the graph allows it, give every value's shape and every
    integer that does not depend on the batch.

    Raises:
        TranslationError: An operator is not translated, or its translation fails.
    """

    def __init__(
        self, graph: onnx.GraphProto, input_name: str, output_name: str, batches: list[np.ndarray]
    ) -> None:
        self._names = input_name, output_name
        self._nodes = list(map(_read_node, list_ancestors(graph, output_name)))[::-1]
        if names := sorted({node.operator for node in self._nodes} - OPERATORS.keys()):
            raise TranslationError(f"tfrobust cannot translate the operator {format_names(names)}")
        self._constants = {tensor.name: _to_array(tensor) for tensor in graph.initializer}
        self._shapes: dict[str, list[int | None]] = {}
        data_names = {input_name}
        for node in self._nodes:
            if node.operator != "Shape" and data_names.intersection(node.inputs):
                data_names.update(node.outputs)
        runs = [self._run_nodes(tf.constant(batch)) for batch in batches]
        for name in runs[0].keys() & runs[-1].keys() - self._constants.keys():
            first, last = runs[0][name], runs[-1][name]
            if name not in data_names and np.array_equal(first, last):
                self._constants[name] = _to_array(first)
            else:
                sizes = zip(first.shape, last.shape, strict=True)
                self._shapes[name] = [a if a == b else None for a, b in sizes]
        self._nodes = [node for node in self._nodes if node.outputs[0] not in self._constants]
        # The traces share captured tensors, and would each copy an array. Conv needs an array.
        kernel_names = {x for node in self._nodes if node.operator == "Conv" for x in node.inputs}
        for name, array in self._constants.items():
            if (
                array.size > _MAX_INLINE_CONSTANT_SIZE
                and array.ndim > 1
                and name not in kernel_names
            ):
                self._constants[name] = tf.constant(array)

    def _run_nodes(self, x: tf.Tensor) -> dict[str, Any]:
        values: dict[str, Any] = {"": None, **self._constants, self._names[0]: x}
        for node in self._nodes:
            inputs = [values[name] for name in node.inputs]
            try:
                results = OPERATORS[node.operator](*inputs, **node.attributes)
            except Exception as error:  # Any attribute or shape may be an unsupported one.
                cause = summarize_error(error)
                raise TranslationError(f"tfrobust's {node.operator} fails with {cause}") from error
            is_constant = all(value is None or isinstance(value, np.ndarray) for value in inputs)
            results = results if node.operator == "Split" else [results]
            for name, value in zip(node.outputs, results, strict=False):
                if is_constant and tf.executing_eagerly():
                    value = _to_array(value)
                elif name in self._shapes and not tf.executing_eagerly():
                    value.set_shape(self._shapes[name])
                values[name] = value
        del values[""]
        return values

    def __call__(self, x: tf.Tensor) -> tf.Tensor:
        return self._run_nodes(x)[self._names[1]]
