"""The description of one stage of training."""

import dataclasses

import keras
import numpy as np

from tfrobust.data import Augmentation
from tfrobust.data.indexed_array import IndexedArray
from tfrobust.methods import Method


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stage:
    """Trains `network` from its present weights by `method`.

    Attributes:
        name: Names the checkpoint and the TensorBoard run.
        pool: The unlabeled stream's examples.
        teacher_logits: One row for each example of `pool`, from a teacher that labels it once.
        teacher_features: Likewise, if `network` has outputs for them.
        batch_sizes: Labeled and unlabeled examples in each global batch.
        averaging: The decay of the weights' moving average.
        is_robust: Whether validation attacks the network.
    """

    name: str
    network: keras.Model
    method: Method
    steps: int
    learning_rate: float
    schedule: str
    pool: IndexedArray
    teacher_logits: np.ndarray | None = None
    teacher_features: np.ndarray | None = None
    batch_sizes: tuple[int, int]
    augmentation: Augmentation | None
    averaging: float
    is_robust: bool = True
