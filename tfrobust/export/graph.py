"""The frozen TensorFlow graph from raw inputs to probabilities, which both formats contain."""

import dataclasses
from typing import TYPE_CHECKING

import keras
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from tfrobust.networks import OutputFormat
from tfrobust.utils.errors import InputError

if TYPE_CHECKING:
    from tfrobust.modalities.base import Modality

OUTPUT_NAME = "probabilities"


@dataclasses.dataclass(frozen=True)
class ServingGraph:
    """A graph without variables.

    Attributes:
        inputs: The graph's placeholders, by their public names.
    """

    graph_def: tf.compat.v1.GraphDef
    inputs: dict[str, tf.Tensor]
    output: tf.Tensor


def build_serving_graph(
    network: keras.Model, modality: "Modality", output_format: OutputFormat
) -> ServingGraph:
    specs = modality.get_serving_specs(network.input_shape[1:])
    if OUTPUT_NAME in specs:
        raise InputError(f"A column is named {OUTPUT_NAME!r}, like the output. Rename the column.")

    @tf.function(autograph=False)
    def compute_probabilities(*inputs: tf.Tensor) -> tf.Tensor:
        outputs = network(modality.encode_serving_inputs(inputs), training=False)
        return tf.nn.softmax(output_format.to_logits(outputs))

    # Freezing also embeds captured constants, such as Normalization's, which tf2onnx would
    # otherwise turn into inputs.
    function = compute_probabilities.get_concrete_function(*specs.values())
    frozen = convert_variables_to_constants_v2(function, lower_control_flow=False)
    inputs = dict(zip(specs, frozen.inputs, strict=True))
    return ServingGraph(frozen.graph.as_graph_def(add_shapes=True), inputs, frozen.outputs[0])
