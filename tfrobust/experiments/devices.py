"""The distribution strategy of a run."""

import functools
import os

import tensorflow as tf

from tfrobust.experiments.options import RunOptions
from tfrobust.utils.errors import InputError


def _create_logical_cpus(count: int) -> list[str]:
    cpu = tf.config.list_physical_devices("CPU")[0]
    try:
        if tf.config.get_visible_devices("GPU"):  # Kernels and XLA are chosen by the GPUs visible.
            tf.config.set_visible_devices([], "GPU")
        if len(tf.config.get_logical_device_configuration(cpu) or [cpu]) < count:
            configurations = [tf.config.LogicalDeviceConfiguration()] * count
            tf.config.set_logical_device_configuration(cpu, configurations)
    except RuntimeError:
        raise InputError(
            "virtual_devices must be set before TensorFlow first computes. Start a new process."
        ) from None
    return [f"CPU:{index}" for index in range(count)]


@functools.cache  # Two instances in one process would give their collectives the same keys.
def get_mirrored_strategy(*devices: str) -> tf.distribute.Strategy:
    return tf.distribute.MirroredStrategy(list(devices) or None)


@functools.cache  # A process can join a cluster only once.
def _get_cluster_strategy() -> tf.distribute.Strategy:
    try:
        if not tf.distribute.cluster_resolver.TFConfigClusterResolver().cluster_spec():
            raise ValueError("it names no workers")
        return tf.distribute.MultiWorkerMirroredStrategy()
    except (ValueError, KeyError) as error:
        raise InputError(
            f"Cannot form a cluster from TF_CONFIG: {error}. It must be JSON such as "
            '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}.'
        ) from None


def get_strategy(options: RunOptions) -> tf.distribute.Strategy:
    """Must be called before anything else initializes TensorFlow's devices."""
    kind = options.strategy
    if kind == "multi_worker" or (kind == "auto" and os.environ.get("TF_CONFIG")):
        return _get_cluster_strategy()
    if options.virtual_devices:
        if kind == "single":
            raise InputError("--virtual_devices needs --strategy=mirrored or auto.")
        return get_mirrored_strategy(*_create_logical_cpus(options.virtual_devices))
    if kind == "mirrored" or (kind == "auto" and len(tf.config.get_visible_devices("GPU")) > 1):
        return get_mirrored_strategy()
    return tf.distribute.get_strategy()


def synchronize_workers(strategy: tf.distribute.Strategy, value: int = 0) -> bool:
    """Waits for every worker, and returns whether all passed the same `value`."""
    if strategy.num_replicas_in_sync == 1:
        return True
    values = strategy.run(lambda: tf.constant([value], tf.int64))
    return bool(tf.reduce_all(strategy.gather(values, axis=0) == value))
