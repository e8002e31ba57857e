"""Muon (Jordan et al. 2024), with the update scale of Liu et al. 2025 (arXiv 2502.16982)."""

import math
from collections.abc import Sequence

import keras
import tensorflow as tf

from tfrobust.utils import hardware

_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 5
_BLOCK_WIDTH = 64
_UPDATE_RMS = 0.2  # The typical RMS of Adam's update, so that both share one learning rate.


def _iterate_on_gram_matrix(matrix: tf.Tensor, step_count: int) -> tf.Tensor:
    """Applies `step_count` Newton-Schulz steps, with only two products that involve `matrix`.

    A step multiplies `matrix` by a polynomial in its Gram matrix, taken over the shorter side.
    """
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    is_tall = matrix.shape[-2] > matrix.shape[-1]
    gram = tf.matmul(matrix, matrix, transpose_a=is_tall, transpose_b=not is_tall)
    diagonal = a * tf.eye(gram.shape[-1], dtype=gram.dtype)
    product = factor = diagonal + b * gram + c * (gram @ gram)
    for _ in range(step_count - 1):
        gram = factor @ gram @ factor
        factor = diagonal + b * gram + c * (gram @ gram)
        product = product @ factor
    return matrix @ product if is_tall else product @ matrix


def orthogonalize_matrix(matrix: tf.Tensor) -> tf.Tensor:
    """Maps all but the smallest singular values of `matrix`, or of a stack of them, to about 1."""
    matrix = tf.math.l2_normalize(matrix, (-2, -1), epsilon=1e-30)
    # TensorFloat-32 rounding on a GPU gives an iterated Gram matrix negative eigenvalues, which
    # diverge. There it is recomputed from `matrix` at every step.
    steps_per_gram = 1 if hardware.has_gpu() else _NEWTON_SCHULZ_STEPS
    for _ in range(_NEWTON_SCHULZ_STEPS // steps_per_gram):
        matrix = _iterate_on_gram_matrix(matrix, steps_per_gram)
    return matrix


def _orthogonalize_blocks(matrix: tf.Tensor, rms: tf.Tensor) -> tf.Tensor:
    """Orthogonalizes each block of columns separately, and scales the result to about `rms`.

    The cost is proportional to the blocks' width, and that of a whole wide kernel would equal the
    cost of a small network's passes on a CPU.
    """
    row_count, column_count = matrix.shape
    if column_count % _BLOCK_WIDTH or min(matrix.shape) <= _BLOCK_WIDTH or hardware.has_gpu():
        return rms * math.sqrt(max(matrix.shape)) * orthogonalize_matrix(matrix)
    blocks = tf.transpose(tf.reshape(matrix, [row_count, -1, _BLOCK_WIDTH]), [1, 0, 2])
    return rms * math.sqrt(row_count) * tf.transpose(orthogonalize_matrix(blocks), [1, 0, 2])


@keras.saving.register_keras_serializable("tfrobust")
class Muon(keras.optimizers.Adam):
    """Orthogonalized Nesterov momentum for hidden kernels, and Adam for all other variables.

    The arguments are those of `keras.optimizers.Adam`: `beta_1` is also the Nesterov momentum,
    and `weight_decay` is decoupled. Every kernel but the first and the last is a hidden kernel.
    Unlike in `keras.optimizers.Muon`, that includes convolution kernels, which are reshaped to
    matrices with one column for each output channel.
    """

    def build(self, var_list: Sequence[keras.Variable]) -> None:
        if self.built:
            return
        super().build(var_list)
        kernel_indices = [
            index
            for index, variable in enumerate(var_list)
            if "kernel" in variable.name and len(variable.shape) >= 2
        ]
        self._hidden_kernel_indices = frozenset(kernel_indices[1:-1])

    def update_step(
        self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: tf.Tensor
    ) -> None:
        index = self._get_variable_index(variable)
        if index not in self._hidden_kernel_indices:
            super().update_step(gradient, variable, learning_rate)
            return
        gradient = tf.cast(tf.convert_to_tensor(gradient), variable.dtype)
        momentum = self.beta_1 * self._momentums[index] + gradient
        self.assign(self._momentums[index], momentum)
        matrix = tf.reshape(gradient + self.beta_1 * momentum, [-1, variable.shape[-1]])
        update = _orthogonalize_blocks(matrix, tf.cast(learning_rate, variable.dtype) * _UPDATE_RMS)
        self.assign_sub(variable, tf.reshape(update, variable.shape))
