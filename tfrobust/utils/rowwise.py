"""Tensor operations that apply to each example of a batch independently."""

from typing import Any

import tensorflow as tf


def get_feature_axes(x: tf.Tensor) -> list[int]:
    return list(range(1, len(x.shape)))


def sum_features(x: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(x, get_feature_axes(x))


def expand_like(values: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """Shapes one value for each example so that it broadcasts against `like`."""
    return tf.reshape(values, [-1] + [1] * (len(like.shape) - 1))


def select_rows(condition: tf.Tensor, if_true: Any, if_false: Any) -> Any:
    """Takes each example from `if_true` or from `if_false`, which may be nested."""
    # Select copies whole rows, where tf.where would broadcast the condition to every element.
    return tf.nest.map_structure(
        lambda a, b: tf.raw_ops.Select(condition=condition, x=a, y=b), if_true, if_false
    )


def normalize_max(x: tf.Tensor) -> tf.Tensor:
    """Divides by the largest magnitude, so that squares neither overflow nor vanish."""
    return tf.math.divide_no_nan(x, tf.reduce_max(tf.abs(x), get_feature_axes(x), keepdims=True))


def normalize_l2(x: tf.Tensor) -> tf.Tensor:
    """Returns `x` with rows of unit L2 norm; an all-zero row is unchanged."""
    x = normalize_max(x)
    return x * expand_like(tf.math.rsqrt(tf.maximum(sum_features(x * x), 1.0)), x)


def solve_water_filling(
    weights: tf.Tensor, caps: tf.Tensor, target: tf.Tensor, rounds: int
) -> tf.Tensor:
    """Solves Σ weights · min(t, caps) = target for t, without sorting.

    The sum is concave and piecewise linear in t, so Newton's method from zero never overshoots.
    Where `target` is unattainable, t ends above the caps.
    """
    t = tf.math.divide_no_nan(target, sum_features(weights * tf.cast(caps > 0, weights.dtype)))
    for _ in range(rounds - 1):
        level = expand_like(t, caps)
        slope = sum_features(weights * tf.cast(caps > level, weights.dtype))
        t += tf.math.divide_no_nan(target - sum_features(weights * tf.minimum(level, caps)), slope)
    return expand_like(t, caps)
