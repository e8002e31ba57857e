"""Runs batch functions as graphs: one trace for all batch sizes, sharded over the replicas."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import tensorflow as tf

from tfrobust.utils import hardware

BatchFn = Callable[..., tf.Tensor]


class TraceCache:
    """Without `pads_batches`, a model is queried on no more examples than the batch has."""

    def __init__(
        self, strategy: tf.distribute.Strategy, uses_xla: bool, pads_batches: bool
    ) -> None:
        self.uses_xla, self._strategy, self._pads_batches = uses_xla, strategy, pads_batches
        self._functions: dict[Hashable, tf.types.experimental.PolymorphicFunction] = {}

    def run_function(
        self,
        key: Hashable,
        batch_fn: BatchFn,
        batch: Sequence[np.ndarray],
        constants: Sequence[np.ndarray | np.generic],
        max_shard_size: int,
    ) -> np.ndarray:
        """Calls `batch_fn(indices, *batch, *constants)`. Calls with equal `key` share a trace.

        The batch is padded to one of few sizes, which under XLA stop at `max_shard_size`.
        """
        count, replica_count = len(batch[0]), self._strategy.num_replicas_in_sync
        min_shard_size = math.ceil(count / replica_count)
        shard_size = (
            hardware.round_up_batch_size(min_shard_size) if self._pads_batches else min_shard_size
        )
        if self.uses_xla:  # XLA compiles once for each shape, so the sizes are powers of 4.
            shard_size = 4 ** math.ceil(math.log(max(shard_size, 16), 4) - 1e-9)
            shard_size = min(shard_size, max(max_shard_size, min_shard_size))
        indices = np.minimum(np.arange(shard_size * replica_count, dtype=np.int32), count - 1)
        key = key, *(array.shape[1:] for array in batch)
        if key not in self._functions:
            specs = [tf.TensorSpec([None, *a.shape[1:]], a.dtype) for a in (indices, *batch)]
            self._functions[key] = tf.function(
                functools.partial(self._run_on_replicas, batch_fn),
                [specs, [tf.TensorSpec(a.shape, a.dtype) for a in constants]],
                autograph=False,
            )
        padded_batch = [indices, *(array[indices] for array in batch)]
        return self._functions[key](padded_batch, list(constants)).numpy()[:count]

    def _run_on_replicas(
        self, batch_fn: BatchFn, batch: list[tf.Tensor], constants: list[tf.Tensor]
    ) -> tf.Tensor:
        def run_shard() -> tf.Tensor:
            replica_index, replica_count = hardware.get_replica_info()
            shard = [tf.split(array, replica_count)[replica_index] for array in batch]
            if not self.uses_xla:
                return batch_fn(*shard, *constants)
            compiled_fn = tf.function(lambda *a: batch_fn(*a), jit_compile=True, autograph=False)
            return compiled_fn(*shard, *constants)

        if self._strategy.num_replicas_in_sync == 1:
            return run_shard()
        return self._strategy.gather(self._strategy.run(run_shard), axis=0)
