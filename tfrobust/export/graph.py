"""The frozen TensorFlow graph from raw inputs to every output, which both formats contain."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import keras
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from tfrobust.evaluation.predictor import Predictor
from tfrobust.networks import OutputFormat
from tfrobust.networks.calibration import Calibration
from tfrobust.networks.outliers import OutlierDetector

if TYPE_CHECKING:
    from tfrobust.modalities.base import Modality


@dataclasses.dataclass(frozen=True)
class ServingGraph:
    """A graph without variables, with its placeholders and results by their public names.

    Attributes:
        cut: If set, the encoded inputs, and the placeholder that stands for them in the rest of
            the graph. A format joins the two under a name that no converter can optimize away.
    """

    graph_def: tf.compat.v1.GraphDef
    inputs: dict[str, tf.Tensor]
    outputs: dict[str, tf.Tensor]
    cut: tuple[tf.Tensor, tf.Tensor] | None


@dataclasses.dataclass(frozen=True)
class ServedModel:
    """`train` gives a model its `calibration` and its `detector`. Other models have neither."""

    network: keras.Model
    modality: "Modality"
    calibration: Calibration | None = None
    detector: OutlierDetector | None = None

    def compute_outputs(
        self, inputs: Sequence[tf.Tensor], x: tf.Tensor, output_format: OutputFormat
    ) -> dict[str, tf.Tensor]:
        """`x` is the encoding of the served `inputs`."""
        if self.calibration is None or self.detector is None:
            logits = output_format.to_logits(self.network(x, training=False))
            return {"probabilities": tf.nn.softmax(logits)}
        logits, views = Predictor(self.network, self.modality).compute_views(x)
        is_outlier = self.detector.find_outliers(views) | self.modality.find_invalid_inputs(inputs)
        return {
            "probabilities": tf.nn.softmax(logits),
            "calibrated_probabilities": tf.nn.softmax(self.calibration.transform_logits(logits)),
            "outlier": tf.cast(is_outlier, tf.int32),
        }


@contextlib.contextmanager
def _inline_functions() -> Iterator[None]:
    """Keras compiles a grouped convolution with XLA, in a function that no converter can enter."""
    was_eager = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(was_eager)


def build_serving_graph(
    model: ServedModel, output_format: OutputFormat, is_cut: bool
) -> ServingGraph:
    """An output whose name is that of an input gets trailing underscores."""
    specs = model.modality.get_serving_specs(model.network.input_shape[1:])
    names: list[str] = []
    cut_specs = [tf.TensorSpec(model.network.input_shape)] if is_cut else []

    @tf.function(autograph=False)
    def compute_outputs(*tensors: tf.Tensor) -> list[tf.Tensor]:
        inputs = tensors[: len(specs)]
        x = model.modality.encode_serving_inputs(inputs)
        with _inline_functions():
            outputs = model.compute_outputs(inputs, tensors[-1] if is_cut else x, output_format)
        names[:] = outputs
        return [*outputs.values(), x]

    def get_unused_name(name: str) -> str:
        return get_unused_name(f"{name}_") if name in specs else name

    # Freezing also embeds captured constants, such as Normalization's, which tf2onnx would
    # otherwise turn into inputs.
    function = compute_outputs.get_concrete_function(*specs.values(), *cut_specs)
    frozen = convert_variables_to_constants_v2(function, lower_control_flow=False)
    return ServingGraph(
        frozen.graph.as_graph_def(add_shapes=True),
        dict(zip(specs, frozen.inputs, strict=False)),
        dict(zip(map(get_unused_name, names), frozen.outputs[:-1], strict=True)),
        (frozen.outputs[-1], frozen.inputs[-1]) if is_cut else None,
    )
