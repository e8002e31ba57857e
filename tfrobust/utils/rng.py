"""Random numbers that depend only on a seed and on each example's index in the global batch."""

import dataclasses
import zlib
from collections.abc import Sequence

import tensorflow as tf


@dataclasses.dataclass(frozen=True)
class StatelessRng:
    """Stateless draws with one row for each example, the same on any number of replicas."""

    seed: tf.Tensor  # two int32
    size: int | tf.Tensor  # examples in the global batch
    indices: tf.Tensor | None = None  # the rows of this replica's shard; None for all

    def fold_in(self, stream_id: str | int | tf.Tensor) -> "StatelessRng":
        """Returns an independent generator. Each use needs its own `stream_id`."""
        if isinstance(stream_id, str):
            stream_id = zlib.crc32(stream_id.encode()) >> 1
        key = tf.bitwise.bitwise_xor(self.seed[0] * 1_000_003 + 1, stream_id)
        return dataclasses.replace(self, seed=tf.stack([key, self.seed[1]]))

    def uniform(self, shape: Sequence[int] = (), low: float = 0.0, high: float = 1.0) -> tf.Tensor:
        return self._select_shard(
            tf.random.stateless_uniform([self.size, *shape], self.seed, low, high)
        )

    def normal(self, shape: Sequence[int] = ()) -> tf.Tensor:
        return self._select_shard(tf.random.stateless_normal([self.size, *shape], self.seed))

    def signs(self, shape: Sequence[int] = ()) -> tf.Tensor:
        return tf.where(self.uniform(shape) < 0.5, -1.0, 1.0)

    def _select_shard(self, rows: tf.Tensor) -> tf.Tensor:
        return rows if self.indices is None else tf.gather(rows, self.indices)
