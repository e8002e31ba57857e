"""The devices, their precisions and batch sizes, and the replicas."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

PRECISIONS = ("auto", "float32", "bfloat16", "float16")
MIN_BATCH_SIZE = 2  # oneDNN can take a hundred times as long to convolve one image as two.


def round_up_batch_size(count: Any) -> Any:
    """Rounds a batch size, or a tensor of one, up. oneDNN caches memory for each shape."""
    to_int = (lambda flag: tf.cast(flag, tf.int32)) if tf.is_tensor(count) else int
    multiple = MIN_BATCH_SIZE * 2 ** (to_int(count > 16) + to_int(count > 32))
    count += to_int(count == 0)
    return count + -count % multiple


def get_padded_indices(mask: tf.Tensor) -> tf.Tensor:
    """Returns the indices where `mask` is true, and others up to `round_up_batch_size`."""
    count = tf.reduce_sum(tf.cast(mask, tf.int32))
    padding_count = round_up_batch_size(count) - count
    return tf.where(mask | (tf.cumsum(tf.cast(~mask, tf.int32)) <= padding_count))[:, 0]


def has_gpu() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))


def is_cpu_graph() -> bool:
    """Whether a graph is being traced, and a CPU will run it."""
    return not tf.executing_eagerly() and not has_gpu()


@functools.cache
def get_native_precision() -> str:
    """Returns bfloat16 where the hardware computes in it, and float32 where it would emulate."""
    if gpus := tf.config.get_visible_devices("GPU"):
        details = [tf.config.experimental.get_device_details(gpu) for gpu in gpus]
        is_native = all(detail.get("compute_capability", (0, 0)) >= (8, 0) for detail in details)
    else:
        cpu_info = Path("/proc/cpuinfo")
        features = cpu_info.read_text().split() if cpu_info.exists() else []
        is_native = "avx512_bf16" in features or "amx_bf16" in features
    return "bfloat16" if is_native else "float32"


def get_replica_info() -> tuple[int, int]:
    """Returns the index of the replica that is being traced, and the replica count."""
    context = tf.distribute.get_replica_context()
    if context is None or context.num_replicas_in_sync == 1:
        return 0, 1
    return int(tf.get_static_value(context.replica_id_in_sync_group)), context.num_replicas_in_sync


def is_chief(strategy: tf.distribute.Strategy) -> bool:
    """Only the chief of a cluster writes files."""
    return bool(strategy.extended.should_checkpoint)


def list_cores() -> list[int]:
    """Returns the indices of the CPU cores that this process may use."""
    has_affinity = hasattr(os, "sched_getaffinity")
    return sorted(os.sched_getaffinity(0) if has_affinity else range(os.cpu_count() or 1))


def describe_device(strategy: tf.distribute.Strategy | None = None) -> str:
    """Returns, for example, "2 CPU cores" or "1 × NVIDIA H100"."""
    replica_count = (strategy or tf.distribute.get_strategy()).num_replicas_in_sync
    if gpus := tf.config.get_visible_devices("GPU"):
        name = tf.config.experimental.get_device_details(gpus[0]).get("device_name", "GPU")
        return f"{replica_count} × {name}"
    core_count = len(list_cores())
    replicas = f", {replica_count} replicas" if replica_count > 1 else ""
    return f"{core_count} CPU core{'s' * (core_count != 1)}{replicas}"


@contextlib.contextmanager
def disable_tf32() -> Iterator[None]:
    """Runs float32 products at full precision; recent GPUs default to a 10-bit mantissa."""
    was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(was_enabled)


def compiles_with_xla(function: Callable[[Any], Any], argument: Any) -> bool:
    """Whether `function(argument)` can be lowered to XLA. It is neither optimized nor run."""
    try:
        compiled = tf.function(function, jit_compile=True, autograph=False)
        compiled.experimental_get_compiler_ir(argument)(stage="hlo_serialized")
    except Exception:  # Tracing a user's code can raise any exception.
        return False
    return True
