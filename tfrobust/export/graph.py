"""The frozen TensorFlow graph from raw inputs to probabilities, which both formats contain."""

import dataclasses
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from tfrobust.data.csv_files import MISSING_VALUES
from tfrobust.data.schema import Schema
from tfrobust.data.tables import Column, normalize_category
from tfrobust.export import patterns
from tfrobust.networks import OutputFormat
from tfrobust.utils.errors import InputError

OUTPUT_NAME = "probabilities"
TENSOR_INPUT_NAME = "inputs"


@dataclasses.dataclass(frozen=True)
class ServingGraph:
    """A graph without variables.

    Attributes:
        inputs: The graph's placeholders, by their public names.
    """

    graph_def: tf.compat.v1.GraphDef
    inputs: dict[str, tf.Tensor]
    output: tf.Tensor


def get_pixel_range(schema: Schema) -> tuple[float, float]:
    """Returns the values that the network takes for inputs of 0 and 1."""
    low, high = schema.pixel_bounds or (0.0, 1.0)
    return (low, high) if np.isfinite(high - low) else (0.0, 1.0)


def _encode_column(column: Column, cells: tf.Tensor) -> list[tf.Tensor]:
    """Returns the column's features, each of the shape (N, 1), as `TableEncoder.encode` does."""
    cells = tf.expand_dims(cells, 1)
    if column.categories is None:
        is_missing = tf.math.is_nan(cells)
        imputed = tf.where(is_missing, np.float32(column.median), cells)
        return [imputed, tf.cast(is_missing, tf.float32)][: len(column.features)]
    categories, features = list(map(normalize_category, column.categories)), []
    for index, category in enumerate(categories):
        is_match = tf.strings.regex_full_match(cells, patterns.create_category_pattern(category))
        if category in MISSING_VALUES:  # From a cell such as "NA.", which is not missing.
            is_match &= ~tf.strings.regex_full_match(cells, patterns.create_missing_pattern())
        is_shadowed = category in categories[index + 1 :]  # In older files, such as 12 and 12.0.
        features.append(tf.cast(is_match & False if is_shadowed else is_match, tf.float32))
    return features


def _encode_inputs(schema: Schema, inputs: Sequence[tf.Tensor]) -> tf.Tensor:
    if schema.table is not None:
        columns = zip(schema.table.columns, inputs, strict=True)
        return tf.concat([feature for pair in columns for feature in _encode_column(*pair)], 1)
    low, high = get_pixel_range(schema)
    return inputs[0] if (low, high) == (0, 1) else low + (high - low) * inputs[0]


def build_serving_graph(
    network: keras.Model, schema: Schema, output_format: OutputFormat
) -> ServingGraph:
    if schema.table is None:
        specs = {TENSOR_INPUT_NAME: tf.TensorSpec([None, *network.input_shape[1:]])}
    else:
        specs = {
            column.name: tf.TensorSpec([None], tf.string if column.categories else tf.float32)
            for column in schema.table.columns
        }
    if OUTPUT_NAME in specs:
        raise InputError(f"A column is named {OUTPUT_NAME!r}, like the output. Rename the column.")

    @tf.function(autograph=False)
    def compute_probabilities(*inputs: tf.Tensor) -> tf.Tensor:
        outputs = network(_encode_inputs(schema, inputs), training=False)
        return tf.nn.softmax(output_format.to_logits(outputs))

    # Freezing also embeds captured constants, such as Normalization's, which tf2onnx would
    # otherwise turn into inputs.
    function = compute_probabilities.get_concrete_function(*specs.values())
    frozen = convert_variables_to_constants_v2(function, lower_control_flow=False)
    inputs = dict(zip(specs, frozen.inputs, strict=True))
    return ServingGraph(frozen.graph.as_graph_def(add_shapes=True), inputs, frozen.outputs[0])
