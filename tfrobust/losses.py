"""Per-example losses on float32 logits.

`logits` have the shape (N, classes), `labels` are class indices of shape (N,), and each loss has
the shape (N,).
"""

import tensorflow as tf


def encode_one_hot(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    return tf.one_hot(labels, logits.shape[-1])


def gather_logits(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(logits * encode_one_hot(labels, logits), -1)


def predict_classes(logits: tf.Tensor) -> tf.Tensor:
    return tf.argmax(logits, -1, output_type=tf.int32)


def _mask_label_logit(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    return tf.where(encode_one_hot(labels, logits) > 0, logits.dtype.min, logits)


def compute_cross_entropy(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """Takes class indices, or a distribution over the classes."""
    targets = labels if labels.dtype.is_floating else encode_one_hot(labels, logits)
    return -tf.reduce_sum(targets * tf.nn.log_softmax(logits), -1)


def compute_log_odds(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """The log-odds against the label, whose softplus is the cross-entropy.

    Its gradient has the same direction, but does not underflow on a confident prediction.
    """
    return tf.reduce_logsumexp(_mask_label_logit(logits, labels), -1) - gather_logits(
        logits, labels
    )


def compute_margin(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """The largest other logit minus the label's: positive where the prediction is wrong."""
    return tf.reduce_max(_mask_label_logit(logits, labels), -1) - gather_logits(logits, labels)


def compute_kl_divergence(target_logits: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """KL(softmax(target_logits) ‖ softmax(logits))."""
    log_p = tf.nn.log_softmax(target_logits)
    return tf.reduce_sum(tf.exp(log_p) * (log_p - tf.nn.log_softmax(logits)), -1)


def clip_lambda(softmin_lambda: float | tf.Tensor) -> tf.Tensor:
    """Returns a finite λ, whose products with losses do not overflow."""
    return tf.clip_by_value(tf.cast(softmin_lambda, tf.float32), -1e20, 1e20)


def compute_softmin(values: tf.Tensor, softmin_lambda: float | tf.Tensor) -> tf.Tensor:
    """(1/λ) log mean exp(λ · values) over the last axis: SSDRL's equation 4.

    It is the minimum at λ = -∞, the mean at 0 and the maximum at +∞.
    """
    factor = clip_lambda(softmin_lambda)
    factor = tf.where(tf.abs(factor) < 1e-15, 1e-15, factor)
    extreme = tf.where(factor > 0, tf.reduce_max(values, -1), tf.reduce_min(values, -1))
    extreme = tf.stop_gradient(extreme)
    # log1p and expm1 preserve precision at small λ.
    excess = tf.reduce_mean(tf.math.expm1(factor * (values - extreme[..., None])), -1)
    return extreme + tf.math.log1p(excess) / factor
