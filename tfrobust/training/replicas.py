"""The parts of a training step that depend on the distribution strategy."""

import contextlib
from typing import Any

import keras
import tensorflow as tf

from tfrobust.utils import hardware


def enter_scope(strategy: tf.distribute.Strategy) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if tf.distribute.has_strategy() else strategy.scope()


def broadcast_batches(batches: tf.data.Dataset, strategy: tf.distribute.Strategy) -> Any:
    """Sends every replica the global batch, whose size need not be a multiple of their count."""
    if strategy.num_replicas_in_sync == 1:
        return batches

    def create_worker_dataset(context: tf.distribute.InputContext) -> tf.data.Dataset:
        local_replica_count = context.num_replicas_in_sync // context.num_input_pipelines
        copies = batches.flat_map(
            lambda batch: tf.data.Dataset.from_tensors(batch).repeat(local_replica_count)
        )
        # With a known cardinality, shapes stay static and no step needs an end-of-data check.
        mark_infinite = tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY)
        return copies.repeat().apply(mark_infinite)

    return strategy.distribute_datasets_from_function(create_worker_dataset)


def sum_over_replicas(values: Any) -> Any:
    """Sums nested tensors over the replicas."""
    context = tf.distribute.get_replica_context()
    return values if context.num_replicas_in_sync == 1 else context.all_reduce("SUM", values)


def aggregate_gradients(gradients: list[Any], optimizer: keras.Optimizer) -> list[Any]:
    """Moves the summed gradients to replica 0, if `optimizer` clips or scales the loss.

    Keras clips, and checks for float16 overflow, before its own sum over the replicas.
    """
    index, count = hardware.get_replica_info()
    inspects_gradients = isinstance(optimizer, keras.optimizers.LossScaleOptimizer) or any(
        (optimizer.clipnorm, optimizer.clipvalue, optimizer.global_clipnorm)
    )
    if count == 1 or not inspects_gradients:
        return gradients
    sums = iter(sum_over_replicas([tf.convert_to_tensor(g) for g in gradients if g is not None]))
    # The others get zeros, or NaN after an overflow, so that all skip the same steps.
    return [None if g is None else next(sums) * float(index == 0) for g in gradients]
