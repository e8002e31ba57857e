"""The networks and the data that the benchmarks run on."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from absl import flags
from keras import layers

import tfrobust

DATA = flags.DEFINE_string("data", None, "An .npz of Fashion-MNIST, for the parts that train.")
EPSILON = flags.DEFINE_float("epsilon", 0.1, "The L∞ radius.")


class Workload(NamedTuple):
    name: str
    shape: tuple[int, ...]
    batch_sizes: tuple[int, int]
    steps: int  # in one timing

    def generate_examples(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng(0)
        return rng.random((count, *self.shape), np.float32), rng.integers(10, size=count)

    def build_network(self) -> keras.Model:
        keras.utils.set_random_seed(0)
        if self.name != "madry":
            return tfrobust.networks.build(self.name, self.generate_examples(256)[0], 10)
        stack = [keras.Input(self.shape)]
        for filters in (32, 64):
            stack += [layers.Conv2D(filters, 5, padding="same", activation="relu")]
            stack += [layers.MaxPooling2D()]
        head = [layers.Flatten(), layers.Dense(1024, "relu"), layers.Dense(10)]
        return keras.Sequential(stack + head)


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("mlp", (36,), (32, 96), 100),
        Workload("convnet", (28, 28, 1), (32, 96), 10),
        Workload("madry", (28, 28, 1), (32, 96), 3),
        Workload("wrn-16-2", (32, 32, 3), (16, 48), 2),
        Workload("wrn-16-4", (32, 32, 3), (16, 48), 1),
        Workload("wrn-28-10", (32, 32, 3), (25, 225), 10),
    )
}


def load_images(split: str) -> tuple[np.ndarray, np.ndarray]:
    if DATA.value is None:
        raise flags.ValidationError("This part needs --data.")
    with np.load(DATA.value) as data:
        x, y = data[f"x_{split}"], data[f"y_{split}"]
    return np.float32(x.reshape(*x.shape[:3], -1) / 255), y.ravel().astype(np.int32)


def create_fit_function(
    network: keras.Model, method: tfrobust.methods.Method, batches: Any, steps: int, **options: Any
) -> tuple[tfrobust.RobustModel, Callable[[], object]]:
    """Returns a compiled model, and a function that fits it for `steps` steps."""
    model = tfrobust.RobustModel(network, method, **options)
    model.compile(keras.optimizers.Adam(0.002))
    return model, lambda: model.fit(batches, steps_per_epoch=steps, verbose=0)
