"""A Keras model as a topologically sorted list of operations."""

import dataclasses
import functools
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tfrobust.bounds.layers import SIGMOID, Softmax, Step, convert_layer
from tfrobust.bounds.operations import Affine, BatchNorm, Operation, Scale, Weighted
from tfrobust.networks import OutputFormat, strip_imputation
from tfrobust.utils.errors import InputError

_FUNCTIONAL_CLASS = "keras.src.models.functional.Functional"  # It has no public name.


class UnsupportedLayerError(InputError):
    """The model has a layer, named `layer_name`, through which no bound can be propagated."""

    def __init__(self, layer_name: str) -> None:
        super().__init__(f"Bounds do not support the layer {layer_name}.")
        self.layer_name = layer_name


class Node(NamedTuple):
    """An operation, and the indices of the nodes that it reads."""

    operation: Operation
    inputs: tuple[int, ...]


Graph = list[Node]  # The first node stands for the input, and the last is the output.


@dataclasses.dataclass(frozen=True)
class _Value:
    """A symbolic tensor: a node, followed by the softmax of `softmax_layer` if that is set."""

    index: int
    softmax_layer: object = None


def _create_error(layer: object) -> UnsupportedLayerError:
    kind = type(layer).__name__
    return UnsupportedLayerError(f"{layer.name} ({kind})" if hasattr(layer, "name") else kind)


def _match_rank(x: tf.Tensor, rank: int) -> tf.Tensor:
    """Adds or removes a last axis of size 1, as a Keras model does on its input."""
    if len(x.shape) == rank:
        return x
    return x[..., None] if len(x.shape) < rank else tf.squeeze(x, -1)


def _convert_arithmetic(operation: keras.Operation, arguments: tuple[Any, ...]) -> Step:
    """Converts `a + b` on two tensors, and `+`, `-`, `*` or `/` on a tensor and a constant."""
    kind = type(operation).__name__
    if type(operation).__module__ != "keras.src.ops.numpy" or len(arguments) != 2:
        return None
    constants = [argument for argument in arguments if not isinstance(argument, _Value)]
    if not constants:
        return Affine(tf.add) if kind == "Add" else None
    if not isinstance(constant := constants[0], int | float):
        return None
    is_tensor_first = isinstance(arguments[0], _Value)
    scale = {
        "Add": 1.0,
        "Subtract": 1.0 if is_tensor_first else -1.0,
        "Multiply": constant,
        "Divide": 1 / constant if is_tensor_first and constant else None,
    }.get(kind.removeprefix("True"))

    def apply(x: tf.Tensor) -> tf.Tensor:
        return operation.call(*((x, constant) if is_tensor_first else (constant, x)))

    return None if scale is None else Scale(apply, tf.constant(scale, tf.float32))


def _trace_layer(graph: Graph, layer: Any, /, *arguments: Any, **options: Any) -> Any:
    """Appends the nodes of one call of a layer, an operation or a model, and returns its output."""
    # A call with training=True or a mask differs from the layer's inference mode.
    if any(value is not None and value is not False for value in keras.tree.flatten(options)):
        raise _create_error(layer)
    if not isinstance(layer, keras.Layer):
        steps = [_convert_arithmetic(layer, arguments)]
    elif len(arguments) != 1 or not layer.built:
        raise _create_error(layer)
    elif isinstance(layer, keras.Model):
        return _trace_model(graph, layer, arguments[0])
    else:
        steps = convert_layer(layer)
    values = [value for value in keras.tree.flatten(arguments) if isinstance(value, _Value)]
    if isinstance(layer, keras.Layer) and len(values) != len(keras.tree.flatten(arguments)):
        raise _create_error(layer)
    for step in steps:
        if step is None:
            raise _create_error(layer)
        for value in values:
            if value.softmax_layer is not None:
                raise _create_error(value.softmax_layer)
        if isinstance(step, Softmax):
            values = [_Value(values[0].index, layer)]
        else:
            graph.append(Node(step, tuple(value.index for value in values)))
            values = [_Value(len(graph) - 1)]
    return values[0]


def _trace_model(graph: Graph, model: keras.Model, argument: _Value | list[_Value]) -> _Value:
    is_functional = f"{type(model).__module__}.{type(model).__name__}" == _FUNCTIONAL_CLASS
    is_stock = is_functional or type(model) is keras.Sequential
    inputs = getattr(model, "inputs", []) if is_stock else []
    if len(inputs) != 1 or len(model.outputs) != 1:
        raise _create_error(model)
    if (inputs[0].dtype, model.compute_dtype) != ("float32", "float32"):
        raise _create_error(model)
    match_rank = functools.partial(_match_rank, rank=len(inputs[0].shape))
    (value,) = keras.tree.flatten(argument)
    if value.softmax_layer is not None:
        raise _create_error(value.softmax_layer)
    graph.append(Node(Affine(match_rank, is_diagonal=True), (value.index,)))
    value = _Value(len(graph) - 1)
    if is_functional:
        # Keras has no public way to walk a functional graph with other values than tensors.
        call = functools.partial(_trace_layer, graph)
        return keras.tree.flatten(model._run_through_graph(value, call_fn=call))[0]
    for layer in model.layers:
        value = _trace_layer(graph, layer, value)
    return value


def build_graph(model: keras.Model, output_format: OutputFormat | None = None) -> Graph:
    """Returns the graph of `model` in inference mode, ending in one logit for each class.

    The operations read the weights when the graph is built, so that a tape can record that.

    Args:
        model: A Sequential or Functional model with one input and one output.
        output_format: Sets the decision threshold of a model with a single output that is a
            probability but does not end in a sigmoid. Without it, that output is a logit.

    Raises:
        UnsupportedLayerError: If `model` or one of its layers is not supported.
    """
    if not isinstance(model, keras.Model):
        raise _create_error(model)
    model = strip_imputation(model)  # It is the identity on a region, which has no NaN.
    graph = [Node(Affine(tf.identity), ())]
    output = _trace_model(graph, model, _Value(0))
    shape = tuple(model.outputs[0].shape[1:])
    if len(shape) != 1 or (shape == (1,) and output.softmax_layer is not None):
        raise _create_error(model.layers[-1])
    assert output.index == len(graph) - 1
    if shape == (1,):
        threshold = 0.5 if output_format and output_format.probabilities else 0.0
        if graph[-1].operation is SIGMOID:
            graph.pop()
            threshold = 0.0
        kernel, bias = tf.constant([[0.0, 1.0]]), tf.constant([threshold, 0.0])
        two_logits = Weighted(lambda x: x @ kernel + bias, tf.matmul, kernel)
        graph.append(Node(two_logits, (len(graph) - 1,)))
    return graph


def run_training_pass(graph: Graph, x: tf.Tensor) -> tuple[Graph, tf.Tensor]:
    """Runs `graph` on `x` with BatchNorm in training mode, which updates its moving statistics.

    Returns:
        The graph in which BatchNorm uses this batch's statistics, and the logits.
    """
    nodes, values = graph[:1], [x]
    for operation, inputs in graph[1:]:
        if isinstance(operation, BatchNorm):
            operation = operation.fit_batch(values[inputs[0]])
        nodes.append(Node(operation, inputs))
        values.append(operation.apply(*(values[index] for index in inputs)))
    return nodes, values[-1]
