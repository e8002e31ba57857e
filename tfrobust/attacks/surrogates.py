"""Surrogates for a model with obfuscated gradients (Athalye et al. 2018, arXiv 1802.00420)."""

from typing import Any

import tensorflow as tf

from tfrobust.attacks.base import LogitsFn

_ROUNDING_OPS = ("Round", "Rint", "Floor", "Ceil", "Sign", "StopGradient")
_COMPARISON_SIGNS = {"Greater": 1.0, "GreaterEqual": 1.0, "Less": -1.0, "LessEqual": -1.0}


def _smooth_comparison(condition: tf.Tensor) -> tf.Tensor | None:
    op = condition.op
    if op.type not in _COMPARISON_SIGNS or not op.inputs[0].dtype.is_floating:
        return None
    difference = _COMPARISON_SIGNS[op.type] * tf.cast(op.inputs[0] - op.inputs[1], tf.float32)
    width = 0.25 * tf.stop_gradient(tf.reduce_mean(tf.abs(difference))) + 1e-12
    return tf.sigmoid(difference / width)


def _create_surrogate(op: tf.Operation) -> tf.Tensor | None:
    """Returns a differentiable surrogate of a step function's output, or None for other ops."""
    if not (op.inputs and op.outputs and op.outputs[0].dtype.is_floating):
        return None
    first = op.inputs[0]
    if op.type in _ROUNDING_OPS:
        return first
    if op.type == "FloorDiv":
        return first / op.inputs[1]
    if op.type == "Cast" and first.dtype == tf.bool:
        return _smooth_comparison(first)
    if op.type == "Cast" and first.dtype.is_integer and first.op.type == "Cast":
        source = first.op.inputs[0]
        return source if source.dtype.is_floating else None
    if op.type == "SelectV2" and (soft := _smooth_comparison(first)) is not None:
        return soft * tf.cast(tf.stop_gradient(op.inputs[1] - op.inputs[2]), tf.float32)
    return None


def apply_bpda(logits_fn: LogitsFn) -> LogitsFn:
    """Keeps the forward pass, and smooths each rounding or threshold in the backward pass.

    The step functions are found in the traced graph, so any model of TensorFlow ops is supported.
    On a differentiable model it changes nothing.
    """

    @tf.custom_gradient
    def run_forward(x: tf.Tensor) -> tuple[tf.Tensor, Any]:
        x = tf.identity(x)
        first = len(x.graph.get_operations())
        scores = logits_fn(x)
        ops = x.graph.get_operations()[first:]

        def run_backward(upstream: tf.Tensor, variables: Any = None) -> Any:
            outputs, output_gradients = [scores], [upstream]
            for op in reversed(ops):
                surrogate = _create_surrogate(op)
                if surrogate is not None:
                    (op_gradient,) = tf.gradients(outputs, op.outputs[0], output_gradients)
                    if op_gradient is not None:
                        op_gradient = tf.cast(tf.convert_to_tensor(op_gradient), surrogate.dtype)
                        outputs.append(surrogate + tf.zeros_like(op_gradient))
                        output_gradients.append(op_gradient)
            (gradient,) = tf.gradients(outputs, x, output_gradients, unconnected_gradients="zero")
            return gradient if variables is None else (gradient, [None] * len(variables))

        return scores, run_backward

    return run_forward


def has_step_functions(graph: tf.Graph) -> bool:
    """Whether `graph` has an op that `apply_bpda` may replace in the backward pass."""
    step_types = {*_ROUNDING_OPS, *_COMPARISON_SIGNS, "FloorDiv"}
    return any(
        op.inputs[0].dtype.is_floating
        and (op.type in step_types or (op.type == "Cast" and op.outputs[0].dtype.is_integer))
        for op in graph.get_operations()
        if op.inputs
    )


def average_draws(logits_fn: LogitsFn, draw_count: int) -> LogitsFn:
    """Averages a stochastic model's logits, and so its gradient, over `draw_count` calls."""

    def compute_mean(x: tf.Tensor) -> tf.Tensor:
        scores = logits_fn(tf.repeat(x, draw_count, axis=0))
        return tf.reduce_mean(tf.reshape(scores, [-1, draw_count, scores.shape[-1]]), 1)

    return compute_mean
